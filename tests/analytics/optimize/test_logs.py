"""The conditions of real logs that depend on what the store holds, on simulated traffic."""

import numpy as np
import pytest

from analytics.optimize.job import learn_policy, tune_policy
from analytics.optimize.objective import Objective
from analytics.optimize.output import print_result
from analytics.scope import Scope
from router import Router
from router.policy.loading import revise
from tests.support.stores import fill_store
from tests.support.tuning import (
    compute_true_quality,
    load_examples,
    make_bernoulli_rater,
    make_constant_quality,
    make_length_policy,
    make_requests,
    make_step_quality,
    tune_store,
)

POLICY = make_length_policy([0], 0.4)
EQUAL_QUALITY = make_constant_quality(0.9, 0.9)
POOR_CHEAP_QUALITY = make_constant_quality(0.4, 0.9)
both_jobs = pytest.mark.parametrize("run_job", [tune_policy, learn_policy])


def get_probability(policy, model, **fields):
    """Return the share of the requests with `fields` for which `policy` proposes `model`."""
    router = Router(policy)
    return np.mean(
        [router.route(request)["proposed_model"] == model for request in make_requests(100, **fields)]
    )


def fill_segmented_store(directory, key, sizes):
    """The cheap model is poor for the labels that start with `hard`, and as good as the other elsewhere."""
    labels = np.random.default_rng(0).permutation(np.repeat(list(sizes), list(sizes.values()))).tolist()
    requests = [
        request | {key: label} for request, label in zip(make_requests(len(labels)), labels, strict=True)
    ]
    rate_easy = make_bernoulli_rater(EQUAL_QUALITY)
    rate_hard = make_bernoulli_rater(POOR_CHEAP_QUALITY, seed=1)
    fill_store(
        directory, requests, POLICY, lambda d: (rate_hard if d[key].startswith("hard") else rate_easy)(d)
    )
    return directory


@pytest.fixture(scope="module")
def workload_store(tmp_path_factory):
    return fill_segmented_store(tmp_path_factory.mktemp("store"), "workload", {"easy": 2000, "hard": 1000})


@pytest.fixture(scope="module")
def tenant_store(tmp_path_factory):
    sizes = {"big": 3500, "hard": 250} | {f"hard-{index}": 10 for index in range(20)}
    return fill_segmented_store(tmp_path_factory.mktemp("store"), "tenant", sizes)


@both_jobs
def test_each_workload_gets_its_own_mix(workload_store, run_job, capsys):
    result = run_job(load_examples(workload_store, POLICY), POLICY, Objective(keep_quality=0.95))
    easy, hard = result.workloads
    assert (result.status, easy.workload, hard.workload) == ("changed", "easy", "hard")
    assert get_probability(result.policy, "acme/m0", workload="easy") > 0.9
    assert get_probability(result.policy, "acme/m0", workload="hard") < 0.5
    assert easy.proposed.cost_per_request < 0.7 * easy.current.cost_per_request
    assert hard.current.quality == pytest.approx(0.8, abs=0.03)
    assert hard.current.mix == pytest.approx({"acme/m0": 0.2, "acme/m1": 0.8})
    print_result(result)
    assert "acme/m1 80%, acme/m0 20%" in capsys.readouterr().out


def test_a_workload_scope_changes_only_that_workload(workload_store):
    policy = tune_store(workload_store, POLICY, Scope(workload="easy"), keep_quality=0.95).policy
    assert revise(policy, workloads={}) == POLICY
    assert get_probability(policy, "acme/m0", workload="easy") > 0.7


def test_a_tenant_scope_tunes_the_table_of_that_tenant(workload_store):
    policy = revise(POLICY, tenants={"default": {"boundaries": [0]}})
    assert tune_store(workload_store, policy, keep_quality=0.7).policy.tenants == policy.tenants
    tuned = tune_store(workload_store, policy, Scope("default"), keep_quality=0.7).policy
    assert tuned.boundaries == policy.boundaries
    assert get_probability(tuned, "acme/m0") > 0.9


@both_jobs
def test_harmed_tenants_are_protected_and_named(tenant_store, run_job):
    result = run_job(load_examples(tenant_store, POLICY), POLICY, Objective(keep_quality=0.9))
    assert result.status == "changed"
    assert {"hard", "hard-7"} <= set(result.protected_tenants)
    assert "big" not in result.protected_tenants
    assert "hard" in result.notes[0]
    assert get_probability(result.policy, "acme/m0", tenant="big") > 0.8
    for tenant in ("hard", "hard-7"):
        assert compute_true_quality(POOR_CHEAP_QUALITY, result.policy, tenant=tenant) > 0.87 * 0.9


def test_a_tenant_that_the_current_policy_harms_is_protected(tenant_store):
    policy = make_length_policy([1], 0.01)
    result = tune_store(tenant_store, policy, keep_quality=0.85)
    assert (result.status, result.policy.boundaries) == ("changed", policy.boundaries)
    assert get_probability(result.policy, "acme/m1", tenant="hard") > 0.6


@both_jobs
def test_a_price_rise_counts_against_max_cost(tmp_path, run_job):
    rate_answer = make_bernoulli_rater(make_step_quality(0.3))
    fill_store(
        tmp_path, make_requests(1500), POLICY, lambda d: rate_answer(d) | {"cost_usd": d["estimated_cost"]}
    )
    models = POLICY.to_dict()["models"]
    models["acme/m1"] |= {"input_price": 9, "output_price": 36}
    policy = revise(POLICY, models=models)
    result = run_job(load_examples(tmp_path, policy), policy, Objective(max_cost=0.01))
    router = Router(result.policy)
    true_cost = np.mean([router.route(request)["estimated_cost"] for request in make_requests(2000, 1)])
    assert result.status == "changed"
    assert 0.008 < true_cost < 0.0107
    assert any("rescaled to today's prices: acme/m1" in note for note in result.notes)


@both_jobs
def test_a_failing_model_is_charged_for_its_fallbacks(tmp_path, run_job):
    def get_outcomes(decision):
        if decision["model"] == "acme/m1":
            return {"quality": 0.9, "cost_usd": 0.01}
        if decision["id"] % 4:
            return {"quality": 0.5, "cost_usd": 0.001}
        fallback = {"model": "acme/m1", "attempt": 2, "quality": 0.9, "cost_usd": 0.01}
        return [{"error": "503", "cost_usd": 0.001}, fallback]

    policy = make_length_policy([0.5], 0.5)
    fill_store(tmp_path, make_requests(2000), policy, get_outcomes)
    alone = run_job(load_examples(tmp_path, policy), policy, Objective()).models[0].alone
    assert alone.cost_per_request == pytest.approx(0.001 + 0.01 / 4, rel=0.12)
    assert alone.quality == pytest.approx(0.6, abs=0.02)


def test_no_absolute_quality_is_claimed_if_few_answers_are_rated(tmp_path):
    """Bad answers are rated four times as often as good ones."""
    rng = np.random.default_rng(0)
    rate_answer = make_bernoulli_rater(make_constant_quality(0.6, 0.7), seed=1)

    def get_outcome(decision):
        outcome = rate_answer(decision)
        return outcome if rng.random() < (0.1 if outcome["quality"] else 0.4) else None

    fill_store(tmp_path, make_requests(2000), POLICY, get_outcome)
    result = tune_store(tmp_path, POLICY)
    assert (result.current.quality, result.best_single.quality_interval, result.quality_bar) == (
        None,
        None,
        None,
    )
    assert 0.85 < result.current.relative_quality < 1.05
    assert "--random-ratings" in result.notes[0]
    examples = load_examples(tmp_path, POLICY, is_rating_random=True)
    assert tune_policy(examples, POLICY, Objective()).current.quality is not None


def test_a_new_model_gets_half_of_the_exploration_at_once(workload_store):
    document = tune_store(workload_store, POLICY, keep_quality=0.95).policy.to_dict()
    tiers = [*document["tiers"], {"name": "t2", "models": ["acme/m2"]}]
    models = document["models"] | {"acme/m2": document["models"]["acme/m1"]}
    policy = revise(
        POLICY,
        tiers=tiers,
        models=models,
        boundaries=[0, 2],
        exploration_weights=document["exploration_weights"],
    )
    assert Router(policy).route("x")["eligible_weights"][2] == pytest.approx(0.5, abs=0.02)
    assert "acme/m2" in tune_store(workload_store, policy).ratings_needed


def make_distinct_requests(count):
    """Return requests whose prompts differ in their features, so that none counts as a repeat."""
    rng = np.random.default_rng(0)
    return [
        request | {"prompt": "".join(rng.choice(list("xX1 ,."), 100))} for request in make_requests(count)
    ]


@pytest.mark.parametrize("is_rated_by_session", [False, True])
def test_long_sessions_count_for_all_of_their_requests(tmp_path, is_rated_by_session):
    """Half of the requests are in long sessions, in which the cheap model is worse and both cost less."""
    rng = np.random.default_rng(0)
    noise = rng.uniform(-0.1, 0.1, 2000).tolist()

    def get_outcome(decision):
        index = decision["id"]
        if not decision["session_id"]:
            return {"quality": 0.8 + noise[index], "cost_usd": decision["estimated_cost"]}
        quality = (0.4 if decision["model"] == "acme/m0" else 0.8) + noise[index // 20]
        turn_noise = 0 if is_rated_by_session else noise[index] / 2
        return {"quality": quality + turn_noise, "cost_usd": 0.2 * decision["estimated_cost"]}

    requests = [
        request | {"session_id": request["id"] // 20} if request["id"] % 2 else request
        for request in make_distinct_requests(2000)
    ]
    policy = revise(POLICY, exploration=1)
    decisions = fill_store(tmp_path, requests, policy, get_outcome)
    cheap, top = (model.alone for model in tune_store(tmp_path, policy).models)
    assert cheap.quality == pytest.approx(0.6, abs=0.04)
    assert top.cost_per_request == pytest.approx(0.6 * decisions[0]["top_tier_cost"], rel=0.1)


def test_failures_do_not_outweigh_the_ratings_of_a_few_sessions(tmp_path):
    def get_outcome(decision):
        session_index = decision["id"] // 20
        if decision["id"] % 20 == 7:
            return {"error": "timeout"}
        return None if session_index % 3 else {"quality": 0.7 + 0.1 * (session_index % 4)}

    requests = [request | {"session_id": request["id"] // 20} for request in make_distinct_requests(3000)]
    fill_store(tmp_path, requests, POLICY, get_outcome)
    examples = load_examples(tmp_path, POLICY, is_rating_random=True)
    assert tune_policy(examples, POLICY, Objective()).best_single.quality == pytest.approx(
        0.95 * 0.85, abs=0.05
    )


def test_repeated_prompts_count_for_all_of_their_requests(tmp_path):
    """Half of the requests repeat 200 prompts, for which the cheap model is worse and both cost less."""
    noise = np.random.default_rng(0).uniform(-0.1, 0.1, 3000).tolist()

    def get_outcome(decision):
        index = decision["id"]
        if index % 2 == 0:
            return {"quality": 0.8 + noise[index], "cost_usd": decision["estimated_cost"]}
        quality = (0.4 if decision["model"] == "acme/m0" else 0.8) + noise[index % 400]
        return {"quality": quality, "cost_usd": 0.2 * decision["estimated_cost"]}

    requests = make_distinct_requests(3000)
    for request in requests[1::2]:
        request["prompt"] = requests[request["id"] % 400]["prompt"]
    policy = revise(POLICY, exploration=1)
    decisions = fill_store(tmp_path, requests, policy, get_outcome)
    cheap, top = (model.alone for model in tune_store(tmp_path, policy).models)
    assert cheap.quality == pytest.approx(0.6, abs=0.04)
    assert top.cost_per_request == pytest.approx(0.6 * decisions[0]["top_tier_cost"], rel=0.1)
