"""Multi-task regression: fit one head per model, in stages that share data between the models.

Each stage fits the previous stage's residuals: first the difficulty that all models share, then the
quality gap between better and worse models, and last a term per model. A model with few outcomes
therefore starts from the other models' estimates. "Better" means a higher mean outcome, regardless of
price or tier.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from analytics.estimators.arrays import FloatArray
from analytics.optimize.learned.ridge import FOLD_COUNT, DesignMatrix, RidgeSolver

_INITIAL_PENALTIES = (1.0, 2.0, 6.0)  # by stage
_PENALTY_STEP_FACTOR = 3.0
_MAX_PENALTY_STEPS = 4
_MIN_IMPROVEMENT_STDERRS = 2
_MIN_RELATIVE_IMPROVEMENT = 1e-3


@dataclass(frozen=True)
class _StageFit:
    coefficients: FloatArray  # shape (design columns, models, fits)
    residuals: FloatArray  # shape (rows, models, fits)
    validation_losses: FloatArray  # by row, from the fit that held the row out


def fit_heads(
    design: DesignMatrix,
    targets: FloatArray,
    propensity: FloatArray,
    prior_slopes: FloatArray,
    advance: Callable[[float], None],
) -> FloatArray:
    """Return coefficients of shape (design columns, models, fits). `targets` is NaN where unobserved.

    Coefficients are shrunk toward a prior in which dense column j scales each model's deviation from the
    mean target by `prior_slopes[j]`. The amounts passed to `advance` sum to 1.
    """
    observed_mask = ~np.isnan(targets)
    targets = np.nan_to_num(targets)
    means = np.average(targets, axis=0, weights=observed_mask / propensity)
    # Full inverse propensity weights let a few explored requests dominate; their square root scored better.
    sample_weights = observed_mask / np.sqrt(propensity)
    sample_weights *= sample_weights.sum(axis=0) / (sample_weights**2).sum(axis=0)
    prior = np.outer(prior_slopes, means - means.mean())
    prior[-1] = means
    coefficients = np.pad(prior, ((0, design.sparse.shape[1]), (0, 0)))[:, :, None]
    residuals = np.repeat((targets - design.dense @ prior).astype(np.float32)[:, :, None], FOLD_COUNT, axis=2)
    stage_loadings = _build_stage_loadings(means)
    for index, (loadings, penalty) in enumerate(zip(stage_loadings, _INITIAL_PENALTIES, strict=False)):
        stage = _FactorStage(design, residuals, sample_weights, loadings, is_contrast=index > 0)
        fit = _search_penalty(stage.fit_residuals, penalty)
        del stage  # frees its copies of the design matrix before the next stage makes its own
        coefficients = coefficients + fit.coefficients
        residuals = fit.residuals
        advance(1 / len(stage_loadings))
    return coefficients


def _build_stage_loadings(means: FloatArray) -> list[FloatArray]:
    """Return each stage's loadings, of shape (factors, models). Two models need no per-model stage."""
    shared = _normalize_loadings(np.ones(len(means)))
    if len(means) == 2:
        return [shared, _normalize_loadings(np.array([-1.0, 1.0]))]
    return [shared, _normalize_loadings(means - means.mean()), np.eye(len(means))]


def _normalize_loadings(loadings: FloatArray) -> FloatArray:
    """Return `loadings` as a one-row matrix of unit L2 norm."""
    return loadings[None] / max(float(np.linalg.norm(loadings)), 1e-12)


class _FactorStage:
    """One ridge regression per factor. A model's prediction is the sum of the factors times its loadings."""

    def __init__(
        self,
        design: DesignMatrix,
        residuals: FloatArray,
        sample_weights: FloatArray,
        loadings: FloatArray,
        *,
        is_contrast: bool,
    ) -> None:
        self._design = design
        self._residuals = residuals
        self._sample_weights = sample_weights
        self._loadings = loadings
        self._is_contrast = is_contrast
        self._problems = []
        for factor_loadings in loadings:
            row_weights = sample_weights @ factor_loadings**2
            weighted_targets = np.einsum("rm,rmf->rf", sample_weights * factor_loadings, residuals)
            targets = weighted_targets / np.maximum(row_weights, 1e-12)[:, None]
            self._problems.append((RidgeSolver(design, row_weights), targets))

    def fit_residuals(self, penalty: float) -> _StageFit:
        solutions = [solver.solve_coefficients(targets, penalty) for solver, targets in self._problems]
        factor_values = self._design.predict_targets(np.hstack(solutions))
        factor_values = factor_values.reshape(-1, len(solutions), FOLD_COUNT)
        residuals = self._residuals - self._loadings.T.astype(np.float32) @ factor_values
        coefficients = np.einsum("km,kcf->cmf", self._loadings, solutions)
        return _StageFit(coefficients, residuals, self._compute_validation_losses(residuals))

    def _compute_validation_losses(self, residuals: FloatArray) -> FloatArray:
        folds = self._design.folds
        observed_mask = self._sample_weights > 0
        errors = residuals[np.arange(len(folds)), :, folds] * observed_mask
        if self._is_contrast:
            # Center rows with several ratings: an error that all models share does not change the choice.
            rating_counts = observed_mask.sum(axis=1, keepdims=True)
            mean_errors = errors.sum(axis=1, keepdims=True) / rating_counts.clip(1)
            errors -= np.where(rating_counts > 1, mean_errors, 0)
        losses: FloatArray = (self._sample_weights * errors**2).sum(axis=1)
        return losses


def _search_penalty(fit_stage: Callable[[float], _StageFit], initial_penalty: float) -> _StageFit:
    """Raise, or else lower, the penalty geometrically while the validation loss falls significantly."""
    initial_fit = fit_stage(initial_penalty)
    best_fit = initial_fit
    for factor in (_PENALTY_STEP_FACTOR, 1 / _PENALTY_STEP_FACTOR):
        for step in range(1, _MAX_PENALTY_STEPS + 1):
            candidate_fit = fit_stage(initial_penalty * factor**step)
            improvements = best_fit.validation_losses - candidate_fit.validation_losses
            min_improvement = max(
                _MIN_IMPROVEMENT_STDERRS * improvements.std() / len(improvements) ** 0.5,
                _MIN_RELATIVE_IMPROVEMENT * best_fit.validation_losses.mean(),
            )
            if improvements.mean() <= min_improvement:
                break
            best_fit = candidate_fit
        if best_fit is not initial_fit:
            break
    return best_fit
