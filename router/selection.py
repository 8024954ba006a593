"""The interface between the router and its strategies, and the resolution of a tier to a route."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from router.eligibility import EligibilityFilter, EligibleRoutes, RequestRequirements
from router.events.decision import Constraints, Decision, Signal
from router.features.extractor import RequestFeatures
from router.routes import Route


@dataclass(slots=True)
class Choice:
    """A selection in progress. Each routing step can update it."""

    route: Route | None  # None refuses the request
    source: str
    reason: str  # has no final period, so that later steps can append a clause
    confidence: float = 1.0
    score: float | None = None
    signals: Sequence[Signal] = ()
    category: str | None = None
    arms: Sequence[Route] = ()  # the routes that exploration samples; empty for a forced route
    # The floor, which binds arms and fallbacks. Keyword-only, so that subclasses can add positional fields.
    min_rank: int = field(default=0, kw_only=True)


class Strategy(Protocol):
    """The routing step that differs between score, council and learned policies."""

    prefix_pattern: re.Pattern[str]

    def estimate_difficulty(self, features: RequestFeatures) -> float:
        """Return a sort key for turns, so that a follow-up is routed by the most difficult turn."""

    def find_min_rank(self, features: RequestFeatures) -> int:
        """Return the tier rank of the highest floor that applies, or 0."""

    def force_route(
        self, features: RequestFeatures, requirements: RequestRequirements, eligible: EligibleRoutes
    ) -> Choice:
        """Select a route for the tier named by the `pin` constraint or, if there is none, by `prefix`."""

    def propose_route(
        self, features: RequestFeatures, requirements: RequestRequirements, eligible: EligibleRoutes
    ) -> Choice:
        """Select the best route in `eligible`."""

    def annotate_decision(
        self, decision: Decision, features: RequestFeatures, choice: Choice, served: Route | None
    ) -> None:
        """Add strategy-specific fields to `decision`. `served` is the route after exploration."""


def assign_route(
    choice: Choice,
    rank: int,
    requirements: RequestRequirements,
    eligible: EligibleRoutes,
    eligibility: EligibilityFilter,
) -> Choice:
    """Set `choice.route` to the preferred eligible route for tier `rank`, and return `choice`.

    If that route is in another tier, or no route is eligible, the cause is appended to `choice.reason`.
    """
    if not eligible.routes:
        choice.reason += f", but no model is eligible: {_describe_tier_violations(requirements, eligibility)}"
        return choice
    route = eligible.preference_order[rank][0]
    choice.route = route
    if route.rank != rank:
        preferred = eligibility.routes.tiers[rank][0]
        cause = eligibility.describe_violation(preferred, requirements)
        choice.reason += f"; {describe_change(rank, route)} because {preferred.model} {cause}"
    return choice


def _describe_tier_violations(requirements: RequestRequirements, eligibility: EligibilityFilter) -> str:
    routes_by_model = {route.model: route for route in eligibility.unfiltered.primary_routes}
    return "; ".join(
        f"{model} {eligibility.describe_violation(route, requirements)}"
        for model, route in routes_by_model.items()
    )


def describe_change(original_rank: int, route: Route) -> str:
    """Return a clause for `reasoning` about a move from tier `original_rank` to `route`."""
    if route.tier is None or route.rank == original_rank:
        return f"sent to {route.model}"
    return f"{'upgraded' if route.rank > original_rank else 'downgraded'} to {route.tier}"


def get_cached_tokens(constraints: Constraints, requirements: RequestRequirements) -> int:
    """Return the request's `cached_tokens`, capped at its input token count."""
    return min(constraints.get("cached_tokens", 0), int(requirements.usage.input_tokens))
