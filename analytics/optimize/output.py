"""Terminal output of an `OptimizationResult`."""

from collections.abc import Iterator

from analytics.optimize.result import Metrics, MixMetrics, OptimizationResult
from analytics.output import (
    MISSING,
    add_sign,
    escape_unprintable,
    format_count,
    format_decimal,
    format_dollars,
    format_percent,
    print_table,
)

_METRIC_HEADERS = ["Quality", "Of the best", "95% interval", "Per 1,000", "95% interval"]
_MIN_PRINTED_SHARE = 0.005


def print_result(result: OptimizationResult) -> None:
    title = (
        f"{result.policy.version}, from {format_count(result.decisions)} requests, "
        f"{format_count(result.rated)} ratings and {format_count(result.costs_reported)} actual costs."
    )
    print(escape_unprintable(title))
    for reason, count in result.left_out.items():
        print(escape_unprintable(f"Excluded: {count:,} {reason}."))
    for print_section in (_print_tiers, _print_models, _print_workloads, _print_policies):
        print_section(result)
    print()
    for line in (*_iter_summary_lines(result), *result.notes):
        print(escape_unprintable(line))
    print(escape_unprintable(result.reason))
    print("Not ready to publish." if result.refusal else "Ready to publish.")


def _print_tiers(result: OptimizationResult) -> None:
    if result.policy.learned:
        return
    current = result.current
    proposed = result.proposed
    share_columns = {
        "Current share": current.shares_before_exploration,
        "Proposed": proposed.shares_before_exploration,
    }
    if isinstance(requested_shares := result.goal.get("share"), dict):
        share_columns["Requested"] = requested_shares
    if result.policy.exploration:
        share_columns["With exploration"] = proposed.shares
    tiers = zip(current.shares, [None, *current.boundaries], [None, *proposed.boundaries], strict=True)
    rows = [
        [tier, *min_scores, *(format_percent(shares[tier]) for shares in share_columns.values())]
        for tier, *min_scores in tiers
    ]
    print()
    print_table(["Tier", "From score", "Proposed", *share_columns], rows)


def _print_models(result: OptimizationResult) -> None:
    rows = [
        [entry.model, format_count(entry.ratings), format_percent(entry.share), *_format_metrics(entry.alone)]
        for entry in result.models
    ]
    print()
    print_table(["Model", "Ratings", "Chosen", *_METRIC_HEADERS], rows, "Each model alone")


def _print_workloads(result: OptimizationResult) -> None:
    rows = []
    for entry in result.workloads:
        name = "(others)" if entry.workload is None else entry.workload
        rows.append([name, format_percent(entry.share), "Current", *_format_mix_metrics(entry.current)])
        if result.proposed.policy != result.current.policy:
            rows.append(["", "", "Proposed", *_format_mix_metrics(entry.proposed)])
    if rows:
        print()
        headers = ["Workload", "Traffic", "Policy", "Quality", "Of the best", "Per 1,000", "Models"]
        print_table(headers, rows, "Each workload, exploration included")


def _print_policies(result: OptimizationResult) -> None:
    rows = [[label, *_format_metrics(metrics)] for label, metrics in _iter_policies(result) if metrics]
    print()
    print_table(["", *_METRIC_HEADERS], rows, "Policies")


def _iter_policies(result: OptimizationResult) -> Iterator[tuple[str, Metrics | None]]:
    yield "Current policy", result.current
    if result.proposed.policy != result.current.policy:
        yield "Proposed policy", result.proposed
        if result.policy.exploration:
            yield "The same without exploration", result.proposed_without_exploration
        yield "Learned without text", result.without_text
    if result.baselines:
        yield "Best single model", result.best_single
        yield "Random baseline, equal quality", result.blind_mix
        yield "Random baseline, equal cost", result.baselines.random_mix


def _iter_summary_lines(result: OptimizationResult) -> Iterator[str]:
    if isinstance(ratio := result.goal.get("keep_quality"), float):
        target = "" if result.quality_bar is None else f"{result.quality_bar:.3f}, "
        model = result.best_single_model
        yield f"The quality target is {target}{ratio:g} of the best model's (probably {model})."
    if result.proposed.policy == result.current.policy:
        return
    if current_cost := result.current.cost_per_request:
        cost_change = result.proposed.cost_per_request / current_cost - 1
        yield f"Cost changes by {add_sign(format_percent(cost_change))}."
    if result.confirmation and result.proposed.quality is not None:
        lower, upper = result.confirmation.quality_change_interval
        yield f"Quality changes by {result.confirmation.quality_change:+.3f} ({lower:+.3f} to {upper:+.3f})."
    if result.cost_weight:
        price = format_dollars(0.01 / result.cost_weight)
        yield f"0.01 of predicted quality is worth up to {price} per request."
    if (weights := result.proposed.exploration_weights) != result.current.exploration_weights:
        total = sum(weights.values()) or 1
        shares = {model: weight / total for model, weight in weights.items()}
        yield f"Exploration draws {_format_mix(shares)}."


def _format_metrics(metrics: Metrics | None) -> list[str]:
    if metrics is None:
        return [MISSING] * len(_METRIC_HEADERS)
    return [
        format_decimal(metrics.quality),
        format_percent(metrics.relative_quality),
        " to ".join(map(format_percent, metrics.relative_quality_interval or [None])),
        format_dollars(1000 * metrics.cost_per_request),
        " to ".join(format_dollars(1000 * bound) for bound in metrics.cost_interval),
    ]


def _format_mix_metrics(metrics: MixMetrics) -> list[str]:
    quality, relative_quality, _, cost, _ = _format_metrics(metrics)
    return [quality, relative_quality, cost, _format_mix(metrics.mix)]


def _format_mix(shares: dict[str, float]) -> str:
    ranked = sorted(shares.items(), key=lambda entry: -entry[1])
    return ", ".join(f"{model} {share:.0%}" for model, share in ranked if share > _MIN_PRINTED_SHARE)
