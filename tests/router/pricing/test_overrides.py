import tomllib
from datetime import UTC, datetime

import pytest
from pydantic import ValidationError

from router.policy.prices import ModelPriceTable
from router.pricing.overrides import apply_overrides
from router.pricing.rates import Rates
from router.pricing.table import build_price_table

NOON = datetime(2027, 1, 7, 12, tzinfo=UTC)
RULES = """
input_price = 2
output_price = 8
cache_write_price = 3
request_price = 0.005
price_rules = [
    { start_date = 2027-03-01, input_price = 4 },
    { utc_hours = ["16:30", "00:30"], output_price = 5 },
    { input_tokens_over = 1000, output_price = 16, reasoning_price = 20 },
    { service_tier = "batch", input_price = 1 },
]
"""


def build_prices(text, listed_model=None):
    base = build_price_table().find_prices(listed_model) if listed_model else None
    return apply_overrides(ModelPriceTable.model_validate(tomllib.loads(text)), base)


def make_rates(*usd_per_million):
    return Rates(*(round(price * 1e6) for price in usd_per_million))


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ((NOON, 1000), (2, 8, 2, 3, 3, 8)),
        ((NOON, 1001), (2, 16, 2, 3, 3, 20)),
        ((NOON.replace(month=3, day=1),), (4, 8, 4, 3, 3, 8)),
        ((NOON.replace(hour=16, minute=30),), (2, 5, 2, 3, 3, 5)),
        ((NOON.replace(hour=0, minute=29),), (2, 5, 2, 3, 3, 5)),
        ((NOON.replace(hour=0, minute=30),), (2, 8, 2, 3, 3, 8)),
        ((NOON.replace(month=4), 0, "batch"), (1, 8, 1, 3, 3, 8)),
        ((NOON, 0, "flex"), (2, 8, 2, 3, 3, 8)),
    ],
)
def test_last_matching_rule_sets_each_price(conditions, expected):
    assert build_prices(RULES).get_rates(*conditions) == make_rates(*expected, 5000)


def test_omitted_prices_keep_listed_proportions():
    prices = build_prices("input_price = 1", "gpt-6-sol")
    assert prices.get_rates(NOON) == make_rates(1, 10, 0.1, 1.25, 1.25, 10, 0)
    assert prices.get_rates(NOON, 300_000) == make_rates(2, 15, 0.2, 2.5, 2.5, 15, 0)
    assert prices.get_rates(NOON, 0, "batch") == make_rates(0.5, 5, 0.05, 0.625, 0.625, 5, 0)


def test_rule_replaces_listed_long_context_price():
    text = "input_price = 1\nprice_rules = [{ input_tokens_over = 0, input_price = 1 }]"
    assert build_prices(text, "gpt-6-sol").get_rates(NOON, 300_000).input == 1_000_000


def test_own_price_ignores_listed_schedule():
    prices = build_prices("input_price = 0.5", "gemini-3.8-flash")
    before, after = (prices.get_rates(NOON.replace(year=year)) for year in (2026, 2027))
    assert (before[:2], after[:2]) == ((500_000, 3_750_000), (500_000, 7_500_000))


def test_unlisted_model_needs_input_and_output_price():
    assert build_prices("input_price = 1") is None
    assert build_prices("input_price = 0\noutput_price = 0").get_rates(NOON) == make_rates(*[0] * 7)


@pytest.mark.parametrize(
    ("rules", "expected_message"),
    [
        ([{"input_price": 1}], "one condition and one price"),
        ([{"service_tier": "batch"}], "one condition and one price"),
        ([{"service_tier": "standard", "input_price": 1}], "non-standard tier"),
        ([{"utc_hours": ["01:00", "01:00"], "input_price": 1}], "two different times"),
        ([{"utc_hours": ["01:00+02:00", "03:00"], "input_price": 1}], "without an offset"),
        ([{"start_date": "9999-01-01", "input_price": 1}], "2200"),
        ([{"input_tokens_over": i, "service_tier": f"t{i}", "input_price": 1} for i in range(30)], "got 961"),
    ],
)
def test_invalid_rule_is_rejected(rules, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        ModelPriceTable.model_validate({"price_rules": rules})
