from random import Random

import genai_prices
import pytest
from genai_prices.data import providers

from router.pricing.table import build_price_table
from tests.support.pricing import sample_usage


def compute_library_cost(usage, model, provider_id=None):
    library_usage = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cache_write_1h_tokens=usage.cache_write_1h_tokens,
        output_reasoning_tokens=usage.reasoning_tokens,
    )
    context = {"service_tier": usage.service_tier} if usage.service_tier else None
    if usage.service_tier == "batch":
        context = {"processing": "batch"}
    elif usage.service_tier == "fast" and "claude" in model:
        context = {"speed": "fast"}
    result = genai_prices.calc_price(
        library_usage, model, provider_id=provider_id, genai_request_timestamp=usage.ts, price_context=context
    )
    return float(result.total_price)


def assert_costs_match_library(random, name, model, provider_id):
    prices = build_price_table().find_prices(name)
    for _ in range(min(2 * len(prices.rates), 30)):
        usage = sample_usage(random, prices)
        rounding_usd = 0.51e-12 * (usage.input_tokens + usage.output_tokens)  # rates are whole picodollars
        expected = compute_library_cost(usage, model, provider_id)
        assert prices.compute_cost(usage) == pytest.approx(expected, rel=1e-12, abs=rounding_usd), (
            name,
            usage,
        )


def test_cost_equals_library_cost_for_every_model():
    random = Random(0)
    models = [
        (provider.id, model.id)
        for provider in providers
        for model in provider.models
        if model.is_match(model.id)
    ]
    assert len(models) > 1000
    for provider_id, model in models:
        assert_costs_match_library(random, f"{provider_id}/{model}", model, provider_id)


@pytest.mark.parametrize(
    ("name", "model", "provider_id"),
    [
        ("gpt-6-sol-2026-11-03", "gpt-6-sol", None),
        ("gpt-6-sol-20261103", "gpt-6-sol", None),
        ("Claude-5-Sonnet", "claude-sonnet-5", None),
        ("anthropic/claude-haiku-4.5", "claude-haiku-4-5", None),
        ("models/gemini-3.8-flash", "gemini-3.8-flash", None),
        ("vertex_ai/claude-opus-5@20260801", "claude-opus-5", "google"),
        ("moonshot/kimi-k2.6", "kimi-k2.6", "moonshotai"),
        ("xai/grok-3", "grok-3", "x-ai"),
        ("azure/gpt-6-sol", "gpt-6-sol", "azure"),
        ("azure/claude-opus-5", "claude-opus-5", "azure"),
        ("openrouter/openai/gpt-4o", "openai/gpt-4o", "openrouter"),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-05-13", None),
    ],
)
def test_other_spelling_has_library_cost(name, model, provider_id):
    assert_costs_match_library(Random(0), name, model, provider_id)


@pytest.mark.parametrize(
    "name", ["auto", "", "/", "acme/claude-sonnet-5", "ollama/gemini-3.8-flash", "openai/x"]
)
def test_unlisted_name_has_no_price(name):
    assert build_price_table().find_prices(name) is None
