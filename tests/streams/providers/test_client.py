import asyncio
import copy
import json
import socket
import traceback

import pytest
from structlog.testing import capture_logs

from streams.providers.config import load_providers
from tests.support.provider_calls import (
    APIS,
    BODIES,
    MODELS,
    PROMPT,
    make_call,
    run_call,
    run_with_client,
    wait_for_condition,
)
from tests.support.provider_simulator import API_KEY, ProviderSimulator, Reply

LONG_TEXT = "the quick brown fox jumps over a very lazy dog " * 20
COMMON_USAGE = {"input_tokens": 900, "cache_read_tokens": 500, "output_tokens": 70, "reasoning_tokens": 40}
USAGE = {
    "chat": COMMON_USAGE | {"cache_write_tokens": 300, "service_tier": "flex"},
    "responses": COMMON_USAGE | {"cache_write_tokens": 300, "service_tier": "priority"},
    "messages": COMMON_USAGE
    | {"cache_write_tokens": 300, "cache_write_1h_tokens": 100, "service_tier": "fast"},
    "gemini": COMMON_USAGE | {"service_tier": "flex"},
}

for_each_api = pytest.mark.parametrize("api", APIS)
for_each_mode = pytest.mark.parametrize("is_stream", [False, True])


@for_each_mode
@for_each_api
def test_call_reports_the_billed_usage(simulator, build_providers, api, is_stream):
    simulator.script(Reply(text="Paris", usage=USAGE[api]))
    body = BODIES[api] | {"model": MODELS[api], "stream": not is_stream}
    original_body = copy.deepcopy(body)

    result = run_call(build_providers(), api, is_stream, body=body)

    assert result.error is None
    assert b'"Paris"' in result.payload
    assert result.call.get_usage() == USAGE[api]
    assert not result.call.is_usage_estimated
    assert result.call.latency_ms > 0
    assert [(call.model, call.is_stream) for call in simulator.calls] == [
        (MODELS[api].split("/")[1], is_stream)
    ]
    assert body == original_body


@pytest.mark.parametrize("is_requested", [False, True])
def test_chat_stream_shows_usage_only_if_the_caller_requested_it(simulator, build_providers, is_requested):
    body = BODIES["chat"] | {"stream_options": {"include_usage": is_requested}}

    result = run_call(build_providers(), "chat", True, body=body)

    assert (b"prompt_tokens" in result.payload) == is_requested
    assert (b'"choices":[]' in result.payload) == is_requested
    assert result.payload.endswith(b"data: [DONE]\n\n")
    assert result.call.get_usage() == simulator.calls[0].usage


def test_stream_usage_can_be_disabled(simulator, build_providers):
    result = run_call(build_providers(stream_usage=False), "chat", True)
    assert "stream_options" not in simulator.calls[0].body
    assert result.error is None
    assert result.call.is_usage_estimated


@for_each_mode
@for_each_api
def test_missing_usage_is_estimated(simulator, build_providers, api, is_stream):
    simulator.script(Reply(text=LONG_TEXT, omit_usage=True))

    result = run_call(build_providers(), api, is_stream)

    assert result.error is None
    assert result.call.is_usage_estimated
    assert result.call.get_usage() == pytest.approx(simulator.calls[0].usage, rel=0.3)


@pytest.mark.parametrize("fault", ["disconnect", "truncate", "garbage", "error_event"])
@for_each_api
def test_broken_stream_is_estimated_and_not_retried(simulator, build_providers, api, fault):
    simulator.script(Reply(text=LONG_TEXT, fault=fault, fault_after=100, chunk_delay_s=1e-6))

    result = run_call(build_providers(), api, True)

    expected_classes = ("server_error", "overloaded") if fault == "error_event" else ("broken_stream",)
    assert result.error_class in expected_classes
    assert b"Simulated error" not in result.payload
    assert len(simulator.calls) == 1
    assert result.call.is_usage_estimated
    assert result.call.get_usage() == pytest.approx(simulator.calls[0].usage, rel=0.3)


@pytest.mark.parametrize("fault", ["disconnect", "truncate", "garbage", "error_event", "stall"])
@for_each_mode
@for_each_api
def test_failure_before_any_output_can_fall_back(simulator, build_providers, api, is_stream, fault):
    simulator.script(Reply(fault=fault))

    result = run_call(build_providers(stall_timeout_s=0.1 if fault == "stall" else 60), api, is_stream)

    assert result.payload == b""
    assert result.error.can_fall_back
    assert (result.error_class == "timeout") == (fault == "stall")
    assert len(simulator.calls) <= 1
    if fault != "stall":  # a timeout can occur while connecting
        assert bool(result.call.get_usage()) == bool(simulator.calls[0].usage)


@for_each_mode
def test_unbilled_failures_are_retried(simulator, build_providers, is_stream):
    simulator.script(Reply(status=429), Reply(status=503))

    result = run_call(build_providers(), "chat", is_stream)

    assert [call.status for call in simulator.calls] == [429, 503, 200]
    assert result.call.get_usage() == simulator.calls[2].usage


def test_retry_waits_for_retry_after(simulator, build_providers):
    simulator.script(Reply(status=429, retry_after="0.3"))
    assert run_call(build_providers(max_retry_delay_s=0.31)).error is None
    assert simulator.calls[1].start_time - simulator.calls[0].start_time >= 0.29


@pytest.mark.parametrize(("max_retry_delay_s", "timeout_s"), [(10, None), (1000, 100)])
def test_long_retry_after_falls_back_at_once(simulator, build_providers, max_retry_delay_s, timeout_s):
    simulator.script(Reply(status=429, retry_after="500"))
    error = run_call(build_providers(max_retry_delay_s=max_retry_delay_s), timeout_s=timeout_s).error
    assert (error.error_class, error.can_fall_back, error.retry_after_s) == ("rate_limit", True, 500)


@pytest.mark.parametrize(
    ("status", "error_class", "request_count", "can_fall_back"),
    [
        (400, "invalid_request", 1, False),
        (401, "authentication", 1, True),
        (404, "not_found", 1, True),
        (500, "server_error", 3, True),
        (504, "timeout", 1, True),
        (529, "overloaded", 3, True),
    ],
)
@for_each_api
def test_error_status(simulator, build_providers, api, status, error_class, request_count, can_fall_back):
    simulator.script(Reply(status=status, error_message=f"{PROMPT} {API_KEY}"), repeat=True)

    result = run_call(build_providers(), api)

    error = result.error
    assert (error.error_class, error.status, error.can_fall_back) == (error_class, status, can_fall_back)
    assert len(simulator.calls) == request_count
    assert result.call.get_usage() == {}
    assert API_KEY.encode() not in error.body
    assert (PROMPT.encode() in error.body) == (status != 401)
    printed = "".join(traceback.format_exception(error)) + repr(error)
    assert API_KEY not in printed and PROMPT not in printed


def test_refused_connection_is_not_billed(build_providers):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        result = run_call(build_providers(base_url=f"http://127.0.0.1:{bound_socket.getsockname()[1]}/v1"))
    assert result.error_class == "connection"
    assert result.error.__context__ is None
    assert result.call.get_usage() == {}


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_redirect_is_not_followed(simulator, build_providers, status):
    with ProviderSimulator() as target:
        simulator.script(Reply(status=status, headers={"location": f"{target.base_url}/messages"}))
        assert run_call(build_providers(), "messages").error_class == "redirect"
    assert target.calls == []


@for_each_mode
def test_response_size_is_bounded(simulator, build_providers, is_stream):
    simulator.script(Reply(text="x" * 20_000))
    result = run_call(build_providers(max_response_bytes=10_000), "chat", is_stream)
    assert result.error_class == "response_too_large"
    assert result.call.is_usage_estimated


@for_each_mode
@pytest.mark.parametrize(
    ("provider_timeout_s", "timeout_s", "error_class"),
    [(0.1, None, "timeout"), (60, 0.1, "deadline_exceeded")],
)
def test_timeouts(simulator, build_providers, is_stream, provider_timeout_s, timeout_s, error_class):
    simulator.script(Reply(hold=True))
    result = run_call(build_providers(timeout_s=provider_timeout_s), "chat", is_stream, timeout_s=timeout_s)
    assert result.error_class == error_class
    assert len(simulator.calls) <= 1


@for_each_mode
def test_cancellation_closes_the_connection_and_keeps_the_cost(simulator, build_providers, is_stream):
    simulator.script(Reply(hold=True))

    async def cancel_call(client):
        with client.create_call(MODELS["chat"], "chat", BODIES["chat"]) as call:
            task = asyncio.create_task(call.open_stream() if is_stream else call.fetch_response())
            await wait_for_condition(lambda: simulator.in_flight_count)
            task.cancel()
            await asyncio.wait([task])
        await wait_for_condition(lambda: not simulator.in_flight_count)
        return call

    call = run_with_client(build_providers(), cancel_call)

    assert call.is_usage_estimated
    assert call.get_usage()["input_tokens"] > 0


@for_each_api
def test_leaving_a_stream_closes_the_connection(simulator, build_providers, api):
    simulator.script(Reply(text=LONG_TEXT, fault="stall", fault_after=1))

    async def read_first_chunk(client):
        with client.create_call(MODELS[api], api, BODIES[api]) as call:
            await call.open_stream()
        await wait_for_condition(lambda: not simulator.in_flight_count)
        return call.get_usage()

    assert run_with_client(build_providers(), read_first_chunk)["input_tokens"] > 0


def test_concurrency_is_bounded_and_a_queued_call_expires_unsent(simulator, build_providers):
    simulator.script(Reply(hold=True), Reply(hold=True))

    async def saturate_provider(client):
        tasks = [asyncio.create_task(make_call(client)) for _ in range(6)]
        await wait_for_condition(lambda: simulator.in_flight_count == 2)
        expired = await make_call(client, timeout_s=0.01)
        assert (await make_call(client, "messages")).error is None  # another provider has its own limit
        assert len(simulator.calls) == 3
        simulator.release()
        return expired, await asyncio.gather(*tasks)

    expired, results = run_with_client(build_providers(max_concurrency=2), saturate_provider)

    assert (expired.error_class, expired.error.was_sent) == ("deadline_exceeded", False)
    assert [result.error for result in results] == [None] * 6


def test_circuit_opens_for_one_model_only(simulator, build_providers):
    simulator.script(Reply(status=500, error_message=PROMPT), model=MODELS["chat"], repeat=True)

    async def call_during_outage(client):
        results = [await make_call(client) for _ in range(4)]
        assert client.list_open_circuits() == [MODELS["chat"]]
        assert not client.is_available(MODELS["chat"])
        return [*results, await make_call(client, model="openai/gpt-6-sol")]

    providers = build_providers(max_retries=0, breaker_failure_count=2, breaker_cooldown_s=1000)
    with capture_logs() as logs:
        results = run_with_client(providers, call_during_outage)

    assert [result.error_class for result in results] == [*["server_error"] * 2, *["circuit_open"] * 2, None]
    assert len(simulator.calls) == 3
    assert PROMPT not in json.dumps(logs)


@for_each_mode
def test_successful_probe_closes_the_circuit(simulator, build_providers, is_stream):
    simulator.script(Reply(status=500))

    async def recover(client):
        await make_call(client)
        assert client.list_open_circuits()
        await wait_for_condition(lambda: client.is_available(MODELS["chat"]))
        assert (await make_call(client, is_stream=is_stream)).error is None
        return client.list_open_circuits()

    providers = build_providers(max_retries=0, breaker_failure_count=1, breaker_cooldown_s=0.01)
    assert run_with_client(providers, recover) == []


def test_errors_of_a_caller_do_not_open_the_circuit(simulator, build_providers):
    too_large = Reply(status=429, error_message="Request too large for gpt-6-luna")
    simulator.script(Reply(status=400), Reply(status=404), too_large, Reply(hold=True))

    async def make_bad_calls(client):
        for timeout_s in (None, None, None, 0.05):
            assert (await make_call(client, timeout_s=timeout_s)).error
        return client.list_open_circuits()

    assert run_with_client(build_providers(breaker_failure_count=1), make_bad_calls) == []


@pytest.mark.parametrize(
    ("error_class", "keys", "options"),
    [
        ("unknown_provider", {}, {"model": "acme/small"}),
        ("missing_key", {"api_key_env": "UNSET_KEY"}, {}),
        ("unsupported_api", {"apis": ["messages"]}, {}),
        ("deadline_exceeded", {}, {"timeout_s": -1}),
        ("invalid_request", {}, {"api": "responses", "body": {"input": PROMPT, "background": True}}),
    ],
)
def test_call_is_rejected_without_a_request(simulator, build_providers, error_class, keys, options):
    result = run_call(build_providers(**keys), **options)
    assert (result.error_class, result.error.was_sent) == (error_class, False)
    assert (result.call.get_usage(), result.call.latency_ms, simulator.calls) == ({}, 0, [])


def test_extra_headers_cannot_replace_the_key(simulator, build_providers):
    headers = {"Anthropic-Beta": "feature", "Authorization": "Bearer other"}
    assert run_call(build_providers(headers={"X-Team": "a"}), "messages", headers=headers).error is None
    received = simulator.calls[0].headers
    assert (received["anthropic-beta"], received["x-team"]) == ("feature", "a")
    assert received["authorization"] == f"Bearer {API_KEY}"


def test_wildcard_provider_receives_the_full_name(simulator, tmp_path):
    path = simulator.write_providers_file(tmp_path / "providers.toml", names=["*"])
    assert run_call(load_providers(path, simulator.environ)).error is None
    assert simulator.calls[0].model == MODELS["chat"]


@pytest.mark.parametrize("api", ["chat", "gemini"])
def test_gemini_base_url_serves_both_of_its_apis(simulator, build_providers, api):
    providers = build_providers(base_url=f"{simulator.url}/v1beta")
    assert run_call(providers, api, model=MODELS["gemini"]).error is None


def test_model_name_cannot_change_the_path(simulator, build_providers):
    run_call(build_providers(), "gemini", model="gemini/../../v1/messages?x=")
    assert [(call.api, call.model) for call in simulator.calls] == [("gemini", "../../v1/messages?x=")]


def test_gemini_sdk_shorthands_become_a_rest_body(simulator, build_providers):
    body = {"contents": PROMPT, "config": {"system_instruction": "Be brief.", "max_output_tokens": 5}}
    assert run_call(build_providers(), "gemini", body=body).error is None
    assert simulator.calls[0].body == BODIES["gemini"] | {
        "system_instruction": {"role": "user", "parts": [{"text": "Be brief."}]},
        "generationConfig": {"max_output_tokens": 5},
    }
