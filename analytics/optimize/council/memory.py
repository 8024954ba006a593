"""Derives a council's rules, category ranks and self-preference rates from deliberation statistics."""

from collections.abc import Iterator
from datetime import date

from scipy.special import betainc

from analytics.optimize.council.aggregates import DeliberationStats, RankStats, ValueAddedStats
from router.policy.council import OTHER, Action, Council, Memory, Performance, Rule, format_condition

MIN_SAMPLES = 3
# A mean `value_added` between these thresholds, inclusive, produces no rule.
_DELIBERATE_THRESHOLD = 0.6
_SINGLE_MODEL_THRESHOLD = 0.4
_PRIOR_PSEUDO_COUNT = 2


def build_memory(stats: DeliberationStats, council: Council, rebuild_date: date) -> Memory:
    """Build the memory from `stats`, excluding categories and models that `council` does not have."""
    categories = {OTHER, *(category.name for category in council.categories)}
    value_stats = [
        row for row in stats.value_added if row.category in categories and row.sample_count >= MIN_SAMPLES
    ]
    rank_stats = [
        row
        for row in stats.ranks
        if row.category in categories and row.model in council.models and row.sample_count >= MIN_SAMPLES
    ]
    self_preference_rates = {
        row.model: row.rate for row in stats.self_preferences if row.sample_count >= MIN_SAMPLES
    }
    model_performance = {}
    for model in council.models:
        performance = Performance(
            category_ranks={row.category: round(row.mean, 3) for row in rank_stats if row.model == model},
            self_preference_rate=round(self_preference_rates.get(model, 0), 4),
        )
        if performance != Performance():
            model_performance[model] = performance
    return Memory(
        deliberations=stats.deliberation_count,
        rebuilt=rebuild_date,
        rules=tuple(_derive_rules(value_stats, rank_stats)),
        model_performance=model_performance,
    )


def compute_confidence(sample_count: int, total: float) -> float:
    """Return the posterior probability that the true value is on the same side of 0.5 as the sample mean.

    `total` is the sum of the `sample_count` values. The prior is Beta(2, 2).
    """
    probability_below = float(
        betainc(_PRIOR_PSEUDO_COUNT + total, _PRIOR_PSEUDO_COUNT + sample_count - total, 0.5)
    )
    return max(probability_below, 1 - probability_below)


def _derive_rules(value_stats: list[ValueAddedStats], rank_stats: list[RankStats]) -> Iterator[Rule]:
    """Yield a rule for each category, and for each keyword whose action differs from its category's."""
    category_actions = {row.category: _choose_action(row) for row in value_stats if row.keyword is None}
    for row in value_stats:
        action = _choose_action(row)
        if action is None or (row.keyword and action == category_actions[row.category]):
            continue
        yield Rule(
            condition=format_condition(row.category, row.keyword),
            action=action,
            confidence=round(compute_confidence(row.sample_count, row.total), 4),
            sample_count=row.sample_count,
            value_score=round(row.mean, 4),
            preferred_model=_find_best_model(rank_stats, row.category) if action == "single_model" else None,
        )


def _find_best_model(rank_stats: list[RankStats], category: str) -> str | None:
    rows = [row for row in rank_stats if row.category == category]
    return min(rows, key=lambda row: row.mean).model if rows else None


def _choose_action(stats: ValueAddedStats) -> Action | None:
    mean = round(stats.mean, 9)  # in floating point, the mean of three values of 0.4 exceeds 0.4
    if mean > _DELIBERATE_THRESHOLD:
        return "deliberate"
    if mean < _SINGLE_MODEL_THRESHOLD:
        return "single_model"
    return None
