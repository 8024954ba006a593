"""The estimator: Bayesian linear regression of quality or cost, with clustered errors.

Repeats of a prompt on one arm are averaged into a cell. The cells of one prompt share a random effect,
so paired outcomes cancel the prompt's own difficulty. The prior's scales are estimated from the data.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import cholesky, lapack
from scipy.sparse import csr_array, diags_array
from scipy.special import expit, logit

from analytics.estimators.arrays import FloatArray, IntArray
from analytics.estimators.clusters import Clusters, Correlations, Observations, factorize_keys
from analytics.estimators.design import Design

DRAW_COUNT = 1000

_PRIOR_VARIANCE = 0.25  # the maximum for a value in [0, 1]
_PRIOR_VARIANCE_COUNT = 4  # without it, a few equal ratings would give a zero-width interval
# A lucky run of good ratings also has a low variance, so a thin arm's is raised toward that of all arms.
_POOLED_VARIANCE_COUNT = 30
_PRIOR_SCALE_COUNT = 3  # keeps an estimated prior scale from collapsing to 0
_SCALE_ITERATIONS = 4
_MIN_CELL_VARIANCE = 1e-3


@dataclass(frozen=True)
class Posterior:
    """The value of an arm on a request is `offsets + multipliers * (design @ coefficients)`."""

    design: Design
    offsets: FloatArray  # by request and arm
    multipliers: FloatArray  # by request and arm
    coefficient_means: FloatArray  # given that the speculative terms exist
    coefficient_draws: FloatArray  # shape (coefficients, DRAW_COUNT)

    @classmethod
    def from_constants(cls, design: Design, values: FloatArray) -> Self:
        """Return a posterior without uncertainty."""
        draws = np.zeros((design.loadings.shape[0], DRAW_COUNT))
        return cls(design, values, values, draws[:, 0], draws)

    @cached_property
    def means(self) -> FloatArray:
        """The posterior mean by request and arm."""
        return self.offsets + self.multipliers * self.design.predict_values(self.coefficient_means)

    def sum_features(self, requests: IntArray, arms: IntArray, weights: FloatArray) -> FloatArray:
        """Return a weighted sum of values as a vector for `sample_sums`. Such vectors can be added."""
        features = self.design.sum_rows(requests, arms, weights * self.multipliers[requests, arms])
        return np.append(features, weights @ self.offsets[requests, arms])

    def sample_sums(self, feature_sums: FloatArray) -> FloatArray:
        """Return the posterior draws of each of `feature_sums`, along a new last axis."""
        sums: FloatArray = feature_sums[..., :-1] @ self.coefficient_draws + feature_sums[..., -1:]
        return sums

    def sample_values(self, requests: IntArray, draw_count: int) -> FloatArray:
        """Return draws of shape (requests, arms, draw_count)."""
        draws = np.ascontiguousarray(self.coefficient_draws[:, :draw_count])
        arm_values = [
            self.design.select_rows(requests, np.full(len(requests), arm)) @ draws
            for arm in range(self.design.arm_count)
        ]
        values = np.stack(arm_values, axis=1)
        scaled: FloatArray = self.offsets[requests, :, None] + self.multipliers[requests, :, None] * values
        return scaled


class Regression:
    """The regression of `observations` on `design`. The noise variance is proportional to the multiplier."""

    def __init__(
        self, design: Design, observations: Observations, offsets: FloatArray, multipliers: FloatArray
    ) -> None:
        self._design = design
        self._offsets = offsets
        self._multipliers = multipliers
        indices = (observations.requests, observations.arms)
        self._arms = observations.arms
        self._strata = factorize_keys(design.strata[observations.requests], observations.arms)
        self._features = design.select_rows(*indices)
        self._targets = (observations.values - offsets[indices]) / multipliers[indices]
        self._precisions = multipliers[indices] / self._average_by_arm(multipliers[indices])
        self._clusters = Clusters(observations)
        self._cells = _Cells(observations, self._clusters)

        # A first fit gives the residuals that the noise model is estimated from.
        stddevs = np.full(len(observations), _PRIOR_VARIANCE**0.5)
        prior = (design.prior_means[design.scale_indices], design.prior_scales[design.scale_indices])
        latents = _solve_latents(*self._build_equations(stddevs, Correlations()), *prior).means
        self.residuals = self._targets - self._features @ (design.loadings @ latents)
        squares = self._precisions * self.residuals**2
        variances = np.maximum(
            self._average_by_arm(squares, _PRIOR_VARIANCE_COUNT, _PRIOR_VARIANCE),
            self._average_by_arm(squares, _POOLED_VARIANCE_COUNT, squares.mean()),
        )
        self.stddevs = np.sqrt(variances / self._precisions)
        self._correlations = self._clusters.estimate_correlations(self.residuals / self.stddevs)

    @property
    def session_weights(self) -> FloatArray:
        """Each observation's share of an independent one."""
        return 1 / self._clusters.compute_design_effects(self._correlations.session)

    def fit_posterior(self, rng: np.random.Generator, null_probability: float = 0) -> Posterior:
        """Estimate the prior's scales by MacKay's fixed-point iteration, and sample the posterior.

        With the prior probability `null_probability`, the design's speculative terms are all 0. The draws
        average over both hypotheses, so a search cannot claim a gain from patterns that may be noise.
        """
        design = self._design
        indices = design.scale_indices
        equations = self._build_equations(self.stddevs, self._correlations)
        prior_means = design.prior_means[indices]
        scales = design.prior_scales[indices]
        fit = _solve_latents(*equations, prior_means, scales)
        for _ in range(_SCALE_ITERATIONS):
            degrees_of_freedom = np.bincount(indices, 1 - (fit.root**2).sum(axis=1) / scales**2)
            squares = np.bincount(indices, (fit.means - prior_means) ** 2)
            variances = (squares + _PRIOR_SCALE_COUNT * design.prior_scales**2) / (
                degrees_of_freedom + _PRIOR_SCALE_COUNT
            )
            scales = np.sqrt(variances)[indices]
            fit = _solve_latents(*equations, prior_means, scales)
        draws = fit.sample_latents(rng, DRAW_COUNT)
        if null_probability:
            is_zero = design.speculative_mask[indices]
            null_fit = _solve_latents(*equations, prior_means * ~is_zero, np.where(is_zero, 1e-9, scales))
            log_odds = logit(null_probability) + null_fit.log_evidence - fit.log_evidence
            null_count = 2 * round(DRAW_COUNT / 2 * expit(log_odds))
            draws[:, DRAW_COUNT - null_count :] = null_fit.sample_latents(rng, null_count)
        means = design.loadings @ fit.means
        return Posterior(design, self._offsets, self._multipliers, means, design.loadings @ draws)

    def _average_by_arm(
        self, values: FloatArray, prior_count: float = 0, prior_mean: float = 0
    ) -> FloatArray:
        """Return, for each observation, its arm's mean of `values`, shrunk toward `prior_mean`."""
        sums = np.bincount(self._arms, values)[self._arms] + prior_count * prior_mean
        return sums / (np.bincount(self._arms)[self._arms] + prior_count)

    def _build_equations(
        self, stddevs: FloatArray, correlations: Correlations
    ) -> tuple[FloatArray, FloatArray]:
        """Return the generalized least squares normal equations of the latent variables."""
        cells = self._cells
        # With each session's own design effect, long sessions would count for less than their requests,
        # and they differ from short ones in quality and cost. The mean gives the same weight to each request.
        effects = self._clusters.compute_design_effects(correlations.session)
        mean_effects = (np.bincount(self._strata, effects) / np.bincount(self._strata))[self._strata]
        scales = (
            np.sqrt(np.where(cells.shared_mask, self._clusters.session_sizes, 1) / mean_effects) / stddevs
        )
        standardize = diags_array(cells.averaging @ scales) @ cells.averaging
        features = standardize @ self._features
        targets = standardize @ self._targets
        precisions = 1 / cells.compute_variances(correlations)
        weighted_features = diags_array(precisions) @ features
        # The Woodbury identity removes each prompt's random effect.
        prompt_features = cells.summing @ weighted_features
        shrinkage = correlations.paired / (1 + correlations.paired * (cells.summing @ precisions))
        shrunk_features = diags_array(shrinkage) @ prompt_features
        gram = (features.T @ weighted_features - prompt_features.T @ shrunk_features).toarray()
        moments = weighted_features.T @ targets - shrunk_features.T @ (cells.summing @ (precisions * targets))
        loadings = self._design.loadings
        return loadings.T @ (loadings.T @ gram).T, loadings.T @ moments


class _Cells:
    """A cell is the repeats of a request on one arm, or all turns of a session that has one rating."""

    def __init__(self, observations: Observations, clusters: Clusters) -> None:
        self.shared_mask = observations.shared_mask
        request_cells = factorize_keys(clusters.prompt_arms, observations.requests)
        session_cells = -1 - factorize_keys(observations.sessions)
        keys = np.where(self.shared_mask, session_cells, request_cells)
        _, first_rows, cells, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        self.averaging = csr_array((1 / counts[cells], (cells, np.arange(len(cells)))))
        is_session = self.shared_mask[first_rows]
        self._repeat_counts = np.where(is_session, 1, counts)
        # Requests with one prompt, such as those of several tenants, are separate but correlated cells.
        prompt_arms = factorize_keys(np.where(is_session, keys[first_rows], clusters.prompt_arms[first_rows]))
        self._sibling_counts = np.bincount(prompt_arms)[prompt_arms]
        prompts = factorize_keys(observations.prompts[first_rows])
        prompts = factorize_keys(np.where(is_session, keys[first_rows], prompts))
        self.summing = csr_array((np.ones(len(prompts)), (prompts, np.arange(len(prompts)))))

    def compute_variances(self, correlations: Correlations) -> FloatArray:
        """Return each cell's standardized variance, apart from its prompt's random effect."""
        persistent = (correlations.repeated - correlations.paired) * self._sibling_counts
        return np.maximum(persistent + (1 - correlations.repeated) / self._repeat_counts, _MIN_CELL_VARIANCE)


@dataclass(frozen=True)
class _LatentFit:
    means: FloatArray
    root: FloatArray  # the covariance is `root @ root.T`
    log_evidence: float  # up to a constant that depends only on the observations

    def sample_latents(self, rng: np.random.Generator, count: int) -> FloatArray:
        """Return an even `count` of draws, in adjacent antithetic pairs, so that their mean is exact."""
        noise = self.root @ rng.standard_normal((len(self.means), count // 2))
        draws: FloatArray = self.means[:, None] + np.stack([noise, -noise], axis=2).reshape(
            len(self.means), count
        )
        return draws


def _solve_latents(
    gram: FloatArray, moments: FloatArray, prior_means: FloatArray, scales: FloatArray
) -> _LatentFit:
    precision = gram * scales * scales[:, None] + np.eye(len(scales))
    inverse_factor, _ = lapack.dtrtri(cholesky(precision, check_finite=False))
    root = scales[:, None] * inverse_factor
    prior_moments = gram @ prior_means
    scores = (moments - prior_moments) @ root
    log_evidence = prior_means @ (moments - prior_moments / 2) + scores @ scores / 2
    log_evidence += np.log(inverse_factor.diagonal()).sum()
    return _LatentFit(prior_means + root @ scores, root, float(log_evidence))
