"""Tests for a decrease, at an unknown time, in the mean of a value between 0 and 1, in any of many groups.

Time is divided into age steps, where a lower step is more recent. Every step up to 0 is a candidate for the
start of a decrease. It is compared with two baselines: all earlier steps, and the nearest few, because an
earlier increase could hide it. The statistic is the quasi-binomial likelihood ratio, which is accurate for
rare events. Its threshold has a Bonferroni correction for all comparisons in all groups.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from analytics.estimators.arrays import FloatArray, IntArray

MIN_SAMPLE_COUNT = 10  # on each side of a change
_NEAR_BASELINE_STEP_COUNT = 8
_EPSILON = 1e-12


@dataclass(frozen=True)
class StepTotals:
    """Sparse totals, sorted by `indexes` and then by `steps`, with one entry for each pair."""

    indexes: IntArray  # of a group, or of a cluster within one group; not negative
    steps: IntArray
    moments: FloatArray  # shape (3, entries): the count, the sum and the sum of squares


class Screening(NamedTuple):
    group_indexes: list[int]  # the groups that exceed `threshold`, by descending statistic
    threshold: float


class Decrease(NamedTuple):
    step: int  # the oldest step after the change
    previous_mean: float
    current_mean: float
    previous_count: int
    current_count: int
    statistic: float


def screen_groups(totals: StepTotals, false_alarm_rate: float, min_decrease: float) -> Screening:
    """Find the groups that have a significant decrease if their samples are independent.

    Clustering only lowers the statistic, so `confirm_decrease` can find nothing in the other groups.
    """
    entries, baseline_ends = _list_comparisons(totals)
    group_starts = np.searchsorted(totals.indexes, totals.indexes[entries])
    current, previous = _split_totals(totals.moments, group_starts, entries + 1, baseline_ends)
    statistics = _compute_statistics(current, previous, min_decrease)
    threshold = NormalDist().inv_cdf(false_alarm_rate / max(len(entries), 1)) ** 2
    significant = np.flatnonzero(statistics > threshold)
    ranked_entries = entries[significant[np.argsort(-statistics[significant], kind="stable")]]
    return Screening(list(dict.fromkeys(totals.indexes[ranked_entries].tolist())), threshold)


def confirm_decrease(cluster_totals: StepTotals, threshold: float, min_decrease: float) -> Decrease | None:
    """Return one group's most significant decrease, allowing for correlation within each cluster."""
    steps, step_indexes = np.unique(cluster_totals.steps, return_inverse=True)
    by_cluster = np.zeros((3, cluster_totals.indexes.max(initial=0) + 1, len(steps)))
    by_cluster[:, cluster_totals.indexes, step_indexes] = cluster_totals.moments
    entries, baseline_ends = _list_comparisons(
        StepTotals(np.zeros_like(steps), steps, by_cluster.sum(axis=1))
    )
    if not len(entries):
        return None
    sides = _split_totals(by_cluster, np.zeros_like(entries), entries + 1, baseline_ends)
    current, previous = (side.sum(axis=1) for side in sides)
    pooled_mean = (current[1] + previous[1]) / (current[0] + previous[0])
    effective_current, effective_previous = (
        side.sum(axis=1) / _compute_design_effect(side, pooled_mean) for side in sides
    )
    statistics = _compute_statistics(effective_current, effective_previous, min_decrease)
    best = int(statistics.argmax())
    if statistics[best] <= threshold:
        return None
    return Decrease(
        step=int(steps[entries[best]]),
        previous_mean=float(previous[1, best] / previous[0, best]),
        current_mean=float(current[1, best] / current[0, best]),
        previous_count=round(previous[0, best]),
        current_count=round(current[0, best]),
        statistic=float(statistics[best]),
    )


def _list_comparisons(totals: StepTotals) -> tuple[IntArray, IntArray]:
    """Return, for each comparison, the oldest entry after the change and the baseline's exclusive end."""
    step_span = 2 * np.abs(totals.steps).max(initial=0) + _NEAR_BASELINE_STEP_COUNT + 1
    sort_keys = totals.indexes * step_span + totals.steps
    entries = np.flatnonzero(totals.steps <= 0)
    group_ends = np.searchsorted(totals.indexes, totals.indexes[entries], "right")
    near_ends = np.searchsorted(sort_keys, sort_keys[entries] + _NEAR_BASELINE_STEP_COUNT, "right")
    is_distinct = near_ends < group_ends
    entries = np.concatenate([entries, entries[is_distinct]])
    baseline_ends = np.concatenate([group_ends, near_ends[is_distinct]])
    group_starts = np.searchsorted(totals.indexes, totals.indexes[entries])
    counts = _split_totals(totals.moments[0], group_starts, entries + 1, baseline_ends)
    has_samples = np.minimum(*counts) >= MIN_SAMPLE_COUNT
    return entries[has_samples], baseline_ends[has_samples]


def _split_totals(
    values: FloatArray, starts: IntArray, splits: IntArray, ends: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Sum the last axis of `values` over each `start:split`, and over each `split:end`."""
    cumulative = np.cumulative_sum(values, axis=-1, include_initial=True)
    return (
        cumulative[..., splits] - cumulative[..., starts],
        cumulative[..., ends] - cumulative[..., splits],
    )


def _compute_design_effect(moments: FloatArray, mean: FloatArray) -> FloatArray:
    """Return the factor by which clustering inflates the variance, at least 1.

    `moments` has shape (3, clusters, comparisons). Residuals are taken from the null hypothesis's `mean`,
    so that a single cluster counts as a single sample, however large and however uniform it is.
    """
    counts, sums, square_sums = moments
    clustered = ((sums - counts * mean) ** 2).sum(axis=0)
    independent = (square_sums - 2 * sums * mean + counts * mean**2).sum(axis=0)
    design_effect: FloatArray = np.maximum(clustered / np.maximum(independent, _EPSILON), 1)
    return design_effect


def _compute_statistics(current: FloatArray, previous: FloatArray, min_decrease: float) -> FloatArray:
    """Return the likelihood ratio statistic, or 0 where the mean decreased by less than `min_decrease`."""
    pooled_mean = (current[1] + previous[1]) / (current[0] + previous[0])
    current_mean = current[1] / current[0]
    previous_mean = previous[1] / previous[0]
    deviance = 2 * (
        current[0] * _compute_divergence(current_mean, pooled_mean)
        + previous[0] * _compute_divergence(previous_mean, pooled_mean)
    )
    dispersion = np.maximum(_compute_dispersion(current), _compute_dispersion(previous))
    statistics: FloatArray = np.where(previous_mean - current_mean >= min_decrease, deviance / dispersion, 0)
    return statistics


def _compute_divergence(mean: FloatArray, reference: FloatArray) -> FloatArray:
    """Return the Kullback-Leibler divergence between two Bernoulli distributions."""
    mean = np.clip(mean, _EPSILON, 1 - _EPSILON)
    reference = np.clip(reference, _EPSILON, 1 - _EPSILON)
    divergence: FloatArray = mean * np.log(mean / reference)
    divergence += (1 - mean) * np.log((1 - mean) / (1 - reference))
    return divergence


def _compute_dispersion(moments: FloatArray) -> FloatArray:
    """Return the variance relative to that of binary values. An extra 0 and an extra 1 keep it positive."""
    count, value_sum, square_sum = moments
    mean = (value_sum + 1) / (count + 2)
    dispersion: FloatArray = ((square_sum + 1) / (count + 2) - mean**2) / (mean * (1 - mean))
    return dispersion
