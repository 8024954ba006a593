"""The execute role on a real broker, against the provider simulator."""

import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from router import TurnoutError
from router.events.codec import encode_json, parse_event
from router.events.response import Response
from streams.policies.registry import KafkaPolicyRegistry
from streams.scheduling.history import ExecutionHistory
from streams.scheduling.publisher import EXECUTOR_HEADER
from tests.support.execution import PRICES, get_tier_router
from tests.support.policies import get_router
from tests.support.provider_simulator import Reply

TRACE_HEADER = ("traceparent", b"00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01")


def index_by_id(responses):
    return {response["id"]: response for response in responses}


def test_each_kind_of_decision_gets_its_response_or_is_skipped(executors):
    topics = executors.topics
    executors.send_decisions("history")
    time.sleep(0.01)
    executors.start_worker()
    executors.simulator.script(Reply(status=503), contains="fallback")
    past = datetime.now(UTC) - timedelta(seconds=1)
    decisions = executors.send_decisions(  # sent while the worker joins
        {"id": "chat", "prompt": "Hi"},
        {"id": "responses", "input": "Hi"},
        {"id": "messages", "api": "messages", "prompt": "Hi", "max_tokens": 50},
        {"id": "gemini", "contents": [{"role": "user", "parts": [{"text": "Hi"}]}]},
        {"id": "fallback", "prompt": "fallback"},
        {"id": "late", "prompt": "late", "deadline": past.isoformat()},
        {"id": "refused", "prompt": "refused", "pin": "?"},
        {"id": "caller", "prompt": "caller", "executor": "caller"},
        {"id": "gateway", "prompt": "gateway", "executor": "gateway"},
        key=b"key",
        headers=[TRACE_HEADER, ("other", b"x")],
    )
    altered = [
        decisions[0],
        decisions[0] | {"decision_id": "1", "id": "policy", "policy": "other@1"},
        decisions[0] | {"decision_id": "2", "id": "prices", "prices": "other"},
        decisions[0] | {"decision_id": "3", "id": "lost", "request": None},
    ]
    topics.produce_records("decisions", *map(encode_json, altered), b"not JSON", None)
    responses = executors.wait_for_responses(10)
    executors.wait_for_zero_lag()

    assert topics.count_records("responses") == 10
    assert {response["id"]: (response["status"], response["error"]) for response in responses} == {
        **dict.fromkeys(("chat", "responses", "messages", "gemini", "fallback"), ("ok", None)),
        "late": ("failed", "deadline_exceeded"),
        "refused": ("refused", decisions[6]["reasoning"]),
        "policy": ("failed", "unknown_policy"),
        "prices": ("failed", "unknown_policy"),
        "lost": ("failed", "request_lost"),
    }
    calls = executors.simulator.calls
    assert Counter(call.api for call in calls) == {"chat": 3, "responses": 1, "messages": 1, "gemini": 1}
    fallback = parse_event(Response, encode_json(index_by_id(responses)["fallback"]))
    assert (fallback["model"], fallback["attempts"]) == ("b/tiny2", 2)
    assert fallback["response"]["choices"][0]["message"]["content"] == "Simulated answer."
    bill_usd = pytest.approx(executors.simulator.compute_bill(PRICES))
    assert sum(response["cost_usd"] for response in responses) == bill_usd
    assert sum(outcome["cost_usd"] for outcome in topics.read_events("outcomes")) == bill_usd
    (record,) = [record for record in topics.read_records("responses") if b'"id":"gemini"' in record.value()]
    assert (record.key(), record.headers()) == (b"key", [TRACE_HEADER])
    assert [record.value() for record in topics.read_records("dead-letters")] == [b"not JSON"]


def test_a_slow_key_or_tenant_blocks_no_other_and_holds_back_the_commit(executors):
    simulator = executors.simulator
    executors.set_providers(max_concurrency=3)
    executors.start_worker(max_running=4, max_running_bytes=20_000)
    simulator.script(Reply(hold=True), contains="slow 0")
    executors.send_decisions("first", partition=0)
    slow_prompts = [f"slow {index}" for index in range(40)]  # more than the worker keeps in memory
    executors.send_decisions(*slow_prompts, key=b"slow", partition=0)
    executors.send_decisions("other key", key=b"other", partition=0)
    executors.wait_for_responses(2)
    simulator.script(Reply(hold=True), contains="bulk", repeat=True)
    executors.send_decisions(*["bulk"] * 30, partition=0)
    executors.send_decisions({"prompt": "other tenant", "tenant": "other", "pin": "complex"}, partition=0)
    executors.wait_for_responses(3)
    executors.wait_until(lambda: executors.topics.get_committed_offsets("decisions").get(0))
    assert executors.topics.get_committed_offsets("decisions")[0] == 1
    assert executors.list_prompts().count("bulk") <= 2

    simulator.clear_scripts()
    simulator.release()
    executors.wait_for_zero_lag()
    assert [prompt for prompt in executors.list_prompts() if "slow" in prompt] == slow_prompts
    assert len(simulator.calls) == executors.topics.count_records("responses") == 73


@pytest.mark.apache_kafka
def test_calls_outlast_a_rebalance_and_a_stop_without_a_repeat_or_a_pause(executors):
    first_worker = executors.start_worker()
    executors.simulator.script(Reply(hold=True), contains="slow", repeat=True)
    for partition in (0, 1):
        executors.send_decisions("slow", "after", key=str(partition).encode(), partition=partition)
        executors.send_decisions("quick", partition=partition)
    executors.wait_for_responses(2)
    executors.start_worker()
    executors.wait_until(lambda: executors.topics.count_executors() == 2, "the rebalance")
    first_worker.request_stop()
    executors.wait_until(lambda: executors.topics.count_executors() == 1, "the first worker to leave")
    for partition in (0, 1):
        executors.send_decisions("quick", partition=partition)
    executors.wait_for_responses(4)
    assert Counter(executors.list_prompts()) == {"slow": 2, "quick": 4}

    executors.simulator.release()
    first_worker.exit.result(120)
    executors.wait_for_zero_lag()
    assert Counter(executors.list_prompts()) == {"slow": 2, "quick": 4, "after": 2}
    assert [response["status"] for response in executors.topics.read_events("responses")] == ["ok"] * 8


@pytest.mark.slow
def test_a_canceled_call_is_recorded_and_resumed_and_old_duplicates_are_skipped(executors):
    topics = executors.topics
    worker = executors.start_worker(call_drain_timeout_s=0.1, drain_timeout_s=1, session_timeout_s=3)
    executors.simulator.script(Reply(status=503), Reply(hold=True), contains="interrupted")
    (finished,) = executors.send_decisions("finished", partition=0)
    executors.send_decisions("interrupted", partition=0)
    executors.wait_until(lambda: len(executors.simulator.calls) == 3 and topics.count_records("responses"))
    worker.stop()

    # A router repeats a request that was answered long before the next worker starts.
    old_time = datetime.now(UTC) - timedelta(days=2)
    old = executors.router.route({"id": "old", "ts": old_time.isoformat(), "prompt": "old"})
    response = {"decision_id": old["decision_id"], "id": "old"}
    topics.produce_records("responses", response, timestamp=int(old_time.timestamp() * 1000))
    topics.produce_records("decisions", encode_json(finished), encode_json(old), partition=1)
    executors.start_worker()
    executors.wait_for_zero_lag()

    assert Counter(executors.list_prompts()) == {"finished": 1, "interrupted": 3}
    outcomes = [
        item for item in topics.read_events("outcomes") if item["decision_id"] != finished["decision_id"]
    ]
    assert [(item["attempt"], item["model"], item.get("error")) for item in outcomes] == [
        (1, "a/tiny", "overloaded"),
        (2, "b/tiny2", "canceled"),
        (3, "b/tiny2", None),
    ]
    assert topics.count_records("responses") == 3


@pytest.mark.apache_kafka
def test_the_router_s_policy_applies_and_an_omitted_body_is_read_from_its_request(executors):
    topics = executors.topics
    executors.set_router(get_tier_router("max_fallbacks = 0"))
    router_worker = executors.start_worker("route", forward_request=False)
    executors.wait_until(lambda: topics.count_records("policies") >= 3, "the announcements")
    executors.start_worker(policy=None)
    executors.simulator.script(Reply(status=503), contains="down")
    topics.produce_records("requests", {"id": "down", "prompt": "down"}, {"prompt": "/max Hi"})
    responses = executors.wait_for_responses(2)
    assert sorted((response["status"], response["attempts"]) for response in responses) == [
        ("failed", 1),
        ("ok", 1),
    ]
    assert sorted(executors.list_prompts()) == ["Hi", "down"]

    router_worker.stop()
    topics.reset_offsets("requests")
    executors.start_worker("route", policy="structural")
    executors.wait_until(lambda: topics.count_records("decisions") == 4, "the requests to be routed again")
    executors.wait_for_zero_lag()
    assert len(executors.simulator.calls) == 2


@pytest.mark.parametrize("ts", ["2020-01-01T00:00:00Z", "2150-01-01T00:00:00Z"])
def test_a_request_with_a_fixed_ts_is_paid_for_once_and_scans_no_old_outcomes(executors, monkeypatch, ts):
    topics = executors.topics
    answered, new = ({"id": name, "ts": ts, "prompt": name} for name in ("answered", "new"))
    reference = {"decision_id": executors.router.route(answered)["decision_id"]}
    timestamp_ms = int((time.time() - 3600) * 1000)
    topics.produce_records("responses", reference, timestamp=timestamp_ms)
    topics.produce_records("outcomes", reference, timestamp=timestamp_ms, headers=[EXECUTOR_HEADER])
    timestamps_ms = []
    monkeypatch.setattr(
        ExecutionHistory, "_add_outcome", lambda _, record: timestamps_ms.append(record.timestamp)
    )
    executors.start_worker()
    executors.send_decisions(answered, new, key=b"key")
    executors.wait_for_responses(2)
    executors.wait_for_zero_lag()
    assert executors.list_prompts() == ["new"]
    assert timestamp_ms not in timestamps_ms


def test_one_tenant_s_uncallable_policy_fails_only_its_own_decisions(executors):
    topics = executors.topics
    tenant_router = get_router("council")
    KafkaPolicyRegistry(topics.settings).publish_policy(tenant_router.policy, "acme")
    executors.start_worker()
    decision = tenant_router.route({"id": "acme", "tenant": "acme", "prompt": "Hi", "pin": "x-ai/grok-3"})
    topics.produce_records("decisions", encode_json(decision | {"fallbacks": []}))
    executors.send_decisions({"id": "default", "prompt": "Hi"})
    errors = {response["id"]: response["error"] for response in executors.wait_for_responses(2)}
    assert errors == {"acme": "unknown_provider", "default": None}
    # Only a router's `--policy` may become the live policy of `tune`, `status` and other executors.
    assert not KafkaPolicyRegistry(topics.settings).read_state().announcements


def test_a_decision_whose_body_cannot_be_rebuilt_does_not_stop_the_worker(executors):
    topics = executors.topics
    request = {"id": "invalid", "messages": [{"role": "user", "content": [{}]}]}
    topics.produce_records("requests", request, partition=0)
    decision = executors.router.route({"id": "invalid", "prompt": "/max Hi"})
    origin = {"topic": topics.get_full_name("requests"), "partition": 0, "offset": 0}
    decision["constraints"].pop("prefix_message", None)
    executors.start_worker()
    topics.produce_records("decisions", encode_json(decision | {"request": None, "origin": origin}))
    assert [response["error"] for response in executors.wait_for_responses(1)] == ["internal_error"]


def test_a_backlog_stops_at_the_spend_limit(executors):
    executors.set_router(get_tier_router("limits = { daily_usd = 0.025 }"))
    executors.simulator.default_reply = Reply(usage={"input_tokens": 8000, "output_tokens": 1000})  # $0.01
    executors.start_worker()
    executors.send_decisions(*["Hi"] * 6, key=b"key")
    assert [response["error"] for response in executors.wait_for_responses(6)] == [None] * 3 + [
        "spend_limit"
    ] * 3


@pytest.mark.apache_kafka
def test_an_oversized_answer_gets_a_response_with_its_cost(executors):
    executors.topics.configure_topic("responses", {"max.message.bytes": 5000})
    executors.simulator.default_reply = Reply(text="word " * 2000)
    executors.start_worker()
    executors.send_decisions("Hi")
    (response,) = executors.wait_for_responses(1)
    assert (response["status"], response["error"], response["response"]) == (
        "failed",
        "response_too_large",
        None,
    )
    assert response["cost_usd"] == pytest.approx(executors.simulator.compute_bill(PRICES))


def test_a_missing_key_or_an_unknown_provider_is_one_error_at_start(executors, monkeypatch):
    executors.simulator.write_providers_file(executors.directory / "providers.toml", names=("a", "b"))
    monkeypatch.delenv("SIMULATOR_API_KEY")
    with pytest.raises(TurnoutError, match=r"SIMULATOR_API_KEY, which is not set; .*unknown provider `c`"):
        executors.start_worker().exit.result(120)


@pytest.mark.apache_kafka
def test_a_compacted_responses_topic_is_an_error_before_any_call(executors):
    executors.topics.delete_topic("responses")
    executors.topics.create_topic("responses", 1, "compact,delete")
    worker = executors.start_worker()
    executors.send_decisions("Hi")
    with pytest.raises(TurnoutError, match=r"responses: expected cleanup.policy=delete, got compact,delete"):
        worker.exit.result(120)
    assert not executors.simulator.calls
