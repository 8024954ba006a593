"""A stratified sample of the decisions in a scope, held in temporary tables.

A stratum is a model, explored or not, with or without a rating. Small strata are kept whole, so the
sample loses none of the rare evidence. A session's decisions are drawn together. A failure counts as a
rating, so that it is drawn with the session's other ratings.
"""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa

from analytics.estimators.arrays import FloatArray
from analytics.estimators.errors import InsufficientDataError
from analytics.scope import SESSION_KEY_SQL, Scope
from analytics.store.engine import Connection
from analytics.store.raters import build_rated_view_sql

MAX_DECISIONS = 100_000
_UNRATED_WEIGHT = 0.25  # the size of an unrated stratum's sample, relative to a rated one's
_DRAW_RANGE = 2**32

# The join with the outcomes is the expensive step, so it runs once, on as few bytes as possible.
# The draw therefore omits the `turn_hash` of `SESSION_KEY_SQL`.
_CANDIDATES_SQL = f"""
CREATE OR REPLACE TEMP TABLE candidates AS
WITH shadowed AS (SELECT DISTINCT hash(decision_id) AS decision_key FROM outcomes WHERE shadow)
SELECT decision_key, ts, (hash(tenant, coalesce(session_id, decision_id)) % {_DRAW_RANGE})::UINTEGER AS draw,
    (hash(model, model <> proposed_model, shadowed.decision_key IS NULL) >> 32)::UINTEGER AS stratum,
    quality, failed, quality IS NOT NULL OR failed AS is_rated, sample_rate IS NOT NULL AS is_drawn,
    -- Another model's first attempt says nothing about the route that the decision started.
    NOT served_as_decided AND attempts = 1 AND served_attempt = 1 AS is_substituted
FROM (SELECT *, hash(decision_id) AS decision_key FROM {{routed}} WHERE status = 'routed' AND {{where}})
LEFT JOIN shadowed USING (decision_key)"""

_SELECTED_SQL = f"""
CREATE OR REPLACE TEMP TABLE selected AS
SELECT decision_key, ts, quality, failed, is_drawn, is_substituted, 1 / probability AS weight
FROM candidates JOIN strata USING (stratum, is_rated) WHERE draw < probability * {_DRAW_RANGE}"""

# `selected` is a small table, so DuckDB pushes the join on `ts` into the scan of the wide columns.
_SAMPLE_SQL = """
CREATE OR REPLACE TEMP TABLE sampled AS
SELECT selected.*, tenant, workload, policy, prices, tier, model, options::VARCHAR AS options,
    proposed_tier, proposed_model, propensity, eligible_tiers, eligible_models, eligible_weights,
    estimated_cost, features, matches, constraints, {predictions} AS predictions,
    {has_request} AS has_request, {request_key} AS text_key,
    {session_key} AS session_key
FROM (SELECT *, hash(decision_id) AS decision_key FROM decisions) JOIN selected USING (ts, decision_key)
WHERE {where}"""


@dataclass(frozen=True)
class Sample:
    """Describes the temporary table `sampled`, in which `weight` is the inverse inclusion probability."""

    decision_count: int  # in the scope
    sampled_count: int
    period: tuple[datetime, datetime]


def sample_decisions(
    db: Connection, scope: Scope, rater: str, *, with_text: bool, with_predictions: bool
) -> Sample:
    """Create the table `sampled`, with the ratings of `rater`.

    Raises `InsufficientDataError` if no decision in `scope` was routed.
    """
    routed_sql = build_rated_view_sql("routed", rater)
    db.execute(_CANDIDATES_SQL.format(routed=routed_sql, where=scope.where), scope.parameters)
    strata = db.sql(
        "SELECT stratum, is_rated, count(*) AS size FROM candidates GROUP BY ALL"
    ).to_arrow_table()
    if not len(strata):
        raise InsufficientDataError("every logged request was refused, so there is nothing to optimize")
    sizes = strata["size"].to_numpy()
    priorities = np.where(strata["is_rated"].to_numpy(), 1, _UNRATED_WEIGHT)
    db.register("strata", strata.append_column("probability", pa.array(_allocate_sample(sizes, priorities))))
    db.execute(_SELECTED_SQL)
    db.execute("DROP TABLE candidates")
    query = _SAMPLE_SQL.format(
        where=scope.where,
        session_key=SESSION_KEY_SQL,
        predictions="predictions" if with_predictions else "NULL",
        has_request="request IS NOT NULL" if with_text else "false",
        request_key="hash(request)" if with_text else "0",
    )
    db.execute(query, scope.parameters)
    [(count, start, end)] = db.execute("SELECT count(*), min(ts), max(ts) FROM sampled").fetchall()
    return Sample(int(sizes.sum()), count, (start, end))


def _allocate_sample(sizes: FloatArray, priorities: FloatArray) -> FloatArray:
    """Return each stratum's inclusion probability, under a common cap that is scaled by `priorities`."""
    levels = np.sort(sizes / priorities)
    totals = np.minimum(sizes, levels[:, None] * priorities).sum(axis=1)
    level = np.interp(MAX_DECISIONS, [0, *totals], [0, *levels])
    probabilities: FloatArray = np.minimum(level * priorities / sizes, 1)
    return probabilities
