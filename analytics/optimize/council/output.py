"""Terminal output of a CouncilResult."""

import typer

from analytics.optimize.council.job import CouncilResult
from analytics.optimize.council.memory import MIN_SAMPLES
from analytics.output import add_sign, format_decimal, format_dollars, format_percent, print_table
from router.policy.council import Memory
from router.strategies.council_rules import MIN_DELIBERATIONS


def print_council_result(result: CouncilResult) -> None:
    memory = result.memory
    current = result.current
    proposed = result.proposed
    typer.echo(f"Deliberations with an outcome: {memory.deliberations:,}. Rules: {len(memory.rules)}.")
    if memory.deliberations < MIN_DELIBERATIONS:
        typer.echo(f"The category table decides until there are {MIN_DELIBERATIONS} deliberations.")
    if memory.rules:
        _print_rules(memory)
    else:
        typer.echo(f"A rule needs {MIN_SAMPLES} outcomes whose `value_added` is clearly high or low.")
    if memory.model_performance:
        _print_models(memory)
    change = f" ({add_sign(format_percent(proposed.cost / current.cost - 1))})" if current.cost else ""
    typer.echo(
        f"\nOn the latest {current.decisions:,} decisions, estimated spend would go from "
        f"{format_dollars(current.cost)} to {format_dollars(proposed.cost)}{change}, and deliberations "
        f"from {current.deliberations:,} to {proposed.deliberations:,}."
    )


def _print_rules(memory: Memory) -> None:
    rows = [
        [
            rule.condition,
            rule.action,
            format_decimal(rule.confidence),
            format_decimal(rule.value_score),
            rule.sample_count,
            rule.preferred_model,
        ]
        for rule in memory.rules
    ]
    typer.echo()
    print_table(["Rule", "Action", "Confidence", "Value", "Samples", "Preferred model"], rows)


def _print_models(memory: Memory) -> None:
    rows = [
        [
            model,
            format_percent(performance.self_preference_rate),
            ", ".join(f"{category} {rank:.1f}" for category, rank in performance.category_ranks.items()),
        ]
        for model, performance in memory.model_performance.items()
    ]
    typer.echo()
    print_table(["Model", "Self-preference", "Ranks (1 is best, 4 worst)"], rows)
