"""How a log was rated: which ratings cover a whole session, and whether some models are rated less."""

from collections.abc import Sequence

import numpy as np

from analytics.estimators.arrays import BoolArray, FloatArray, IntArray
from analytics.estimators.clusters import Observations, factorize_keys

# A workload is rated by session if this share of its sessions with several ratings has only one value.
_MIN_CONSTANT_SHARE = 0.95
_MIN_SESSIONS = 10
_MIN_RATE_RATIO = 0.5
_MIN_EXPECTED_RATINGS = 30


def find_session_ratings(ratings: Observations, workloads: IntArray) -> BoolArray:
    """Return whether each of `ratings` is one rating of its whole session. `workloads` is by rating."""
    sessions = factorize_keys(ratings.sessions, workloads)
    sizes = np.bincount(sessions)
    means = np.bincount(sessions, ratings.values) / sizes
    constant_mask = (np.bincount(sessions, np.abs(ratings.values - means[sessions])) < 1e-9) & (sizes > 1)
    session_workloads = np.zeros(len(sizes), np.intp)
    session_workloads[sessions] = workloads
    session_counts = np.bincount(session_workloads, sizes > 1)
    constant_counts = np.bincount(session_workloads, constant_mask)
    is_shared = (session_counts >= _MIN_SESSIONS) & (constant_counts >= _MIN_CONSTANT_SHARE * session_counts)
    mask: BoolArray = (constant_mask & is_shared[session_workloads])[sessions]
    return mask


def describe_imbalance(
    models: Sequence[str],
    model_indices: IntArray,
    strata: IntArray,
    weights: FloatArray,
    rated_mask: BoolArray,
) -> str | None:
    """Describe two models whose rating rates differ widely within `strata`, if there are such models.

    The arrays have an entry for each served decision.
    """
    stratum_rates = np.bincount(strata, weights * rated_mask) / np.bincount(strata, weights)
    expected = np.bincount(model_indices, weights * stratum_rates[strata], len(models))
    observed = np.bincount(model_indices, weights * rated_mask, len(models))
    served = np.bincount(model_indices, weights, len(models))
    if len(indices := np.flatnonzero(expected[: len(models)] >= _MIN_EXPECTED_RATINGS)) < 2:
        return None
    ratios = observed[indices] / expected[indices]
    if ratios.min() >= _MIN_RATE_RATIO * ratios.max():
        return None
    extremes = indices[[ratios.argmin(), ratios.argmax()]]
    return ", but ".join(f"{observed[i] / served[i]:.0%} of the answers of {models[i]}" for i in extremes)
