"""The cost formula and the rate lookup as SQL that stock DuckDB runs."""

from dataclasses import dataclass
from types import SimpleNamespace

from router.pricing.rates import PICODOLLARS_PER_USD, STANDARD_TIER, RateRow, Rates, compute_picodollars

RATE_COLUMNS = dict.fromkeys(RateRow._fields, "BIGINT") | {
    "service_tier": "VARCHAR",
    "other_service_tiers": "VARCHAR[]",
    "start_ts": "TIMESTAMPTZ",
    "end_ts": "TIMESTAMPTZ",
}


@dataclass(frozen=True)
class _Expression:
    sql: str

    def __add__(self, other: _Expression) -> _Expression:
        return _Expression(f"({self.sql} + {other.sql})")

    def __sub__(self, other: _Expression) -> _Expression:
        return _Expression(f"({self.sql} - {other.sql})")

    def __mul__(self, other: _Expression) -> _Expression:
        return _Expression(f"({self.sql} * {other.sql})")


def build_rate_predicate(usage_alias: str, rate_alias: str, ts_sql: str) -> str:
    """Return a join condition that exactly one of a model's rate rows satisfies."""
    tier = f"lower(coalesce({usage_alias}.service_tier, '{STANDARD_TIER}'))"
    epoch_us = f"epoch_us({ts_sql})"  # independent of the session's time zone
    day_second = f"{epoch_us} // 1000000 % 86400"
    input_tokens = _build_token_counts(usage_alias)["input_tokens"]
    return f"""(
        CASE WHEN {rate_alias}.service_tier = '{STANDARD_TIER}'
            THEN NOT list_contains({rate_alias}.other_service_tiers, {tier})
            ELSE {rate_alias}.service_tier = {tier} END
        AND {epoch_us} >= epoch_us({rate_alias}.start_ts) AND {epoch_us} < epoch_us({rate_alias}.end_ts)
        AND {day_second} >= {rate_alias}.start_second AND {day_second} < {rate_alias}.end_second
        AND {input_tokens} BETWEEN {rate_alias}.min_input_tokens AND {rate_alias}.max_input_tokens
    )"""


def build_cost_sql(usage_alias: str, rate_alias: str) -> str:
    """Return an expression for the cost in USD. It is null without a rate row or without token counts."""
    usage = {name: _Expression(sql) for name, sql in _build_token_counts(usage_alias).items()}
    # DOUBLE is exact up to $9,007 and, unlike BIGINT, cannot overflow.
    rates = {name: _Expression(f"{rate_alias}.{name}_rate::DOUBLE") for name in Rates._fields}
    picodollars = compute_picodollars(SimpleNamespace(**rates), SimpleNamespace(**usage))
    return (
        f"CASE WHEN coalesce({usage_alias}.input_tokens, {usage_alias}.output_tokens) IS NOT NULL "
        f"THEN {picodollars.sql} / {PICODOLLARS_PER_USD:.0f} END"
    )


def _build_token_counts(alias: str) -> dict[str, str]:
    """Return an expression for each token count of `Usage`.

    Anthropic reports cache tokens, and Gemini reasoning tokens, outside the total. A total that is less
    than its parts must exclude them, so they are added to it.
    """

    def build_count(column: str) -> str:
        return f"coalesce({alias}.{column}, 0)::BIGINT"

    def build_total(total: str, parts: str) -> str:
        return f"({total} + CASE WHEN {parts} > {total} THEN {parts} ELSE 0 END)"

    cache_read = build_count("cache_read_tokens")
    cache_write_1h = build_count("cache_write_1h_tokens")
    cache_write = build_total(build_count("cache_write_tokens"), cache_write_1h)
    reasoning = build_count("reasoning_tokens")
    return {
        "input_tokens": build_total(build_count("input_tokens"), f"({cache_read} + {cache_write})"),
        "output_tokens": build_total(build_count("output_tokens"), reasoning),
        "cache_read_tokens": cache_read,
        "cache_write_tokens": cache_write,
        "cache_write_1h_tokens": cache_write_1h,
        "reasoning_tokens": reasoning,
    }
