"""Detection of a shift in the mean of a time series of standardized residuals."""

import numpy as np

from analytics.estimators.arrays import FloatArray, IntArray
from analytics.estimators.intervals import Estimate

# The maximum over all split points exceeds this in about 1 of 3,000 series without a shift.
_MIN_Z_SCORE = 4.5
_MIN_SIDE_COUNT = 30


def find_change_time(times: IntArray, residuals: FloatArray, precisions: FloatArray) -> int | None:
    """Return the time of the most significant shift, or None. `times` must be in ascending order."""
    splits = np.flatnonzero(np.diff(times)) + 1
    splits = splits[(splits >= _MIN_SIDE_COUNT) & (splits <= len(times) - _MIN_SIDE_COUNT)]
    if not len(splits):
        return None
    shifts, stderrs = _estimate_shifts(residuals, precisions, splits)
    z_scores = np.abs(shifts) / stderrs
    return int(times[splits[z_scores.argmax()]]) if z_scores.max() >= _MIN_Z_SCORE else None


def estimate_shift(
    times: IntArray, residuals: FloatArray, precisions: FloatArray, change_time: int
) -> Estimate | None:
    """Return the mean from `change_time` on minus the mean before it, or None if a side is empty."""
    split = np.searchsorted(times, [change_time])
    if split[0] in (0, len(times)):
        return None
    shifts, stderrs = _estimate_shifts(residuals, precisions, split)
    return Estimate(float(shifts[0]), float(stderrs[0]))


def _estimate_shifts(
    residuals: FloatArray, precisions: FloatArray, splits: IntArray
) -> tuple[FloatArray, FloatArray]:
    weights = precisions.cumsum()
    sums = (precisions * residuals).cumsum()
    earlier_weights = weights[splits - 1]
    later_weights = weights[-1] - earlier_weights
    shifts = (sums[-1] - sums[splits - 1]) / later_weights - sums[splits - 1] / earlier_weights
    return shifts, np.sqrt(1 / earlier_weights + 1 / later_weights)
