"""Finds the models whose error rate or quality has worsened, and is still worse."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Literal

import numpy as np

from analytics.estimators.degradation import MIN_SAMPLE_COUNT, Decrease, StepTotals, confirm_decrease
from analytics.scope import SESSION_KEY_SQL, Scope
from analytics.store.engine import Connection
from analytics.store.raters import build_quality_sql
from analytics.store.redaction import classify_error
from router.events.timestamps import EPOCH
from streams.policies.step_records import Incident
from streams.providers.errors import ERROR_HANDLING

type Measure = Literal["errors", "quality"]

# A model that degrades again within this time after a suspension has not recovered.
RELAPSE_PERIOD = timedelta(days=1)

# Five standard errors, because every model is tested at every poll.
_THRESHOLD = 25
_MIN_CHANGES: dict[Measure, float] = {"errors": 0.1, "quality": 0.05}
_MIN_QUALITY_LOSS_TO_SUSPEND = 0.15
_INCIDENT_BASELINE_PERIOD = timedelta(minutes=10)
# A caller can cause these, so they must not take a model from the other callers.
_CALLER_ERRORS = {
    *(name for name, handling in ERROR_HANDLING.items() if not handling.is_outage and name != "circuit_open"),
    *("canceled", "spend_limit", "internal_error", "BadRequestError", "HTTP 400", "HTTP 413", "HTTP 422"),
}

_INCIDENTS_SQL = """
CREATE OR REPLACE TEMP TABLE incidents (model TEXT, metric TEXT, since TIMESTAMPTZ, until TIMESTAMPTZ)"""

_RECENT_SQL = """
SELECT decision_id, ts, model, served_model, has_error, {rating} AS rating,
    attempts = 1 AND NOT served_as_decided AS was_skipped,
    hash(policy, tenant, workload, source, served_as_decided) AS stratum,
    ({session_key} % 64)::BIGINT AS cluster
FROM routed WHERE status = 'routed' AND {where}"""

_FAILURES_SQL = """
SELECT decision_id, model, error FROM outcomes
SEMI JOIN (FROM recent WHERE has_error) USING (decision_id, model) WHERE error IS NOT NULL AND NOT shadow"""
_NO_FAILURES_SQL = "SELECT decision_id, '' AS error FROM recent LIMIT 0"

_VALUES_SQL: dict[Measure, str] = {
    "errors": """
        SELECT ts, model, cluster, 0 AS stratum, (NOT coalesce(was_skipped, false) AND decision_id NOT IN (
            SELECT decision_id FROM failures WHERE error NOT IN (FROM caller_errors)))::DOUBLE AS value
        FROM recent""",
    "quality": """
        SELECT ts, served_model AS model, cluster, stratum, rating AS value FROM recent
        WHERE rating IS NOT NULL""",
}

# Values are centered by stratum, so that a new policy or workload, which changes the requests that a model
# gets, is no change. Four steps span a doubling of the age, and every step is negative.
_TOTALS_SQL = """
SELECT model, cluster, step, count(*)::DOUBLE, sum(adjusted), sum(adjusted ** 2), min(epoch_us(ts))
FROM (
    SELECT *, value - avg(value) OVER (PARTITION BY model, stratum) + avg(value) OVER by_model AS adjusted,
        floor(4 * log2(1 + epoch_us(max(ts) OVER by_model) - epoch_us(ts)))::BIGINT - 256 AS step
    FROM ({values}) v
    ANTI JOIN incidents i ON v.model = i.model AND metric = $measure AND ts BETWEEN since AND until
    WINDOW by_model AS (PARTITION BY model)
) GROUP BY ALL ORDER BY ALL"""

# Ratings since the change if there are enough, because the cause may be common to all models.
_ALTERNATIVES_SQL = f"""
SELECT CASE WHEN count(*) FILTER (ts >= $since) >= {MIN_SAMPLE_COUNT} THEN avg(quality) FILTER (ts >= $since)
    ELSE avg(quality) END
FROM ratings JOIN recent USING (decision_id)
WHERE rater = $rater AND quality IS NOT NULL AND list_contains($models, ratings.model)
GROUP BY ratings.model HAVING count(*) >= {MIN_SAMPLE_COUNT}"""


@dataclass(frozen=True)
class Degradation:
    """The field names are keys of a step's `evidence`."""

    model: str
    measure: Measure
    since: datetime
    previous: float
    current: float
    previous_count: int
    current_count: int
    statistic: float
    has_replacement: bool = False  # whether another model is likely to do better now

    def is_covered_by(self, incident: Incident) -> bool:
        return incident.model == self.model and incident.metric == self.measure


def find_degradations(
    db: Connection,
    scope: Scope,
    models: Collection[str],
    rater: str,
    incidents: Sequence[Incident],
    now: datetime,
) -> list[Degradation]:
    """Test `models`, which are those that can serve, and return the most significant change first."""
    _create_tables(db, scope, rater, incidents, now)
    found = [
        degradation
        for measure in _MIN_CHANGES
        for degradation in _iter_degradations(db, measure, incidents)
        if degradation.model in models
    ]
    alternatives = sorted(set(models) - {degradation.model for degradation in found})
    return [
        replace(degradation, has_replacement=_has_replacement(db, degradation, alternatives, rater))
        for degradation in sorted(found, key=lambda degradation: -degradation.statistic)
    ]


def _create_tables(
    db: Connection, scope: Scope, rater: str, incidents: Sequence[Incident], now: datetime
) -> None:
    build_query = partial(_RECENT_SQL.format, session_key=SESSION_KEY_SQL, rating=build_quality_sql(rater))
    db.execute(f"CREATE OR REPLACE TEMP TABLE recent AS {build_query(where=scope.where)}", scope.parameters)
    db.execute(_INCIDENTS_SQL)
    for incident in incidents:
        db.execute(
            "INSERT INTO incidents VALUES (?, ?, ?, ?)",
            [incident.model, incident.metric, incident.since, incident.until],
        )
    # On a busy tenant, what a resumed model must be compared with is older than the recent decisions.
    for incident in incidents:
        start = incident.since - _INCIDENT_BASELINE_PERIOD
        is_resumed = incident.suspension_count and timedelta() <= now - incident.until < RELAPSE_PERIOD
        if is_resumed and scope.since and start < scope.since:
            earlier = replace(scope, since=start, until=min(incident.since, scope.since))
            query = build_query(where=f"{earlier.where} AND model = $model")
            db.execute(f"INSERT INTO recent {query}", earlier.parameters | {"model": incident.model})
    # Binding `outcomes` is slow, and most polls find no error.
    has_errors = db.execute("SELECT 1 FROM recent WHERE has_error LIMIT 1").fetchall()
    db.execute(
        f"CREATE OR REPLACE TEMP TABLE failures AS {_FAILURES_SQL if has_errors else _NO_FAILURES_SQL}"
    )
    errors = [error for (error,) in db.execute("SELECT DISTINCT error FROM failures").fetchall()]
    db.execute(
        "CREATE OR REPLACE TEMP TABLE caller_errors AS SELECT unnest($errors::TEXT[])",
        {"errors": [error for error in errors if classify_error(error) in _CALLER_ERRORS]},
    )


def _iter_degradations(
    db: Connection, measure: Measure, incidents: Sequence[Incident]
) -> Iterator[Degradation]:
    table = db.sql(
        _TOTALS_SQL.format(values=_VALUES_SQL[measure]), params={"measure": measure}
    ).to_arrow_table()
    models, clusters, steps, *moments, start_times = (np.asarray(column) for column in table.columns)
    end_times = {item.model: item.until.timestamp() * 1e6 for item in incidents if item.metric == measure}
    for model in dict.fromkeys(models):
        mask = models == model
        # An incident's start is an estimate, so some of its outcomes remain. Only newer ones show a relapse.
        if moments[0][mask & (start_times > end_times.get(model, 0))].sum() < MIN_SAMPLE_COUNT:
            continue
        totals = StepTotals(clusters[mask], steps[mask], np.stack(moments)[:, mask])
        decrease = confirm_decrease(totals, _THRESHOLD, _MIN_CHANGES[measure])
        if decrease and _is_ongoing(totals, decrease):
            start_time = start_times[mask][totals.steps <= decrease.step].min()
            means = np.clip([decrease.previous_mean, decrease.current_mean], 0, 1)
            previous, current = (1 - means if measure == "errors" else means).tolist()
            yield Degradation(
                model,
                measure,
                EPOCH + timedelta(microseconds=int(start_time)),
                previous,
                current,
                decrease.previous_count,
                decrease.current_count,
                decrease.statistic,
            )


def _is_ongoing(totals: StepTotals, decrease: Decrease) -> bool:
    """Return whether the latest quarter of the samples since `decrease` is nearer its mean than the old."""
    order = np.argsort(totals.steps, kind="stable")
    counts, sums = totals.moments[:2, order].cumsum(axis=1)
    end = np.searchsorted(counts, max(decrease.current_count / 4, MIN_SAMPLE_COUNT))
    return bool(sums[end] / counts[end] < (decrease.previous_mean + decrease.current_mean) / 2)


def _has_replacement(db: Connection, degradation: Degradation, alternatives: list[str], rater: str) -> bool:
    if not alternatives or degradation.measure == "errors":
        return bool(alternatives)
    if degradation.previous - degradation.current < _MIN_QUALITY_LOSS_TO_SUSPEND:
        return False
    parameters = {"since": degradation.since, "rater": rater, "models": alternatives}
    qualities = [quality for (quality,) in db.execute(_ALTERNATIVES_SQL, parameters).fetchall()]
    # A model without ratings is assumed to have half of the degraded model's former quality.
    return bool(max(qualities, default=degradation.previous / 2) > degradation.current)
