"""Statistics of the logged deliberations, aggregated in DuckDB."""

from dataclasses import dataclass
from typing import NamedTuple

from duckdb import DuckDBPyConnection

from analytics.scope import Scope

_CREATE_DELIBERATIONS = """
CREATE OR REPLACE TEMP TABLE deliberations AS
SELECT category, council.query_features.keywords AS keywords, value_added, ranks, self_preferred,
    CASE WHEN cardinality(ranks) > 0 THEN map_keys(ranks) ELSE council.recommended_models END AS members
FROM routed
WHERE {where} AND council.decision IS NOT NULL
    AND (value_added IS NOT NULL OR ranks IS NOT NULL OR self_preferred IS NOT NULL)
"""
_VALUE_ADDED_QUERY = """
SELECT category, keyword, count(*), sum(value_added) FROM (
    SELECT category, value_added, unnest(list_append(list_distinct(keywords), NULL)) AS keyword
    FROM deliberations WHERE value_added IS NOT NULL
) GROUP BY ALL ORDER BY category, keyword NULLS FIRST
"""
# Ranks are rescaled to [1, 4], so the last rank is 4 for any council size.
_RANK_QUERY = """
SELECT category, model, count(*), avg(1 + 3 * (rank - 1) / (member_count - 1)) FROM (
    SELECT category, unnest(map_keys(ranks)) AS model, unnest(map_values(ranks)) AS rank,
        greatest(cardinality(ranks), ceil(list_max(map_values(ranks)))) AS member_count
    FROM deliberations
) WHERE member_count > 1 GROUP BY ALL ORDER BY ALL
"""
_SELF_PREFERENCE_QUERY = """
SELECT model, count(*), avg(coalesce(list_contains(self_preferred, model), false)::INTEGER) FROM (
    SELECT self_preferred, unnest(list_distinct(list_concat(members, self_preferred))) AS model
    FROM deliberations WHERE ranks IS NOT NULL OR self_preferred IS NOT NULL
) GROUP BY ALL ORDER BY ALL
"""


class ValueAddedStats(NamedTuple):
    category: str
    keyword: str | None  # None for all of the category's deliberations
    sample_count: int
    total: float

    @property
    def mean(self) -> float:
        return self.total / self.sample_count


class RankStats(NamedTuple):
    category: str
    model: str
    sample_count: int
    mean: float


class SelfPreferenceStats(NamedTuple):
    model: str
    sample_count: int
    rate: float


@dataclass(frozen=True)
class DeliberationStats:
    deliberation_count: int
    value_added: list[ValueAddedStats]
    ranks: list[RankStats]
    self_preferences: list[SelfPreferenceStats]


def read_deliberation_stats(db: DuckDBPyConnection, scope: Scope) -> DeliberationStats:
    """Aggregate the deliberations in `scope` that have an outcome with a `council` field."""
    [(row_count,)] = db.execute(_CREATE_DELIBERATIONS.format(where=scope.where), scope.parameters).fetchall()
    stats = DeliberationStats(
        row_count,
        [ValueAddedStats(*row) for row in db.execute(_VALUE_ADDED_QUERY).fetchall()],
        [RankStats(*row) for row in db.execute(_RANK_QUERY).fetchall()],
        [SelfPreferenceStats(*row) for row in db.execute(_SELF_PREFERENCE_QUERY).fetchall()],
    )
    db.execute("DROP TABLE deliberations").fetchall()
    return stats
