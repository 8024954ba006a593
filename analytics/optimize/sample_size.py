"""How many more ratings would let the acceptance test pass, and how fast they are worth collecting."""

import math

import numpy as np

from analytics.estimators.arrays import FloatArray
from analytics.estimators.intervals import compute_critical_value
from analytics.optimize.acceptance import CONFIDENCE, LARGE_MISS_RISK, MAX_MISS, Goal
from analytics.optimize.baselines import Baselines
from analytics.optimize.estimates import Estimates
from analytics.optimize.evaluator import Draws, Routing
from analytics.optimize.requirements import MIN_ARM_RATINGS, count_ratings

# The probability with which any one competing model may still put the policy under its target.
_MAX_COMPETITOR_RISK = 0.025
_MAX_GROWTH = 100  # bounds the estimate where the margin is nearly 0
_FULL_RATE_RATING_COUNT = 1500  # of the models other than the most rated one
# The cost gap between the cheapest candidate that meets the goal and the cheapest that might, as a fraction
# of the best model's cost.
_FULL_RATE_COST_GAP = 0.3
_FULL_RATE_QUALITY_WIDTH = 0.05  # under --max-cost: of the best candidate's 80% interval
_MIN_SAMPLING_SCALE = 0.1  # still enough to notice a change in a model


def estimate_ratings_needed(
    estimates: Estimates, baselines: Baselines, goal: Goal, target: Routing, current: Routing
) -> dict[str, int]:
    """Return the further ratings by model that would confirm `target`, if its estimate holds."""
    requests = estimates.examples.requests
    counts = count_ratings(estimates.examples).astype(float)
    evaluator = baselines.evaluator
    coefficients = target.compute_probabilities()
    needed = np.zeros(len(counts))
    if goal.objective.max_cost:
        coefficients -= current.compute_probabilities()
    else:
        best_choices = baselines.references[baselines.best_index].choices
        coefficients[np.arange(len(requests)), best_choices] -= goal.objective.quality_ratio
        quality = evaluator.evaluate_routing(target).quality
        for index, reference in enumerate(baselines.references):
            margins = quality - goal.objective.quality_ratio * baselines.draws.quality[index]
            arm = requests.canonical_arms[reference.arms[0]]
            if index != baselines.best_index and (margins < 0).mean() > _MAX_COMPETITOR_RISK:
                growth = _compute_growth(margins, _MAX_COMPETITOR_RISK) if margins.mean() > 0 else 4
                needed[arm] = growth * max(counts[arm], MIN_ARM_RATINGS)
    arm_terms = evaluator.evaluate_arm_terms(coefficients).quality
    terms = np.eye(len(counts))[:, requests.canonical_arms] @ arm_terms
    margins = terms.sum(axis=0)
    if margins.mean() > 0:
        growth = _compute_growth(margins, 1 - CONFIDENCE)
        if not goal.objective.max_cost:
            max_miss = MAX_MISS * goal.best_quality.mean()
            growth = max(growth, _compute_growth(margins + max_miss, LARGE_MISS_RISK))
        if growth > 1:
            needed = np.maximum(needed, growth * _allocate_ratings(terms, counts.clip(MIN_ARM_RATINGS)))
    by_model = np.bincount(requests.arm_models, (needed - counts).clip(0))
    return {
        model: _round_up(count) for model, count in zip(requests.models, by_model, strict=False) if count >= 1
    }


def compute_sampling_scale(
    estimates: Estimates, baselines: Baselines, goal: Goal, candidates: Draws
) -> float:
    """Return the fraction of the configured judge and shadow rates to use.

    It is 1 while a model is new. It then falls as the estimates converge, and also as comparisons
    accumulate, because each further one adds less information.
    """
    requests = estimates.examples.requests
    counts = np.bincount(requests.arm_models, count_ratings(estimates.examples))[: len(requests.models)]
    is_usable = requests.options.learned_explored_mask.any(axis=0)
    if (counts[requests.arm_models[is_usable]] < MIN_ARM_RATINGS).any():
        return 1
    decay = _FULL_RATE_RATING_COUNT / max(counts.sum() - counts.max(), 1)
    scale = min(_measure_uncertainty(baselines, goal, candidates), decay)
    return round(float(np.clip(scale, _MIN_SAMPLING_SCALE, 1)), 2)


def _measure_uncertainty(baselines: Baselines, goal: Goal, candidates: Draws) -> float:
    """Return what further ratings could gain, in units of the gain that justifies the full rate."""
    accepted_mask = goal.is_met(candidates)
    if not accepted_mask.any():
        return 1
    if goal.objective.max_cost:
        gaps = candidates.quality[goal.select_best(candidates)] - goal.best_quality
        return float(np.ptp(np.quantile(gaps, [1 - CONFIDENCE, CONFIDENCE]))) / _FULL_RATE_QUALITY_WIDTH
    costs = candidates.cost.mean(axis=1)
    plausible_mask = goal.compute_probability(candidates) >= 1 - CONFIDENCE
    gap = costs[accepted_mask].min() - costs[plausible_mask].min()
    return float(gap / max(baselines.draws.cost[baselines.best_index].mean(), 1e-15)) / _FULL_RATE_COST_GAP


def _allocate_ratings(terms: FloatArray, counts: FloatArray) -> FloatArray:
    """Return the Neyman allocation that gives the sum of the arms' `terms` the variance that it has now."""
    margins = terms.sum(axis=0)
    variances = (terms @ (margins - margins.mean())).clip(0)
    stddevs = np.sqrt(variances / variances.sum() * counts)
    allocation: FloatArray = stddevs * stddevs.sum()
    return allocation


def _compute_growth(margins: FloatArray, risk: float) -> float:
    """Return the factor by which a sample must grow until `margins` is negative with probability `risk`."""
    return min(float(compute_critical_value(risk) * margins.std() / margins.mean()) ** 2, _MAX_GROWTH)


def _round_up(count: float) -> int:
    """Round up to two significant digits, and to at least 10."""
    step = 10 ** max(int(math.log10(count)) - 1, 1)
    return int(math.ceil(count / step) * step)
