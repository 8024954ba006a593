"""The space of a learned policy's `cost_weight`, for fixed heads."""

from collections.abc import Mapping
from heapq import heappop, heappush

import numpy as np

from analytics.datasets.examples import NO_ARM
from analytics.estimators.arrays import FloatArray, IntArray
from analytics.optimize.learned.predictions import Predictions
from analytics.optimize.segments import (
    find_fixed_requests,
    list_overrides,
    map_segments,
    set_override,
    set_scoped_value,
)
from analytics.optimize.space import Reference
from analytics.optimize.thresholds.space import choose_by_boundaries
from analytics.scope import Scope
from router.policy.learned import MAX_COST_WEIGHT, Learned
from router.policy.loading import revise
from router.policy.schema import Policy

_KEY = "cost_weight"
_CANDIDATE_COUNT = 100
_SAMPLE_SIZE = 2000
_SIGNIFICANT_DIGITS = 6


def choose_by_predictions(policy: Policy, predictions: Predictions) -> IntArray:
    """Return the arm that the cost weights of the learned `policy` select for each request."""
    assert policy.learned
    requests = predictions.requests
    cost_weights, indices = map_segments(requests, policy.learned.get_cost_weight)
    rule_choices = choose_by_boundaries(policy, requests)
    return predictions.choose_arms(np.array(cost_weights)[indices], np.arange(len(requests)), rule_choices)


class CostWeightSpace:
    """`predictions` stand for `learned`, which is the table of `policy` or one that would replace it."""

    def __init__(
        self, predictions: Predictions, learned: Learned, policy: Policy, scope: Scope, current: IntArray
    ) -> None:
        requests = predictions.requests
        self._predictions = predictions
        self._learned = learned
        self._rule_choices = choose_by_boundaries(policy, requests)
        self.has_current_setting = learned is policy.learned
        self._scope = scope if self.has_current_setting else Scope()
        self._overriding_tenants = list_overrides(learned.tenants, _KEY)
        overriding_workloads = list_overrides(learned.workloads, _KEY)
        self.fixed_mask = find_fixed_requests(requests, scope, self._overriding_tenants, overriding_workloads)
        self.explored_mask = requests.options.learned_explored_mask
        self.references = [
            Reference(
                name, np.flatnonzero(requests.arm_models == model), np.where(arms == NO_ARM, current, arms)
            )
            for model, (name, arms) in enumerate(
                zip(requests.models, requests.options.arms_by_model.T, strict=True)
            )
        ]

    def list_settings(self, *, per_workload: bool) -> list[float]:
        """Return ascending cost weights, by repeatedly halving the interval that moves the most spend."""
        shares = self._predictions.requests.shares
        spend = shares * (self._predictions.costs.mean(axis=1) + 1e-12)
        rows = np.random.default_rng(0).choice(len(shares), _SAMPLE_SIZE, p=spend / spend.sum())
        mean_costs = self._predictions.costs.mean(axis=0)
        positive_costs = mean_costs[mean_costs > 0] if mean_costs.any() else np.ones(1)
        lowest = _round_weight(1e-3 / positive_costs.max())
        highest = _round_weight(1e2 / positive_costs.min())
        choices = {weight: self.choose_arms(weight, rows) for weight in (lowest, highest)}
        intervals = [(0, lowest, highest)]
        while intervals and len(choices) < _CANDIDATE_COUNT:
            _, lower, upper = heappop(intervals)
            if (middle := _round_weight((lower * upper) ** 0.5)) in choices:
                continue
            choices[middle] = self.choose_arms(middle, rows)
            for start, end in ((lower, middle), (middle, upper)):
                if moved_count := int((choices[start] != choices[end]).sum()):
                    heappush(intervals, (-moved_count, start, end))
        return sorted(choices)

    def match_shares(self, shares: FloatArray, current: IntArray) -> float:
        requests = self._predictions.requests
        ranks = np.array([route.rank for route in requests.routes])

        def compute_error(cost_weight: float) -> float:
            choices = np.where(
                self.fixed_mask, current, self.choose_arms(cost_weight, np.arange(len(requests)))
            )
            tier_shares = np.bincount(ranks[choices], requests.shares, len(shares))[: len(shares)]
            return float(np.abs(tier_shares - shares).sum())

        return min(self.list_settings(per_workload=False), key=compute_error)

    def choose_arms(self, setting: float, rows: IntArray) -> IntArray:
        return self._predictions.choose_arms(setting, rows, self._rule_choices)

    def build_policy(
        self, policy: Policy, setting: float | None, tenant_settings: Mapping[str, float]
    ) -> Policy:
        table = self._learned.model_dump(mode="json", exclude_defaults=True)
        if setting is not None:
            set_scoped_value(table, self._scope, self._overriding_tenants, _KEY, setting)
        for name, cost_weight in tenant_settings.items():
            set_override(table, "tenants", name, _KEY, cost_weight)
        return revise(policy, learned=table)


def _round_weight(cost_weight: float) -> float:
    return min(float(f"{cost_weight:.{_SIGNIFICANT_DIGITS}g}"), MAX_COST_WEIGHT)
