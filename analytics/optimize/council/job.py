"""The job behind `turnout learn` for a council policy: rebuild its memory and estimate the cost change."""

from dataclasses import replace
from datetime import UTC, datetime

from duckdb import DuckDBPyConnection
from pydantic import BaseModel, Field

from analytics.optimize.council.aggregates import read_deliberation_stats
from analytics.optimize.council.memory import build_memory
from analytics.output import show_progress
from analytics.replay.summary import replay
from analytics.scope import Scope
from analytics.store.reader import require_decisions
from router.errors import TurnoutError
from router.policy.council import Memory
from router.policy.loading import revise
from router.policy.schema import Policy
from router.pricing.table import PriceTable

MAX_REPLAYED_DECISIONS = 100_000


class CostEstimate(BaseModel):
    """A policy's totals on a replay of the most recent decisions."""

    policy: str
    decisions: int
    deliberations: int
    cost: float


class CouncilResult(BaseModel):
    """The fields, except `policy`, are the keys of `--json`."""

    memory: Memory
    current: CostEstimate
    proposed: CostEstimate
    policy: Policy = Field(exclude=True)


def rebuild_council_memory(
    db: DuckDBPyConnection, policy: Policy, scope: Scope, prices: PriceTable | None = None
) -> CouncilResult:
    """Replace the entire memory of `policy`, including any manually written rules."""
    assert policy.council is not None
    require_decisions(db, scope)
    with show_progress("Reading the deliberations"):
        stats = read_deliberation_stats(db, scope)
    if not stats.deliberation_count:
        raise TurnoutError(
            "no deliberation has an outcome yet, so nothing was changed. Report `council.value_added`, "
            "`council.ranks` and `council.self_preferred` in the outcome of each deliberation."
        )
    memory = build_memory(stats, policy.council, datetime.now(UTC).date())
    council_table = policy.to_dict()["council"] | {"memory": memory.model_dump(mode="json")}
    new_policy = revise(policy, council=council_table)
    replay_scope = _limit_to_recent_decisions(db, scope)
    return CouncilResult(
        memory=memory,
        current=_estimate_cost(db, policy, replay_scope, prices),
        proposed=_estimate_cost(db, new_policy, replay_scope, prices),
        policy=new_policy,
    )


def _limit_to_recent_decisions(db: DuckDBPyConnection, scope: Scope) -> Scope:
    [(since,)] = db.execute(
        f"""SELECT min(ts) FROM (
                SELECT ts FROM decisions WHERE {scope.where}
                ORDER BY ts DESC LIMIT {MAX_REPLAYED_DECISIONS})""",
        scope.parameters,
    ).fetchall()
    return replace(scope, since=since)


def _estimate_cost(
    db: DuckDBPyConnection, policy: Policy, scope: Scope, prices: PriceTable | None
) -> CostEstimate:
    with show_progress("Replaying") as advance:
        totals = replay(db, policy, scope, advance, prices).total
    return CostEstimate(
        policy=policy.version,
        decisions=totals.decisions,
        deliberations=sum(count for (_, tier), count in totals.moves.items() if tier == "deliberate"),
        cost=totals.replayed_cost,
    )
