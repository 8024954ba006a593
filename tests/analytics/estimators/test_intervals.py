import numpy as np
import pytest

from analytics.estimators.intervals import bootstrap_metrics


def test_bootstrap_interval_of_a_mean_matches_the_normal_approximation():
    values = np.random.default_rng(1).normal(size=400)
    estimates = bootstrap_metrics(lambda counts: {"mean": counts @ values / 400, "undefined": np.nan}, 400)
    expected_interval = values.mean() + np.array([-1, 1]) * 0.098 * values.std()
    assert estimates["mean"].interval == pytest.approx(expected_interval, abs=0.01)
    assert estimates["undefined"] is None
