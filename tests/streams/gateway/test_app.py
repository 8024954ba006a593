"""The gateway between the vendors' SDKs and the provider simulator, with a real broker."""

import json
import signal
import uuid
from datetime import UTC, datetime
from functools import partial

import anthropic
import openai
import pytest

from analytics.replay.rows import replayed
from analytics.scope import Scope
from analytics.store.reader import connect
from analytics.store.writer import Store
from router import Router
from router.errors import TurnoutError
from router.events.codec import encode_json, parse_decision
from router.policy.loading import build_policy
from router.pricing.table import load_shared_prices
from streams.policies.price_registry import publish_prices
from streams.policies.registry import KafkaPolicyRegistry
from tests.support.gateway import (
    CHAT_PATH,
    GATEWAY_KEY,
    build_chat_body,
    read_response,
    run_gateway_process,
    run_gateway_thread,
)
from tests.support.policies import get_router
from tests.support.processes import wait_until
from tests.support.provider_simulator import API_KEY, ProviderSimulator, Reply
from tests.support.stores import write_decisions
from tests.support.topics import TopicClient
from tests.support.workers import fetch_endpoint, get_log_events, get_metric

ANSWER = "Simulated answer."
ACME_KEY = "acme-key"
LIVE_KEY = "live-key"
MAX_BODY_BYTES = 100_000
MAX_BUDGET_USD = 0.002
CHEAP_MODEL = Router().route("Hi")["model"]
TOP_CHAT_MODEL = Router().route(build_chat_body("/max Hi", api="chat"))["model"]
MESSAGES = [{"role": "user", "content": "Hi"}]
APIS = ["chat", "responses", "messages"]


@pytest.fixture(scope="module")
def shared_simulator():
    with ProviderSimulator() as simulator:
        yield simulator


@pytest.fixture
def simulator(shared_simulator):
    shared_simulator.calls.clear()
    yield shared_simulator
    shared_simulator.clear_scripts()
    shared_simulator.release()


@pytest.fixture(scope="module")
def shared_topics(broker):
    prefix = f"test-{uuid.uuid4().hex[:12]}"
    with TopicClient(broker, prefix, http_port=0, max_event_bytes=MAX_BODY_BYTES) as client:
        client.ensure_topics()
        yield client


@pytest.fixture(scope="module")
def gateway(shared_topics, shared_simulator, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gateway")
    keys = directory / "keys.toml"
    keys.write_text(f'"{ACME_KEY}" = "acme"\n"{LIVE_KEY}" = "live"\n')
    policy = get_router(f'extends = "default"\nbudget_usd = {MAX_BUDGET_USD}').policy
    KafkaPolicyRegistry(shared_topics.settings).publish_policy(policy, "acme")
    with run_gateway_thread(shared_topics.settings, shared_simulator, directory, keys=keys) as client:
        yield client


def wait_for_events(topics, topic, decision_id, min_count=1):
    def find_events():
        events = [event for event in topics.read_events(topic) if event["decision_id"] == decision_id]
        return events if len(events) >= min_count else None

    return wait_until(find_events, f"{min_count} {topic} of {decision_id}")


def call_sdk(gateway, api, key=GATEWAY_KEY, **fields):
    """Return the SDK's raw response."""
    fields = {"model": "auto"} | fields
    if api == "messages":
        messages = gateway.create_anthropic_client(key).messages
        return messages.with_raw_response.create(max_tokens=100, messages=MESSAGES, **fields)
    client = gateway.create_openai_client(key)
    if api == "chat":
        return client.chat.completions.with_raw_response.create(messages=MESSAGES, **fields)
    return client.responses.with_raw_response.create(input="Hi", **fields)


def read_text(api, answer, is_stream):
    match api, is_stream:
        case "chat", False:
            return answer.choices[0].message.content
        case "responses", False:
            return answer.output_text
        case "messages", False:
            return answer.content[0].text
        case "chat", True:
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
        case "responses", True:
            return "".join(event.delta for event in answer if event.type == "response.output_text.delta")
    return "".join(event.delta.text for event in answer if event.type == "content_block_delta")


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_sdk_gets_the_answer_and_kafka_gets_its_cost(gateway, simulator, shared_topics, api, is_stream):
    headers = {"x-turnout-session": "s1", "x-turnout-workload": "support"}
    response = call_sdk(gateway, api, stream=is_stream, extra_headers=headers)
    assert read_text(api, response.parse(), is_stream) == ANSWER
    decision_id = response.headers["x-turnout-decision-id"]
    [decision] = wait_for_events(shared_topics, "decisions", decision_id)
    [outcome] = wait_for_events(shared_topics, "outcomes", decision_id)
    [call] = simulator.calls
    assert call.api == decision["api"] == api
    assert response.headers["x-turnout-model"] == decision["model"] == outcome["model"]
    assert response.headers["x-turnout-tier"] == decision["tier"]
    expected = {"executor": "gateway", "request": None, "session_id": "s1", "workload": "support"}
    assert expected.items() <= decision.items()
    assert outcome["cost_usd"] == pytest.approx(simulator.compute_bill())
    assert outcome["cost_usd"] > 0
    assert not {"error", "is_usage_estimated"} & outcome.keys()
    assert GATEWAY_KEY not in str(call.headers)


def test_only_the_beta_header_reaches_the_provider(gateway, simulator):
    call_sdk(gateway, "messages", extra_headers={"anthropic-beta": "feature-1", "x-other": "1"})
    headers = {name.lower(): value for name, value in simulator.calls[0].headers.items()}
    assert headers["anthropic-beta"] == "feature-1"
    assert "x-other" not in headers


def test_both_sdks_list_models(gateway):
    for client in (gateway.create_openai_client(), gateway.create_anthropic_client()):
        model_ids = [model.id for model in client.models.list()]
        assert model_ids[:2] == ["auto", CHEAP_MODEL]
        assert client.models.retrieve(CHEAP_MODEL).id == CHEAP_MODEL
        with pytest.raises((openai.NotFoundError, anthropic.NotFoundError)):
            client.models.retrieve("no-such-model")


@pytest.mark.parametrize("path", [CHAT_PATH, "/v1/messages", "/v1/feedback", "/v1/models", "/metrics"])
@pytest.mark.parametrize("key", [None, "wrong", GATEWAY_KEY[:-1], "é"])
def test_request_without_a_valid_key_is_refused(gateway, simulator, path, key):
    response = gateway.send_request(build_chat_body(), path, key)
    assert response.status == 401
    assert response.document["error"]["type"] == "authentication_error"
    assert not simulator.calls


def test_caller_controls_neither_identity_nor_time(gateway, simulator, shared_topics):
    body = build_chat_body(tenant="acme", id="chosen", ts="2020-01-01", executor="worker", api="messages")
    start_time = datetime.now(UTC)
    first, second = (gateway.send_request(body, key=None, headers={"x-api-key": GATEWAY_KEY}) for _ in "12")
    assert first.decision_id != second.decision_id
    [decision] = wait_for_events(shared_topics, "decisions", first.decision_id)
    expected = {"tenant": "default", "executor": "gateway", "api": "chat", "id": first.decision_id}
    assert expected.items() <= decision.items()
    assert datetime.fromisoformat(decision["ts"]) >= start_time


@pytest.mark.parametrize("fields", [{}, {"budget_usd": 100}, {"budget_usd": None}])
def test_caller_cannot_raise_its_budget(gateway, simulator, fields):
    body = build_chat_body(pin=TOP_CHAT_MODEL, **fields)
    response = gateway.send_request(body, key=ACME_KEY)
    assert response.status == 400
    assert f"budget of ${MAX_BUDGET_USD}" in response.document["error"]["message"]
    assert not simulator.calls
    assert gateway.send_request(body).status == 200


def test_caller_can_lower_its_budget(gateway, simulator):
    assert gateway.send_request(build_chat_body(), key=ACME_KEY).status == 200
    assert gateway.send_request(build_chat_body(budget_usd=0), key=ACME_KEY).status == 400


def test_concrete_model_is_a_ceiling_also_in_replay(gateway, simulator, shared_topics, tmp_path):
    free = gateway.send_request(build_chat_body("/max Hi"))
    bound = gateway.send_request(build_chat_body("/max Hi", model=CHEAP_MODEL.partition("/")[2]))
    assert free.headers["x-turnout-model"] != CHEAP_MODEL
    assert bound.headers["x-turnout-model"] == CHEAP_MODEL
    [event] = wait_for_events(shared_topics, "decisions", bound.decision_id)
    write_decisions(Store(tmp_path), [parse_decision(encode_json(event))])
    with connect(tmp_path) as connection:
        [(_, decision, _)] = replayed(connection, Router().policy, Scope())
    assert decision["model"] == CHEAP_MODEL


def test_feedback_is_accepted_only_from_the_tenant_of_the_decision(gateway, simulator, shared_topics):
    decision_id = gateway.send_request(build_chat_body(), key=ACME_KEY).decision_id
    send_feedback = partial(gateway.send_request, path="/v1/feedback")
    assert send_feedback({"decision_id": decision_id, "quality": 0}).status == 404
    assert send_feedback({"decision_id": "unknown", "quality": 0}, key=ACME_KEY).status == 404
    assert send_feedback({"decision_id": decision_id, "quality": 2}, key=ACME_KEY).status == 400
    feedback = {"decision_id": decision_id, "quality": 0.5}
    for reserved_rater in ("check", " judge:a/b"):
        assert send_feedback(feedback | {"rater": reserved_rater}, key=ACME_KEY).status == 400
    assert send_feedback(feedback | {"cost_usd": 0, "model": "a/b"}, key=ACME_KEY).status == 200
    assert wait_for_events(shared_topics, "outcomes", decision_id, 2)[1:] == [feedback]


def test_published_policy_and_prices_apply_without_a_restart(gateway, simulator, shared_topics, tmp_path):
    def send_request():
        return gateway.send_request(build_chat_body(), key=LIVE_KEY)

    model = "openai/gpt-4o-mini"
    policy = build_policy({"format": 2, "name": "live", "tiers": [{"name": "é\n", "models": [model]}]})
    KafkaPolicyRegistry(shared_topics.settings).publish_policy(policy, "live", 99.999)
    wait_until(lambda: send_request().headers["x-turnout-model"] == model)
    response = send_request()
    assert response.headers["x-turnout-tier"] == "%C3%A9%0A"
    [decision] = wait_for_events(shared_topics, "decisions", response.decision_id)
    assert decision["canary"]["candidate"] == decision["policy"] == policy.version
    (tmp_path / "prices.toml").write_text(f'[models."{model}"]\ninput_price = 0\noutput_price = 1000')
    publish_prices(shared_topics.settings, load_shared_prices(tmp_path / "prices.toml"))
    simulator.script(Reply(usage={"input_tokens": 5, "output_tokens": 7}), repeat=True)
    wait_until(lambda: float(send_request().headers["x-turnout-cost-usd"]) == 0.007)


@pytest.mark.parametrize("is_stream", [False, True])
def test_failure_before_the_first_byte_falls_back(gateway, simulator, shared_topics, is_stream):
    simulator.script(Reply(fault="disconnect") if is_stream else Reply(status=500))
    response = call_sdk(gateway, "chat", stream=is_stream)
    assert read_text("chat", response.parse(), is_stream) == ANSWER
    failed, served = wait_for_events(shared_topics, "outcomes", response.headers["x-turnout-decision-id"], 2)
    assert failed["error"]
    assert response.headers["x-turnout-model"] == served["model"] != failed["model"]


@pytest.mark.parametrize("api", APIS)
def test_broken_stream_raises_in_the_sdk_and_does_not_fall_back(gateway, simulator, api):
    simulator.script(Reply(text="one two three", fault="truncate", fault_after=2))
    with pytest.raises((openai.APIError, anthropic.APIError), match="broken_stream"):
        read_text(api, call_sdk(gateway, api, stream=True).parse(), True)
    assert len(simulator.calls) == 1


@pytest.mark.parametrize("is_stream", [False, True])
def test_disconnect_cancels_the_call_and_records_its_cost(gateway, simulator, shared_topics, is_stream):
    reply = Reply(text="one two three", fault="stall", fault_after=2) if is_stream else Reply(hold=True)
    simulator.script(reply)
    session_id = uuid.uuid4().hex
    connection = gateway.start_request(build_chat_body(stream=is_stream, session_id=session_id))
    wait_until(lambda: simulator.in_flight_count)
    if is_stream:
        connection.getresponse().close()
    connection.close()
    [outcome] = wait_until(
        lambda: [
            item for item in shared_topics.read_events("outcomes") if item.get("session_id") == session_id
        ]
    )
    assert outcome["error"] == "canceled"
    assert outcome["cost_usd"] > 0
    wait_until(lambda: not simulator.in_flight_count, "the provider to see the disconnect")


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("provider_status", "expected_status", "is_message_relayed"),
    [(400, 400, True), (429, 429, False), (401, 502, False), (500, 502, False), (529, 503, False)],
)
def test_provider_error_has_the_format_of_the_api(
    gateway, simulator, api, provider_status, expected_status, is_message_relayed
):
    simulator.script(Reply(status=provider_status, error_message="provider text"), repeat=True)
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)) as caught:
        call_sdk(gateway, api, stream=provider_status == 429)
    response = caught.value.response
    schema = anthropic.types.ErrorResponse if api == "messages" else openai.types.ErrorObject
    schema.model_validate(response.json() if api == "messages" else response.json()["error"])
    assert response.status_code == expected_status
    assert ("provider text" in response.text) == is_message_relayed
    assert ("the provider rejected its API key" in response.text) == (provider_status == 401)
    assert response.headers["x-turnout-decision-id"]


@pytest.mark.parametrize(
    ("body", "options", "expected_status"),
    [
        (b"{", {}, 400),
        (b"[]", {}, 400),
        ({"model": "auto"}, {}, 400),
        ({"input": "Hi"}, {}, 400),
        (build_chat_body(), {"path": "/v1/responses"}, 400),
        (build_chat_body(stream="yes"), {}, 400),
        (build_chat_body(model=["a"]), {}, 400),
        (build_chat_body(), {"headers": {"x-turnout-session": "s" * 257}}, 400),
        (build_chat_body(), {"headers": {"x-turnout-workload": b"\xff"}}, 400),
        (build_chat_body(model="no-such-model"), {}, 404),
        (build_chat_body(), {"path": "/v1/embeddings"}, 404),
        (None, {"method": "GET"}, 405),
        (build_chat_body("x" * MAX_BODY_BYTES), {}, 413),
        ([b" " * MAX_BODY_BYTES, b"{}"], {}, 413),  # chunked
        (build_chat_body(deadline="2020-01-01"), {}, 504),
    ],
    ids=range(15),
)
def test_invalid_request_makes_no_call(gateway, simulator, body, options, expected_status):
    response = gateway.send_request(body, **options)
    assert response.status == expected_status
    assert response.document["error"]["message"]
    assert not simulator.calls


def test_limits_on_requests_in_flight_and_on_slow_bodies(shared_topics, simulator, tmp_path):
    options = {"max_requests": 2, "max_request_bytes": 1000, "client_timeout_s": 2}
    settings = shared_topics.settings.model_copy(update={"store_prompts": True})
    with run_gateway_thread(settings, simulator, tmp_path, **options) as gateway:
        assert gateway.send_request(b"{", headers={"content-length": "2"}).status == 408
        simulator.script(Reply(hold=True), repeat=True)
        connections = [gateway.start_request(build_chat_body())]
        wait_until(lambda: simulator.in_flight_count == 1)
        assert b"--max-request-bytes" in gateway.send_request(build_chat_body("x" * 1000)).body
        connections.append(gateway.start_request(build_chat_body()))
        wait_until(lambda: simulator.in_flight_count == 2)
        assert b"--max-requests" in gateway.send_request(build_chat_body()).body
        simulator.release()
        responses = list(map(read_response, connections))
    assert [response.status for response in responses] == [200, 200]
    [decision] = wait_for_events(shared_topics, "decisions", responses[0].decision_id)
    assert decision["request"]["messages"] == MESSAGES


def test_unknown_provider_is_an_error_at_start(shared_topics, simulator, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text(
        'format = 2\ntiers = [{ name = "a", models = ["acme/large"] }]\n'
        'models."acme/large" = { input_price = 1, output_price = 1 }'
    )
    settings = shared_topics.settings.model_copy(update={"policy": str(policy)})
    with (
        pytest.raises(TurnoutError, match="unknown provider `acme`"),
        run_gateway_thread(settings, simulator, tmp_path),
    ):
        pass


def test_sigterm_drains_and_logs_contain_no_text_or_key(topics, simulator, tmp_path):
    prompt = "confidential question"
    providers = simulator.write_providers_file(tmp_path / "providers.toml")
    settings = topics.settings
    flags = ("--shutdown-timeout-s", "4", "--log-level", "debug")
    with run_gateway_process(
        settings.broker, settings.topic_prefix, providers, simulator.environ, *flags
    ) as (
        process,
        gateway,
    ):
        assert fetch_endpoint(process, "/readyz", gateway.port) == (200, "ok\n")
        simulator.script(Reply(status=400, error_message=prompt), Reply(hold=True))
        simulator.script(Reply(text="confidential answer", fault="stall", fault_after=1))
        assert gateway.send_request(build_chat_body(prompt)).status == 400
        assert gateway.send_request(prompt.encode(), headers={"content-length": prompt}).status == 400
        held = gateway.start_request(build_chat_body(prompt))
        wait_until(lambda: simulator.in_flight_count)
        stalled = gateway.start_request(build_chat_body(prompt, stream=True))
        assert stalled.getresponse().status == 200
        assert get_metric(process, "turnout_gateway_requests") == 2
        assert get_metric(process, "turnout_decisions_total") == 3
        _, metrics = fetch_endpoint(process, "/metrics")
        process.send_signal(signal.SIGTERM)
        process.wait_until(lambda: get_log_events(process, "draining"))
        simulator.release()
        assert read_response(held).status == 200
        assert process.wait() == 0, process.log_tail
    errors = [outcome.get("error") for outcome in topics.read_events("outcomes")]
    assert sorted(errors, key=str) == [None, "canceled", "invalid_request"]
    output = process.log + metrics + json.dumps(topics.read_events("decisions"))
    for secret in ("confidential", GATEWAY_KEY, API_KEY):
        assert secret not in output
