import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

from analytics.evaluate.metrics import Ranking

QUALITY = np.array([[0, 1], [0, 1], [1, 1], [0, 0]], float)
# (score, weak quality, strong quality, count)
ROW_STRATEGY = st.tuples(st.integers(0, 4), st.integers(0, 1), st.integers(0, 1), st.integers(1, 3))


def compute_curve(scores, quality=QUALITY, counts=None):
    cost = np.tile([1.0, 5.0], (len(quality), 1))
    return Ranking(np.array(scores, float), quality, cost).compute_curve(counts)


@pytest.mark.parametrize(
    ("scores", "apgr", "cpt50", "cpt80"),
    [
        ([4, 3, 2, 1], 0.75, 0.25, 0.4),
        ([1, 2, 3, 4], 0.25, 0.75, 0.9),
        ([0, 0, 0, 0], 0.5, 0.5, 0.8),
        ([2, 1, 1, 0], 0.6875, 0.25, 0.55),
    ],
)
def test_metrics_match_known_values(scores, apgr, cpt50, cpt80):
    curve = compute_curve(scores)
    assert (curve.apgr, curve.compute_cpt(0.5), curve.compute_cpt(0.8)) == pytest.approx((apgr, cpt50, cpt80))
    assert curve.compute_recovery_cost(0.8) == pytest.approx(1 + 4 * cpt80)


@given(st.lists(ROW_STRATEGY, min_size=1))
def test_apgr_is_the_gain_weighted_mean_rank_with_counts_as_repetitions(rows):
    table = np.array(rows, float)
    curve = compute_curve(table[:, 0], table[:, 1:3], table[:, 3])
    scores, weak_quality, strong_quality, _ = table.repeat(table[:, 3].astype(int), axis=0).T
    gains = strong_quality - weak_quality
    if gains.sum() <= 0:
        assert curve is None
    else:
        assert curve.apgr == pytest.approx((rankdata(scores) - 0.5) @ gains / gains.sum() / len(gains))
