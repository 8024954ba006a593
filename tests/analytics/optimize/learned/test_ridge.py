import numpy as np
import pytest
from scipy.sparse import csr_array

from analytics.optimize.learned import ridge
from analytics.optimize.learned.ridge import FOLD_COUNT, DesignMatrix, RidgeSolver


def test_each_fit_equals_the_closed_form_solution_without_its_fold(monkeypatch):
    monkeypatch.setattr(ridge, "_RELATIVE_TOLERANCE", 1e-6)
    rng = np.random.default_rng(0)
    dense = np.column_stack([rng.normal(size=(200, 4)), np.ones(200)])
    sparse = (rng.random((200, 30)) < 0.1).astype(np.float32)
    folds = np.arange(200) % FOLD_COUNT
    sample_weights = rng.integers(3, size=200).astype(float)
    targets = rng.normal(size=200)

    solver = RidgeSolver(DesignMatrix(dense, csr_array(sparse), folds), sample_weights)
    coefficients = solver.solve_coefficients(np.tile(targets[:, None], FOLD_COUNT), 2.0)

    design = np.hstack([dense, sparse])
    penalties = np.diag([2] * 4 + [1e-3] + [2] * 30)
    for fit_index in range(FOLD_COUNT):
        weighted_transpose = design.T * np.where(folds == fit_index, 0, sample_weights)
        expected = np.linalg.solve(weighted_transpose @ design + penalties, weighted_transpose @ targets)
        assert coefficients[:, fit_index] == pytest.approx(expected, abs=1e-4)
