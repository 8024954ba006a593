"""Observations, and the correlation between those that share a prompt or a session."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from analytics.estimators.arrays import BoolArray, FloatArray, IntArray

# A correlation is shrunk toward its conservative value with the weight of this many pairs.
_PRIOR_PAIR_COUNT = 10
_MAX_PAIRED_CORRELATION = 0.9


@dataclass(frozen=True)
class Observations:
    """Measurements of an arm on a request, in time order. Each array has one entry per measurement."""

    requests: IntArray
    arms: IntArray
    values: FloatArray
    times: IntArray  # in epoch microseconds
    prompts: IntArray  # equal for repeats of a prompt
    sessions: IntArray  # equal within a session
    shared_mask: BoolArray  # whether the value is one rating of the whole session

    def __len__(self) -> int:
        return len(self.values)

    def select_rows(self, rows: BoolArray | IntArray) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)})


@dataclass(frozen=True)
class Correlations:
    """The correlations of two standardized residuals. The defaults give the widest intervals."""

    repeated: float = 1.0  # same prompt, same arm
    paired: float = 0.0  # same prompt, different arms
    session: float = 1.0  # same session, same arm


def factorize_keys(*keys: IntArray) -> IntArray:
    """Return consecutive group indices from 0, equal for rows on which all `keys` are equal."""
    groups = np.zeros(len(keys[0]), np.intp)
    for key in keys:
        distinct, indices = np.unique(key, return_inverse=True)
        groups = groups * len(distinct) + indices
    return np.unique(groups, return_inverse=True)[1] if len(keys) > 1 else groups


class Clusters:
    """The groups of `observations` whose residuals are correlated."""

    def __init__(self, observations: Observations) -> None:
        self.prompt_arms = factorize_keys(observations.prompts, observations.arms)
        self._prompts = factorize_keys(observations.prompts)
        self._shared_mask = observations.shared_mask
        # A rating of a whole session is one observation, whichever arms served its turns.
        self._session_arms = factorize_keys(
            observations.sessions, np.where(self._shared_mask, -1, observations.arms)
        )
        self.session_sizes = np.bincount(self._session_arms)[self._session_arms]

    def estimate_correlations(self, residuals: FloatArray) -> Correlations:
        """Estimate the correlations from `residuals`, which must be standardized."""
        defaults = Correlations()
        repeated = _estimate_correlation(residuals, self.prompt_arms, defaults.repeated)
        counts = np.bincount(self.prompt_arms)
        prompts = np.zeros(len(counts), np.intp)
        prompts[self.prompt_arms] = self._prompts
        means = np.bincount(self.prompt_arms, residuals) / counts
        paired = min(_estimate_correlation(means, prompts, defaults.paired), _MAX_PAIRED_CORRELATION)
        session = _estimate_correlation(residuals, self._session_arms, defaults.session)
        return Correlations(repeated, min(paired, repeated), session)

    def compute_design_effects(self, session_correlation: float) -> FloatArray:
        """Return, for each observation, the factor by which its session multiplies its variance."""
        return 1 + (self.session_sizes - 1) * np.where(self._shared_mask, 1, session_correlation)


def _estimate_correlation(residuals: FloatArray, groups: IntArray, default: float) -> float:
    """Return the mean product of two residuals of one group. A group of size n has weight n - 1."""
    sizes = np.bincount(groups)
    pair_sums = np.bincount(groups, residuals) ** 2 - np.bincount(groups, residuals**2)
    total = (pair_sums / sizes).sum() + _PRIOR_PAIR_COUNT * default
    return float(np.clip(total / ((sizes - 1).sum() + _PRIOR_PAIR_COUNT), 0, 1))
