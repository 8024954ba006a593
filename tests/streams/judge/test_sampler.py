import asyncio
from collections import Counter
from datetime import UTC, datetime

import pytest

from router.events.codec import encode_json, parse_request
from streams.judge import sampler as sampler_module
from streams.policies.controls import Controls, Sampling
from streams.providers.config import load_providers
from tests.support.execution import Run, build_council_policy, execute_run
from tests.support.policies import TOOL, get_router
from tests.support.provider_calls import APIS, BODIES, PROMPT, wait_for_condition
from tests.support.provider_simulator import Reply
from tests.support.sampling import (
    IMAGE_MESSAGES,
    JUDGE_TABLE,
    PRICES,
    SHADOW_TABLE,
    build_requests,
    get_top_router,
    open_process,
)

ONLY_MID = 'exploration_weights = { "a/tiny" = 0, "b/big" = 0 }'


def count_models(simulator):
    return Counter(call.model for call in simulator.calls)


def sample_requests(run_scenario, router, requests, **options):
    """Return the runs and the counts of `turnout_samples_total`."""

    async def run_requests(process):
        return await process.sample_requests(requests, **options), process.metrics.samples

    return run_scenario(router, run_requests)


def test_nothing_is_sampled_without_a_table(run_scenario, simulator, publisher):
    assert not sample_requests(run_scenario, get_top_router(), build_requests(5))[1]
    assert (count_models(simulator), publisher.samples) == ({"top": 5}, [])


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_sample_has_the_request_the_served_answer_and_its_shadow(
    run_scenario, simulator, publisher, api, is_stream
):
    simulator.script(Reply(text="It is Paris, é."), model="top")
    simulator.script(Reply(text="Lyon", is_truncated=True), model="mid")
    request = BODIES[api] | {"api": api, "workload": "geography", "session_id": "s", "stream": is_stream}
    router = get_top_router(SHADOW_TABLE, ONLY_MID)
    [run], _ = sample_requests(run_scenario, router, [request], is_stream=is_stream)
    [sample] = publisher.samples
    assert [tuple(answer.values()) for answer in sample["answers"]] == [
        ("b/top", 1, False, "It is Paris, é.", False, False),
        ("a/mid", 1, True, "Lyon", True, False),
    ]
    assert (sample["api"], sample["workload"], sample["sample_rate"]) == (api, "geography", 1)
    assert PROMPT in str(sample["request"])
    assert b"Lyon" not in run.result.payload + run.streamed
    [outcome] = publisher.outcomes
    assert (outcome["model"], outcome["shadow"], outcome["session_id"]) == ("a/mid", True, None)
    assert outcome["cost_usd"] + run.cost_usd == pytest.approx(simulator.compute_bill(PRICES))
    shadow_call = simulator.calls[1]
    assert not shadow_call.is_stream
    assert api != "responses" or shadow_call.body["store"] is False


def test_selection_depends_on_the_decision_and_never_on_the_answer(run_scenario, simulator, publisher):
    router = get_top_router(
        JUDGE_TABLE.replace("rate = 1", "rate = 0.5"), SHADOW_TABLE.replace("rate = 1", "rate = 0.2")
    )
    selections = []
    for reply in (Reply(text="Right."), Reply(refusal=True)):
        simulator.default_reply = reply
        sample_requests(run_scenario, router, build_requests(40))
        selections.append(
            {(s["decision_id"], len(s["answers"]), s["sample_rate"]) for s in publisher.samples}
        )
        publisher.samples.clear()
    assert selections[0] == selections[1]
    assert {item[1:] for item in selections[0]} == {(1, 0.5), (2, 0.5)}


@pytest.mark.parametrize(
    ("scale", "is_canary", "expected"), [(1, False, 0.4), (0.25, False, 0.1), (0.25, True, 0.4)]
)
def test_share_selected_is_the_rate_times_the_optimizers_scale(run_scenario, scale, is_canary, expected):
    router = get_top_router(JUDGE_TABLE.replace("rate = 1", "rate = 0.4"))
    decision = router.route("Hi") | {"canary": {"percent": 5} if is_canary else None}

    async def compute_share(process):
        process.controls = Controls(sampling=Sampling(policy=router.policy.version, rate_scale=scale))
        decisions = (decision | {"decision_id": str(index)} for index in range(4000))
        return sum(process.sampler.is_selected(item, router.policy) for item in decisions) / 4000

    assert run_scenario(router, compute_share) == pytest.approx(expected, abs=0.03)


def test_shadow_weights_come_from_the_optimizer_the_workload_or_the_policy(run_scenario, publisher):
    workloads = 'workloads.sql.exploration_weights = { "a/mid" = 0, "b/big" = 0 }'
    router = get_top_router(SHADOW_TABLE, ONLY_MID, workloads)

    async def run_requests(process):
        await process.sample_requests(build_requests(3))
        await process.sample_requests(build_requests(3, workload="sql"))
        weights = {"a/tiny": 0, "a/mid": 0}
        process.controls = Controls(sampling=Sampling(policy=router.policy.version, shadow_weights=weights))
        await process.sample_requests(build_requests(3))

    run_scenario(router, run_requests)
    assert [outcome["model"] for outcome in publisher.outcomes] == ["a/mid"] * 3 + ["a/tiny"] * 3 + [
        "b/big"
    ] * 3


def test_suspended_model_is_shadowed_and_disabled_model_is_not(run_scenario, simulator):
    router = get_top_router(SHADOW_TABLE.replace("rate = 1", "rate = 1, candidates = 8"))
    request = parse_request(encode_json({"prompt": "Hi"}), "0", datetime.now(UTC))
    features = router.extract_features(request)
    features.constraints |= {"suspended_models": ["a/mid"], "disabled_models": ["a/tiny"]}

    async def run_request(process):
        process.state.disabled_models.add("b/big")  # after the decision
        await execute_run(process.executor, router, Run(router.make_decision(request, features)))
        await process.sampler.wait_until_idle()

    run_scenario(router, run_request)
    assert count_models(simulator) == {"top": 1, "mid": 1}


def test_sample_names_the_attempt_that_served(run_scenario, simulator, publisher):
    simulator.script(Reply(status=500), model="top")
    router = get_top_router(SHADOW_TABLE.replace("rate = 1", "rate = 1, candidates = 8"))
    sample_requests(run_scenario, router, [{"prompt": "Hi", "tools": [TOOL]}])
    answers = [(a["model"], a["attempt"], a["shadow"]) for a in publisher.samples[0]["answers"]]
    assert answers == [("b/big", 2, False), ("a/mid", 1, True)]


@pytest.mark.parametrize(
    ("reply", "is_stream"), [(Reply(status=400), False), (Reply(fault="disconnect", fault_after=1), True)]
)
def test_request_without_a_whole_answer_is_not_sampled(run_scenario, simulator, publisher, reply, is_stream):
    simulator.script(reply)
    sample_requests(run_scenario, get_top_router(SHADOW_TABLE), ["Hi"], is_stream=is_stream)
    assert (count_models(simulator), publisher.samples) == ({"top": 1}, [])


def test_request_with_stored_state_is_graded_but_not_shadowed(run_scenario, simulator, publisher):
    router = get_top_router(JUDGE_TABLE, SHADOW_TABLE)
    sample_requests(run_scenario, router, [BODIES["chat"] | {"store": True}])
    assert (count_models(simulator), len(publisher.samples)) == ({"top": 1}, 1)


@pytest.mark.parametrize(
    ("judge_table", "disabled_models", "result"),
    [
        (JUDGE_TABLE.replace("j/grader", "j/small"), set(), "ineligible"),  # which lacks vision
        (JUDGE_TABLE, set(), "shadowed"),
        (JUDGE_TABLE, {"j/grader"}, "ineligible"),
        (JUDGE_TABLE.replace("daily_usd = 10", "daily_usd = 0"), set(), "over_budget"),
    ],
)
def test_no_shadow_is_made_that_the_judge_would_not_grade(
    run_scenario, simulator, judge_table, disabled_models, result
):
    async def run_request(process):
        process.state.disabled_models |= disabled_models
        await process.sample_requests([{"messages": IMAGE_MESSAGES}])
        return process.metrics.samples

    assert run_scenario(get_top_router(judge_table, SHADOW_TABLE), run_request) == {result: 1}
    assert count_models(simulator)["big"] == (result == "shadowed")


def test_shadows_neither_hold_serving_slots_nor_open_serving_circuits(
    run_scenario, simulator, publisher, tmp_path
):
    keys = {"max_concurrency": 1, "max_retries": 0, "breaker_failure_count": 1}
    path = simulator.write_providers_file(tmp_path / "one_slot.toml", ["a", "b"], **keys)
    simulator.script(Reply(hold=True, status=500), model="mid")

    async def run_requests(process):
        await process.serve_request("Hi")
        await wait_for_condition(lambda: count_models(simulator)["mid"])
        assert (await process.serve_request({"prompt": "Hi", "pin": "a/tiny"})).event["model"] == "a/tiny"
        simulator.release()
        await process.sampler.wait_until_idle()
        assert (await process.serve_request({"prompt": "Hi", "pin": "a/mid"})).event["model"] == "a/mid"

    run_scenario(
        get_top_router(SHADOW_TABLE, ONLY_MID), run_requests, load_providers(path, simulator.environ)
    )
    assert [(outcome["error"], outcome["shadow"]) for outcome in publisher.outcomes] == [
        ("server_error", True)
    ]
    assert not publisher.samples


@pytest.mark.parametrize(("name", "limit"), [("MAX_PENDING_SAMPLES", 3), ("MAX_PENDING_BYTES", 35_000)])
def test_stalled_shadows_are_bounded_and_their_cost_survives_shutdown(
    run_scenario, simulator, publisher, monkeypatch, name, limit
):
    monkeypatch.setattr(sampler_module, name, limit)
    monkeypatch.setattr(sampler_module, "_SHUTDOWN_TIMEOUT_S", 0.05)
    simulator.script(Reply(hold=True), model="mid", repeat=True)

    async def run_requests(process):
        for request in build_requests(5, "word " * 2000):
            assert (await process.serve_request(request)).event["status"] == "ok"
        await wait_for_condition(lambda: count_models(simulator)["mid"] == 3)
        return process.metrics.samples

    assert run_scenario(get_top_router(SHADOW_TABLE, ONLY_MID), run_requests) == {"overloaded": 2}
    assert [(o["error"], o["cost_usd"] > 0) for o in publisher.outcomes] == [("canceled", True)] * 3


def test_shadow_budget_holds_across_processes_and_restarts(providers, simulator, publisher):
    simulator.script(
        Reply(usage={"input_tokens": 500, "output_tokens": 500}), model="mid", repeat=True
    )  # $0.004
    router = get_top_router(SHADOW_TABLE.replace("daily_usd = 10", "daily_usd = 0.02"), ONLY_MID)

    async def run_process(tenant):
        async with open_process(router, providers, publisher) as process:
            await process.sample_requests(build_requests(12, tenant=tenant))

    async def run_processes():
        await run_process("alone")
        await asyncio.gather(run_process("shared"), run_process("shared"))
        call_count = count_models(simulator)["mid"]
        await asyncio.gather(run_process("alone"), run_process("shared"))
        assert count_models(simulator)["mid"] == call_count

    asyncio.run(run_processes())
    counts = Counter(outcome["tenant"] for outcome in publisher.outcomes)
    assert counts["alone"] == 5
    assert 5 <= counts["shared"] <= 10


def test_no_shadow_is_made_at_a_spend_limit(run_scenario, simulator):
    async def run_request(process):
        process.state.reached_limit = "daily_usd"
        await process.sample_requests(["Hi"])

    run_scenario(get_top_router(SHADOW_TABLE), run_request)
    assert count_models(simulator) == {"top": 1}


def test_no_shadow_is_made_at_a_limit_of_the_policy_that_routed(run_scenario, simulator):
    router = get_top_router(SHADOW_TABLE, 'limits = { daily_usd = 0, on_limit = "cheapest" }')
    run_scenario(router, lambda process: process.sample_requests(["Hi"]))
    assert count_models(simulator) == {"top": 1}


def test_no_shadow_is_made_if_its_sample_cannot_be_published(run_scenario, simulator, publisher, capsys):
    async def fail_connection():
        raise OSError("What is the prompt?")

    publisher.fetch_max_sample_bytes = fail_connection
    runs, counts = sample_requests(run_scenario, get_top_router(SHADOW_TABLE), build_requests(2))
    assert ([run.event["status"] for run in runs], counts) == (["ok", "ok"], {"failed": 2})
    assert count_models(simulator) == {"top": 2}
    assert "What is the prompt?" not in str(capsys.readouterr())


def test_sample_is_shortened_to_fit_its_topic(run_scenario, simulator, publisher):
    publisher.max_sample_bytes = 8000
    simulator.script(Reply(text="\x01é" * 9000 + "End."), model="top")
    sample_requests(run_scenario, get_top_router(SHADOW_TABLE), ["First. " + "证明 " * 3000 + PROMPT])
    [sample] = publisher.samples
    assert all(text in str(sample["request"]) for text in ("First.", "characters omitted", PROMPT))
    assert [answer["text"][-4:] for answer in sample["answers"]] == ["End.", "wer."]


@pytest.mark.parametrize("is_stream", [False, True])
def test_sample_of_a_council_has_the_callers_request_without_the_drafts(
    run_scenario, simulator, publisher, is_stream
):
    router = get_router(build_council_policy('judge = { model = "c/top", daily_usd = 1, rate = 1 }'))
    request = {"prompt": "Hi", "pin": "deliberate"}
    run_scenario(router, lambda process: process.sample_requests([request], is_stream))
    assert "draft answers" in simulator.calls[-1].prompt
    [sample] = publisher.samples
    assert sample["request"]["messages"] == [{"role": "user", "content": "Hi"}]
    assert sample["answers"][0]["attempt"] == len(simulator.calls)
