"""Fit the posteriors of each arm's quality and cost on each request."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from analytics.datasets.examples import Examples
from analytics.estimators.arrays import FloatArray
from analytics.estimators.clusters import factorize_keys
from analytics.estimators.design import Design, FeatureBlock
from analytics.estimators.posterior import Posterior, Regression
from analytics.optimize.segments import Segments

_SCORE_KNOT_COUNT = 24
_KNOT_COUNT = 8
_COMPONENT_COUNT = 12
# The prior mean of the fraction of a predicted difference between models that is real.
_PREDICTION_SLOPE = 0.6
# A candidate is built from each quality less this many standard deviations, so it avoids unknown arms.
_PESSIMISM = 1.0
# The prior probability that, within a workload and tenant, no feature predicts which model is better.
_NULL_PROBABILITY = 0.1
_MIN_COST_USD = 1e-12
# The ratio of a prompt's mean repeat count by request to that by prompt. Uniform draws give at most 1.25.
_MIN_REPEAT_SKEW = 1.5


@dataclass(frozen=True)
class Covariates:
    """Predictions by request and arm, which must not have been fitted on the same request's outcomes."""

    quality: FloatArray
    cost: FloatArray


@dataclass(frozen=True)
class Estimates:
    examples: Examples
    segments: Segments
    quality: Posterior
    cost: Posterior

    @cached_property
    def pessimistic_qualities(self) -> FloatArray:
        """Each posterior mean, less a penalty for the uncertainty of the arm's mean on the workload."""
        groups = self.segments.workloads.indices
        shares = self.examples.requests.shares + 1e-12
        stddevs = np.zeros((self.segments.workloads.count, self.quality.design.arm_count))
        for group in np.unique(groups):
            rows = np.flatnonzero(groups == group)
            weights = shares[rows] / shares[rows].sum()
            sums = [
                self.quality.sum_features(rows, np.full(len(rows), arm), weights)
                for arm in range(stddevs.shape[1])
            ]
            stddevs[group] = self.quality.sample_sums(np.array(sums)).std(axis=1)
        return self.quality.means - _PESSIMISM * (stddevs - stddevs.min(axis=1, keepdims=True))[groups]


def fit_estimates(examples: Examples, segments: Segments, covariates: Covariates | None = None) -> Estimates:
    """Fit both posteriors. Without `covariates`, the rules' score is the only measure of difficulty."""
    requests = examples.requests
    if covariates:
        base_costs = covariates.cost
        centered = covariates.quality - requests.shares @ covariates.quality
        difficulty = centered.mean(axis=1)
        log_counts = np.log1p(requests.counts, dtype=float)
        blocks = [
            FeatureBlock.from_curve(requests.scores, _KNOT_COUNT, 0.05, 0.02),
            FeatureBlock.from_components(log_counts, _COMPONENT_COUNT, 0.01, 0.006),
            # One slope would extrapolate a step in true quality to the noise on each side of the step.
            FeatureBlock.from_slopes(centered, _KNOT_COUNT - 1, 0.5, 0.3),
        ]
        predictions = [
            FeatureBlock.from_values(difficulty, 0.5, 0.2),
            FeatureBlock.from_values(centered - difficulty[:, None], 0.4, 0.15),
        ]
        blocks += [replace(block, shared_mean=_PREDICTION_SLOPE) for block in predictions]
    else:
        base_costs = requests.prices.estimated_costs
        blocks = [FeatureBlock.from_curve(requests.scores, _SCORE_KNOT_COUNT, 0.15, 0.05)]
    design = build_design(examples, segments, base_costs, blocks)
    rng = np.random.default_rng(0)
    if len(examples.ratings):
        quality = regress_quality(examples, design).fit_posterior(rng, _NULL_PROBABILITY)
    else:
        quality = Posterior.from_constants(design, np.zeros(examples.propensities.shape))
    # The predictions are of quality, so no slope is expected for them in the regression of cost.
    design.prior_means = np.zeros_like(design.prior_means)
    return Estimates(examples, segments, quality, _fit_costs(examples, design, base_costs, rng))


def build_design(
    examples: Examples, segments: Segments, costs: FloatArray, blocks: Sequence[FeatureBlock]
) -> Design:
    """Add the features that every fit has to `blocks`. Each pair of numbers is a block's prior scales.

    The logged propensity is a feature, so that a difference between the requests that an arm served and
    those that it did not is estimated from exploration, even if no other feature shows it.
    """
    requests = examples.requests
    shares = requests.shares
    log_costs = np.log(costs.mean(axis=1) + _MIN_COST_USD)
    cost_block = FeatureBlock.from_curve(log_costs, _KNOT_COUNT, 0.1, 0.03)
    blocks = [
        *(replace(block, is_speculative=True) for block in (*blocks, cost_block)),
        FeatureBlock.from_values(examples.propensities - shares @ examples.propensities, 0.02, 0.02),
    ]
    blocks += _build_repeat_blocks(examples)
    groupings = (
        (segments.workloads.indices, 0.1, 0.035),
        (segments.tenants.indices, 0.05, 0.035),
        (requests.frequent_prompts, 0.2, 0.15),
    )
    blocks += [
        FeatureBlock.from_groups(groups, shares, *scales) for groups, *scales in groupings if groups.any()
    ]
    # Forced requests have their own intercepts and no other feature, so they say nothing about the rest.
    forced_mask = requests.options.forced_mask
    blocks = [replace(block, values=block.values * ~forced_mask[:, None, None]) for block in blocks]
    blocks.append(FeatureBlock.from_values(1.0 * ~forced_mask, 0.5, 0.15))
    if forced_mask.any():
        blocks.append(FeatureBlock.from_values(1.0 * forced_mask, 0.5, 0.15))
    strata = factorize_keys(segments.workloads.indices, segments.tenants.indices, 1 * forced_mask)
    return Design(blocks, requests.canonical_arms, strata)


def _build_repeat_blocks(examples: Examples) -> list[FeatureBlock]:
    """Return a feature for the log repeat count of each prompt, if some are repeated more than others.

    Repeats are correlated, so the fit gives them little weight. Without this feature, its mean would be
    that of the distinct prompts, and not that of the traffic.
    """
    requests = examples.requests
    prompts = factorize_keys(requests.fingerprints)
    counts = np.bincount(prompts, examples.sampled_counts * ~requests.independent_mask)
    if (counts**2).sum() * np.count_nonzero(counts) <= _MIN_REPEAT_SKEW * counts.sum() ** 2:
        return []
    log_counts = np.log(counts.clip(1))[prompts]
    return [FeatureBlock.from_values(log_counts - requests.shares @ log_counts, 0.1, 0.05)]


def regress_quality(examples: Examples, design: Design) -> Regression:
    ratings = examples.ratings
    ones = np.ones(examples.propensities.shape)
    return Regression(design, ratings, ones * ratings.values.mean(), ones)


def _fit_costs(
    examples: Examples, design: Design, base_costs: FloatArray, rng: np.random.Generator
) -> Posterior:
    """Regress the ratio of each observed cost to `base_costs`, which are first scaled to the arm's bill."""
    costs = examples.costs
    arm_count = design.arm_count
    # The floor lets a model with a price of 0 have a cost, for example through its fallbacks.
    base_costs = base_costs + _MIN_COST_USD
    billed = np.bincount(costs.arms, costs.values, arm_count)
    expected = np.bincount(costs.arms, base_costs[costs.requests, costs.arms], arm_count)
    observed_mask = expected > 0
    ratios = billed / np.where(observed_mask, expected, 1)
    priced_mask = observed_mask & (base_costs.max(axis=0) > _MIN_COST_USD)
    ratios[~observed_mask] = np.median(ratios[priced_mask]) if priced_mask.any() else 1
    base_costs = np.maximum(base_costs * ratios[examples.requests.canonical_arms], _MIN_COST_USD)
    if not len(costs):
        return Posterior.from_constants(design, base_costs)
    return Regression(design, costs, base_costs, base_costs).fit_posterior(rng)
