"""Checks the provider simulator with the vendors' SDKs as its clients."""

import json
import subprocess
import sys
from urllib.request import Request, urlopen

import anthropic
import httpx2
import openai
import pytest
from genai_prices import extract_usage
from google import genai

from tests.support.provider_calls import APIS, BODIES, MODELS, PROMPT
from tests.support.provider_simulator import API_KEY, Reply

TEXT = 'Paris, "la Ville Lumière".'
SDK_ERRORS = (openai.APIError, anthropic.APIError, genai.errors.APIError)


def call_sdk(url, api, is_stream, api_key=API_KEY, **extra_body):
    """Return the SDK's final response. The OpenAI and Anthropic SDKs validate it against their types."""
    model = MODELS[api].partition("/")[2]
    with httpx2.Client(trust_env=False, verify=False) as http_client:
        if api == "gemini":
            options = {"base_url": url, "httpx_client": http_client, "extra_body": extra_body}
            client = genai.Client(api_key=api_key, vertexai=False, http_options=options)
            if not is_stream:
                return client.models.generate_content(model=model, contents=PROMPT)
            *chunks, last = client.models.generate_content_stream(model=model, contents=PROMPT)
            last.parts[:0] = [part for chunk in chunks for part in chunk.parts]
            return last
        options = {"api_key": api_key, "max_retries": 0, "http_client": http_client}
        options["_strict_response_validation"] = True
        arguments = BODIES[api] | {"model": model, "extra_body": extra_body}
        if api == "messages":
            resource = anthropic.Anthropic(base_url=url, **options).messages
        else:
            client = openai.OpenAI(base_url=f"{url}/v1", **options)
            resource = client.chat.completions if api == "chat" else client.responses
        if not is_stream:
            return resource.create(**arguments)
        if api == "chat":
            arguments["stream_options"] = {"include_usage": True}
        with resource.stream(**arguments) as stream:
            name = {"chat": "completion", "responses": "response", "messages": "message"}[api]
            return getattr(stream, f"get_final_{name}")()


def get_text(api, response):
    if api == "chat":
        return response.choices[0].message.content
    if api == "messages":
        return response.content[0].text
    return response.output_text if api == "responses" else response.text


def get_tool_call(api, response):
    if api == "messages":
        return response.content[0].name, response.content[0].input
    if api == "gemini":
        return response.function_calls[0].name, response.function_calls[0].args
    function = response.choices[0].message.tool_calls[0].function if api == "chat" else response.output[0]
    return function.name, json.loads(function.arguments)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_sdk_reads_text_usage_and_tool_calls(simulator, api, is_stream):
    usage = {"input_tokens": 90, "cache_read_tokens": 50, "output_tokens": 30, "reasoning_tokens": 20}
    simulator.script(Reply(text=TEXT, usage=usage), Reply(tool_calls=[("get_weather", {"city": "Paris"})]))

    response = call_sdk(simulator.url, api, is_stream)

    assert get_text(api, response) == TEXT
    document = response.model_dump(by_alias=api == "gemini", exclude_none=True, warnings=False)
    provider_id = {"messages": "anthropic", "gemini": "google"}.get(api, "openai")
    api_flavor = api if provider_id == "openai" else "default"
    counts = extract_usage(document, provider_id=provider_id, api_flavor=api_flavor).usage
    assert (counts.input_tokens, counts.cache_read_tokens, counts.output_tokens) == (90, 50, 30)
    assert simulator.calls[0].usage == usage
    assert get_tool_call(api, call_sdk(simulator.url, api, is_stream)) == ("get_weather", {"city": "Paris"})


@pytest.mark.parametrize("api", APIS)
def test_sdk_raises_scripted_errors_and_rejections_which_are_not_billed(simulator, api):
    simulator.script(Reply(status=429, retry_after="1"))
    for options, status in [({"api_key": "wrong"}, 401), ({"tenant": "acme"}, 400), ({}, 429)]:
        with pytest.raises(SDK_ERRORS) as raised:
            call_sdk(simulator.url, api, False, **options)
        assert (raised.value.code if api == "gemini" else raised.value.status_code) == status
    assert simulator.compute_bill() == 0


@pytest.mark.parametrize("fault", ["error_event", "disconnect"])
@pytest.mark.parametrize("api", APIS)
def test_sdk_detects_a_broken_stream_which_is_billed_for_its_output(simulator, api, fault):
    simulator.script(Reply(text="one two three", fault=fault, fault_after=2))
    with pytest.raises((*SDK_ERRORS, httpx2.RemoteProtocolError, RuntimeError)):
        call_sdk(simulator.url, api, True)
    assert simulator.calls[0].usage["output_tokens"] == 2
    assert not simulator.calls[0].is_complete


def test_scripts_match_by_model_and_prompt(simulator):
    simulator.script(Reply(text="other prompt"), contains="Germany")
    simulator.script(Reply(text="first"), Reply(text="later"), model=MODELS["chat"], repeat=True)
    simulator.responder = lambda call: Reply(text=call.api)

    apis = ["chat", "messages", "chat", "chat"]
    texts = [get_text(api, call_sdk(simulator.url, api, False)) for api in apis]

    assert texts == ["first", "messages", "later", "later"]


def test_subprocess_is_scripted_over_http(pytestconfig):
    command = [sys.executable, "-m", "tests.support.provider_simulator", "--fast", "--word-count", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=pytestconfig.rootpath) as process:
        try:
            url = process.stdout.readline().strip().removesuffix("/v1")
            script = json.dumps({"replies": [{"text": "scripted"}]}).encode()
            urlopen(Request(f"{url}/simulator/script", script)).close()
            texts = [get_text("chat", call_sdk(url, "chat", False)) for _ in range(2)]
        finally:
            process.terminate()
    assert texts == ["scripted", "word word"]


def test_call_log_and_bill_are_served_over_http(simulator):
    simulator.script(Reply(usage={"input_tokens": 2000, "output_tokens": 1000}))
    call_sdk(simulator.url, "chat", False)

    with (
        urlopen(f"{simulator.url}/simulator/calls") as calls,
        urlopen(f"{simulator.url}/simulator/bill") as bill,
    ):
        assert [call["prompt"] for call in json.load(calls)] == [PROMPT]
        assert json.load(bill)["cost_usd"] == simulator.compute_bill() > 0
    assert simulator.compute_bill({MODELS["chat"]: (1, 4)}) == pytest.approx(0.006)
