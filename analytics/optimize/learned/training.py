"""Train the quality and output-length heads, and compute out-of-fold predictions for every request."""

from dataclasses import dataclass

import numpy as np

from analytics.datasets.examples import Examples
from analytics.estimators.arrays import FloatArray, IntArray
from analytics.estimators.clusters import Observations
from analytics.estimators.errors import InsufficientDataError
from analytics.optimize.learned.costs import CostModel
from analytics.optimize.learned.features import TrainingSet, assign_folds
from analytics.optimize.learned.predictions import (
    HeadWeights,
    Predictions,
    impute_columns,
    list_proposed_arms,
)
from analytics.optimize.learned.regression import fit_heads
from analytics.optimize.learned.ridge import FOLD_COUNT
from analytics.optimize.requirements import MIN_ARM_RATINGS
from analytics.output import show_progress
from router.policy.learned import Inputs

# The fraction of the mean that is added before the logarithm, so that very short outputs do not dominate.
_LOG_OFFSET_FRACTION = 0.2
_MIN_PROPENSITY = 1e-3
_MAX_CENTERING_ROWS = 2000


@dataclass(frozen=True)
class TrainedHeads:
    weights: HeadWeights  # the mean of the folds' fits
    outputs: FloatArray  # by request and head, each from the fit that held the request out
    predictions: Predictions  # of `outputs`


def select_rated_models(examples: Examples, allowed: IntArray | None = None) -> IntArray:
    """Return the indices of the models with enough ratings for a head. Raises `InsufficientDataError`."""
    requests = examples.requests
    models = np.arange(len(requests.models)) if allowed is None else allowed
    counts = _sum_by_model(examples, examples.ratings, models, np.ones(len(examples.ratings))).sum(axis=0)
    if (counts >= MIN_ARM_RATINGS).sum() < 2:
        summary = ", ".join(
            f"{count:.0f} of {requests.models[model]}" for model, count in zip(models, counts, strict=True)
        )
        raise InsufficientDataError(
            f"too few outcomes: expected {MIN_ARM_RATINGS} ratings for each of two models, "
            f"with the options of the model's lowest tier, got {summary}"
        )
    return models[counts >= MIN_ARM_RATINGS]


def train_heads(examples: Examples, models: IntArray, inputs: Inputs, bucket_count: int) -> TrainedHeads:
    """Train a quality head for each of `models`, and output-length heads if enough costs are known."""
    requests = examples.requests
    arms = list_proposed_arms(requests, models)
    quality = _average_by_model(examples, examples.ratings, models)
    costs = _average_by_model(examples, examples.costs, models)
    cost_model = CostModel.from_arms(requests, arms)
    input_shares = cost_model.estimate_input_shares(costs)
    folds = assign_folds(requests.fingerprints)
    training_set = TrainingSet(requests, inputs, bucket_count, ~np.isnan(quality), folds)
    rows = training_set.rows
    design = training_set.design
    tokens = cost_model.infer_output_tokens(costs, input_shares)[rows]
    propensity = np.take_along_axis(examples.propensities, arms, axis=1)[rows].clip(_MIN_PROPENSITY, 1)
    cost_mask = (~np.isnan(tokens)).sum(axis=0) >= MIN_ARM_RATINGS
    with show_progress("Training", 3 if cost_mask.any() else 2) as advance:
        coefficients = fit_heads(design, quality[rows], propensity, training_set.prior_slopes, advance)
        if cost_mask.any():
            log_tokens = _log_transform_tokens(tokens[:, cost_mask])
            zero_slopes = np.zeros_like(training_set.prior_slopes)
            lengths = fit_heads(design, log_tokens, propensity[:, cost_mask], zero_slopes, advance)
            coefficients = np.hstack([coefficients, impute_columns(lengths, cost_mask, len(models))])
        fold_weights = map(training_set.build_head_weights, np.moveaxis(coefficients, 2, 0))
        # A fit on all folds would vary more than the held-out predictions, and so move more requests.
        weights = training_set.build_head_weights(coefficients.mean(axis=2))
        outputs = np.empty((len(requests), coefficients.shape[1]))
        sample_rows = rows[:: len(rows) // _MAX_CENTERING_ROWS + 1]
        means = weights.compute_outputs(requests, sample_rows).mean(axis=0)
        for fold, held_out_weights in enumerate(fold_weights):
            fold_rows = np.flatnonzero(folds == fold)
            # A fit's mean is anticorrelated with the outcomes that it held out, so all get the same mean.
            shifts = means - held_out_weights.compute_outputs(requests, sample_rows).mean(axis=0)
            outputs[fold_rows] = held_out_weights.compute_outputs(requests, fold_rows) + shifts
            advance(1 / FOLD_COUNT)
    return TrainedHeads(weights, outputs, Predictions.from_outputs(requests, models, outputs, input_shares))


def _sum_by_model(
    examples: Examples, observations: Observations, models: IntArray, values: FloatArray
) -> FloatArray:
    """Sum `values` by request and model, over the observations of the arm that the model would use."""
    requests = examples.requests
    sums = np.zeros(examples.propensities.shape)
    np.add.at(sums, (observations.requests, observations.arms), values)
    sums[requests.options.forced_mask] = 0
    return np.take_along_axis(sums, requests.canonical_arms[list_proposed_arms(requests, models)], axis=1)


def _average_by_model(examples: Examples, observations: Observations, models: IntArray) -> FloatArray:
    """Return the mean observation by request and model, or NaN."""
    counts = _sum_by_model(examples, observations, models, np.ones(len(observations)))
    return _sum_by_model(examples, observations, models, observations.values) / np.where(
        counts, counts, np.nan
    )


def _log_transform_tokens(tokens: FloatArray) -> FloatArray:
    log_tokens: FloatArray = np.log(tokens + _LOG_OFFSET_FRACTION * np.nanmean(tokens, axis=0) + 1e-3)
    return log_tokens
