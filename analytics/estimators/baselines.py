"""Baselines that ignore the request: a single arm, or a random mixture of arms.

`costs` and `qualities` hold each arm's mean if it served every request. A mixture holds each arm's
probability, so it is also a valid `target` for `RewardEstimates.estimate_value`.
"""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from analytics.estimators.arrays import FloatArray


def find_best_arm(costs: FloatArray, qualities: FloatArray) -> int:
    """Return the index of the arm with the highest quality. Ties go to the cheaper arm."""
    return int(np.lexsort((costs, -qualities))[0])


def find_mixture_at_cost(costs: FloatArray, qualities: FloatArray, max_cost: float) -> FloatArray | None:
    """Return the highest-quality mixture within `max_cost`, or None if every arm exceeds it."""
    mixtures = _iter_feasible_mixtures(costs, max_cost)
    return max(mixtures, key=lambda mixture: float(mixture @ qualities), default=None)


def find_mixture_at_quality(
    costs: FloatArray, qualities: FloatArray, min_quality: float
) -> FloatArray | None:
    """Return the cheapest mixture that reaches `min_quality`, or None if no arm reaches it."""
    mixtures = _iter_feasible_mixtures(-qualities, -min_quality)
    return min(mixtures, key=lambda mixture: float(mixture @ costs), default=None)


def _iter_feasible_mixtures(values: FloatArray, limit: float) -> Iterator[FloatArray]:
    """Yield the vertices of the region `mixture @ values <= limit`, one of which is the optimum.

    With one linear constraint, a vertex is a single arm, or two arms that meet `limit` exactly.
    """
    one_hot = np.eye(len(values))
    yield from one_hot[values <= limit]
    for low_arm, high_arm in permutations(range(len(values)), 2):
        if values[low_arm] < limit < values[high_arm]:
            high_share = (limit - values[low_arm]) / (values[high_arm] - values[low_arm])
            yield (1 - high_share) * one_hot[low_arm] + high_share * one_hot[high_arm]
