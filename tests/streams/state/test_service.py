"""Routing workers and `SharedState` on a real broker, in this process."""

import asyncio
import json
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime

import pytest

from router.errors import TurnoutError
from router.events.codec import parse_request
from router.forwarding import build_body
from router.pricing.table import SharedPrices
from streams.cli import disable, status
from streams.kafka import clients
from streams.metrics import Metrics
from streams.policies.registry import KafkaPolicyRegistry
from streams.policies.watcher import PolicyWatcher
from streams.state import service, topic
from streams.state.reader import StateReader
from streams.state.service import SharedState
from streams.worker.context import RoleContext
from tests.support.gateway import build_chat_body, read_response, run_gateway_thread
from tests.support.policies import TOOL, TOOL_LOOP, get_four_tier_router, get_router, make_user_message
from tests.support.processes import wait_until
from tests.support.provider_simulator import ProviderSimulator, Reply
from tests.support.workers import get_metric

TOOL_CALL = {"id": "c", "type": "function", "function": {"name": "run", "arguments": "{}"}}
LOOP_MESSAGES = [make_user_message("Hi"), {"role": "assistant", "tool_calls": [TOOL_CALL]}, TOOL_LOOP[1]]
LOOP_STEP = {"messages": LOOP_MESSAGES, "tools": [TOOL], "session_id": "s"}


def get_limited_router(limits):
    return get_four_tier_router(f"limits = {{ {limits} }}")


def build_outcome(cost_usd, tenant="default", **fields):
    return {
        "decision_id": uuid.uuid4().hex,
        "model": "b/big",
        "cost_usd": cost_usd,
        "tenant": tenant,
    } | fields


@asynccontextmanager
async def open_state(topics, router):
    """Yield a state, and a function that routes a body as a worker's stage does."""
    watcher = PolicyWatcher(topics.settings, router.policy, SharedPrices())
    async with AsyncExitStack() as stack:
        stack.push_async_callback(watcher.stop)
        await watcher.start()
        state = await stack.enter_async_context(SharedState(topics.settings, Metrics(), lambda: watcher))

        def route_body(body):
            request = parse_request(json.dumps(body).encode(), uuid.uuid4().hex, datetime.now(UTC))
            inputs = state.create_inputs()
            decision = router.make_decision(request, inputs.extract_features(router, request))
            state.add_claims(list(filter(None, [inputs.build_claim(decision)])))
            return decision

        yield state, route_body


@pytest.fixture
def topics(topics):
    topics.ensure_topics()
    return topics


@pytest.mark.slow
def test_a_worker_keeps_sessions_enforces_limits_and_obeys_disable(workers, topics, capsys):
    registry = KafkaPolicyRegistry(topics.settings)
    registry.publish_policy(get_limited_router("daily_usd = 1, session_usd = 0.5").policy, "default")
    worker = workers.start_worker("route", fetch_wait_ms=10)

    def route_body(body):
        request_id = uuid.uuid4().hex
        topics.produce_records("requests", body | {"id": request_id})
        return worker.wait_until(
            lambda: next(
                (event for event in topics.read_events("decisions") if event["id"] == request_id), None
            )
        )

    def route_until(body, source):
        return worker.wait_until(lambda: (decision := route_body(body))["source"] == source and decision)

    first = route_body(LOOP_STEP)
    assert first["model"] == "a/mid"
    # A team's own executor fell back, and reports neither the tenant, the session, the time nor the cost.
    attempt = {"decision_id": first["decision_id"], "model": "b/big", "attempt": 2}
    topics.produce_records("outcomes", attempt | {"input_tokens": 100_000})
    second = route_until(LOOP_STEP, "tool_loop")
    assert (second["model"], second["constraints"]["cached_tokens"]) == ("b/big", 100_000)
    assert route_body(LOOP_STEP | {"current_model": "b/top"})["model"] == "b/top"
    assert route_body(LOOP_STEP | {"tenant": "other"})["model"] == "a/mid"

    disable.run_disable(broker=topics.settings.broker, topic_prefix=workers.topic_prefix, name="b")
    worker.wait_until(lambda: route_body(LOOP_STEP)["model"] == "a/mid")
    topics.produce_records("outcomes", *[attempt | {"output_tokens": 20_000}] * 3)
    assert route_until(LOOP_STEP, "limit")["constraints"]["spend_limit"] == "session_usd"
    assert route_body({"prompt": "Hi"})["status"] == "routed"
    topics.produce_records("outcomes", build_outcome(0.4))
    assert route_until({"prompt": "/max Hi", "budget_usd": 9}, "limit")["status"] == "refused"
    worker.wait_until(lambda: get_metric(worker, "turnout_spend_usd") == 1)

    document = clients.run(status._fetch_status(topics.settings))
    assert document["disabled"] == ("b",)
    assert document["limits"] == [
        {"tenant": "default", "limit": "daily_usd", "spend_usd": 1, "limit_usd": 1, "on_limit": "refuse"}
    ]
    status._print_status(document)
    assert "tenant default has reached its daily_usd of $1" in capsys.readouterr().out
    disable.run_enable(broker=topics.settings.broker, topic_prefix=workers.topic_prefix, name="b")
    worker.wait_until(lambda: route_body(LOOP_STEP | {"tenant": "other", "pin": "b/big"})["model"])


def test_disable_rejects_a_misspelled_name_and_enable_explains_a_disabled_provider(topics, capsys):
    flags = {"broker": topics.settings.broker, "topic_prefix": topics.settings.topic_prefix}
    with pytest.raises(TurnoutError, match="did you mean `openai`"):
        disable.run_disable(**flags, name="opnai")
    disable.run_disable(**flags, name="openai")
    disable.run_disable(**flags, name="openai/gpt-4o")
    with pytest.raises(TurnoutError, match="run `turnout enable openai`"):
        disable.run_enable(**flags, name="openai/gpt-4o")
    disable.run_enable(**flags, name="openai")
    assert capsys.readouterr().out.endswith("Enabled openai, openai/gpt-4o\n")


def test_another_process_attributes_the_outcomes_of_a_teams_executor(topics):
    router = get_limited_router("daily_usd = 1")

    async def run_scenario():
        async with open_state(topics, router) as (_, route_body):
            decision = route_body({"prompt": "Hi", "tenant": "acme"})
        topics.produce_records(
            "outcomes", {"decision_id": decision["decision_id"], "model": "m", "cost_usd": 1}
        )
        async with open_state(topics, router) as (_, route_body):
            assert route_body({"prompt": "Hi", "tenant": "acme"})["source"] == "limit"
            assert route_body({"prompt": "Hi"})["status"] == "routed"

    clients.run(run_scenario())


@pytest.mark.apache_kafka
def test_a_restart_keeps_deleted_outcomes_and_reads_only_newer_ones(topics, monkeypatch):
    monkeypatch.setattr(topic, "_CHUNK_BYTES", 1000)
    router = get_limited_router("monthly_usd = 3")
    outcomes = [build_outcome(0.01, session_id="s") for _ in range(200)]

    async def run_scenario():
        topics.produce_records("outcomes", *outcomes)
        async with open_state(topics, router) as (state, _):
            assert state.get_monthly_spend("default") == 2
        topics.truncate_topic("outcomes")
        interrupted_key = b'{"snapshot_id":"x","chunk_count":2,"index":0,"first_offset":null}'
        topics.produce_records("state", b"chunk", key=interrupted_key, partition=topic.SNAPSHOT_PARTITION)
        topics.produce_records("outcomes", *outcomes[:50], build_outcome(0.5))
        async with open_state(topics, router) as (state, route_body):
            assert state.get_monthly_spend("default") == 2.5
            assert route_body(LOOP_STEP)["model"] == "b/big"
        monkeypatch.setattr(StateReader, "_apply_outcomes", None)  # there is no newer one
        async with open_state(topics, router) as (state, _):
            assert state.get_monthly_spend("default") == 2.5

    clients.run(asyncio.wait_for(run_scenario(), 120))


@pytest.mark.apache_kafka
def test_outcomes_on_a_new_partition_count(topics):
    topics.settings = topics.settings.model_copy(update={"metadata_max_age_s": 0.2})

    async def run_scenario():
        async with open_state(topics, get_limited_router("daily_usd = 3")) as (state, _):
            topics.add_partitions("outcomes", 7)
            async with clients.producer(topics.settings) as producer:
                payload = json.dumps(build_outcome(1)).encode()
                await producer.send_and_wait(topics.get_full_name("outcomes"), payload, partition=6)
            while not state.get_daily_spend("default"):
                await state.wait_until_caught_up()
            return state.get_daily_spend("default")

    assert clients.run(asyncio.wait_for(run_scenario(), 120)) == 1


@pytest.mark.parametrize("on_limit", ["refuse", "cheapest"])
def test_a_backlog_that_was_routed_before_the_limit_is_not_executed_as_routed(topics, on_limit):
    router = get_limited_router(f'daily_usd = 1, on_limit = "{on_limit}"')

    async def run_scenario():
        async with open_state(topics, router) as (state, route_body):
            decision = route_body({"prompt": "Hi", "pin": "b/top"})
            assert await state.admit_decision(decision, router) is decision
            state.add_outcome(build_outcome(1))
            return await state.admit_decision(decision, router)

    admitted = clients.run(run_scenario())
    if on_limit == "refuse":
        assert admitted is None
    else:
        assert (admitted["model"], admitted["fallbacks"]) == ("a/tiny", [])
        assert build_body(admitted["request"], admitted, "a/tiny")["model"] == "a/tiny"


def test_a_lagging_reader_blocks_spending_until_it_catches_up(topics, monkeypatch):
    monkeypatch.setattr(service, "MAX_AGE_S", 1.5)
    router = get_limited_router("daily_usd = 1")
    follow_topics = StateReader.follow_topics
    can_read = asyncio.Event()

    async def follow_later(reader):
        getmany = reader._consumer.getmany

        async def wait_and_fetch(**options):
            await can_read.wait()
            return await getmany(timeout_ms=10)

        reader._consumer.getmany = wait_and_fetch
        await follow_topics(reader)

    monkeypatch.setattr(StateReader, "follow_topics", follow_later)

    async def run_scenario():
        can_read.set()
        async with open_state(topics, router) as (state, route_body):
            await state.wait_until_current()
            decision = route_body({"prompt": "Hi"})
            can_read.clear()
            await asyncio.sleep(0.1)
            topics.produce_records("outcomes", build_outcome(1))
            while state.is_current:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            assert route_body({"prompt": "Hi"})["constraints"]["spend_limit"] == "unknown"
            monkeypatch.setattr(service, "_STALE_TIMEOUT_S", 0.2)
            assert not await state.wait_until_current()
            admission = asyncio.create_task(state.admit_decision(decision, router))
            await asyncio.sleep(0.1)
            assert not admission.done()
            can_read.set()
            assert await admission is None

    clients.run(asyncio.wait_for(run_scenario(), 120))


@pytest.mark.apache_kafka
def test_without_the_state_topic_only_limited_tenants_are_refused(topics):
    topics.delete_topic("state")
    topics.create_topic("state", 1)
    KafkaPolicyRegistry(topics.settings).publish_policy(get_limited_router("daily_usd = 1").policy, "acme")

    async def run_scenario():
        async with open_state(topics, get_four_tier_router()) as (state, route_body):
            assert not await state.wait_until_current()
            assert route_body(LOOP_STEP)["status"] == "routed"
            assert "cannot be read" in route_body({"prompt": "Hi", "tenant": "acme"})["reasoning"]

    clients.run(asyncio.wait_for(run_scenario(), 120))


def test_a_gateway_sees_its_own_turns_and_spend_at_once(topics, tmp_path):
    policy = get_router('extends = "default"\nlimits = { session_usd = 0.01 }').policy
    KafkaPolicyRegistry(topics.settings).publish_policy(policy, "default")
    settings = topics.settings.model_copy(update={"http_port": 0})
    headers = {"x-turnout-session": "s"}
    with ProviderSimulator() as simulator, run_gateway_thread(settings, simulator, tmp_path) as gateway:
        first = gateway.send_request(build_chat_body(pin="openai/gpt-6-sol", stream=True), headers=headers)
        simulator.script(Reply(usage={"output_tokens": 100_000}))
        second = gateway.send_request(build_chat_body() | LOOP_STEP, headers=headers)
        third = gateway.send_request(build_chat_body(), headers=headers)
        other_session = gateway.send_request(build_chat_body())
    assert second.status == 200, second.body
    assert second.headers["x-turnout-model"] == first.headers["x-turnout-model"]
    assert (third.status, third.document["error"]["code"]) == (429, "spend_limit")
    assert third.headers["x-should-retry"] == "false"
    assert (other_session.status, len(simulator.calls)) == (200, 3)


def test_requests_that_wait_for_a_provider_slot_stop_at_the_limit(topics, tmp_path):
    policy = get_router('extends = "default"\nlimits = { daily_usd = 0.01 }').policy
    KafkaPolicyRegistry(topics.settings).publish_policy(policy, "default")
    settings = topics.settings.model_copy(update={"http_port": 0})
    with (
        ProviderSimulator() as simulator,
        run_gateway_thread(settings, simulator, tmp_path, {"max_concurrency": 1}) as gateway,
    ):
        simulator.script(Reply(usage={"output_tokens": 1_000_000}, hold=True))
        connections = [gateway.start_request(build_chat_body()) for _ in range(5)]
        decisions = wait_until(lambda: topics.read_events("decisions", 5))
        wait_until(lambda: simulator.calls)
        simulator.release()
        statuses = sorted(read_response(connection).status for connection in connections)
    assert {decision["status"] for decision in decisions} == {"routed"}
    assert (statuses, len(simulator.calls)) == ([200, 429, 429, 429, 429], 1)


def test_an_escalation_does_not_start_once_the_limit_is_reached(topics, tmp_path):
    policy = get_router('extends = "default"\nchecks = {}\nlimits = { daily_usd = 0.01 }').policy
    KafkaPolicyRegistry(topics.settings).publish_policy(policy, "default")
    settings = topics.settings.model_copy(update={"http_port": 0})
    with ProviderSimulator() as simulator, run_gateway_thread(settings, simulator, tmp_path) as gateway:
        simulator.script(Reply(text="", usage={"output_tokens": 1_000_000}))
        response = gateway.send_request(build_chat_body())
    assert (response.status, response.headers["x-turnout-failed-check"]) == (200, "empty")
    assert len(simulator.calls) == 1


def test_the_stricter_session_limit_of_a_canary_applies_to_both_versions(topics):
    stable = get_limited_router('session_usd = 1, on_limit = "cheapest"')
    candidate = get_limited_router("session_usd = 2")
    KafkaPolicyRegistry(topics.settings).publish_policy(candidate.policy, "default", 10)

    async def run_scenario():
        async with open_state(topics, stable) as (state, route_body):
            state.add_outcome(build_outcome(1, session_id="s"))
            downgraded = route_body({"prompt": "Hi", "session_id": "s"})
            assert downgraded["constraints"]["on_limit"] == "cheapest"
            state.add_outcome(build_outcome(1, session_id="s"))
            assert route_body({"prompt": "Hi", "session_id": "s"})["status"] == "refused"
            assert state.is_over_limit(downgraded, stable)

    clients.run(run_scenario())


def test_a_worker_without_a_policy_applies_the_limits_of_the_routing_worker(topics):
    async def run_scenario():
        async with open_state(topics, get_four_tier_router()) as (state, _):
            await state.wait_until_current()
            state.add_outcome(build_outcome(1))
            assert state.find_reached_limit("default") is None
            assert state.find_reached_limit("default", get_limited_router("daily_usd = 1")) == "daily_usd"

    clients.run(run_scenario())


def test_a_worker_without_a_policy_applies_the_routers_limits_to_a_canary(topics):
    candidate = get_limited_router("daily_usd = 9")
    topics.produce_records("outcomes", build_outcome(2))

    async def find_reached_limit():
        async with open_state(topics, get_limited_router("daily_usd = 1")):
            registry = KafkaPolicyRegistry(topics.settings)
            await asyncio.to_thread(registry.publish_policy, candidate.policy, "default", 10)
        context = RoleContext(topics.settings.model_copy(update={"role": "judge"}))
        async with context.exit_stack:
            return (await context.get_state()).find_reached_limit("default", candidate)

    assert clients.run(find_reached_limit()) == "daily_usd"
