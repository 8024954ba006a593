import asyncio

import pytest

from streams.judge import service
from streams.providers.config import load_providers
from tests.support.provider_simulator import Reply
from tests.support.sampling import (
    JUDGE_TABLE,
    PRICES,
    PROVIDER_NAMES,
    SHADOW_TABLE,
    build_requests,
    get_top_router,
    open_process,
    reply_as_judge,
)


@pytest.fixture
def samples(run_scenario, simulator, publisher):
    """Twelve samples. In each, the served answer is right and its shadow is wrong."""
    simulator.script(Reply(text="Right."), model="top", repeat=True)
    simulator.responder = lambda call: reply_as_judge(call, lambda text: float(text == "Right."))
    router = get_top_router(JUDGE_TABLE.replace("rate = 1", "rate = 0"), SHADOW_TABLE)
    run_scenario(router, lambda process: process.sample_requests(build_requests(12)))
    simulator.calls.clear()
    publisher.outcomes.clear()
    return publisher.samples


def grade_samples(run_scenario, samples, judge_table=JUDGE_TABLE):
    """Return the counts of `turnout_grades_total` in a new process."""

    async def run_judge(process):
        await process.grade_samples(samples)
        return process.metrics.grades

    return run_scenario(get_top_router(judge_table), run_judge)


def test_shadowed_request_is_graded_in_one_anonymous_call(run_scenario, samples, simulator, publisher):
    assert grade_samples(run_scenario, samples, JUDGE_TABLE.replace("rate = 1", "rate = 0")) == {"graded": 12}
    ratings = [(o["decision_id"], o["model"], o["shadow"], o["quality"]) for o in publisher.outcomes]
    assert sorted(ratings) == sorted(
        (sample["decision_id"], answer["model"], answer["shadow"], 0 if answer["shadow"] else 1)
        for sample in samples
        for answer in sample["answers"]
    )
    assert {(outcome["rater"], outcome["sample_rate"]) for outcome in publisher.outcomes} == {
        ("judge:j/grader", 1)
    }
    cost_usd = sum(outcome.get("rating_cost_usd", 0) for outcome in publisher.outcomes)
    assert (len(simulator.calls), cost_usd) == (12, pytest.approx(simulator.compute_bill(PRICES)))
    assert not any(
        name in str(call.body) for call in simulator.calls for name in ("top\n", "a/", "b/", "shadow")
    )


def test_unreadable_grade_is_a_cost_without_a_rating(run_scenario, samples, simulator, publisher):
    simulator.script(Reply(text="Both are fine."), Reply(status=400))
    assert grade_samples(run_scenario, samples[:2]) == {"unreadable": 1, "invalid_request": 1}
    [outcome] = publisher.outcomes
    assert outcome["rating_cost_usd"] == pytest.approx(simulator.compute_bill(PRICES))
    assert outcome.keys().isdisjoint({"quality", "error", "cost_usd"})


@pytest.mark.parametrize("status", [401, 429, 500, 502, 503, 504])
def test_no_sample_is_lost_in_an_outage(run_scenario, samples, simulator, tmp_path, status):
    path = simulator.write_providers_file(
        tmp_path / "providers.toml", PROVIDER_NAMES, max_retries=0, breaker_cooldown_s=0.001
    )
    simulator.script(*[Reply(status=status)] * 3 * service.MAX_SAMPLE_FAILURES)

    async def run_judge(process):
        await process.grade_samples(samples[:2])
        return process.metrics.grades

    providers = load_providers(path, simulator.environ)
    assert run_scenario(get_top_router(JUDGE_TABLE), run_judge, providers) == {"graded": 2}


def test_samples_stop_waiting_once_an_outage_exceeds_its_limit(run_scenario, samples, simulator, monkeypatch):
    simulator.script(*[Reply(status=500)] * 3)

    async def run_judge(process):
        grade_sample = process.judge.grade_sample
        assert not await grade_sample(samples[0])
        monkeypatch.setattr(service, "MAX_OUTAGE_S", 1e-6)
        assert [await grade_sample(sample) for sample in samples[:3]] == [True] * 3
        simulator.script(Reply(status=500))
        assert not await grade_sample(samples[3])  # a new outage
        return process.metrics.grades

    assert run_scenario(get_top_router(JUDGE_TABLE), run_judge) == {"server_error": 2, "graded": 1}


def test_sample_that_fails_while_others_are_graded_stops_waiting(run_scenario, samples, simulator):
    async def run_judge(process):
        results = []
        for other in samples[1 : service.MAX_SAMPLE_FAILURES + 1]:
            simulator.script(Reply(status=500))
            results.append(await process.judge.grade_sample(samples[0]))
            await process.judge.grade_sample(other)
        return results

    expected = [False] * (service.MAX_SAMPLE_FAILURES - 1) + [True]
    assert run_scenario(get_top_router(JUDGE_TABLE), run_judge) == expected


def test_redelivered_sample_is_not_paid_for_twice(run_scenario, samples, simulator):
    simulator.script(Reply(text="Unreadable."))
    assert grade_samples(run_scenario, samples[:6] * 2) == {"graded": 5, "unreadable": 1, "duplicate": 6}
    assert grade_samples(run_scenario, samples) == {"graded": 6, "duplicate": 6}
    assert len(simulator.calls) == 12


def test_judge_budget_holds_across_processes_and_restarts(providers, samples, simulator, publisher):
    # $0.001 for each call, which is about the estimate.
    simulator.script(Reply(usage={"input_tokens": 200, "output_tokens": 200}), repeat=True)
    router = get_top_router(JUDGE_TABLE.replace("daily_usd = 10", "daily_usd = 0.0025"))

    async def run_process(own_samples):
        async with open_process(router, providers, publisher) as process:
            await process.grade_samples(own_samples)

    async def run_processes():
        await asyncio.gather(run_process(samples[:5]), run_process(samples[5:10]))
        call_count = len(simulator.calls)
        assert 3 <= call_count <= 6
        await run_process(samples[10:])
        assert len(simulator.calls) == call_count

    asyncio.run(run_processes())


def test_only_the_live_policy_names_the_judge(run_scenario, samples, simulator):
    assert grade_samples(run_scenario, samples, "") == {"no_judge": 12}
    grade_samples(run_scenario, samples[:1], JUDGE_TABLE.replace("j/grader", "a/mid"))
    assert [call.model for call in simulator.calls] == ["mid"]


def test_disabled_judge_is_not_called(run_scenario, samples, simulator):
    async def run_judge(process):
        process.state.disabled_models.add("j/grader")
        await process.grade_samples(samples)
        return process.metrics.grades

    assert run_scenario(get_top_router(JUDGE_TABLE), run_judge) == {"disabled": 12}
    assert not simulator.calls


def test_sample_waits_while_the_spend_is_unknown(run_scenario, samples, simulator):
    async def run_judge(process):
        catch_up = process.state.wait_until_caught_up

        async def time_out_once():
            assert not simulator.calls
            process.state.wait_until_caught_up = catch_up
            raise TimeoutError

        process.state.wait_until_caught_up = time_out_once
        await process.grade_samples(samples[:1])
        return process.metrics.grades

    assert run_scenario(get_top_router(JUDGE_TABLE), run_judge) == {"graded": 1}


def test_judge_stops_at_a_limit_of_the_policy_that_routed(run_scenario, samples, simulator):
    routing_router = get_top_router(JUDGE_TABLE, "limits = { daily_usd = 0 }")

    async def run_judge(process):
        await process.judge.grade_sample(samples[0], routing_router)
        return process.metrics.grades

    assert run_scenario(get_top_router(), run_judge) == {"over_budget": 1}
    assert not simulator.calls
