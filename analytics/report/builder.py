"""Computes a `Report` from the store, with one scan of `routed`.

Confirming a degradation takes another, and so does comparing raters.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from analytics.report.degradations import find_degradations
from analytics.scope import Scope
from analytics.store.raters import (
    build_rated_view_sql,
    list_named_raters,
    require_rater,
    select_default_rater,
)
from analytics.store.report_views.agreement import build_raters_sql
from analytics.store.report_views.periods import (
    BUCKET_SIZES_US,
    MINUTE_US,
    build_period_bounds_sql,
    build_range_end_sql,
)
from analytics.store.report_views.queries import METRIC_QUERIES, ORPHAN_OUTCOMES_SQL, MetricQuery
from analytics.store.report_views.savings import build_baseline_rows_sql
from analytics.store.report_views.totals import (
    MERGED_MEASURES_SQL,
    build_keyed_rows_sql,
    build_measures_sql,
    build_signal_totals_sql,
)
from router.events.timestamps import EPOCH
lazy from analytics.store.engine import Connection

MAX_METRIC_ROWS = 10_000
MAX_BUCKETS = 72
# `turnout demo` writes this file in its store, so that reports label the outcomes as simulated.
DEMO_NOTICE_FILE = "DEMO.txt"

type Row = dict[str, Any]

_TIME_KEYS = ("in_range", "period", "age_step")
_ROLLOUT_KEYS = ("stable", "candidate", "canary_percent")
# Each set costs one hash lookup per decision, so there are few. None mixes unrelated high-cardinality keys.
_GROUPING_SETS = (
    (*_TIME_KEYS, "bucket", "tier", "category", "source", "model", "substitute_model", "baseline_type"),
    (*_TIME_KEYS, "tenant", "workload", "tier", "answer_model"),
    ("in_range", "policy", "score_step", "tier", "source", "eligible_tier_count", *_ROLLOUT_KEYS),
)
_GROUPING_KEYS = tuple(dict.fromkeys(key for keys in _GROUPING_SETS for key in keys))
_MICROSECOND = timedelta(microseconds=1)


class DriftPeriods(NamedTuple):
    previous_start: datetime
    current_start: datetime
    current_end: datetime


@dataclass(frozen=True)
class Report:
    scope: Scope
    first_timestamp: datetime
    last_timestamp: datetime
    bucket_name: str  # the timeline's bucket size, a key of BUCKET_SIZES_US
    periods: DriftPeriods
    rater: str  # of every rating in `metrics`, except in `raters`
    # The first MAX_METRIC_ROWS rows of METRIC_QUERIES, `degradations`, `raters` and `rollout_steps`.
    metrics: dict[str, list[Row]]
    row_counts: dict[str, int]  # each metric's row count before truncation

    def get_single_row(self, metric_name: str) -> Row:
        return self.metrics[metric_name][0]


class _TimeRange(NamedTuple):
    first_timestamp: datetime
    last_timestamp: datetime
    end: datetime  # exclusive; ignores timestamps in the future
    bucket_name: str


def build_report(
    connection: Connection,
    scope: Scope,
    advance: Callable[[float], None] = lambda _: None,
    rater: str | None = None,
) -> Report:
    """Compute every metric for `scope`, which must contain at least one decision.

    `advance` is called with the fraction of the work that each stage completes. `rater` selects the
    ratings; None selects the default rater.
    """
    time_range = _query_time_range(connection, scope)
    periods = _create_period_bounds(connection, scope, time_range)
    # A fixed `until` excludes later decisions, so that the metrics are consistent while workers write.
    scan_scope = replace(
        scope,
        since=periods.previous_start if scope.since else None,
        until=max(periods.current_end, time_range.last_timestamp + _MICROSECOND),
    )
    raters = _query_raters(connection, replace(scan_scope, since=scope.since))
    if rater is None:
        rater = select_default_rater({row["rater"]: row["rated"] for row in raters})
    else:
        require_rater(connection, rater)
    routed_sql = build_rated_view_sql("routed", rater)
    advance(0.05)
    _create_totals(connection, routed_sql, scan_scope)
    advance(0.6)
    _create_signal_totals(connection, scan_scope)
    advance(0.15)
    _create_orphan_totals(connection, scope)
    advance(0.1)
    degradations = find_degradations(connection, routed_sql, scan_scope, _build_totals_sql)
    advance(0.1)
    metrics = {"degradations": degradations, "raters": raters[:MAX_METRIC_ROWS]}
    row_counts = {"degradations": len(degradations), "raters": len(raters)}
    metrics["rollout_steps"], row_counts["rollout_steps"] = _query_rollout_steps(connection, scope)
    for name, query in METRIC_QUERIES.items():
        metrics[name], row_counts[name] = _query_metric(connection, query)
    return Report(
        scope=scope,
        first_timestamp=time_range.first_timestamp,
        last_timestamp=time_range.last_timestamp,
        bucket_name=time_range.bucket_name,
        periods=periods,
        rater=rater,
        metrics=metrics,
        row_counts=row_counts,
    )


def read_demo_notice(store_directory: Path) -> str:
    """Return the store's demo notice, or "" if `turnout demo` did not create the store."""
    path = store_directory / DEMO_NOTICE_FILE
    return path.read_text(encoding="utf-8").strip() if path.is_file() else ""


def _query_time_range(connection: Connection, scope: Scope) -> _TimeRange:
    bucket_counts_sql = ", ".join(f"count(DISTINCT min_us // {size})" for size in BUCKET_SIZES_US.values())
    # Twice the interquartile range estimates the span, so that an outlier timestamp cannot enlarge buckets.
    sql = f"""
        SELECT min(min_us), max(max_us), {build_range_end_sql("max_us")}, [{bucket_counts_sql}],
               2 * (quantile_disc(max_us, 0.75) - quantile_disc(min_us, 0.25))
        FROM (SELECT min(epoch_us(ts)) AS min_us, max(epoch_us(ts)) AS max_us
              FROM decisions WHERE {scope.where} GROUP BY epoch_us(ts) // {MINUTE_US})"""
    [row] = connection.execute(sql, scope.parameters).fetchall()
    first_us, last_us, end_us, bucket_counts, robust_span_us = row
    bucket_name = _select_bucket(bucket_counts, last_us - first_us, robust_span_us)
    return _TimeRange(_from_epoch_us(first_us), _from_epoch_us(last_us), _from_epoch_us(end_us), bucket_name)


def _select_bucket(bucket_counts: list[int], full_span_us: int, robust_span_us: int) -> str:
    """Return the smallest bucket size that needs at most MAX_BUCKETS buckets, or else the largest size.

    `bucket_counts` has the number of non-empty buckets for each of BUCKET_SIZES_US.
    """
    for (name, size_us), bucket_count in zip(BUCKET_SIZES_US.items(), bucket_counts, strict=True):
        span_us = full_span_us if size_us < MINUTE_US else min(full_span_us, robust_span_us)
        if max(bucket_count, span_us / size_us) <= MAX_BUCKETS:
            return name
    return next(reversed(BUCKET_SIZES_US))


def _create_period_bounds(connection: Connection, scope: Scope, time_range: _TimeRange) -> DriftPeriods:
    start_us = _to_epoch_us(max(scope.since or time_range.first_timestamp, EPOCH))
    end_us = _to_epoch_us(scope.until if scope.since and scope.until else time_range.end)
    bounds_sql = build_period_bounds_sql(
        f"""SELECT {start_us}::BIGINT AS range_start, {end_us}::BIGINT AS range_end,
                   {_to_epoch_us(time_range.end)}::BIGINT AS data_end""",
        BUCKET_SIZES_US[time_range.bucket_name],
        use_full_range=scope.since is not None,
    )
    connection.execute(f"CREATE OR REPLACE TEMP TABLE period_bounds AS {bounds_sql}")
    periods_sql = "SELECT greatest(previous_start, 0), current_start, range_end FROM period_bounds"
    [row] = connection.execute(periods_sql).fetchall()
    return DriftPeriods(*map(_from_epoch_us, row))


def _query_raters(connection: Connection, scope: Scope) -> list[Row]:
    """Return no rows, and save a scan, if only the team has ever rated."""
    if not list_named_raters(connection):
        return []
    sql = build_raters_sql(f"(SELECT * FROM routed WHERE {scope.where})")
    rows: list[Row] = connection.sql(sql, params=scope.parameters).to_arrow_table().to_pylist()
    return rows


def _query_rollout_steps(connection: Connection, scope: Scope) -> tuple[list[Row], int]:
    """Return the latest MAX_METRIC_ROWS steps, newest first, and the total count. A step has no workload."""
    scope = replace(scope, workload=None)
    sql = f"""SELECT *, count(*) OVER () AS step_count FROM rollout_steps WHERE {scope.where}
              ORDER BY ts DESC, step_id LIMIT {MAX_METRIC_ROWS}"""
    table = connection.sql(sql, params=scope.parameters).to_arrow_table()
    rows = table.drop_columns("step_count").to_pylist()
    step_count = table["step_count"][0].as_py() if rows else 0
    return [row | {"evidence": json.loads(row["evidence"])} for row in rows], step_count


def _create_totals(connection: Connection, routed_sql: str, scope: Scope) -> None:
    keys = ", ".join(_GROUPING_KEYS)
    grouping_sets = ", ".join(f"({', '.join(grouping_set)})" for grouping_set in _GROUPING_SETS)
    rows = build_baseline_rows_sql(f"(SELECT * FROM {routed_sql} WHERE {scope.where})")
    keyed_rows = build_keyed_rows_sql(f"({rows})", _GROUPING_KEYS)
    sql = f"""SELECT grouping({keys}) AS grouping_mask, {keys}, {build_measures_sql()}
              FROM ({keyed_rows}) GROUP BY GROUPING SETS ({grouping_sets})"""
    connection.execute(f"CREATE OR REPLACE TEMP TABLE all_totals AS {sql}", scope.parameters)


def _create_signal_totals(connection: Connection, scope: Scope) -> None:
    sql = build_signal_totals_sql(f"(SELECT * FROM decisions WHERE {scope.where})")
    connection.execute(f"CREATE OR REPLACE TEMP TABLE all_signal_totals AS {sql}", scope.parameters)


def _create_orphan_totals(connection: Connection, scope: Scope) -> None:
    # An orphan outcome has no decision, so it is filtered by `recorded_at` only.
    time_scope = Scope(since=scope.since, until=scope.until)
    sql = f"""SELECT count(*) AS orphan_count
              FROM (SELECT recorded_at AS ts FROM ({ORPHAN_OUTCOMES_SQL})) WHERE {time_scope.where}"""
    connection.execute(f"CREATE OR REPLACE TEMP TABLE all_orphan_totals AS {sql}", time_scope.parameters)


def _build_totals_sql(required_keys: tuple[str, ...]) -> str:
    """Return a query for the rows of the first grouping set that has all of `required_keys`."""
    grouping_set = next(keys for keys in _GROUPING_SETS if set(required_keys) <= set(keys))
    # The value of SQL's grouping(): one bit per key, set if the key is not in the grouping set.
    grouping_mask = int("".join("0" if key in grouping_set else "1" for key in _GROUPING_KEYS), 2)
    return f"FROM all_totals WHERE grouping_mask = {grouping_mask}"


def _query_metric(connection: Connection, query: MetricQuery) -> tuple[list[Row], int]:
    """Return the first MAX_METRIC_ROWS rows of `query`, and its total row count."""
    range_condition = "true" if "period" in query.keys else "in_range"
    sql = query.build_sql(
        totals=f"""SELECT {", ".join(query.keys)}, {MERGED_MEASURES_SQL}
                   FROM ({_build_totals_sql(query.keys)}) WHERE {range_condition} GROUP BY ALL""",
        signal_totals="FROM all_signal_totals",
        orphan_totals="FROM all_orphan_totals",
    )
    table = connection.sql(sql).to_arrow_table()
    return table.slice(0, MAX_METRIC_ROWS).to_pylist(maps_as_pydicts="strict"), len(table)


def _from_epoch_us(epoch_us: int) -> datetime:
    return EPOCH + epoch_us * _MICROSECOND


def _to_epoch_us(timestamp: datetime) -> int:
    return (timestamp - EPOCH) // _MICROSECOND
