from dataclasses import astuple, fields
from datetime import UTC, datetime
from random import Random

import duckdb
import pytest

from router.pricing.rates import Usage
from router.pricing.sql import RATE_COLUMNS, build_cost_sql, build_rate_predicate
from router.pricing.table import build_price_table
from tests.support.pricing import sample_usage

NOW = datetime(2027, 1, 7, tzinfo=UTC)
USAGE_COLUMNS = {field.name: "INTEGER" for field in fields(Usage)} | {
    "ts": "TIMESTAMPTZ",
    "service_tier": "VARCHAR",
}


def query_costs(prices, usages):
    with duckdb.connect() as db:
        db.execute("SET TimeZone = 'Asia/Kolkata'")
        for table, columns, rows in (
            ("rates", RATE_COLUMNS, prices.list_rows()),
            ("calls", USAGE_COLUMNS, [astuple(usage) for usage in usages]),
        ):
            values = ", ".join(f"unnest(?::{sql_type}[]) AS {name}" for name, sql_type in columns.items())
            db.execute(f"CREATE TABLE {table} AS SELECT {values}", [*map(list, zip(*rows, strict=True))])
        query = f"""SELECT {build_cost_sql("c", "r")} FROM calls c
            JOIN rates r ON {build_rate_predicate("c", "r", "c.ts")} ORDER BY c.rowid"""
        return [cost for (cost,) in db.execute(query).fetchall()]


@pytest.mark.parametrize("model", ["gpt-6-sol", "claude-opus-5", "gemini-3.8-flash", "deepseek-chat"])
def test_sql_cost_equals_python_cost(model):
    random = Random(0)
    prices = build_price_table().find_prices(model)
    usages = [sample_usage(random, prices) for _ in range(150)]
    assert query_costs(prices, usages) == [prices.compute_cost(usage) for usage in usages]


def test_null_counts_and_totals_that_exclude_their_parts():
    usages = [
        Usage(NOW, None, None, None, None, None, None),
        Usage(NOW, None, 1000, None, None, None, None),
        Usage(NOW, 10, 0, cache_read_tokens=1000),
        Usage(NOW, 1000, 0, cache_write_tokens=None, cache_write_1h_tokens=1000),
        Usage(NOW, 0, 10, reasoning_tokens=990),
        Usage(NOW, 2_000_000_000, 2_000_000_000, service_tier="BATCH"),
    ]
    prices = build_price_table().find_prices("claude-opus-5")
    assert query_costs(prices, usages) == [None, 0.025, 0.00055, 0.01, 0.025, 30_000]
