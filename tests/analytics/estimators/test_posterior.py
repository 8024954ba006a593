"""The estimator, on simulated observations whose true means are known."""

import numpy as np
import pytest

from analytics.estimators.changes import find_change_time
from analytics.estimators.clusters import Observations
from analytics.estimators.design import Design, FeatureBlock
from analytics.estimators.posterior import Regression


def sample_arm_means(requests, arms, values, *, sessions=None):
    """Return posterior draws of both arms' means, under a model with only an intercept."""
    request_count = requests.max() + 1
    positions = np.arange(len(values))
    sessions = positions if sessions is None else sessions
    observations = Observations(requests, arms, values, positions, requests, sessions, positions < 0)
    design = Design(
        [FeatureBlock.from_values(np.ones(request_count), 0.5, 0.3)],
        np.arange(2),
        np.zeros(request_count, int),
    )
    ones = np.ones((request_count, 2))
    posterior = Regression(design, observations, ones / 2, ones).fit_posterior(np.random.default_rng(0))
    return posterior.sample_values(np.array([0]), 1000)[0]


def simulate_independent(rng):
    return np.arange(1000), rng.normal(0.5, 0.2, 1000), None


def simulate_repeated_prompts(rng):
    prompts = rng.integers(100, size=1000)
    return prompts, rng.normal(0.5, 0.2, 100)[prompts], None


def simulate_sessions(rng):
    sessions = np.arange(100).repeat(10)
    return np.arange(1000), rng.normal(0.5, 0.15, 100)[sessions] + rng.normal(0, 0.1, 1000), sessions


def simulate_long_and_short_sessions(rng):
    sessions = np.concatenate([np.arange(20).repeat(25), np.arange(20, 520)])
    means = np.where(np.arange(520) < 20, 0.4, 0.6) + rng.normal(0, 0.15, 520)
    return np.arange(1000), means[sessions] + rng.normal(0, 0.1, 1000), sessions


@pytest.mark.parametrize(
    "simulate",
    [simulate_independent, simulate_repeated_prompts, simulate_sessions, simulate_long_and_short_sessions],
)
def test_the_posterior_deviation_matches_the_error(simulate):
    z_scores = []
    for seed in range(60):
        requests, values, sessions = simulate(np.random.default_rng(seed))
        draws = sample_arm_means(requests, np.zeros(1000, int), values, sessions=sessions)[0]
        z_scores.append((draws.mean() - 0.5) / draws.std())
    assert 0.7 < np.sqrt(np.mean(np.square(z_scores))) < 1.25


def test_paired_outcomes_cancel_the_difficulty_of_the_prompt():
    rng = np.random.default_rng(0)
    arms = np.tile([0, 1], 500)
    values = rng.normal(0.5, 0.2, 500).repeat(2) + 0.05 * arms + rng.normal(0, 0.07, 1000)
    paired = np.diff(sample_arm_means(np.arange(500).repeat(2), arms, values), axis=0)
    unpaired = np.diff(sample_arm_means(np.arange(1000), arms, values), axis=0)
    assert paired.mean() == pytest.approx(0.05, abs=0.012)
    assert paired.std() < unpaired.std() / 2


def test_a_shift_is_located_and_noise_is_not_taken_for_one():
    times = np.arange(5000)
    precisions = np.ones(5000)
    noise = np.random.default_rng(0).normal(size=(200, 5000))
    assert sum(find_change_time(times, series, precisions) is not None for series in noise) <= 1
    assert find_change_time(times, noise[0] - 0.5 * (times >= 4500), precisions) == pytest.approx(
        4500, abs=50
    )
    assert find_change_time(times * 0, noise[0] - (times >= 2500), precisions) is None


def test_a_run_of_good_ratings_does_not_narrow_a_thin_arm():
    values = np.concatenate([np.arange(1000) % 10 < 7, np.arange(25) < 24]).astype(float)
    draws = sample_arm_means(np.arange(1025), (np.arange(1025) >= 1000).astype(int), values)
    # The arm's own variance would give 0.04, and that of the other arm 0.09.
    assert draws[1].std() > 0.065
