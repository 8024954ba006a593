"""Aggregate a replay into tier transitions and costs, and format the totals for a terminal or as JSON."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from analytics.datasets.versions import has_same_content
from analytics.output import (
    add_sign,
    escape_unprintable,
    format_count,
    format_dollars,
    format_percent,
    print_table,
)
from analytics.replay.gaps import FeatureGap
from analytics.replay.prices import get_logged_price_version
from analytics.replay.rows import replayed
from analytics.scope import Scope
from analytics.store.engine import Connection
from analytics.store.report_views.totals import NO_TIER, REFUSED
from router.policy.schema import Policy
from router.pricing.table import PriceTable

_PROGRESS_INTERVAL_ROWS = 4096
_APPROXIMATION_NOTE = "Their results use the features that were logged, and may be very inaccurate."
_PROMPT_HINT = "Record with TURNOUT_STORE_PROMPTS=true so that replay can read the prompts again."


@dataclass
class ReplayTotals:
    """Costs are estimates in USD: `logged_cost` as logged, `replayed_cost` under the new policy."""

    moves: Counter[tuple[str, str]] = field(default_factory=Counter)  # by (logged tier, replayed tier)
    model_changes: int = 0
    logged_cost: float = 0.0
    replayed_cost: float = 0.0

    @property
    def decisions(self) -> int:
        return self.moves.total()

    @property
    def moved(self) -> int:
        """The number of decisions whose tier changed."""
        return sum(count for (old_tier, new_tier), count in self.moves.items() if old_tier != new_tier)

    def add_decision(self, logged: Mapping[str, Any], decision: Mapping[str, Any]) -> None:
        """Count one `logged` row and the `decision` that replaying it gave."""
        old_tier = logged["tier"] or _get_missing_tier_label(logged)
        new_tier = decision["tier"] or _get_missing_tier_label(decision)
        self.moves[old_tier, new_tier] += 1
        if logged["model"] != decision["model"]:
            self.model_changes += 1
        self.logged_cost += logged["estimated_cost"] or 0
        self.replayed_cost += decision["estimated_cost"] or 0

    def __add__(self, other: ReplayTotals) -> ReplayTotals:
        return ReplayTotals(
            self.moves + other.moves,
            self.model_changes + other.model_changes,
            self.logged_cost + other.logged_cost,
            self.replayed_cost + other.replayed_cost,
        )


@dataclass
class ReplayResult:
    """`approximate` covers the decisions that need an input which was not stored; `gaps` counts why.

    `repriced` counts the decisions replayed with another price table than they logged, by that other table.
    """

    exact: ReplayTotals = field(default_factory=ReplayTotals)
    approximate: ReplayTotals = field(default_factory=ReplayTotals)
    gaps: Counter[FeatureGap] = field(default_factory=Counter)
    repriced: Counter[str] = field(default_factory=Counter)

    @property
    def total(self) -> ReplayTotals:
        return self.exact + self.approximate


def replay(
    db: Connection,
    policy: Policy,
    scope: Scope,
    advance: Callable[[float], None] = lambda _: None,
    prices: PriceTable | None = None,
) -> ReplayResult:
    """Replay the decisions in `scope` under `policy`, at `prices` or else at the prices that each logged.

    `advance` receives progress, in rows.
    """
    result = ReplayResult()
    gap_set_counts = Counter[tuple[FeatureGap, ...]]()
    for row_count, (row, decision, gaps) in enumerate(replayed(db, policy, scope, prices=prices), 1):
        is_repriced = decision["prices"] != get_logged_price_version(row["prices"])
        if is_repriced:
            result.repriced[decision["prices"] or ""] += 1
        if not gaps:
            result.exact.add_decision(row, decision)
        elif not is_repriced and has_same_content(row["policy"], policy):
            result.exact.add_decision(row, row)  # `policy` made the logged decision, with the prompt
        else:
            result.approximate.add_decision(row, decision)
            gap_set_counts[gaps] += 1
        if row_count % _PROGRESS_INTERVAL_ROWS == 0:
            advance(_PROGRESS_INTERVAL_ROWS)
    for gaps, count in gap_set_counts.items():
        result.gaps.update(dict.fromkeys(gaps, count))
    return result


def serialize_replay(result: ReplayResult, policy: Policy) -> dict[str, Any]:
    """Return the object that `turnout replay --json` prints."""
    return {
        "policy": policy.version,
        "decisions": result.total.decisions,
        "exact": _serialize_totals(result.exact),
        "approximate": _serialize_totals(result.approximate) if result.approximate.decisions else None,
        "needs_prompts": [
            {"reason": gap.reason, "signals": gap.signals, "decisions": count}
            for gap, count in result.gaps.most_common()
        ],
        "repriced": [{"prices": version, "decisions": count} for version, count in result.repriced.items()],
    }


def print_replay(result: ReplayResult, policy: Policy) -> None:
    total_count = format_count(result.total.decisions)
    print(escape_unprintable(f"Replayed {total_count} decisions under {policy.version}."))
    for version, count in result.repriced.items():
        print(
            f"{format_count(count)} were replayed at {version}, not at the prices that they logged, "
            "so the change in cost includes any change in prices."
        )
    if result.exact.decisions:
        _print_transitions(f"Exact: {format_count(result.exact.decisions)} decisions", result.exact, policy)
    if not result.approximate.decisions:
        return
    approximate_count = format_count(result.approximate.decisions)
    _print_transitions(f"APPROXIMATE: {approximate_count} decisions", result.approximate, policy)
    print(f"\nThese {approximate_count} decisions need inputs that were not stored:")
    for gap, count in result.gaps.most_common():
        signals = f": {', '.join(gap.signals)}" if gap.signals else ""
        print(escape_unprintable(f"- {format_count(count)} because {gap.reason}{signals}"))
    print(_APPROXIMATION_NOTE)
    if not all(gap.is_permanent for gap in result.gaps):
        print(_PROMPT_HINT)
    if result.exact.decisions:
        print("\nCombined (approximate):")
        _print_totals(result.total)


def _get_missing_tier_label(decision: Mapping[str, Any]) -> str:
    return NO_TIER if decision["model"] else REFUSED


def _serialize_totals(totals: ReplayTotals) -> dict[str, Any]:
    return {
        "decisions": totals.decisions,
        "moved": totals.moved,
        "model_changes": totals.model_changes,
        "logged_cost": totals.logged_cost,
        "replayed_cost": totals.replayed_cost,
        "moves": [
            {"from": old_tier, "to": new_tier, "decisions": count}
            for (old_tier, new_tier), count in sorted(totals.moves.items())
        ],
    }


def _print_transitions(title: str, totals: ReplayTotals, policy: Policy) -> None:
    """Print the matrix of logged tier against replayed tier, then the totals."""
    ranks = {tier: rank for rank, tier in enumerate(policy.tier_names)}

    def get_sort_key(tier: str) -> tuple[int, bool, str]:
        """Order `policy`'s tiers first, then other tiers, then parenthesized labels such as `REFUSED`."""
        return ranks.get(tier, len(ranks)), tier.startswith("("), tier

    old_tiers = sorted({old_tier for old_tier, _ in totals.moves}, key=get_sort_key)
    new_tiers = sorted({new_tier for _, new_tier in totals.moves}, key=get_sort_key)
    counts = [[totals.moves[old_tier, new_tier] for new_tier in new_tiers] for old_tier in old_tiers]
    counts.append([sum(column) for column in zip(*counts, strict=True)])
    rows = [
        [label, *(format_count(count) if count else "" for count in (*row_counts, sum(row_counts)))]
        for label, row_counts in zip([*old_tiers, "All"], counts, strict=True)
    ]
    print()
    print_table(["Logged \\ replayed", *new_tiers, "All"], rows, title)
    _print_totals(totals)


def _print_totals(totals: ReplayTotals) -> None:
    tier_changes = f"{format_count(totals.moved)} ({format_percent(totals.moved / totals.decisions)})"
    print(f"{tier_changes} change tier; {format_count(totals.model_changes)} change model.")
    cost_change = ""
    if totals.logged_cost:
        cost_change = f" ({add_sign(format_percent(totals.replayed_cost / totals.logged_cost - 1))})"
    print(
        f"Estimated cost: {format_dollars(totals.logged_cost)} logged, "
        f"{format_dollars(totals.replayed_cost)} replayed{cost_change}."
    )
