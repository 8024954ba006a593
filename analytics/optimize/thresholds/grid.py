"""The candidate positions of a boundary."""

import numpy as np

from analytics.estimators.arrays import FloatArray
from router.policy.schema import Policy


def compute_edges(scores: FloatArray, counts: FloatArray, policy: Policy, bin_count: int) -> FloatArray:
    """Return the boundaries of `policy`, and a rounded value in the gaps next to each quantile.

    `scores` are distinct and ascending, with these `counts`. Gap i is the interval between
    `scores[i - 1]` and `scores[i]`.
    """
    quantile_indices = np.searchsorted(counts.cumsum(), np.linspace(0, counts.sum(), bin_count + 1))
    if len(scores) <= 4 * bin_count:
        gap_indices = {*quantile_indices, *(quantile_indices + 1)}
    else:
        gap_indices = {*quantile_indices, len(scores)}
    gap_indices = {min(index, len(scores)) for index in gap_indices}
    gap_indices -= set(np.searchsorted(scores, policy.boundaries))
    edges = [_choose_edge(scores, gap_index, policy) for gap_index in gap_indices if len(scores)]
    if any(rule.gate for rule in policy.signals.values()):
        # A gate sets the maximum score, so a higher boundary would change the tier of gated requests.
        edges = [edge for edge in edges if edge <= policy.score_range[1]]
    return np.unique([*edges, *policy.boundaries])


def _choose_edge(scores: FloatArray, gap_index: int, policy: Policy) -> float:
    """Return the gap's midpoint, rounded to as few decimals as keep it inside the gap.

    In the first and last gap, scores that were never logged go to the higher tier.
    """
    if gap_index == 0:
        return policy.score_range[0]
    lower = float(scores[gap_index - 1])
    upper = float(scores[gap_index]) if gap_index < len(scores) else lower + 0.01
    midpoints = (round((lower + upper) / 2, decimals) for decimals in range(1, 8))
    # Adding 0.0 converts -0.0 to 0.0.
    return next((edge + 0.0 for edge in midpoints if lower < edge <= upper), upper)
