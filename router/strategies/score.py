"""The score strategy: sums the policy's signals and proposes the tier whose range contains the sum."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from router.eligibility import EligibilityFilter, EligibleRoutes, RequestRequirements
from router.events.decision import Decision, Signal
from router.features.extractor import RequestFeatures
from router.features.prefixes import compile_prefix_pattern
from router.policy.rules import SignalRule
from router.policy.schema import Policy
from router.policy.segments import SegmentTable
from router.routes import Route
from router.selection import Choice, assign_route

# Contributions are fixed-point integers (millionths), so that sums are exact: 0.4 + 0.3 + 0.2 - 0.3 == 0.6.
SCORE_SCALE = 1_000_000
FOLLOW_UP_CLAUSE = ", from the earlier turn that this one continues"

# The tier rank that each mode prefix forces. -1 is the top tier.
_RANK_BY_PREFIX = {
    **dict.fromkeys(("simple", "basic", "cheap"), 0),
    **dict.fromkeys(("medium", "balanced"), 1),
    **dict.fromkeys(("complex", "advanced"), 2),
    **dict.fromkeys(("max", "reasoning", "think", "deep"), -1),
}
_MAX_CACHED_VALUES = 1024

# (fixed-point contribution, signal, its bit, the bits of the signals that suppress it, category)
type FiredSignal = tuple[int, Signal, int, int, str | None]
type Boundaries = tuple[float, ...] | None  # None selects those of the policy's top level


class ScoreStrategy:
    def __init__(self, policy: Policy, eligibility: EligibilityFilter) -> None:
        self.prefix_pattern = compile_prefix_pattern(_RANK_BY_PREFIX)
        self._policy = policy
        self._eligibility = eligibility
        self._tier_names = policy.tier_names
        self._evaluator = _SignalEvaluator(policy)
        rules = policy.signals.items()
        self._gates = {name for name, rule in rules if rule.gate}
        self._floors = {
            name: (rule.floor.at, self._tier_names.index(rule.floor.tier))
            for name, rule in rules
            if rule.floor
        }
        segments = SegmentTable(policy, "boundaries")
        self._boundaries = segments if segments.has_overrides else None
        self._classify_total = lru_cache(maxsize=4096)(self._classify_total_uncached)

    def score_request(self, features: RequestFeatures) -> tuple[Choice, int]:
        """Return a choice that has no route yet, and the rank of its target tier."""
        total, signals, category, has_override = self._evaluator.evaluate_signals(
            features.numeric, features.matches
        )
        if self._boundaries:
            boundaries = self._boundaries.get_value(features.tenant, features.workload)
            score, rank, confidence, reason = self._classify_total(total, boundaries)
        else:
            boundaries = None
            score, rank, confidence, reason = self._classify_total(total)
        choice = Choice(None, "score", reason, confidence, score, signals, category)
        return self._apply_gates_and_floors(choice, rank, boundaries) if has_override else (choice, rank)

    def estimate_difficulty(self, features: RequestFeatures) -> float:
        return self._evaluator.evaluate_signals(features.numeric, features.matches)[0]

    def find_min_rank(self, features: RequestFeatures) -> int:
        return self.score_request(features)[0].min_rank if self._floors else 0

    def force_route(
        self, features: RequestFeatures, requirements: RequestRequirements, eligible: EligibleRoutes
    ) -> Choice:
        if pin := features.constraints.get("pin"):
            rank = self._tier_names.index(pin)
            choice = Choice(None, "pin", f"Pinned to {pin}")
        else:
            prefix = features.constraints["prefix"]
            top_rank = len(self._tier_names) - 1
            rank = _RANK_BY_PREFIX[prefix]
            if not 0 <= rank <= top_rank:
                rank = top_rank
            choice = Choice(None, "prefix", f"The prefix `{prefix}` selects {self._tier_names[rank]}")
        choice.min_rank = self.find_min_rank(features)
        return assign_route(choice, rank, requirements, eligible, self._eligibility)

    def propose_route(
        self, features: RequestFeatures, requirements: RequestRequirements, eligible: EligibleRoutes
    ) -> Choice:
        choice, rank = self.score_request(features)
        if choice.source != "gate":
            choice.arms = (
                eligible.apply_floor(choice.min_rank) if choice.min_rank else eligible
            ).primary_routes
        if features.numeric["turns_back"]:
            choice.reason += FOLLOW_UP_CLAUSE
        return assign_route(choice, rank, requirements, eligible, self._eligibility)

    def annotate_decision(
        self, decision: Decision, features: RequestFeatures, choice: Choice, served: Route | None
    ) -> None:
        """Do nothing: the score strategy has no additional decision fields."""

    def _classify_total_uncached(
        self, total: int, boundaries: Boundaries = None
    ) -> tuple[float, int, float, str]:
        """Return (score, tier rank, confidence, reason) for the fixed-point sum `total`."""
        policy = self._policy
        boundaries = boundaries or policy.boundaries
        score = min(max(total / SCORE_SCALE, policy.score_range[0]), policy.score_range[1])
        rank = bisect_right(boundaries, score)
        distance = min((abs(score - boundary) for boundary in boundaries), default=math.inf)
        confidence = round(1 / (1 + math.exp(-policy.steepness * distance)), 6)
        return score, rank, confidence, f"The score {score:g} is {self._tier_names[rank]}"

    def _apply_gates_and_floors(
        self, choice: Choice, rank: int, boundaries: Boundaries
    ) -> tuple[Choice, int]:
        min_rank = 0
        floor_name = ""
        gate = None
        for signal in choice.signals:
            name = signal["name"]
            if gate is None and name in self._gates:
                gate = signal
            if name in self._floors:
                min_raw_value, floor_rank = self._floors[name]
                if signal["raw_value"] >= min_raw_value and floor_rank > min_rank:
                    min_rank = floor_rank
                    floor_name = name
        if gate:
            score, rank, _, _ = self._classify_total(round(gate["contribution"] * SCORE_SCALE), boundaries)
            rank = max(rank, min_rank)
            reason = f"The gate {gate['name']} sends this to {self._tier_names[rank]}"
            choice = Choice(None, "gate", reason, 1.0, score, [gate], choice.category)
        elif min_rank > rank:
            rank = min_rank
            choice.source = "floor"
            choice.reason += f", upgraded to {self._tier_names[rank]} by the floor of {floor_name}"
        choice.min_rank = min_rank
        return choice, rank


class _SignalCache(dict[float, tuple[FiredSignal, ...]]):
    """Maps a raw value to the signals that it fires, among `rules`, which all have the same input."""

    def __init__(
        self, rules: Mapping[str, SignalRule], bits: Mapping[str, int], gate_contribution: int
    ) -> None:
        self._rules = rules
        self._bits = bits
        self._gate_contribution = gate_contribution

    def __missing__(self, raw_value: float) -> tuple[FiredSignal, ...]:
        if len(self) >= _MAX_CACHED_VALUES:
            self.clear()
        fired: list[FiredSignal] = []
        for name, rule in self._rules.items():
            level = _compute_level(rule, raw_value)
            if rule.gate:
                contribution = self._gate_contribution
                is_fired = level != 0
            else:
                contribution = round(level * (rule.weight or 0) * SCORE_SCALE)
                is_fired = contribution != 0 or (rule.floor is not None and raw_value >= rule.floor.at)
            if is_fired:
                signal: Signal = {
                    "name": name,
                    "contribution": contribution / SCORE_SCALE,
                    "raw_value": raw_value,
                }
                suppressor_bits = sum(self._bits[suppressor] for suppressor in set(rule.unless))
                fired.append((contribution, signal, self._bits[name], suppressor_bits, rule.category))
        result = tuple(fired)
        self[raw_value] = result
        return result


class _SignalEvaluator:
    """Evaluates a policy's signals, grouped by input: a feature, a word list, or the sum of both."""

    def __init__(self, policy: Policy) -> None:
        max_score = round(policy.score_range[1] * SCORE_SCALE)
        bits = {name: 1 << index for index, name in enumerate(policy.signals)}
        rules_by_feature: dict[str, dict[str, SignalRule]] = {}
        self._word_list_caches: dict[str, _SignalCache] = {}
        self._combined_caches: list[tuple[str, str, _SignalCache]] = []
        for name, rule in policy.signals.items():
            if rule.feature is None:
                self._word_list_caches[name] = _SignalCache({name: rule}, bits, max_score)
            elif rule.has_word_list:
                self._combined_caches.append(
                    (name, rule.feature, _SignalCache({name: rule}, bits, max_score))
                )
            else:
                rules_by_feature.setdefault(rule.feature, {})[name] = rule
        self._feature_caches = [
            (feature, _SignalCache(rules, bits, max_score)) for feature, rules in rules_by_feature.items()
        ]
        self._override_bits = sum(
            bits[name] for name, rule in policy.signals.items() if rule.gate or rule.floor
        )
        self._default_category = "other" if any(rule.category for rule in policy.signals.values()) else None

    def evaluate_signals(
        self, numeric: Mapping[str, Any], matches: Mapping[str, int]
    ) -> tuple[int, list[Signal], str | None, bool]:
        """Evaluate the signals that fire and are not suppressed by their `unless` list.

        Returns their fixed-point sum, the signals, the category, and whether a gate or floor may apply.
        """
        fired: list[FiredSignal] = []
        for feature, cache in self._feature_caches:
            fired += cache[numeric[feature]]
        for name, feature, cache in self._combined_caches:
            fired += cache[numeric[feature] + matches.get(name, 0)]
        for name in matches:
            if name in self._word_list_caches:
                fired += self._word_list_caches[name][matches[name]]
        fired_bits = 0
        for entry in fired:
            fired_bits |= entry[2]
        total = 0
        signals = []
        strongest_category = self._default_category
        max_magnitude = 0
        for contribution, signal, _, suppressor_bits, category in fired:
            if suppressor_bits and suppressor_bits & fired_bits:
                continue
            total += contribution
            signals.append(signal.copy())  # `signal` belongs to a cache
            if category and abs(contribution) > max_magnitude:
                strongest_category = category
                max_magnitude = abs(contribution)
        return total, signals, strongest_category, fired_bits & self._override_bits != 0


def _compute_level(rule: SignalRule, raw_value: float) -> float:
    """Evaluate `rule.steps` at `raw_value`, with linear interpolation if `rule.smooth` is set."""
    next_index = bisect_right(rule.steps, raw_value, key=lambda step: step[0])
    if next_index == 0:
        return 0.0
    start, level = rule.steps[next_index - 1]
    if not rule.smooth or next_index == len(rule.steps):
        return level
    end, next_level = rule.steps[next_index]
    return level + (next_level - level) * (raw_value - start) / (end - start)
