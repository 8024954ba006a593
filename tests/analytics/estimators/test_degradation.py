"""False-alarm and detection rates on simulated traffic of 14 days."""

from dataclasses import dataclass

import numpy as np
import pytest

from analytics.estimators.degradation import StepTotals, confirm_decrease, screen_groups

# The report's rate for one measure and dimension; it has eight of them.
FALSE_ALARM_RATE = 0.01 / 8
MIN_DECREASE = 0.005


@dataclass(frozen=True)
class Traffic:
    """Group 0's mean is `recent_mean` for the last `recent_days`. A session has one value for all turns."""

    session_count: int = 14_000
    group_count: int = 1
    mean: float = 0.85
    recent_mean: float | None = None
    recent_days: float = 1
    mean_session_length: int = 1  # lengths are geometric
    has_constant_ratings: bool = False  # if true, a success is rated 0.8 instead of 1

    def detect_decreases(self, seed, false_alarm_rate=FALSE_ALARM_RATE):
        rng = np.random.default_rng(seed)
        ages = rng.uniform(0, 14, self.session_count)
        groups = rng.integers(self.group_count, size=self.session_count)
        is_changed = (ages < self.recent_days) & (groups == 0)
        means = np.where(is_changed, self.mean if self.recent_mean is None else self.recent_mean, self.mean)
        values = (rng.random(self.session_count) < means) * (0.8 if self.has_constant_ratings else 1)
        lengths = rng.geometric(1 / self.mean_session_length, self.session_count)
        sessions = np.repeat(np.arange(self.session_count), lengths)
        turn_ages = ages[sessions] + rng.uniform(0, 0.02, len(sessions))
        return detect_decreases(
            groups[sessions], sessions, turn_ages / 14, values[sessions], false_alarm_rate
        )


def aggregate_steps(indexes, steps, values):
    keys, inverse = np.unique(indexes * 1000 + steps + 500, return_inverse=True)
    moments = np.stack([np.bincount(inverse, values**power) for power in range(3)])
    return StepTotals(keys // 1000, keys % 1000 - 500, moments)


def detect_decreases(groups, sessions, ages, values, false_alarm_rate=FALSE_ALARM_RATE):
    """Return the decreases by group. `ages` are fractions of the time range."""
    steps = np.ceil(4 * np.log2(ages)).astype(int)
    suspects, threshold = screen_groups(
        aggregate_steps(groups, steps, values), false_alarm_rate, MIN_DECREASE
    )
    decreases = {}
    for group in suspects:
        mask = groups == group
        cluster_totals = aggregate_steps(sessions[mask] % 256, steps[mask], values[mask])
        if decrease := confirm_decrease(cluster_totals, threshold, MIN_DECREASE):
            decreases[group] = decrease
    return decreases


UNCHANGED_TRAFFIC = {
    "one group": Traffic(),
    "many groups": Traffic(group_count=100),
    "long sessions": Traffic(session_count=700, mean_session_length=20),
    "few sessions in many groups": Traffic(session_count=600, group_count=20, mean_session_length=20),
    "rare errors": Traffic(mean=0.995, group_count=10),
    "rare errors in sessions": Traffic(session_count=2000, mean=0.98, mean_session_length=8),
    "constant ratings with rare zeros": Traffic(mean=0.99, has_constant_ratings=True),
}
CHANGED_TRAFFIC = {
    "0.89 to 0.64": Traffic(session_count=2800, mean=0.89, recent_mean=0.64),
    "0.85 to 0.78": Traffic(recent_mean=0.78),
    "one of 50 groups": Traffic(session_count=50_000, group_count=50, mean=0.89, recent_mean=0.55),
    "in sessions": Traffic(session_count=5000, mean=0.89, recent_mean=0.64, mean_session_length=6),
    "errors from 1% to 5%": Traffic(mean=0.99, recent_mean=0.95),
    "outage in the last hour": Traffic(mean=0.99, recent_mean=0.5, recent_days=1 / 24),
}


@pytest.mark.parametrize("name", UNCHANGED_TRAFFIC)
def test_false_alarm_rate_is_within_the_nominal_rate(name):
    # At the report's own rate, 100 seeds could not tell a calibrated test from one ten times as loose.
    alarms = [bool(UNCHANGED_TRAFFIC[name].detect_decreases(seed, 0.05)) for seed in range(100)]
    assert np.mean(alarms) <= 0.05


@pytest.mark.parametrize("name", CHANGED_TRAFFIC)
def test_recent_decrease_is_detected_in_its_group_only(name):
    results = [CHANGED_TRAFFIC[name].detect_decreases(seed) for seed in range(30)]
    assert np.mean([list(decreases) == [0] for decreases in results]) >= 0.8


def test_decrease_has_the_time_and_the_means_of_the_change():
    decreases = [Traffic(mean=0.89, recent_mean=0.64).detect_decreases(seed)[0] for seed in range(20)]
    assert np.median([14 * 2 ** (decrease.step / 4) for decrease in decreases]) == pytest.approx(1, abs=0.15)
    assert np.median([decrease.previous_mean for decrease in decreases]) == pytest.approx(0.89, abs=0.01)
    assert np.median([decrease.current_mean for decrease in decreases]) == pytest.approx(0.64, abs=0.02)


def test_increase_is_not_reported():
    assert not any(Traffic(mean=0.6, recent_mean=0.9).detect_decreases(seed) for seed in range(20))


def test_earlier_increase_does_not_hide_a_decrease():
    rng = np.random.default_rng(0)
    ages = rng.random(14_000)
    values = rng.random(len(ages)) < np.select([ages < 0.07, ages < 0.35], [0.7, 0.9], 0.5)
    decreases = detect_decreases(np.zeros(len(ages), int), np.arange(len(ages)), ages, values.astype(float))
    assert (decreases[0].previous_mean, decreases[0].current_mean) == pytest.approx((0.9, 0.7), abs=0.04)


@pytest.mark.parametrize(("recent_mean", "expected_groups"), [(0.9, []), (0.6, [0])])
def test_one_long_bad_session_neither_raises_nor_hides_an_alarm(recent_mean, expected_groups):
    rng = np.random.default_rng(0)
    ages = np.concatenate([rng.random(14_000), rng.uniform(0, 0.001, 100)])
    sessions = np.minimum(np.arange(len(ages)), 14_000)
    values = (rng.random(len(ages)) < np.where(ages < 0.07, recent_mean, 0.9)) & (sessions < 14_000)
    decreases = detect_decreases(np.zeros(len(ages), int), sessions, ages, values.astype(float))
    assert list(decreases) == expected_groups
