"""The learned strategy: proposes the model that maximizes predicted quality minus weighted cost."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from router.eligibility import EligibilityFilter, EligibleRoutes, RequestRequirements
from router.events.decision import Decision, Signal
from router.features.extractor import RequestFeatures
from router.policy.schema import Policy
from router.pricing.rates import PICODOLLARS_PER_USD, Usage
from router.routes import Route
from router.selection import Choice, assign_route
from router.strategies.predictor import Prediction, Predictor
from router.strategies.score import FOLLOW_UP_CLAUSE, SCORE_SCALE, ScoreStrategy

MAX_LOG_OUTPUT_TOKENS = 20.0  # caps an output length head, which is a natural logarithm
_ATTRIBUTED_INPUT_COUNT = 3

type _Candidate = tuple[int, Route]  # (index of the model's quality head, route)


def compute_utility[T: (float, NDArray[np.float64])](quality: T, cost_usd: T, cost_weight: T) -> T:
    """Return the value that a learned policy maximizes. Training calls this with arrays."""
    return quality - cost_weight * cost_usd


def get_input_usage(usage: Usage) -> Usage:
    """Return `usage` without its output."""
    return Usage(
        usage.ts,
        usage.input_tokens,
        0,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.cache_write_1h_tokens,
        0,
        usage.service_tier,
    )


def get_output_price(route: Route, usage: Usage, answer_count: int) -> float:
    """Return the cost in USD of one more output token in each of `answer_count` answers."""
    rates = route.get_rates(usage.ts, usage.input_tokens, usage.service_tier)
    return answer_count * rates.output / PICODOLLARS_PER_USD


def list_model_arms(eligible: EligibleRoutes) -> dict[str, Route]:
    """Return the lowest route of each model in `eligible`."""
    arms: dict[str, Route] = {}
    for route in eligible.routes:
        arms.setdefault(route.model, route)
    return arms


def select_compared_pair(
    model_indices: Iterable[int], get_quality: Callable[[int], float]
) -> tuple[int, int] | None:
    """Return the two models whose quality difference is the score: the first, and the best of the others.

    `model_indices` is in tier order. Returns None if it has fewer than two distinct values.
    """
    indices = list(dict.fromkeys(model_indices))
    return (indices[0], max(indices[1:], key=get_quality)) if len(indices) > 1 else None


@dataclass(slots=True)
class _LearnedChoice(Choice):
    predictions: dict[str, float] | None = None


class LearnedStrategy(ScoreStrategy):
    """Inherits prefixes, tier pins, gates, categories and follow-up handling from `ScoreStrategy`."""

    def __init__(self, policy: Policy, eligibility: EligibilityFilter) -> None:
        super().__init__(policy, eligibility)
        assert policy.learned
        learned = policy.learned
        self._models = learned.models
        self._input_shares = learned.input_shares
        self._get_cost_weight = learned.get_cost_weight
        self._steepness = policy.steepness
        self._predictor = Predictor(learned)
        head_by_model = {model: head for head, model in enumerate(learned.models)}
        heads_in_tier_order = (
            head_by_model[model] for tier in policy.tiers for model in tier.models if model in head_by_model
        )
        pair = select_compared_pair(heads_in_tier_order, self._predictor.intercepts.item)
        self._weak_head, self._strong_head = pair or (0, 0)
        self._attributor = _GainAttributor(
            self._predictor, learned.inputs.names, self._weak_head, self._strong_head
        )
        self._get_candidates = lru_cache(maxsize=256)(self._find_candidates)

    def propose_route(
        self, features: RequestFeatures, requirements: RequestRequirements, eligible: EligibleRoutes
    ) -> Choice:
        rule_choice, rank = self.score_request(features)
        if rule_choice.source == "gate":
            return assign_route(rule_choice, rank, requirements, eligible, self._eligibility)
        arms, candidates = self._get_candidates(eligible.apply_floor(rule_choice.min_rank))
        if not candidates:
            rule_choice.arms = arms
            rule_choice.reason += " by the rules, since no learned model is eligible"
            return assign_route(rule_choice, rank, requirements, eligible, self._eligibility)
        prediction = self._predictor.predict_heads(features, rule_choice.score)
        scaled_qualities = [
            0 if quality < 0 else SCORE_SCALE if quality > 1 else int(quality * SCORE_SCALE)
            for quality in prediction.heads[: len(self._models)]
        ]
        qualities = {model: scaled_qualities[head] / SCORE_SCALE for head, model in enumerate(self._models)}
        route, margin = self._find_best_route(candidates, qualities, prediction, features, requirements)
        reason = f"{route.model} is the best value, at a predicted quality of {qualities[route.model]:.2f}"
        if features.numeric["turns_back"]:
            reason += FOLLOW_UP_CLAUSE
        confidence = int(SCORE_SCALE / (1 + math.exp(-self._steepness * margin))) / SCORE_SCALE
        gain = scaled_qualities[self._strong_head] - scaled_qualities[self._weak_head]
        signals = self._attributor.attribute_gain(prediction, gain)
        score = gain / SCORE_SCALE
        return _LearnedChoice(
            route,
            "learned",
            reason,
            confidence,
            score,
            signals,
            rule_choice.category,
            arms,
            min_rank=rule_choice.min_rank,
            predictions=qualities,
        )

    def annotate_decision(
        self, decision: Decision, features: RequestFeatures, choice: Choice, served: Route | None
    ) -> None:
        decision["predictions"] = choice.predictions if isinstance(choice, _LearnedChoice) else None

    def _find_best_route(
        self,
        candidates: list[_Candidate],
        qualities: dict[str, float],
        prediction: Prediction,
        features: RequestFeatures,
        requirements: RequestRequirements,
    ) -> tuple[Route, float]:
        """Return the first route with the highest utility, and its margin over the second highest."""
        input_shares = self._input_shares
        cost_weight = self._get_cost_weight(features.tenant, features.workload)
        usage = requirements.turn_usage
        input_usage = get_input_usage(usage) if input_shares else usage
        max_tokens = features.constraints.get("max_tokens", math.inf)
        best_route = candidates[0][1]
        best_utility = -math.inf
        second_utility = -math.inf
        for head, route in candidates:
            if input_shares:
                log_tokens = min(prediction.heads[len(input_shares) + head], MAX_LOG_OUTPUT_TOKENS)
                output_tokens = min(math.exp(log_tokens), max_tokens)
                cost_usd = input_shares[head] * route.compute_cost(input_usage)
                cost_usd += output_tokens * get_output_price(route, usage, requirements.answer_count)
            else:
                cost_usd = route.compute_cost(usage)
            utility = compute_utility(qualities[route.model], cost_usd, cost_weight)
            if utility > best_utility:
                second_utility = best_utility
                best_utility = utility
                best_route = route
            elif utility > second_utility:
                second_utility = utility
        return best_route, best_utility - second_utility

    def _find_candidates(self, eligible: EligibleRoutes) -> tuple[list[Route], list[_Candidate]]:
        """Return the exploration arms (each eligible model's lowest route), and those that have a head."""
        arms = list_model_arms(eligible)
        candidates = [(head, arms[model]) for head, model in enumerate(self._models) if model in arms]
        return list(arms.values()), candidates


class _GainAttributor:
    """Decomposes the predicted gain of `strong_head` over `weak_head` into signals.

    Amounts are fixed-point integers, so that the signals sum exactly to the gain.
    """

    def __init__(
        self, predictor: Predictor, input_names: tuple[str, ...], weak_head: int, strong_head: int
    ) -> None:
        self._input_names = input_names
        self._weak_head = weak_head
        self._strong_head = strong_head
        weights = predictor.input_weights
        intercepts = predictor.intercepts
        self._weight_differences = (weights[:, strong_head] - weights[:, weak_head]) * SCORE_SCALE
        self._baseline_gain = round(float(intercepts[strong_head] - intercepts[weak_head]) * SCORE_SCALE)

    def attribute_gain(self, prediction: Prediction, gain: int) -> list[Signal]:
        """Return signals for the baseline, the text, the three largest inputs, and the residual."""
        signals: list[Signal] = [
            {"name": "usual_gain", "contribution": self._baseline_gain / SCORE_SCALE, "raw_value": 1}
        ]
        residual = gain - self._baseline_gain
        if (by_head := prediction.text_contribution) is not None:
            amount = int((by_head.item(self._strong_head) - by_head.item(self._weak_head)) * SCORE_SCALE)
            signals.append({"name": "wording", "contribution": amount / SCORE_SCALE, "raw_value": 1})
            residual -= amount
        amounts = prediction.standardized_inputs * self._weight_differences
        for index in np.abs(amounts).argsort()[: -_ATTRIBUTED_INPUT_COUNT - 1 : -1].tolist():
            if amount := int(amounts.item(index)):
                name = self._input_names[index]
                raw_value = int(prediction.inputs[index] * 100 + 0.5) / 100
                signals.append({"name": name, "contribution": amount / SCORE_SCALE, "raw_value": raw_value})
                residual -= amount
        signals.append({"name": "all_else", "contribution": residual / SCORE_SCALE, "raw_value": 1})
        return signals
