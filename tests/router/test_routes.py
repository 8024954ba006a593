from dataclasses import replace
from datetime import UTC, datetime
from random import Random
from typing import get_args

import pytest

from router.events.types import Api
from router.policy.loading import build_policy, load_policy
from router.pricing.rates import Usage
from router.routes import MissingPriceError, RouteTable
from tests.support.policies import get_router
from tests.support.pricing import sample_usage

NOW = datetime(2027, 1, 7, tzinfo=UTC)
OPUS = "anthropic/claude-opus-5"


def build_routes(*names, models=None, cost_factor=1):
    tier = {"name": "only", "models": names, "cost_factor": cost_factor}
    return RouteTable(build_policy({"format": 2, "name": "test", "tiers": [tier], "models": models or {}}))


def test_listed_model_needs_no_table():
    spec = build_routes("openai/gpt-5-mini").top.spec
    assert (spec.context_window, spec.max_input_tokens, spec.max_output_tokens) == (400_000, 272_000, 128_000)
    assert (spec.capabilities, spec.apis) == (("tools", "json", "vision"), ("chat", "responses"))


def test_declared_model_takes_only_token_factor_from_family():
    spec = build_routes(OPUS, models={OPUS: {"context_window": 9000}}).top.spec
    assert (spec.capabilities, spec.apis, spec.max_output_tokens, spec.token_factor) == ((), None, None, 1.3)


def test_model_without_price_is_named_in_error():
    with pytest.raises(MissingPriceError, match=r'\[models."acme/x"\]'):
        build_routes("acme/x")


def test_cost_applies_token_factor_cost_factor_and_cache():
    routes = build_routes(OPUS, cost_factor=2)
    usage = Usage(NOW, 1000, 100)
    assert routes.top.compute_cost(usage) == 2 * (1300 * 5 + 100 * 25) / 1e6
    assert routes.find_route("claude-opus-5").compute_cost(usage) == (1300 * 5 + 100 * 25) / 1e6
    assert routes.top.compute_cost(usage, cached_tokens=10**6) == 2 * (1300 * 0.5 + 100 * 25) / 1e6
    usage = replace(usage, cache_write_tokens=900, cache_write_1h_tokens=500)
    expected = 2 * (130 * 5 + 520 * 6.25 + 450 * 10 + 200 * 0.5 + 100 * 25) / 1e6
    assert routes.top.compute_cost(usage, cached_tokens=200) == expected


def test_cost_agrees_with_prices_upper_bound_and_affordable_output():
    random = Random(0)
    routes = build_routes("openai/gpt-6-sol", "gemini/gemini-3.8-flash", "deepseek/deepseek-chat", OPUS)
    for route in routes.tiers[0] * 200:
        usage = sample_usage(random, route.prices)
        cost = route.compute_cost(usage)
        assert cost <= routes.compute_max_cost(usage)
        assert route.token_factor != 1 or cost == route.prices.compute_cost(usage)
        assert route.count_affordable_output(cost, usage) == usage.output_tokens


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemini-flash-latest", "gemini/gemini-3.8-flash"),
        ("gpt-4o-2024-08-06", "openai/gpt-4o"),
        ("gpt-4o-2024-05-13", None),  # listed at a higher price
        ("gpt-5-codex", None),  # a different model at the price of gpt-5
        ("claude-opus-5", "vertex_ai/claude-opus-5"),  # in a tier, unlike the other
        (OPUS, OPUS),
    ],
)
def test_name_resolves_to_policy_model(name, expected):
    names = ("gemini/gemini-3.8-flash", "openai/gpt-4o", "openai/gpt-5", "vertex_ai/claude-opus-5")
    routes = build_routes(*names, models={OPUS: {}}).get_routes(name)
    assert (routes[0].model if routes else None) == expected


def test_requested_model_outside_policy_is_priced_unless_ambiguous():
    routes = build_routes("openai/gpt-4o", "azure/gpt-4o")
    route = routes.find_route("gemini-3.8-flash")
    assert (route.model, route.tier) == ("gemini/gemini-3.8-flash", None)
    assert route.compute_cost(Usage(NOW, 10**5, 0)) == 0.15
    assert [routes.find_route(name) for name in ("gpt-4o", "auto", "acme/x")] == [None] * 3


@pytest.mark.parametrize("preset", ["default", "dimensions", "intent", "structural"])
def test_each_preset_tier_has_a_model_for_each_api(preset):
    for routes in RouteTable(load_policy(preset)).tiers:
        assert {api for route in routes for api in route.spec.apis} == set(get_args(Api))


@pytest.mark.parametrize(
    ("name", "canonical_name"),
    [
        ("openai:gpt-4o-mini", "openai/gpt-4o-mini"),
        ("openai:gpt-4o-2024-05-13", "openai/gpt-4o-2024-05-13"),
        ("publishers/google/models/gemini-2.5-flash", "vertex_ai/gemini-2.5-flash"),
    ],
)
def test_ceiling_applies_to_every_provider_spelling(name, canonical_name):
    router = get_router('extends = "default"\nrequested_model = "ceiling"')
    decision, expected = (
        router.route({"prompt": "/max Hi", "model": model}) for model in (name, canonical_name)
    )
    assert decision["requested_model"] == expected["requested_model"]
    assert decision["estimated_cost"] <= decision["requested_cost"] == expected["requested_cost"]
