"""Exploration: a deterministic weighted draw among a choice's arms, and the exact propensity of each."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from router.features.extractor import RequestFeatures
from router.policy.schema import Policy
from router.policy.segments import SegmentTable
from router.routes import Route
from router.selection import Choice, describe_change

# Decisions with this features version were drawn uniformly, on the request id. Replay repeats that draw.
_REQUEST_ID_DRAW_VERSION = 1


def hash_to_unit_interval(salt: str, tenant: str, key: object) -> float:
    """Return a deterministic, uniformly distributed number in [0, 1), independent for each `salt`."""
    return (xxh3_64_intdigest(f"{salt}\0{tenant}\0{key}".encode()) >> 11) / 2**53


def compute_draw_probabilities(arms: Sequence[Route], weights: Mapping[str, float]) -> list[float] | None:
    """Return each arm's probability in a draw, or None if there are no `weights`, so that it is uniform.

    A model that is not in `weights` has weight 1. If every arm has weight 0, all probabilities are 0.
    """
    if not weights:
        return None
    arm_weights = [weights.get(arm.model, 1.0) for arm in arms]
    total = sum(arm_weights) or 1.0
    return [weight / total for weight in arm_weights]


class Draw(msgspec.Struct):
    route: Route
    propensity: float
    probabilities: list[float] | None  # of each arm; None if uniform


class Explorer:
    """Serves a drawn arm in place of the proposed route, with probability `policy.exploration`."""

    def __init__(self, policy: Policy) -> None:
        self._rate = policy.exploration
        self._weights = SegmentTable(policy, "exploration_weights")
        self._arms_are_models = policy.learned is not None

    def draw_route(
        self, choice: Choice, features: RequestFeatures, request: Mapping[str, Any], decision_id: str
    ) -> Draw:
        """Draw the route to serve. If the request explores, `choice` gets a new `source` and `reason`."""
        proposed = choice.route
        assert proposed
        arms = choice.arms
        rate = self._rate
        tenant = request["tenant"]
        probabilities = compute_draw_probabilities(arms, self._weights.get_value(tenant, features.workload))
        if probabilities is not None and not any(probabilities):
            choice.arms = ()
            return Draw(proposed, 1.0, None)
        is_request_id_draw = features.numeric["version"] == _REQUEST_ID_DRAW_VERSION and not probabilities
        if is_request_id_draw:
            key = request["id"]
        else:  # all requests of a session, or else of a tool loop, share a key
            key = request.get("session_id") or features.constraints.get("turn_hash") or decision_id
        served = proposed
        if (sample := hash_to_unit_interval("exploration", tenant, key)) < rate:
            if is_request_id_draw:
                served = arms[min(int(sample / rate * len(arms)), len(arms) - 1)]
            else:
                served = self._draw_arm(arms, probabilities or [1.0] * len(arms), tenant, key)
            choice.source = "exploration"
            choice.reason += f"; {describe_change(proposed.rank, served)} to explore"
        # The same route can be both proposed and drawn, so the two probabilities add.
        propensity = 1 - rate if served is proposed else 0.0
        if served in arms:
            propensity += rate * probabilities[arms.index(served)] if probabilities else rate / len(arms)
        return Draw(served, min(1.0, propensity), probabilities)

    def _draw_arm(self, arms: Sequence[Route], weights: Sequence[float], tenant: str, key: object) -> Route:
        """Draw by weighted rendezvous hashing.

        The drawn arm does not change when others are removed, as they are when a conversation outgrows a
        model or gains signed reasoning.
        """
        arrival_times = {}
        for arm, weight in zip(arms, weights, strict=True):
            if weight:
                name = arm.model if self._arms_are_models else arm.tier
                arrival_times[arm] = -math.log1p(-hash_to_unit_interval(f"arm {name}", tenant, key)) / weight
        return min(arrival_times, key=arrival_times.__getitem__)
