"""Simulated traffic whose true quality and cost are known for any boundaries.

A quality function maps arrays of tier ranks and scores to the probability of a good answer.
"""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np

from analytics.datasets.examples import Examples, LogSummary, build_observations
from analytics.optimize.evaluator import Routing
from analytics.optimize.exploration import compute_exploration
from analytics.optimize.job import build_labeled_examples, load_store_examples, tune_policy
from analytics.optimize.objective import Objective
from analytics.optimize.thresholds.space import choose_by_boundaries
from analytics.scope import Scope
from analytics.store.reader import connect
from router import Router
from router.policy.loading import build_policy
from tests.support.stores import fill_store

START_TIME = datetime(2026, 3, 1, tzinfo=UTC)
MAX_PROMPT_LENGTH = 200
INPUT_PRICES_BY_TIER_COUNT = {2: [0.1, 3.0], 4: [0.1, 0.5, 3.0, 10.0]}


def make_length_policy(boundaries, exploration=0.2, **overrides):
    """The score is the prompt's length divided by `MAX_PROMPT_LENGTH`. Tier `tN` has the model `acme/mN`."""
    prices = INPUT_PRICES_BY_TIER_COUNT[len(boundaries) + 1]
    model_spec = {"context_window": 100_000, "capabilities": ["tools"]}
    length_signal = {
        "feature": "chars",
        "steps": [[0, 0], [MAX_PROMPT_LENGTH, 1]],
        "smooth": True,
        "weight": 1,
    }
    policy = {
        "format": 1,
        "name": "length",
        "boundaries": boundaries,
        "exploration": exploration,
        "tiers": [{"name": f"t{rank}", "models": [f"acme/m{rank}"]} for rank in range(len(prices))],
        "models": {
            f"acme/m{rank}": model_spec | {"input_price": price, "output_price": 4 * price}
            for rank, price in enumerate(prices)
        },
        "signals": {"length": length_signal},
    }
    return build_policy(policy | overrides)


def make_requests(count, first_id=0, **fields):
    """Scores are uniform between 0 and 1, and timestamps are one second apart."""
    lengths = np.random.default_rng(first_id).integers(1, MAX_PROMPT_LENGTH, count)
    return [
        {"id": request_id, "ts": (START_TIME + timedelta(seconds=request_id)).isoformat()}
        | {"prompt": "x" * length}
        | fields
        for request_id, length in enumerate(lengths, first_id)
    ]


def make_step_quality(*thresholds, high=0.9, low=0.4):
    """A tier's quality is `high` for scores below its threshold, else `low`. The top tier's is `high`."""
    return lambda rank, score: np.where(score < np.array([*thresholds, np.inf])[rank], high, low)


def make_constant_quality(*tier_qualities):
    """Quality is independent of the score."""
    return lambda rank, score: np.array(tier_qualities)[rank] + np.zeros_like(score)


def compute_linear_quality(rank, score):
    """The quality gap between two tiers grows linearly with the score."""
    return np.where(rank == 0, 0.85 - 0.4 * score, 0.85 - 0.05 * score)


def compute_true_quality(quality_function, policy, **fields):
    """Return the quality of `policy` as served, on requests with `fields`, by the router's own choices."""
    router = Router(policy)
    rate = policy.exploration
    qualities = []
    for length in range(1, MAX_PROMPT_LENGTH):
        decision = router.route({"prompt": "x" * length} | fields)
        ranks = [int(model[-1]) for model in (decision["proposed_model"], *decision["eligible_models"])]
        proposed, *explored = quality_function(np.array(ranks), length / MAX_PROMPT_LENGTH)
        qualities.append(
            (1 - rate) * proposed + rate * np.average(explored, weights=decision.get("eligible_weights"))
        )
    return np.mean(qualities)


def make_bernoulli_rater(quality_function, seed=0):
    """Return `outcomes` for `fill_store` that rate each answer 0 or 1."""
    rng = np.random.default_rng(seed)
    return lambda decision: {"quality": float(rng.random() < _compute_quality(quality_function, decision))}


def make_exact_rater(quality_function):
    """Return `outcomes` for `fill_store` that rate each answer at its true quality, without noise."""
    return lambda decision: {"quality": _compute_quality(quality_function, decision)}


def _compute_quality(quality_function, decision):
    return float(quality_function(int(decision["tier"][1:]), decision["score"] or 0))


def fill_rated_store(directory, policy, quality_function, count, first_id=0, **fields):
    rater = make_bernoulli_rater(quality_function, seed=first_id)
    return fill_store(directory, make_requests(count, first_id, **fields), policy, rater)


def load_examples(directory, policy, scope=None, **options):
    with connect(directory) as db:
        return load_store_examples(db, policy, scope or Scope(), use_text=False, **options)


def tune_store(directory, policy, scope=None, **objective):
    return tune_policy(load_examples(directory, policy, scope), policy, Objective(**objective))


@cache
def _encode_population(tier_count):
    policy = make_length_policy([0.5] * (tier_count - 1))
    outcomes = [{"model": model, "quality": 0} for model in policy.models]
    rows = [{"prompt": "x" * length, "outcomes": outcomes} for length in range(1, MAX_PROMPT_LENGTH)]
    return build_labeled_examples(rows, policy, use_text=False).requests


class SimulatedLog:
    """A log of length policies that is held in memory, so that a test can afford many seeds."""

    def __init__(self, seed, tier_count=2):
        self._rng = np.random.default_rng(seed)
        self._requests = _encode_population(tier_count)
        self._batches = []
        self._propensity_sums = np.zeros((len(self._requests), tier_count))

    def serve_requests(self, policy, quality_function, count, session_length=1):
        """Log `count` rated requests. A session is explored as one, and rated with the mean of its turns."""
        rng = self._rng
        routing = self._build_routing(policy)
        rows = rng.integers(len(self._requests), size=count)
        is_explored = rng.random(count // session_length).repeat(session_length) < policy.exploration
        draws = rng.choice(len(policy.tiers), count // session_length, p=routing.exploration.probabilities[0])
        arms = np.where(is_explored, draws.repeat(session_length), routing.choices[rows])
        ratings = rng.random(count) < quality_function(arms, self._requests.scores[rows])
        ratings = ratings.reshape(-1, session_length).mean(axis=1).repeat(session_length)
        sessions = rng.integers(2**62, size=count // session_length).repeat(session_length)
        np.add.at(self._propensity_sums, rows, routing.compute_probabilities()[rows])
        self._batches.append((rows, arms, ratings, sessions, np.full(count, session_length > 1)))
        return self

    def tune_policy(self, policy, **objective):
        rows, arms, ratings, sessions, shared_mask = map(np.concatenate, zip(*self._batches, strict=True))
        counts = np.bincount(rows, minlength=len(self._requests)).astype(float)
        requests = replace(self._requests, decision_counts=counts)
        times = np.arange(len(rows)) * 10**6
        observations = build_observations(requests, rows, arms, ratings, times, sessions)
        log = LogSummary(
            scope=Scope(),
            period=(START_TIME, START_TIME),
            versions=[],
            rater="team",
            rating_rate=1,
            is_rating_random=False,
            rating_imbalance=None,
            off_policy_count=len(rows),
            stale_word_lists=[],
            trained_mask=np.zeros(len(rows), bool),
            predictions=np.zeros((len(requests), 0)),
        )
        examples = Examples(
            requests,
            ratings=replace(observations, shared_mask=shared_mask),
            costs=observations.select_rows(rows[:0]),
            sampled_counts=counts,
            propensities=self._propensity_sums / counts.clip(1)[:, None],
            rated_count=len(rows),
            use_text=False,
            log=log,
        )
        return tune_policy(examples, policy, Objective(**objective))

    def compute_quality(self, policy, quality_function):
        """Return the true quality of `policy` as served."""
        probabilities = self._build_routing(policy).compute_probabilities()
        qualities = quality_function(np.arange(len(policy.tiers))[None], self._requests.scores[:, None])
        return (probabilities * qualities).sum(axis=1).mean()

    def _build_routing(self, policy):
        requests = self._requests
        exploration = compute_exploration(policy, requests, requests.options.score_explored_mask)
        return Routing(choose_by_boundaries(policy, requests), exploration)
