"""One model and its fallbacks, streamed and not."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

from streams.execution.executor import fail_decision
from tests.support.execution import PRICES, execute_run, get_tier_router, make_run
from tests.support.policies import get_router
from tests.support.provider_calls import APIS, BODIES, wait_for_condition
from tests.support.provider_simulator import Reply

for_both_modes = pytest.mark.parametrize("is_stream", [False, True])


@pytest.mark.parametrize("ts", ["2020-01-01T00:00:00Z", "2150-01-01T00:00:00Z"])
def test_a_call_is_priced_at_its_own_time_whatever_the_request_s_ts(harness, simulator, ts):
    router = get_router("""
        format = 2
        extends = "default"
        [models."a/model"]
        input_price = 1
        output_price = 0
        context_window = 9000
        price_rules = [
            { start_date = 2021-01-01, input_price = 2 },
            { start_date = 2100-01-01, input_price = 4 },
        ]
    """)
    simulator.script(Reply(usage={"input_tokens": 1000}))
    run = harness.execute_request(router, {"prompt": "Hi", "pin": "a/model", "ts": ts})
    assert run.cost_usd == pytest.approx(0.002)


@pytest.mark.parametrize(("budget_usd", "expected_limits"), [(0.01, [1000]), (0.001, [])])
def test_the_budget_holds_at_the_prices_of_the_call(harness, simulator, budget_usd, expected_limits):
    router = get_router("""
        format = 2
        extends = "default"
        [models."a/model"]
        input_price = 0
        output_price = 1
        context_window = 90000
        price_rules = [{ start_date = 2021-01-01, output_price = 10 }]
    """)
    request = {"prompt": "Hi", "pin": "a/model", "ts": "2020-01-01T00:00:00Z", "budget_usd": budget_usd}
    run = harness.execute_request(router, request)
    assert [call.body["max_tokens"] for call in simulator.calls] == expected_limits
    assert run.event["error"] == (None if expected_limits else "budget_exceeded")


@for_both_modes
@pytest.mark.parametrize("api", APIS)
def test_answer_costs_what_the_provider_bills(harness, simulator, api, is_stream):
    usage = {"input_tokens": 9000, "cache_read_tokens": 4000, "output_tokens": 700}
    simulator.script(Reply(text="Paris.", usage=usage))
    request = BODIES[api] | {"api": api, "id": 7, "tenant": "acme", "session_id": "s1"}
    run = harness.execute_request(get_router("default"), request, is_stream=is_stream)
    [outcome] = run.outcomes
    assert outcome.items() >= (usage | {"tenant": "acme", "session_id": "s1"}).items()
    assert outcome["cost_usd"] == pytest.approx(simulator.compute_bill(), rel=1e-9)
    assert "error" not in outcome
    event = json.loads(run.result.encode_event())
    copied = {name: run.decision[name] for name in ("id", "tenant", "session_id", "model", "tier", "api")}
    assert event.items() >= (copied | {"status": "ok", "error": None}).items()
    assert "Paris." in (run.streamed.decode() if is_stream else json.dumps(event["response"]))


def test_cost_excludes_the_cost_factor_of_the_tier(harness, simulator):
    run = harness.execute_request(get_tier_router(), {"prompt": "Hi", "pin": "complex"})
    assert run.cost_usd == pytest.approx(simulator.compute_bill(PRICES))


@for_both_modes
def test_refused_decision_calls_no_model(harness, simulator, is_stream):
    run = harness.execute_request(get_tier_router(), {"prompt": "Hi", "budget_usd": 0}, is_stream=is_stream)
    assert (run.event["status"], run.event["error"]) == ("refused", run.decision["reasoning"])
    assert (run.outcomes, simulator.calls) == ([], [])


@for_both_modes
def test_passed_deadline_calls_no_model(harness, simulator, is_stream):
    request = {"prompt": "Hi", "deadline": datetime.now(UTC) - timedelta(seconds=1)}
    run = harness.execute_request(get_tier_router(), request, is_stream=is_stream)
    assert (run.event["status"], run.event["error"]) == ("failed", "deadline_exceeded")
    assert run.list_fields("error", "cost_usd") == [("deadline_exceeded", 0)]
    assert simulator.calls == []


def test_deadline_ends_a_call_without_a_fallback(harness, simulator):
    simulator.script(Reply(hold=True))
    router = get_tier_router()
    run = harness.execute_request(
        router, {"prompt": "Hi", "deadline": datetime.now(UTC) + timedelta(seconds=0.5)}
    )
    assert run.event["error"] == "deadline_exceeded"
    assert run.list_fields("model", "error") == [("a/tiny", "deadline_exceeded")]


@for_both_modes
def test_error_falls_back_with_the_body_of_the_fallback(harness, simulator, is_stream):
    simulator.script(Reply(status=500))
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 50}
    run = harness.execute_request(get_router("default"), request, is_stream=is_stream)
    fallback = run.decision["fallbacks"][0]
    assert run.list_fields("model", "error") == [(run.decision["model"], "server_error"), (fallback, None)]
    assert (run.event["model"], run.event["api"]) == (fallback, "messages")
    assert [call.body.get("max_tokens") for call in simulator.calls] == [None, 50]
    assert run.cost_usd == pytest.approx(simulator.compute_bill())


def test_retry_belongs_to_one_attempt(harness, simulator):
    harness.provider_keys = {"max_retry_delay_s": 0.01}
    simulator.script(Reply(status=429))
    run = harness.execute_request(get_tier_router())
    assert (run.list_fields("model", "error"), len(simulator.calls)) == ([("a/tiny", None)], 2)


@for_both_modes
def test_mistake_of_the_caller_fails_at_once(harness, simulator, is_stream):
    simulator.script(Reply(status=400, error_message="secret text"))
    run = harness.execute_request(get_tier_router(), is_stream=is_stream)
    assert (run.event["error"], run.result.error.status, len(simulator.calls)) == ("invalid_request", 400, 1)
    assert b"secret text" in run.result.encode_event()
    assert "secret" not in repr((run.outcomes, run.result))


@pytest.mark.parametrize(
    ("reply", "expected_models"),
    [
        (Reply(status=400, error_code="context_length_exceeded"), ["a/tiny", "a/mid"]),
        (Reply(status=401), ["a/tiny", "b/tiny2", "b/big"]),
    ],
)
def test_fallback_skips_models_that_would_have_the_same_error(harness, simulator, reply, expected_models):
    simulator.script(reply, model="tiny")
    simulator.script(Reply(status=500), model="tiny2")
    assert harness.execute_request(get_tier_router()).list_fields("model") == expected_models


def test_outage_never_takes_a_greeting_to_the_top_tier(harness, simulator):
    harness.provider_keys |= {"breaker_failure_count": 1, "breaker_cooldown_s": 3600}
    simulator.script(Reply(status=500), repeat=True)
    router = get_router("default")
    runs = harness.execute_requests(router, ["Hi"] * 6)
    assert [len(run.outcomes) for run in runs] == [3, 3, 3, 1, 1, 1]
    assert (runs[0].event["error"], runs[-1].event["error"]) == ("server_error", "no_model_available")
    called_models = [call.model for call in simulator.calls]
    assert called_models == [
        model.partition("/")[2] for tier in router.policy.tiers[:-1] for model in tier.models
    ]


@pytest.mark.parametrize("max_fallbacks", [0, 1, 4])
def test_policy_limits_the_fallbacks(harness, simulator, max_fallbacks):
    simulator.script(Reply(status=500), repeat=True)
    run = harness.execute_request(get_tier_router(f"max_fallbacks = {max_fallbacks}"))
    assert run.list_fields("model") == list(PRICES)[: max_fallbacks + 1]


def test_disabled_models_are_not_attempts(harness):
    harness.disabled_models |= {"a/tiny", "b/tiny2", "a/mid"}
    run = harness.execute_request(get_tier_router())
    assert (run.list_fields("model"), run.event["tier"]) == (["b/big"], "complex")


def test_pinned_model_has_no_fallback(harness, simulator):
    harness.disabled_models.add("a/mid")
    run = harness.execute_request(get_tier_router(), {"prompt": "Hi", "pin": "a/mid"})
    assert (run.event["error"], simulator.calls) == ("no_model_available", [])


@pytest.mark.parametrize(("spent_usd", "expected_limits"), [(0.004, [1995]), (0.009, [])])
def test_interrupted_execution_resumes_within_the_rest_of_the_budget(
    harness, simulator, spent_usd, expected_limits
):
    previous = [{"model": "a/tiny", "attempt": 1, "error": "timeout", "cost_usd": spent_usd}] * 2
    previous += [
        {"model": "b/tiny2", "attempt": 1, "shadow": True, "error": "timeout", "cost_usd": 1},
        {"model": "a/tiny", "attempt": 1, "quality": 1, "rater": "judge:c/top", "rating_cost_usd": 1},
    ]
    request = {"prompt": "Hi", "budget_usd": 0.01}
    run = harness.execute_request(get_tier_router(), request, previous_outcomes=previous)
    assert [call.body["max_tokens"] for call in simulator.calls] == pytest.approx(expected_limits, abs=5)
    assert run.list_fields("attempt") == [2]
    assert run.event["cost_usd"] == pytest.approx(spent_usd + run.cost_usd)
    assert run.event["error"] == (None if expected_limits else "budget_exceeded")


@for_both_modes
def test_canceled_call_reports_its_cost(harness, simulator, is_stream):
    simulator.script(Reply(hold=True))
    router = get_tier_router()
    run = make_run(router, "Hi")

    async def cancel_call(executor):
        task = asyncio.create_task(execute_run(executor, router, run, is_stream))
        await wait_for_condition(lambda: simulator.calls)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    harness.run_scenario(cancel_call)
    assert run.list_fields("error", "is_usage_estimated") == [("canceled", True)]
    assert run.cost_usd > 0


def test_leaving_a_stream_early_reports_its_cost(harness, simulator):
    simulator.script(Reply(text="word " * 50, fault="stall", fault_after=20))
    router = get_tier_router()
    run = make_run(router, "Hi")

    async def read_part(executor):
        async with executor.open_stream(
            run.decision, run.decision["request"], router, run.outcomes.append
        ) as stream:
            chunks = stream.read_chunks()
            while run.streamed.count(b"word") < 20:
                run.streamed += await anext(chunks)

    harness.run_scenario(read_part)
    [outcome] = run.outcomes
    assert (outcome["error"], outcome["output_tokens"]) == ("canceled", pytest.approx(20, rel=0.5))


@pytest.mark.parametrize(("fault_after", "expected_models"), [(0, ["a/tiny", "b/tiny2"]), (1, ["a/tiny"])])
def test_stream_falls_back_only_before_its_first_output(harness, simulator, fault_after, expected_models):
    simulator.script(Reply(text="Broken answer", fault="truncate", fault_after=fault_after))
    run = harness.execute_request(get_tier_router(), is_stream=True)
    assert run.list_fields("model") == expected_models
    assert run.outcomes[0]["error"] == "broken_stream"
    assert (run.stream_error is not None, b"Broken" in run.streamed) == (bool(fault_after),) * 2


def test_unexpected_exception_fails_the_decision_without_logging_text(harness, capsys):
    router = get_tier_router()
    run = make_run(router, "secret text")
    run.decision["fallback_apis"] = {"a/tiny": "secret text"}
    result = harness.run_scenario(
        lambda executor: executor.execute_decision(
            run.decision, run.decision["request"], router, run.outcomes.append
        )
    )
    assert (result.event["error"], run.list_fields("error")) == ("internal_error", ["internal_error"])
    assert "secret" not in "".join(capsys.readouterr())


def test_fail_decision_reports_one_outcome_without_cost():
    run = make_run(get_tier_router(), "Hi")
    result = fail_decision(run.decision, "request_lost", run.outcomes.append)
    assert (result.event["status"], result.event["error"]) == ("failed", "request_lost")
    assert run.list_fields("model", "error", "cost_usd") == [("a/tiny", "request_lost", 0)]
