"""The features and the hierarchical prior of a regression that has one set of coefficients per arm.

An arm's coefficient is the sum of a term that all arms share and a term of its own. Each block of
features has one prior standard deviation for each of the two terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag
from scipy.sparse import csr_array

from analytics.estimators.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class FeatureBlock:
    """Features in fixed-width sparse form: request i has `values[i, arm, j]` at feature `indices[i, j]`."""

    indices: IntArray
    values: NDArray[np.floating]  # axis 1 has length 1 if the values are the same for every arm
    loadings: FloatArray  # maps independent latent variables to the features' coefficients
    shared_scale: float
    own_scale: float
    shared_mean: float = 0
    # Whether the block may have no effect at all on the differences between arms.
    is_speculative: bool = False

    @classmethod
    def from_values(cls, values: FloatArray, shared_scale: float, own_scale: float) -> Self:
        """Build one linear feature. `values` has shape (requests,) or (requests, arms)."""
        indices = np.zeros((len(values), 1), np.intp)
        return cls(indices, values.reshape(len(values), -1, 1), np.eye(1), shared_scale, own_scale)

    @classmethod
    def from_slopes(cls, values: FloatArray, piece_count: int, shared_scale: float, own_scale: float) -> Self:
        """Build a piecewise linear function of `values`, with a separate slope between adjacent quantiles.

        Unlike `from_curve`, it takes values by request and arm, and can follow a step between two clusters.
        """
        knots = np.quantile(values, np.linspace(0, 1, piece_count + 1), axis=0).T.astype(np.float32)
        pieces = values[:, :, None].astype(np.float32).clip(knots[:, :-1], knots[:, 1:])
        pieces -= pieces.mean(axis=0)
        indices = np.broadcast_to(np.arange(piece_count), (len(values), piece_count))
        return cls(indices, pieces, np.eye(piece_count), shared_scale, own_scale)

    @classmethod
    def from_components(
        cls, values: FloatArray, component_count: int, shared_scale: float, own_scale: float
    ) -> Self:
        """Build linear features from the leading principal components of the columns of `values`."""
        centered = values - values.mean(axis=0)
        standardized = centered / np.maximum(centered.std(axis=0), 1e-6)
        _, axes = np.linalg.eigh(standardized.T @ standardized)
        components = standardized @ axes[:, -component_count:]
        indices = np.broadcast_to(np.arange(components.shape[1]), components.shape)
        return cls(indices, components[:, None], np.eye(components.shape[1]), shared_scale, own_scale)

    @classmethod
    def from_groups(
        cls, groups: IntArray, weights: FloatArray, shared_scale: float, own_scale: float
    ) -> Self:
        """Build an effect for each group, centered so that the mean under `weights` is 0."""
        shares = np.bincount(groups, weights) / weights.sum()
        loadings = np.eye(len(shares)) - shares
        return cls(groups[:, None], np.ones((len(groups), 1, 1)), loadings, shared_scale, own_scale)

    @classmethod
    def from_curve(cls, values: FloatArray, knot_count: int, shared_scale: float, own_scale: float) -> Self:
        """Build a piecewise linear function of the rank of `values`, with a random walk as its prior."""
        _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
        positions = ((counts.cumsum() - counts / 2) / len(values))[inverse] * (knot_count - 1)
        lower_knots = positions.astype(np.intp)
        fractions = positions - lower_knots
        steps = np.tri(knot_count, knot_count - 1, -1) / np.sqrt(knot_count - 1)
        return cls(
            np.column_stack([lower_knots, lower_knots + 1]),
            np.column_stack([1 - fractions, fractions])[:, None],
            steps - steps.mean(axis=0),
            shared_scale,
            own_scale,
        )


class Design:
    """The blocks side by side. Arms with equal `arm_keys` have the same coefficients.

    `strata` is by request. The blocks must give each stratum an effect of its own.
    """

    def __init__(self, blocks: Sequence[FeatureBlock], arm_keys: IntArray, strata: IntArray) -> None:
        self.strata = strata
        arm_count = len(arm_keys)
        self.arm_count = arm_count
        distinct_keys, arm_sets = np.unique(arm_keys, return_inverse=True)
        set_count = len(distinct_keys)
        starts = np.cumsum([0, *(len(block.loadings) for block in blocks)])
        self._arm_offsets = (arm_sets * starts[-1]).astype(np.int32)
        self._coefficient_count = int(set_count * starts[-1])
        self._indices = np.hstack(
            [block.indices + start for block, start in zip(blocks, starts, strict=False)], dtype=np.int32
        )
        request_count = len(self._indices)
        self._values = np.concatenate(
            [np.broadcast_to(b.values, (request_count, arm_count, b.values.shape[2])) for b in blocks],
            axis=2,
            dtype=np.float32,
        )
        loadings = block_diag(*(block.loadings for block in blocks))
        # The latent variables are the shared terms, followed by each arm's own terms.
        self.loadings = csr_array(np.kron(np.column_stack([np.ones(set_count), np.eye(set_count)]), loadings))
        latent_blocks = np.repeat(np.arange(len(blocks)), [block.loadings.shape[1] for block in blocks])
        self.scale_indices = np.concatenate([latent_blocks, np.tile(latent_blocks + len(blocks), set_count)])
        self.prior_means = np.array([*(block.shared_mean for block in blocks), *[0] * len(blocks)])
        # A shared term makes a difference between arms only if the feature's value depends on the arm.
        self.speculative_mask = np.array(
            [
                *(block.is_speculative and block.values.shape[1] > 1 for block in blocks),
                *(block.is_speculative for block in blocks),
            ]
        )
        self.prior_scales = np.array(
            [*(block.shared_scale for block in blocks), *(block.own_scale for block in blocks)]
        )

    def select_rows(self, requests: IntArray, arms: IntArray) -> csr_array:
        """Return the design matrix with one row for each pair of `requests` and `arms`."""
        indices = self._indices[requests] + self._arm_offsets[arms, None]
        row_offsets = np.arange(len(requests) + 1, dtype=np.int32) * indices.shape[1]
        shape = (len(requests), self._coefficient_count)
        return csr_array((self._values[requests, arms].ravel(), indices.ravel(), row_offsets), shape=shape)

    def sum_rows(self, requests: IntArray, arms: IntArray, weights: FloatArray) -> FloatArray:
        """Return `weights @ select_rows(requests, arms)`, without the overhead of a sparse matrix."""
        indices = self._indices[requests] + self._arm_offsets[arms, None]
        values = self._values[requests, arms] * weights[:, None]
        sums = np.bincount(indices.ravel(), values.ravel(), self._coefficient_count)
        return sums.astype(float)

    def predict_values(self, coefficients: FloatArray) -> FloatArray:
        """Return the linear predictor by request and arm."""
        return np.column_stack(
            [
                (coefficients[self._indices + offset] * self._values[:, arm]).sum(axis=1)
                for arm, offset in enumerate(self._arm_offsets)
            ]
        )
