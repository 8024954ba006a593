"""Converts the data bundled with genai-prices to a `Snapshot`. The library's updater is never started."""

from dataclasses import fields
from datetime import UTC, datetime, time
from typing import Any

import genai_prices
from genai_prices import types
from genai_prices.data import providers

from router.events.timestamps import EPOCH
from router.pricing.rates import ModelPrices, Rates, build_rates, convert_price, get_day_second
from router.pricing.snapshot import ListedModel, ListedProvider, Matcher, Snapshot

# For each field of `Rates`: the library's key, and the factor that makes it a price per million units.
_PRICE_KEYS = {
    "input": ("input_mtok", 1),
    "output": ("output_mtok", 1),
    "cache_read": ("cache_read_mtok", 1),
    "cache_write": ("cache_write_mtok", 1),
    "cache_write_1h": ("cache_write_1h_mtok", 1),
    "reasoning": ("output_reasoning_mtok", 1),
    "request": ("requests_kcount", 1000),
}
# Providers select a service tier with different request parameters.
_SERVICE_TIER_KEYS = ("service_tier", "processing", "speed")


def convert_library() -> Snapshot:
    return Snapshot(f"genai-prices {genai_prices.__version__}", list(map(_convert_provider, providers)))


def _convert_provider(provider: types.Provider) -> ListedProvider:
    return ListedProvider(
        provider.id,
        _convert_matcher(provider.provider_match) if provider.provider_match else None,
        _convert_matcher(provider.model_match) if provider.model_match else None,
        provider.fallback_model_providers or [],
        [
            ListedModel(model.id, _convert_matcher(model.match), model.context_window, _convert_prices(model))
            for model in provider.models
        ],
    )


def _convert_matcher(clause: Any) -> Matcher:
    """Convert a clause: a dataclass whose only field is named after its operator."""
    field_name = fields(clause)[0].name
    operand = getattr(clause, field_name)
    kind: Any = field_name.removesuffix("_")
    if isinstance(operand, list):
        return Matcher(kind, "", list(map(_convert_matcher, operand)))
    return Matcher(kind, operand if kind == "regex" else operand.lower(), [])


def _convert_prices(model: types.ModelInfo) -> ModelPrices:
    """Sample the library's own rate selection in each range where the rates are constant."""

    def compute_rates(ts: datetime, input_tokens: int, service_tier: str | None) -> Rates:
        context = dict.fromkeys(_SERVICE_TIER_KEYS, service_tier) if service_tier else None
        prices = vars(model.get_prices(ts, context))
        return build_rates({
            field: convert_price(float(_select_tier(price, input_tokens) * factor))
            for field, (key, factor) in _PRICE_KEYS.items()
            if (price := prices.get(key)) is not None
        })  # fmt: skip

    variants = [variant for variant in model.price_variants or () if variant.prices != types.ModelPrice()]
    standard = model.prices
    if isinstance(standard, types.ModelPrice):
        standard = [types.ConditionalPrice(prices=standard)]
    entries: list[types.ConditionalPrice | types.PriceVariant] = [*standard, *variants]
    start_times = []
    day_seconds = []
    token_thresholds = []
    for entry in entries:
        match entry.constraint:
            case types.StartDateConstraint(start_date):
                start_times.append(datetime.combine(start_date, time(), UTC))
            case types.TimeOfDateConstraint(start_time, end_time):
                day_seconds += [_get_utc_second(start_time), _get_utc_second(end_time)]
        for price in vars(entry.prices).values():
            if isinstance(price, types.TieredPrices):
                token_thresholds += [tier.start for tier in price.tiers]
    service_tiers = [
        value for variant in variants for key, value in variant.when.items() if key in _SERVICE_TIER_KEYS
    ]
    return ModelPrices.build(compute_rates, service_tiers, start_times, day_seconds, token_thresholds)


def _select_tier(price: Any, input_tokens: int) -> Any:
    if not isinstance(price, types.TieredPrices):
        return price
    return next((tier.price for tier in reversed(price.tiers) if input_tokens > tier.start), price.base)


def _get_utc_second(value: time) -> int:
    return get_day_second(datetime.combine(EPOCH, value, value.tzinfo or UTC).astimezone(UTC))
