"""From the store's decisions and outcomes to the optimizer's observations."""

import numpy as np
import pytest

from analytics.datasets import sampling
from analytics.datasets.logged import DIFFERENT_ROUTES, SUBSTITUTED
from analytics.store.writer import Store
from router import Router
from router.policy.loading import revise
from router.pricing.table import SharedPrices, build_price_table
from tests.support.stores import fill_store, make_outcome, write_decisions, write_outcomes
from tests.support.tuning import load_examples, make_length_policy, make_requests, tune_store

ON_TOP = make_length_policy([0], 0)
TOKENS = {"input_tokens": 1000, "output_tokens": 100}


def set_top_prices(policy, input_price, output_price):
    models = policy.to_dict()["models"]
    models["acme/m1"] |= {"input_price": input_price, "output_price": output_price}
    return revise(policy, models=models)


def test_propensities_are_those_of_the_weighted_draw_plus_the_shadow_rate(tmp_path):
    def get_outcomes(decision):
        return {"model": "acme/m0", "shadow": True, "quality": 1} if decision["id"] % 10 == 0 else None

    policy = revise(make_length_policy([0.5], 0.4), exploration_weights={"acme/m0": 3})
    fill_store(tmp_path, make_requests(500), policy, get_outcomes)
    examples = load_examples(tmp_path, policy)
    expected = np.where(examples.requests.scores[:, None] < 0.5, [1, 0.1], [0.4, 0.7])
    assert examples.propensities == pytest.approx(expected)


def test_an_observation_covers_the_whole_route(tmp_path):
    failure = {"error": "timeout", "cost_usd": 1}
    outcomes = [
        {"quality": 0.9, "cost_usd": 1},
        [failure, {"model": "acme/m0", "attempt": 2, "quality": 0.5, "cost_usd": 2}],
        [failure, failure | {"model": "acme/m0", "attempt": 2}],
        {"model": "acme/m0", "quality": 0.1, "cost_usd": 8},
        [{"quality": 0.8, "cost_usd": 4}, {"model": "m0", "shadow": True, "quality": 0.7, "cost_usd": 5}],
    ]
    fill_store(tmp_path, make_requests(5), ON_TOP, lambda decision: outcomes[decision["id"]])
    examples = load_examples(tmp_path, ON_TOP)
    assert examples.ratings.arms.tolist() == [1, 1, 1, 1, 0]
    assert examples.ratings.values.tolist() == [0.9, 0.5, 0, 0.8, 0.7]
    assert examples.costs.values.tolist() == [1, 3, 2, 4, 5]
    assert examples.excluded_counts == {SUBSTITUTED: 1}


def test_failures_are_thinned_to_the_rate_at_which_answers_are_rated(tmp_path):
    def get_outcome(decision):
        if decision["id"] % 5 == 0:
            return {"error": "timeout"}
        return {"quality": 1} if decision["id"] % 7 == 0 else None

    fill_store(tmp_path, make_requests(2000), ON_TOP, get_outcome)
    assert load_examples(tmp_path, ON_TOP).ratings.values.mean() == pytest.approx(0.8, abs=0.05)


def test_a_sample_draws_failures_with_the_ratings_of_their_sessions(tmp_path, monkeypatch):
    requests = [request | {"session_id": request["id"] // 20} for request in make_requests(2000)]
    fill_store(tmp_path, requests, ON_TOP, lambda d: {"quality": 1} if d["id"] % 20 else {"error": "timeout"})
    monkeypatch.setattr(sampling, "MAX_DECISIONS", 600)
    ratings = load_examples(tmp_path, ON_TOP).ratings
    assert ratings.values.mean() == pytest.approx(0.95, abs=0.01)
    assert set(ratings.sessions[ratings.values == 0]) <= set(ratings.sessions[ratings.values == 1])


def test_a_sample_has_the_costs_of_failures_at_their_true_rate(tmp_path, monkeypatch):
    def get_outcome(decision):
        if decision["id"] % 10 == 1:
            return {"error": "timeout", "cost_usd": 0}
        return {"cost_usd": 1, "quality": 1 if decision["id"] % 20 == 0 else None}

    fill_store(tmp_path, make_requests(4000), ON_TOP, get_outcome)
    monkeypatch.setattr(sampling, "MAX_DECISIONS", 600)
    assert load_examples(tmp_path, ON_TOP).costs.values.mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(
    ("outcome", "expected_cost"),
    [
        (TOKENS, 1000 * 6e-6 + 100 * 48e-6),
        (TOKENS | {"cost_usd": (1000 * 3e-6 + 100 * 12e-6) / 2}, (1000 * 6e-6 + 100 * 48e-6) / 2),
        ({"cost_usd": 1.2}, 4.8),
    ],
    ids=["tokens", "tokens at a discount", "only a cost"],
)
def test_costs_are_at_todays_prices(tmp_path, outcome, expected_cost):
    fill_store(tmp_path, make_requests(3), ON_TOP, lambda _: outcome)
    costs = load_examples(tmp_path, set_top_prices(ON_TOP, 6, 48)).costs.values
    assert costs == pytest.approx([expected_cost] * 3, rel=1e-3)


def test_a_change_of_shared_prices_is_applied(tmp_path):
    def build_table(price):
        models = {model: {"input_price": price, "output_price": price} for model in ON_TOP.models}
        return build_price_table(SharedPrices.model_validate({"models": models}))

    policy = revise(ON_TOP, format=2, models={model: {"context_window": 10_000} for model in ON_TOP.models})
    fill_store(tmp_path, make_requests(3), Router(policy, build_table(1)), lambda _: {"cost_usd": 1})
    assert load_examples(tmp_path, policy, prices=build_table(3)).costs.values == pytest.approx([3] * 3)


def test_the_logged_estimate_shows_a_price_change_if_the_policy_is_not_stored(tmp_path):
    decisions = list(map(Router(ON_TOP).route, make_requests(3)))
    store = Store(tmp_path)
    write_decisions(store, decisions)
    write_outcomes(store, [make_outcome(decision, cost_usd=1) for decision in decisions])
    assert load_examples(tmp_path, set_top_prices(ON_TOP, 6, 24)).costs.values == pytest.approx([2] * 3)


def test_the_cost_per_request_is_the_bill_that_the_tokens_give(tmp_path):
    fill_store(tmp_path, make_requests(200), ON_TOP, lambda _: TOKENS)
    result = tune_store(tmp_path, ON_TOP, share={"t0": 0.5})
    assert result.current.cost_per_request == pytest.approx(1000 * 3e-6 + 100 * 12e-6, rel=0.01)


def test_other_versions_are_pooled_unless_their_options_differ(tmp_path):
    tiers = ON_TOP.to_dict()["tiers"]
    versions = [
        ON_TOP,
        revise(ON_TOP, boundaries=[0.5], signals={"words": {"feature": "words", "weight": 1}}),
        revise(ON_TOP, tiers=[tiers[0], tiers[1] | {"options": {"reasoning_effort": "high"}}]),
    ]
    for index, policy in enumerate(versions):
        fill_store(tmp_path, make_requests(10, 10 * index), policy, lambda _: {"quality": 1})
    examples = load_examples(tmp_path, ON_TOP)
    assert (len(examples.ratings), examples.excluded_counts) == (20, {DIFFERENT_ROUTES: 10})
    assert examples.requests.decision_counts.sum() == 30


def test_rows_of_feature_version_1_are_used(tmp_path):
    decisions = list(map(Router(ON_TOP).route, make_requests(5)))
    for decision in decisions:
        decision["features"]["version"] = 1
        del decision["features"]["request_tokens"], decision["prices"]
    store = Store(tmp_path)
    store.write_policies([ON_TOP])
    write_decisions(store, decisions)
    write_outcomes(store, [make_outcome(decision, quality=1, cost_usd=1) for decision in decisions])
    examples = load_examples(tmp_path, ON_TOP)
    assert examples.ratings.values.tolist() == examples.costs.values.tolist() == [1] * 5


@pytest.mark.parametrize("is_rated_by_session", [True, False])
def test_a_rating_that_covers_a_session_is_recognized(tmp_path, is_rated_by_session):
    requests = [request | {"session_id": f"s{request['id'] // 4}"} for request in make_requests(200)]
    ratings = np.random.default_rng(0).integers(2, size=200).tolist()
    turn_count = 4 if is_rated_by_session else 1
    fill_store(
        tmp_path, requests, ON_TOP, lambda decision: {"quality": ratings[decision["id"] // turn_count]}
    )
    observations = load_examples(tmp_path, ON_TOP).ratings
    assert len(set(observations.sessions)) == 50
    assert set(observations.shared_mask) == {is_rated_by_session}


def test_a_sample_keeps_the_explored_ratings_and_represents_the_traffic(tmp_path, monkeypatch):
    policy = make_length_policy([0.2], 0.1)
    decisions = fill_store(tmp_path, make_requests(3000), policy, lambda _: {"quality": 1})
    monkeypatch.setattr(sampling, "MAX_DECISIONS", 800)
    examples = load_examples(tmp_path, policy)
    requests = examples.requests
    assert len(examples.ratings) == pytest.approx(800, rel=0.1)
    assert examples.log.off_policy_count == sum(d["model"] != d["proposed_model"] for d in decisions)
    assert requests.decision_counts.sum() == pytest.approx(3000, rel=0.1)
    assert requests.shares @ requests.scores == pytest.approx(0.5, abs=0.04)
    assert "sample" in examples.notes[0]


def test_only_one_raters_ratings_are_read_and_a_draw_is_random_at_any_rate(tmp_path):
    def fill_sampled_store(policy, first_id, interval):
        def get_outcomes(decision):
            grade = {"rater": "judge", "quality": 0.5, "sample_rate": 1 / interval}
            outcomes = [{"quality": 1}] if decision["id"] % 50 == 1 else []
            if decision["id"] % interval == 0:
                outcomes += [grade, grade | {"model": "acme/m0", "shadow": True, "quality": 0.25}]
            return outcomes

        fill_store(tmp_path, make_requests(500, first_id), policy, get_outcomes)

    fill_sampled_store(ON_TOP, 0, 4)
    fill_sampled_store(make_length_policy([0.9], 0), 500, 20)
    examples = load_examples(tmp_path, ON_TOP)
    assert (examples.log.rater, examples.log.is_rating_random) == ("judge", True)
    assert sorted(examples.ratings.values) == [0.25] * 150 + [0.5] * 150
    assert any("ratings by judge" in note for note in examples.notes)
    examples = load_examples(tmp_path, ON_TOP, rater="team")
    assert (examples.ratings.values.tolist(), examples.log.is_rating_random) == ([1] * 20, False)


def test_a_draw_is_not_random_if_grading_fails_mostly_on_one_model(tmp_path):
    def get_outcome(decision):
        has_failed = decision["model"] == "acme/m0" and decision["id"] % 5
        return {
            "rater": "judge",
            "sample_rate": 1,
            "rating_cost_usd": 0,
            "quality": None if has_failed else 1,
        }

    policy = make_length_policy([0.5], 0)
    fill_store(tmp_path, make_requests(400), policy, get_outcome)
    log = load_examples(tmp_path, policy).log
    assert log.rating_imbalance
    assert not log.is_rating_random
