"""Applies a user's prices on top of the prices that they override."""

from datetime import UTC, datetime, time
from functools import partial

from router.policy.prices import ModelPriceTable, PriceRule, TokenPrices
from router.pricing.rates import (
    PICODOLLARS_PER_USD,
    ModelPrices,
    Rates,
    build_rates,
    convert_price,
    get_day_second,
)

_TOKEN_PRICE_KEYS = {
    "input": "input_price",
    "output": "output_price",
    "cache_read": "cached_input_price",
    "cache_write": "cache_write_price",
    "cache_write_1h": "cache_write_1h_price",
    "reasoning": "reasoning_price",
}
# An omitted rate keeps its ratio to this rate.
_REFERENCE_RATES = {
    "cache_read": "input",
    "cache_write": "input",
    "cache_write_1h": "cache_write",
    "reasoning": "output",
}


def apply_overrides(table: ModelPriceTable, base: ModelPrices | None) -> ModelPrices | None:
    """Return `base` with the prices in `table`, or None if the input or output price is still unknown.

    What `table` omits keeps the proportions of `base`. For example, half the input price also halves the
    cache, long-context and batch input rates.
    """
    if base is None and (table.input_price is None or table.output_price is None):
        return None
    if not table.has_prices:
        return base
    rules = table.price_rules
    inherited = base or ModelPrices([], [], [], [], [build_rates({})])
    layers = [(_get_stated_rates(table), None), *((_get_stated_rates(rule), rule) for rule in rules)]
    return ModelPrices.build(
        partial(_compute_rates, layers, inherited),
        inherited.service_tiers + [rule.service_tier for rule in rules if rule.service_tier],
        inherited.start_times
        + [datetime.combine(rule.start_date, time(), UTC) for rule in rules if rule.start_date],
        inherited.day_seconds + [get_day_second(value) for rule in rules for value in rule.utc_hours or ()],
        inherited.token_thresholds
        + [rule.input_tokens_over for rule in rules if rule.input_tokens_over is not None],
    )


def _get_stated_rates(prices: TokenPrices) -> dict[str, int]:
    rates = {
        field: convert_price(price)
        for field, key in _TOKEN_PRICE_KEYS.items()
        if (price := getattr(prices, key)) is not None
    }
    if prices.request_price is not None:
        rates["request"] = round(prices.request_price * PICODOLLARS_PER_USD)
    return rates


def _compute_rates(
    layers: list[tuple[dict[str, int], PriceRule | None]],
    base: ModelPrices,
    ts: datetime,
    input_tokens: int,
    service_tier: str | None,
) -> Rates:
    base_rates = base.get_rates(ts, input_tokens, service_tier)._asdict()
    rates = {}
    for stated_rates, rule in layers:
        if rule and not rule.matches(ts, input_tokens, service_tier):
            continue
        # A stated price is for a short, standard request, unless its rule has such a condition.
        stated_tokens = input_tokens if rule and rule.input_tokens_over is not None else 0
        replaced_rates = base.get_rates(ts, stated_tokens, rule.service_tier if rule else None)._asdict()
        for field, rate in stated_rates.items():
            rates[field] = _scale_rate(rate, base_rates[field], replaced_rates[field])
    for field, base_rate in base_rates.items():
        if field in rates:
            continue
        if reference := _REFERENCE_RATES.get(field):
            rates[field] = _scale_rate(rates[reference], base_rate, base_rates[reference])
        else:
            rates[field] = base_rate
    return Rates(**rates)


def _scale_rate(rate: int, numerator: int, denominator: int) -> int:
    return round(rate * numerator / denominator) if denominator else rate
