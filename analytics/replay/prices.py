"""Select the price table that each logged decision is replayed with."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from analytics.scope import Scope
from analytics.store.engine import Connection, quote_literal
from analytics.store.reader import load_stored_prices
from router import Router
from router.policy.schema import Policy
from router.pricing.table import PriceTable, build_price_table, get_format_1_price_table
from router.routes import MissingPriceError


class PriceGroup(NamedTuple):
    """The decisions in `scope` that satisfy the SQL `condition`, and the router to replay them with."""

    scope: Scope
    condition: str
    router: Router


def iter_price_groups(
    db: Connection, policy: Policy, scope: Scope, prices: PriceTable | None
) -> Iterator[PriceGroup]:
    """Partition `scope` by logged price table, oldest first. With `prices`, there is only one group."""
    if prices:
        yield PriceGroup(scope, "true", Router(policy, prices))
        return
    query = (
        f"SELECT prices, min(ts), max(ts) FROM decisions WHERE {scope.where} GROUP BY prices ORDER BY 2, 1"
    )
    logged_ranges = db.execute(query, scope.parameters).fetchall()
    latest_version = max(logged_ranges, key=lambda row: row[2], default=[None])[0]
    for version, first_ts, last_ts in logged_ranges:
        # The time range lets DuckDB skip the files of the other groups.
        group_scope = replace(scope, since=first_ts, until=last_ts + timedelta(microseconds=1))
        condition = f"prices = {quote_literal(version)}" if version else "prices IS NULL"
        yield PriceGroup(group_scope, condition, _build_router(db, policy, version, latest_version))


def get_logged_price_version(version: str | None) -> str:
    """Return the table that a decision's `prices` denotes. It is null if only the policy had prices."""
    return version or get_format_1_price_table().version


def _build_router(db: Connection, policy: Policy, version: str | None, latest_version: str | None) -> Router:
    """Use the table `version` if it prices `policy`, else today's library with the latest shared prices."""
    if table := _find_table(db, version) if version or policy.format == 1 else None:
        with suppress(MissingPriceError):
            return Router(policy, table)
    latest_table = _find_table(db, latest_version)
    return Router(policy, build_price_table(latest_table.shared if latest_table else None))


def _find_table(db: Connection, version: str | None) -> PriceTable | None:
    if version is None:
        return get_format_1_price_table()
    installed_table = build_price_table()
    return installed_table if installed_table.version == version else load_stored_prices(db, version)
