"""The cost of each logged call at today's prices."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from analytics.estimators.arrays import BoolArray, FloatArray
from analytics.store.engine import Connection
from analytics.store.reader import load_stored_prices
from router import Router
from router.policy.schema import Policy
from router.pricing.rates import PICODOLLARS_PER_USD, ModelPrices, Usage
from router.pricing.resolver import PriceResolver
from router.pricing.table import PriceTable, get_format_1_price_table

TOKEN_COLUMNS = (
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"),
    *("cache_write_1h_tokens", "reasoning_tokens"),
)
# A cost this near to today's price of its tokens shows that the old price was wrong, not that it changed.
_CORRECTION_TOLERANCE = 0.02


def move_to_day(timestamp: datetime, day: datetime) -> datetime:
    """Return the time of day of `timestamp`, on which some prices depend, on the date of `day`."""
    return datetime.combine(day.date(), timestamp.time(), UTC)


class Repricer:
    def __init__(
        self, db: Connection, router: Router, policies: Mapping[str, Policy | None], today: datetime
    ) -> None:
        self._db = db
        self._policies = policies
        self._today = today
        self._table = router.routes.prices
        self._find_current_prices = cache(PriceResolver(router.policy, self._table).find_prices)
        self._get_resolver = cache(self._build_resolver)
        self._get_table = cache(self._load_table)
        self.repriced_models: set[str] = set()

    def reprice_calls(self, calls: pa.Table) -> tuple[FloatArray, BoolArray]:
        """Return each call's cost in USD, or NaN, and whether the prices that applied to it are unknown.

        `calls` has the outcome's columns, and the decision's `ts`, `policy`, `prices` and `estimated_tokens`.
        """
        costs = calls["cost_usd"].to_numpy().copy()
        unknown_mask = np.zeros(len(calls), bool)
        numbered = calls.append_column("row", pa.array(np.arange(len(calls))))
        groups = numbered.group_by(["policy", "prices", "model"]).aggregate([("row", "list"), ("ts", "min")])
        for group in groups.to_pylist():
            rows = np.array(group["row_list"])
            if (current := self._find_current_prices(group["model"])) is None:
                continue
            resolver = self._get_resolver(group["policy"], group["prices"])
            logged = resolver.find_prices(group["model"]) if resolver else None
            is_rescheduled = any(group["ts_min"] < start <= self._today for start in current.start_times)
            if logged is None:
                unknown_mask[rows] = True
            if logged is None or (logged == current and not is_rescheduled):
                rows = rows[np.isnan(costs[rows])]
            else:
                self.repriced_models.add(group["model"])
            costs[rows] = [self._reprice_call(call, logged, current) for call in calls.take(rows).to_pylist()]
        return costs, unknown_mask

    def _reprice_call(self, call: dict[str, Any], logged: ModelPrices | None, current: ModelPrices) -> float:
        """Scale the reported cost by the change in the price of its tokens, which keeps any discount."""
        cost_usd: float | None = call["cost_usd"]
        has_tokens = call["input_tokens"] is not None or call["output_tokens"] is not None
        if has_tokens:
            token_counts = {name: call[name] or 0 for name in TOKEN_COLUMNS}
            usage = Usage(call["ts"], **token_counts, service_tier=call["service_tier"])
        elif cost_usd is not None and logged:
            usage = _infer_usage(call, cost_usd, logged)
        else:
            return np.nan
        current_cost = current.compute_cost(replace(usage, ts=move_to_day(usage.ts, self._today)))
        logged_cost = logged.compute_cost(usage) if logged else 0
        if cost_usd is None or not logged_cost:
            return current_cost
        if has_tokens and abs(cost_usd - current_cost) <= _CORRECTION_TOLERANCE * current_cost:
            return cost_usd
        return cost_usd * current_cost / logged_cost

    def _build_resolver(self, version: str, prices_version: str | None) -> PriceResolver | None:
        policy = self._policies[version]
        table = self._get_table(prices_version)
        return PriceResolver(policy, table) if policy and table else None

    def _load_table(self, version: str | None) -> PriceTable | None:
        if version is None:
            return get_format_1_price_table()
        return self._table if version == self._table.version else load_stored_prices(self._db, version)


def _infer_usage(call: dict[str, Any], cost_usd: float, prices: ModelPrices) -> Usage:
    """Return the estimated input, and the output that accounts for the rest of `cost_usd`."""
    usage = Usage(call["ts"], call["estimated_tokens"], 0, service_tier=call["service_tier"])
    if output_rate := prices.get_rates(usage.ts, usage.input_tokens, usage.service_tier).output:
        usage.output_tokens = (
            max(cost_usd - prices.compute_cost(usage), 0) * PICODOLLARS_PER_USD / output_rate
        )
    return usage
