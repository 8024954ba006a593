"""Calls through a real LiteLLM proxy. Run with `pytest tests/streams/providers --litellm=PATH`."""

import json
from pathlib import Path

import pytest

from router import Router
from router.policy.loading import load_policy
from streams.execution.executor import Executor
from streams.providers.config import load_providers
from tests.support.litellm_proxy import PROXY_KEY, start_litellm_proxy
from tests.support.provider_calls import APIS, MODELS, PROMPT, run_call, run_with_client
from tests.support.provider_simulator import ProviderSimulator, Reply

USAGE = {"input_tokens": 900, "cache_read_tokens": 500, "output_tokens": 70}
CACHE_WRITES = {"cache_write_tokens": 300, "cache_write_1h_tokens": 100}


@pytest.fixture(scope="module")
def upstream():
    with ProviderSimulator() as simulator:
        yield simulator


@pytest.fixture
def simulator(upstream):
    upstream.calls.clear()
    upstream.clear_scripts()
    return upstream


@pytest.fixture(scope="module")
def providers(upstream, pytestconfig, tmp_path_factory):
    directory = tmp_path_factory.mktemp("litellm")
    executable = Path(pytestconfig.getoption("--litellm")).absolute()
    with start_litellm_proxy(executable, upstream.url, directory) as (_, base_url):
        keys = {"base_url": base_url, "api_key_env": "LITELLM_API_KEY", "max_retry_delay_s": 0.01}
        path = upstream.write_providers_file(directory / "providers.toml", ["*"], **keys)
        yield load_providers(path, {"LITELLM_API_KEY": PROXY_KEY})


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    ("api", "model"), [*MODELS.items(), ("chat", MODELS["messages"]), ("chat", MODELS["gemini"])]
)
def test_usage_is_that_of_the_upstream(simulator, providers, api, model, is_stream):
    usage = USAGE | (CACHE_WRITES if model == MODELS["messages"] else {})
    simulator.script(Reply(text="Paris", usage=usage))

    result = run_call(providers, api, is_stream, model=model)

    assert result.error is None, result.error.body
    assert b'"Paris"' in result.payload
    assert result.call.get_usage() == usage
    assert not result.call.is_usage_estimated
    assert (b"prompt_tokens" in result.payload) == (api == "chat" and not is_stream)


@pytest.mark.parametrize("api", APIS)
def test_rate_limit_is_retried(simulator, providers, api):
    simulator.script(Reply(status=429))
    assert run_call(providers, api).error is None
    assert [call.status for call in simulator.calls] == [429, 200]


@pytest.mark.parametrize(
    ("reply", "error_class"),
    [
        (Reply(status=400), "invalid_request"),
        (Reply(status=400, error_message="prompt is too long: 300000 tokens"), "context_length"),
        (Reply(status=401), "authentication"),
    ],
)
def test_translated_errors_keep_their_class(simulator, providers, reply, error_class):
    simulator.script(reply, repeat=True)
    result = run_call(providers, model=MODELS["messages"])
    assert (result.error_class, result.call.get_usage()) == (error_class, {})


def test_model_that_the_proxy_lacks_can_fall_back(providers):
    assert run_call(providers, model="acme/small").error_class == "not_found"


def test_broken_upstream_stream_is_an_error(simulator, providers):
    simulator.script(Reply(text="one two three", fault="error_event", fault_after=2))
    result = run_call(providers, "chat", True, model=MODELS["messages"])
    assert result.error.can_fall_back
    assert result.call.get_usage()["output_tokens"] > 0


def test_decision_falls_back_and_costs_what_the_upstream_bills(simulator, providers, tmp_path):
    policy_file = tmp_path / "policy.toml"
    policy_file.write_text('extends = "default"\ntranslating_proxy = true\n')
    router = Router(load_policy(str(policy_file)))
    decision = router.route({"api": "chat", "messages": [{"role": "user", "content": PROMPT}]})
    simulator.script(Reply(status=500), model=decision["model"], repeat=True)
    simulator.script(Reply(text="Paris", usage=USAGE))
    outcomes = []

    async def execute_decision(client):
        return await Executor(client).execute_decision(decision, decision["request"], router, outcomes.append)

    result = run_with_client(providers, execute_decision)

    assert result.event["model"] == decision["fallbacks"][0]
    assert json.loads(result.payload)["choices"][0]["message"]["content"] == "Paris"
    assert [outcome.get("error") for outcome in outcomes] == ["server_error", None]
    assert result.event["cost_usd"] == pytest.approx(simulator.compute_bill())
