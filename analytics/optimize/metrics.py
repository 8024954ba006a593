"""Summarize posterior draws as the metrics of a result."""

from collections.abc import Iterator

import numpy as np

from analytics.datasets.examples import Examples
from analytics.estimators.arrays import FloatArray
from analytics.estimators.baselines import find_mixture_at_cost, find_mixture_at_quality
from analytics.optimize.acceptance import CONFIDENCE, Goal
from analytics.optimize.baselines import Baselines
from analytics.optimize.estimates import Estimates
from analytics.optimize.evaluator import Draws, Evaluator, Routing
from analytics.optimize.result import (
    BaselineMetrics,
    Confirmation,
    Interval,
    Metrics,
    MixMetrics,
    ModelMetrics,
    PolicyMetrics,
    TierMetrics,
    WorkloadMetrics,
)
from router.policy.schema import Policy

# Below this rate, the mean rating says little about the mean quality, unless answers are rated at random.
_MIN_RATING_RATE = 0.5
_MIN_MIX_SHARE = 1e-4


def has_representative_ratings(examples: Examples) -> bool:
    log = examples.log
    return log is None or log.is_rating_random or log.rating_rate >= _MIN_RATING_RATE


def compute_tier_shares(examples: Examples, policy: Policy, probabilities: FloatArray) -> dict[str, float]:
    """Return each tier's share of the traffic, given each arm's probability by request."""
    requests = examples.requests
    ranks = [route.rank for route in requests.routes]
    shares = np.bincount(ranks, requests.shares @ probabilities, len(policy.tiers))
    return dict(zip(policy.tier_names, shares.tolist(), strict=False))


class MetricsBuilder:
    def __init__(self, estimates: Estimates, baselines: Baselines, goal: Goal) -> None:
        self._estimates = estimates
        self._examples = estimates.examples
        self._requests = estimates.examples.requests
        self._baselines = baselines
        self._goal = goal
        self._evaluator = baselines.evaluator
        self.has_ratings = len(self._examples.ratings) > 0
        self.has_absolute_quality = self.has_ratings and has_representative_ratings(self._examples)
        self._best_reference = baselines.references[baselines.best_index]
        self.best_draws = baselines.draws[baselines.best_index]

    @property
    def best_model(self) -> str:
        """The model that serves most of the best baseline's requests."""
        arm_shares = np.bincount(self._best_reference.choices, self._requests.shares)
        return self._requests.routes[arm_shares.argmax()].model

    def evaluate_greedy(self, routing: Routing) -> Draws:
        return self._evaluator.evaluate_routing(routing, with_exploration=False)

    def summarize_draws(self, draws: Draws, best: Draws | None = None, *, is_signed: bool = False) -> Metrics:
        """Summarize `draws` relative to `best`. `is_signed` is for a difference, which can be negative."""
        lowest = -np.inf if is_signed else 0
        qualities = draws.quality.clip(lowest, 1)
        ratios = qualities / (best or self.best_draws).quality.clip(1e-9, 1)
        costs = draws.cost.clip(lowest)
        return Metrics(
            quality=qualities.mean() if self.has_absolute_quality else None,
            quality_interval=_compute_interval(qualities) if self.has_absolute_quality else None,
            relative_quality=float(np.median(ratios)) if self.has_ratings else None,
            relative_quality_interval=_compute_interval(ratios) if self.has_ratings else None,
            cost_per_request=costs.mean(),
            cost_interval=_compute_interval(costs),
        )

    def summarize_policy(self, policy: Policy, routing: Routing) -> PolicyMetrics:
        draws = self._evaluator.evaluate_routing(routing)
        one_hot = np.eye(len(self._requests.routes))[routing.choices]
        return PolicyMetrics(
            **dict(self.summarize_draws(draws)),
            policy=policy.version,
            boundaries=list(policy.boundaries),
            shares=compute_tier_shares(self._examples, policy, routing.compute_probabilities()),
            shares_before_exploration=compute_tier_shares(self._examples, policy, one_hot),
            exploration_weights=policy.exploration_weights,
            goal_probability=None
            if self._goal.objective.share
            else float(self._goal.compute_probability(draws)),
        )

    def summarize_baselines(self, proposed: Routing) -> BaselineMetrics:
        baselines = self._baselines
        mixture = self._mix_at_cost(self._evaluator.evaluate_routing(proposed))
        tier = self._requests.routes[self._best_reference.arms[0]].tier or ""
        return BaselineMetrics(
            best_single_tier=TierMetrics(**dict(self.summarize_draws(self.best_draws)), tier=tier),
            always_cheapest=self.summarize_draws(baselines.draws[0]),
            always_top=self.summarize_draws(baselines.draws[-1]),
            random_mix=self.summarize_draws(mixture) if mixture else None,
        )

    def summarize_equal_quality_mix(self, proposed: Routing) -> Metrics | None:
        quality = self.evaluate_greedy(proposed).quality.mean() - 1e-9
        mixture = self._mix_models(
            find_mixture_at_quality(self._baselines.costs, self._baselines.qualities, quality)
        )
        return self.summarize_draws(mixture) if mixture else None

    def compare_policies(self, current: Routing, proposed: Routing) -> Confirmation:
        draws = self._evaluator.evaluate_routing(proposed)
        changes = draws.quality - self._evaluator.evaluate_routing(current).quality
        mixture = self._mix_at_cost(draws)
        return Confirmation(
            searched_ratings=len(self._examples.ratings),
            confirming_ratings=len(self._examples.ratings),
            error_rate=round(1 - CONFIDENCE, 6),
            quality_change=changes.mean(),
            quality_change_interval=_compute_interval(changes),
            raises_quality=_compute_interval(changes)[0] > 1e-9,
            beats_random_mix=bool(mixture and _compute_interval(draws.quality - mixture.quality)[0] > 1e-9),
        )

    def iter_models(self, proposed: Routing) -> Iterator[ModelMetrics]:
        requests = self._requests
        model_count = len(requests.models)
        counts = np.bincount(requests.arm_models[self._examples.ratings.arms], minlength=model_count)
        shares = np.bincount(requests.arm_models[proposed.choices], requests.shares, model_count)
        indices: dict[str, int] = {}
        for index, reference in enumerate(self._baselines.references):
            indices.setdefault(requests.routes[reference.arms[0]].model, index)
        for model, count, share in zip(requests.models, counts, shares, strict=False):
            alone = self.summarize_draws(self._baselines.draws[indices[model]]) if model in indices else None
            yield ModelMetrics(model=model, ratings=count, share=share, alone=alone)

    def iter_workloads(self, current: Routing, proposed: Routing) -> Iterator[WorkloadMetrics]:
        workloads = self._estimates.segments.workloads
        counts = np.bincount(workloads.indices[self._examples.ratings.requests], minlength=workloads.count)
        probabilities = [routing.compute_probabilities() for routing in (current, proposed)]
        for group, name in [*enumerate(workloads.names, 1), (0, None)] if workloads.names else []:
            row_mask = workloads.indices == group
            if not self._requests.shares @ row_mask:
                continue
            evaluator = Evaluator(self._estimates, row_mask)
            best = evaluator.evaluate_choices([self._best_reference.choices[evaluator.rows]])[0]
            before, after = (
                MixMetrics(
                    **dict(self.summarize_draws(evaluator.evaluate_routing(routing), best)),
                    mix=self._compute_mix(evaluator.weights @ arm_probabilities[evaluator.rows]),
                )
                for routing, arm_probabilities in zip((current, proposed), probabilities, strict=True)
            )
            yield WorkloadMetrics(
                workload=name,
                share=evaluator.traffic_share,
                ratings=counts[group],
                current=before,
                proposed=after,
            )

    def _compute_mix(self, arm_shares: FloatArray) -> dict[str, float]:
        mix: dict[str, float] = {}
        for route, share in zip(self._requests.routes, arm_shares.tolist(), strict=True):
            mix[route.model] = mix.get(route.model, 0) + share
        return {model: share for model, share in mix.items() if share >= _MIN_MIX_SHARE}

    def _mix_at_cost(self, draws: Draws) -> Draws | None:
        baselines = self._baselines
        max_cost = draws.cost.mean() * (1 + 1e-9)
        return self._mix_models(find_mixture_at_cost(baselines.costs, baselines.qualities, max_cost))

    def _mix_models(self, shares: FloatArray | None) -> Draws | None:
        draws = self._baselines.draws
        return None if shares is None else Draws(shares @ draws.quality, shares @ draws.cost)


def _compute_interval(draws: FloatArray) -> Interval:
    lower, upper = np.quantile(draws, [0.025, 0.975])
    return float(lower), float(upper)
