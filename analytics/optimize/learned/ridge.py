"""Weighted ridge regression, solved for all cross-validation folds at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import csr_array

from analytics.estimators.arrays import FloatArray, IntArray
from router.strategies.predictor import Float32Array

FOLD_COUNT = 5  # fit k holds out fold k

_INTERCEPT_PENALTY = 1e-3
_RELATIVE_TOLERANCE = 0.02
_MAX_ITERATIONS = 60


@dataclass(frozen=True)
class DesignMatrix:
    """Each column is scaled by its prior scale, so that one penalty suits all columns."""

    dense: Float32Array  # the last column is the intercept
    sparse: csr_array
    folds: IntArray  # each row's fold

    def select_rows(self, rows: IntArray) -> Self:
        """Return the submatrix of `rows`, which must be sorted and unique."""
        if len(rows) == len(self.folds):
            return self
        return type(self)(self.dense[rows], self.sparse[rows], self.folds[rows])

    def predict_targets(self, coefficients: FloatArray) -> FloatArray:
        dense, sparse = np.split(coefficients.astype(np.float32), [self.dense.shape[1]])
        predictions: FloatArray = self.dense @ dense + (self.sparse @ sparse if len(sparse) else 0)
        return predictions


class RidgeSolver:
    """Solve for the many sparse columns by conjugate gradients, and for the few dense ones by Cholesky."""

    def __init__(self, design: DesignMatrix, sample_weights: FloatArray) -> None:
        self._rows = np.flatnonzero(sample_weights)
        design = design.select_rows(self._rows)
        sample_weights = sample_weights[self._rows].astype(np.float32)
        self._dense = design.dense
        self._sparse = design.sparse
        held_out_mask = design.folds[:, None] == np.arange(FOLD_COUNT)
        self._fit_weights = sample_weights[:, None] * ~held_out_mask
        fold_blocks = (self._dense[mask] * np.sqrt(sample_weights[mask, None]) for mask in held_out_mask.T)
        fold_grams = np.stack([block.T @ block for block in fold_blocks], dtype=float)
        self._gram_matrices = fold_grams.sum(axis=0) - fold_grams

    def solve_coefficients(self, targets: FloatArray, penalty: float) -> FloatArray:
        """Return the dense, then the sparse coefficients. They and `targets` have a column per fit."""
        targets = targets[self._rows]
        sparse = self._sparse
        penalty_matrix = np.diag([penalty] * (self._dense.shape[1] - 1) + [_INTERCEPT_PENALTY])
        cholesky_factors = [
            cho_factor(gram + penalty_matrix, check_finite=False) for gram in self._gram_matrices
        ]

        def solve_dense(values: FloatArray) -> FloatArray:
            right_hand_sides = (self._fit_weights * values.astype(np.float32)).T @ self._dense
            return np.column_stack(
                [
                    cho_solve(factor, right_hand_side, check_finite=False)
                    for factor, right_hand_side in zip(cholesky_factors, right_hand_sides, strict=True)
                ]
            )

        def project_residuals(values: FloatArray) -> FloatArray:
            """Regress `values` on the dense columns, and project the residuals onto the sparse columns."""
            residuals = self._fit_weights * (values - self._dense @ solve_dense(values).astype(np.float32))
            projection: FloatArray = sparse.T @ residuals.astype(np.float32)
            return projection

        if not sparse.shape[1]:
            return solve_dense(targets)
        sparse_coefficients = _solve_conjugate_gradient(
            lambda direction: project_residuals(sparse @ direction) + penalty * direction,
            project_residuals(targets),
        )
        return np.vstack([solve_dense(targets - sparse @ sparse_coefficients), sparse_coefficients])


def _solve_conjugate_gradient(
    apply_operator: Callable[[FloatArray], FloatArray], right_hand_side: FloatArray
) -> FloatArray:
    """Solve `apply_operator(x) = right_hand_side` for all columns at once.

    SciPy's `cg` takes one column per call, so it would traverse the sparse matrix once per column.
    """
    solution = np.zeros_like(right_hand_side)
    residual = right_hand_side.copy()
    direction = right_hand_side.copy()
    squared_norm = _dot_columns(residual, residual)
    stopping_threshold = _RELATIVE_TOLERANCE**2 * squared_norm
    for _ in range(_MAX_ITERATIONS):
        if (squared_norm <= stopping_threshold).all():
            break
        product = apply_operator(direction)
        step_size = squared_norm / np.maximum(_dot_columns(direction, product), 1e-30)
        solution += step_size * direction
        residual -= step_size * product
        previous_squared_norm = squared_norm
        squared_norm = _dot_columns(residual, residual)
        direction = residual + squared_norm / np.maximum(previous_squared_norm, 1e-30) * direction
    return solution


def _dot_columns(left: FloatArray, right: FloatArray) -> FloatArray:
    products: FloatArray = np.einsum("ij,ij->j", left, right)
    return products
