"""Prices calls without Turnout's cost model, so that a test can compare the two."""

from datetime import UTC, datetime

lazy from genai_prices import Usage, calc_price


def compute_call_cost(call, prices=None):
    """Return the USD billed for `call`. `prices` maps models to USD per million input and output tokens."""
    if not call.usage:
        return 0
    for model, (input_price, output_price) in (prices or {}).items():
        if is_same_model(model, call.model):
            return (
                call.usage["input_tokens"] * input_price + call.usage["output_tokens"] * output_price
            ) / 1e6
    counts = dict(call.usage)
    service_tier = counts.pop("service_tier", None)
    if "reasoning_tokens" in counts:
        counts["output_reasoning_tokens"] = counts.pop("reasoning_tokens")
    price = calc_price(
        Usage(**counts),
        call.model.rpartition("/")[2],
        genai_request_timestamp=datetime.fromtimestamp(call.start_time, UTC),
        price_context=service_tier and dict.fromkeys(("service_tier", "processing", "speed"), service_tier),
    )
    return float(price.total_price)


def is_same_model(name, other_name):
    return name.rpartition("/")[2] == other_name.rpartition("/")[2]
