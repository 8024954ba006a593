import numpy as np

from analytics.optimize.learned.features import MAX_TRAINING_ROWS, assign_folds, subsample_rows
from analytics.optimize.learned.ridge import FOLD_COUNT


def test_duplicate_prompts_share_a_fold_unless_they_are_frequent():
    fingerprints = np.concatenate([np.arange(1000).repeat(3), np.full(500, -1)])
    folds = assign_folds(fingerprints)
    assert (np.ptp(folds[:3000].reshape(-1, 3), axis=1) == 0).all()
    assert set(folds[3000:]) == set(range(FOLD_COUNT))


def test_subsampling_keeps_every_rating_of_a_rarely_rated_model():
    rare_mask = np.arange(10 * MAX_TRAINING_ROWS) % 100 == 0
    rows = subsample_rows(np.column_stack([rare_mask, ~rare_mask]))
    assert len(rows) <= MAX_TRAINING_ROWS
    assert rare_mask[rows].sum() == rare_mask.sum()
