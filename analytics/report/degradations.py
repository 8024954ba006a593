"""Finds decreases in quality and increases in errors, by model, tenant and workload.

Groups are screened on the report's totals. Only if one is suspect is `routed` scanned again, by session.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analytics.estimators.degradation import StepTotals, confirm_decrease, screen_groups
from analytics.scope import SESSION_KEY_SQL, Scope
from analytics.store.report_views.periods import build_age_step_start_sql, build_timestamp_sql
from analytics.store.report_views.totals import build_keyed_rows_sql, build_measures_sql
lazy from analytics.store.engine import Connection

# The probability that a report on unchanged traffic has any degradation is at most this.
FALSE_ALARM_RATE = 0.01
ALL_TRAFFIC = "all"

_MAX_SUSPECT_COUNT = 100  # for each measure and dimension
# Sessions are hashed into clusters, which bounds the result's size and keeps the variance unbiased.
_CLUSTER_COUNT = 256
_CLUSTER_SQL = f"{SESSION_KEY_SQL} % {_CLUSTER_COUNT}"


class _Measure(NamedTuple):
    name: str
    moment_columns: tuple[str, str, str]  # count, sum and sum of squares of a value that should not fall
    model_key_sql: str
    min_change: float
    is_complement: bool  # the reported value is 1 minus the tested one


_SUCCESS_COUNT_SQL = "outcome_count - error_count"
_MEASURES = (
    _Measure(
        "quality",
        ("quality_count", "quality_sum", "quality_square_sum"),
        model_key_sql="coalesce(substitute_model, model)",
        min_change=0.01,
        is_complement=False,
    ),
    _Measure(
        "error_rate",
        ("outcome_count", _SUCCESS_COUNT_SQL, _SUCCESS_COUNT_SQL),
        model_key_sql="model",
        min_change=0.005,
        is_complement=True,
    ),
)
_TOTALS_COLUMNS = ("quality_count", "quality_sum", "quality_square_sum", "outcome_count", "error_count")
# The grouping keys that each dimension needs from the report's totals.
# Of several groups with the same samples, the one whose dimension is first is reported.
_DIMENSION_KEYS = {
    "model": ("model", "substitute_model"),
    ALL_TRAFFIC: (),
    "tenant": ("tenant",),
    "workload": ("workload",),
}


class _Suspects(NamedTuple):
    measure: _Measure
    dimension: str
    key_sql: str
    names: list[str]
    threshold: float


def find_degradations(
    connection: Connection, routed_sql: str, scope: Scope, build_totals_sql: Callable[[tuple[str, ...]], str]
) -> list[dict[str, Any]]:
    """Return the degradations in `scope`, the most significant first.

    `routed_sql` is `routed` with the ratings of the rater that the totals have.
    `build_totals_sql(keys)` returns a query for totals that are grouped by at least `keys`.
    """
    screened = [
        _screen_dimension(connection, measure, dimension, build_totals_sql((*keys, "age_step")))
        for measure in _MEASURES
        for dimension, keys in _DIMENSION_KEYS.items()
    ]
    all_suspects = [suspects for suspects in screened if suspects.names]
    if not all_suspects:
        return []
    _create_cluster_totals(connection, routed_sql, scope, all_suspects)
    rows = [
        row
        for index, suspects in enumerate(all_suspects)
        for row in _confirm_suspects(connection, suspects, f"key_{index}")
        if not _is_caused_by_traffic_mix(connection, routed_sql, scope, row)
    ]
    return sorted(_remove_redundant_rows(rows), key=lambda row: -row["statistic"])


def _screen_dimension(
    connection: Connection, measure: _Measure, dimension: str, totals_sql: str
) -> _Suspects:
    key_sql = {"model": measure.model_key_sql, ALL_TRAFFIC: "''"}.get(dimension, dimension)
    sql = f"""
        SELECT dense_rank() OVER (ORDER BY name) AS index, *
        FROM ({_build_moments_sql(measure, f"{key_sql} AS name", totals_sql)})
        WHERE name IS NOT NULL ORDER BY index, age_step"""
    table = connection.sql(sql).to_arrow_table()
    totals = _to_step_totals(table)
    false_alarm_rate = FALSE_ALARM_RATE / (len(_MEASURES) * len(_DIMENSION_KEYS))
    group_indexes, threshold = screen_groups(totals, false_alarm_rate, measure.min_change)
    names = table["name"].take(np.searchsorted(totals.indexes, group_indexes[:_MAX_SUSPECT_COUNT]))
    return _Suspects(measure, dimension, key_sql, names.to_pylist(), threshold)


def _create_cluster_totals(
    connection: Connection, routed_sql: str, scope: Scope, all_suspects: list[_Suspects]
) -> None:
    """Create `cluster_totals`. Its column `key_N` names a group of `all_suspects[N]`, or is NULL."""
    names_by_key = {f"key_{index}": suspects.names for index, suspects in enumerate(all_suspects)}
    key_columns = ", ".join(
        f"CASE WHEN {suspects.key_sql} IN (SELECT unnest(${key})) THEN {suspects.key_sql} END AS {key}"
        for key, suspects in zip(names_by_key, all_suspects, strict=True)
    )
    keys = ", ".join(names_by_key)
    keyed_rows = build_keyed_rows_sql(
        f"(SELECT * FROM {routed_sql} WHERE attempts > 0 AND {scope.where})", ("age_step", "substitute_model")
    )
    sql = f"""
        SELECT {keys}, age_step, cluster, {build_measures_sql(_TOTALS_COLUMNS)}
        FROM (SELECT *, {key_columns}, {_CLUSTER_SQL} AS cluster FROM ({keyed_rows}))
        WHERE coalesce({keys}) IS NOT NULL GROUP BY {keys}, age_step, cluster"""
    connection.execute(
        f"CREATE OR REPLACE TEMP TABLE cluster_totals AS {sql}", scope.parameters | names_by_key
    )


def _confirm_suspects(connection: Connection, suspects: _Suspects, key: str) -> Iterator[dict[str, Any]]:
    measure = suspects.measure
    key_columns = f"{key} AS name, cluster::BIGINT AS index"
    sql = _build_moments_sql(measure, key_columns, f"FROM cluster_totals WHERE {key} IS NOT NULL")
    all_totals = connection.sql(f"{sql} ORDER BY name, index, age_step").to_arrow_table()
    for name in suspects.names:
        table = all_totals.filter(pc.equal(all_totals["name"], name))
        if not (decrease := confirm_decrease(_to_step_totals(table), suspects.threshold, measure.min_change)):
            continue
        start_sql = (
            f"SELECT {build_timestamp_sql(build_age_step_start_sql(decrease.step))} FROM period_bounds"
        )
        [since] = connection.sql(start_sql).to_arrow_table().column(0).to_pylist()
        means = (decrease.previous_mean, decrease.current_mean)
        previous, current = (1 - mean if measure.is_complement else mean for mean in means)
        yield {
            "measure": measure.name,
            "dimension": suspects.dimension,
            "name": name or None,
            "since": since,
            "previous": previous,
            "current": current,
            "previous_count": decrease.previous_count,
            "current_count": decrease.current_count,
            "statistic": decrease.statistic,
        }


def _is_caused_by_traffic_mix(
    connection: Connection, routed_sql: str, scope: Scope, row: dict[str, Any]
) -> bool:
    """Return whether a model's ratings fell only because it now serves harder workloads or tenants.

    A cheaper policy does that to the model that keeps the hard requests.
    """
    if (row["measure"], row["dimension"]) != ("quality", "model"):
        return False
    sql = f"""
        SELECT avg(expected) FILTER (NOT is_current) - avg(expected) FILTER (is_current),
               avg(expected - quality) FILTER (is_current),
               stddev_pop(expected - quality) FILTER (is_current) / sqrt(count(*) FILTER (is_current))
        FROM (SELECT quality, is_current,
                     coalesce(avg(quality) FILTER (NOT is_current) OVER (PARTITION BY tenant, workload),
                              avg(quality) FILTER (NOT is_current) OVER ()) AS expected
              FROM (SELECT *, ts >= $change_time AS is_current FROM {routed_sql}
                    WHERE quality IS NOT NULL AND coalesce(served_model, model) = $model
                          AND {scope.where}))"""
    parameters = scope.parameters | {"change_time": row["since"], "model": row["name"]}
    [(mix_decrease, other_decrease, standard_error)] = connection.execute(sql, parameters).fetchall()
    if mix_decrease is None:
        return False
    return bool(
        2 * mix_decrease >= row["previous"] - row["current"] and other_decrease <= 3 * standard_error + 1e-9
    )


def _build_moments_sql(measure: _Measure, key_columns: str, totals_sql: str) -> str:
    count, value_sum, square_sum = measure.moment_columns
    return f"""
        SELECT {key_columns}, age_step, sum({count})::DOUBLE AS count, sum({value_sum})::DOUBLE AS value_sum,
               sum({square_sum})::DOUBLE AS square_sum
        FROM ({totals_sql}) WHERE age_step IS NOT NULL AND {count} > 0 GROUP BY ALL"""


def _to_step_totals(table: pa.Table) -> StepTotals:
    moments = np.stack([table[name].to_numpy() for name in ("count", "value_sum", "square_sum")])
    return StepTotals(table["index"].to_numpy(), table["age_step"].to_numpy().astype(np.int64), moments)


def _remove_redundant_rows(rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Skip a repeat of the same samples, and all traffic if one group has half of its statistic."""
    first_dimensions: dict[tuple[Any, ...], str] = {}
    distinct_rows = []
    for row in rows:
        samples = (row["measure"], row["previous_count"], row["current_count"], round(row["current"], 9))
        if first_dimensions.setdefault(samples, row["dimension"]) == row["dimension"]:
            distinct_rows.append(row)
    for row in distinct_rows:
        is_explained = row["dimension"] == ALL_TRAFFIC and any(
            other is not row
            and other["measure"] == row["measure"]
            and 2 * other["statistic"] > row["statistic"]
            for other in distinct_rows
        )
        if not is_explained:
            yield row
