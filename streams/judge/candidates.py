"""Chooses the models that shadow a decision. The choice is a pure function of its arguments."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from router.events.decision import FORCED_SOURCES, Decision
from router.exploration import hash_to_unit_interval
from router.features.extractor import RequestFeatures
from router.router import Router
from streams.execution.context import SIDE_EFFECT_KEYS

# The router does not bind these to a provider in every API, but each stores state or runs a tool at one.
_PROVIDER_SIDE_KEYS = (
    *SIDE_EFFECT_KEYS,
    *("store", "background", "previous_response_id", "cached_content", "cachedContent"),
    *("plugins", "search_parameters", "enable_search", "data_sources"),
)


def can_shadow(decision: Decision, body: Mapping[str, Any]) -> bool:
    """Return False if a second call could have side effects, or would teach the optimizer nothing."""
    constraints = decision["constraints"]
    return not (
        "provider" in constraints
        or any(body.get(key) not in (None, False, []) for key in _PROVIDER_SIDE_KEYS)
        or decision["source"] in FORCED_SOURCES
        or decision.get("council")
        or constraints.get("max_tokens") == 0  # the request only fills the prompt cache
    )


def include_suspended_models(decision: Decision, router: Router) -> Decision:
    """Return `decision` with the suspended models among its eligible models, where they fit.

    Only shadows can show that a suspended model has recovered.
    """
    constraints = decision["constraints"].copy()
    if not constraints.pop("suspended_models", None):
        return decision
    features = RequestFeatures(decision["features"], decision["matches"], constraints)
    rerouted = router.decide_from_features(features, decision)
    # These describe the edits that the forwarded body already has.
    rerouted["request_changes"] = decision.get("request_changes")
    rerouted["original_parameters"] = decision.get("original_parameters")
    return rerouted


def draw_candidates(
    decision: Decision, weights: Mapping[str, float], count: int, is_allowed: Callable[[str], bool]
) -> list[str]:
    """Draw up to `count` of the decision's eligible models, without replacement, in proportion to `weights`.

    A model that is not in `weights` has weight 1. Eligible models are in the policy's tiers, and satisfy
    the request's API, capabilities, size, budget, ceiling and floor.
    """
    routable_models = {decision["model"], *decision["fallbacks"]}
    arrival_times = {}
    for model in decision["eligible_models"]:
        if (weight := weights.get(model, 1.0)) and model in routable_models and is_allowed(model):
            draw = hash_to_unit_interval(f"shadow {model}", decision["tenant"], decision["decision_id"])
            arrival_times[model] = -math.log1p(-draw) / weight
    return sorted(arrival_times, key=arrival_times.__getitem__)[:count]
