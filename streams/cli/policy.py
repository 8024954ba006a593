"""`turnout policy`. Only the subcommands that connect to a broker import the Kafka client."""

import json
from pathlib import Path
from typing import Annotated

import typer

from analytics.cli.options import LIVE_POLICY, CanaryOption
from analytics.output import escape_unprintable, print_table
from router.cli import JsonOption, validate_name
from router.errors import TurnoutError
from router.events.request import DEFAULT_TENANT
from streams.cli.flags import add_broker_flags, add_setting_flags
from streams.settings import Settings
lazy from router.policy.litellm import PriceFile
lazy from router.policy.loading import load_policy, to_toml
lazy from router.starter import render_template
lazy from streams.policies.registry import (
    KafkaPolicyRegistry,
    attach_steps,
    build_release_rows,
    print_releases,
    print_steps,
)
lazy from streams.rollout.planning import plan_steps, summarize_plan

app = typer.Typer(help="Write, publish, inspect and roll back policies.")

TenantOption = Annotated[
    str,
    typer.Option(
        envvar="TURNOUT_TENANT",
        callback=validate_name,
        help=f"The policy of `{DEFAULT_TENANT}` applies to every tenant without its own.",
    ),
]
TenantFilterOption = Annotated[
    str | None, typer.Option(envvar="TURNOUT_TENANT", callback=validate_name, help="Only this tenant.")
]


@app.command("init")
def init_policy(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="A new file; standard output if omitted.")
    ] = None,
    extends: Annotated[str, typer.Option(help="The base preset.")] = "default",
    tier: Annotated[
        list[str] | None, typer.Option(metavar="TIER=MODEL,...", help="Replace a tier's models. Repeatable.")
    ] = None,
    prices: Annotated[
        Path | None, typer.Option(help="LiteLLM's model_prices_and_context_window.json.")
    ] = None,
) -> None:
    """Write a commented policy template, with 5% exploration."""
    tier_models = dict(map(_parse_tier_option, tier or ()))
    template = render_template(extends, tier_models, PriceFile(prices) if prices else None)
    if file is None:
        print(template, end="")
        return
    with file.open("x", encoding="utf-8") as output:
        output.write(template)
    typer.echo(f"Wrote {file}.", err=True)


@app.command("show")
@add_broker_flags
def show_policy(
    settings: Settings,
    source: Annotated[
        str,
        typer.Argument(
            metavar="POLICY",
            help=f"A preset, a file, a published name@hash, or `{LIVE_POLICY}` for the tenant's.",
        ),
    ] = LIVE_POLICY,
    tenant: TenantOption = DEFAULT_TENANT,
    as_json: JsonOption = False,
) -> None:
    """Print a complete policy, with `extends` resolved. A preset or a file needs no broker."""
    if source == LIVE_POLICY:
        policy = KafkaPolicyRegistry(settings).get_live_policy(tenant)
    elif "@" in source and not Path(source).exists():
        policy = KafkaPolicyRegistry(settings).find_policy(source)
    else:
        policy = load_policy(source)
    if as_json:
        print(policy.to_json().decode())
    else:
        print(f"# {escape_unprintable(policy.version)}\n{to_toml(policy)}".strip())


@app.command("publish")
@add_broker_flags
def publish_policy(
    settings: Settings,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A policy file, or a preset's name.")],
    tenant: TenantOption = DEFAULT_TENANT,
    canary_percent: CanaryOption = None,
) -> None:
    """Make a policy live on all workers, without a restart. It overrides their own --policy."""
    print(KafkaPolicyRegistry(settings).publish_policy(load_policy(file), tenant, canary_percent))


@app.command("list")
@add_broker_flags
def list_policies(
    settings: Settings,
    tenant: TenantFilterOption = None,
    history: Annotated[bool, typer.Option(help="Include releases that are no longer active.")] = True,
    as_json: JsonOption = False,
) -> None:
    """List each tenant's releases and rollout steps, newest first."""
    state = KafkaPolicyRegistry(settings).read_state()
    rows = build_release_rows(state, tenant, include_history=history)
    steps = state.list_steps(tenant)
    if as_json:
        print(json.dumps(attach_steps(rows, steps), indent=2))
        return
    print_releases(rows)
    if steps and history:
        print_steps(steps, "Rollout steps")


@app.command("plan")
@add_setting_flags("broker", "topic_prefix", "store")
def show_rollout_plan(
    settings: Settings, tenant: TenantFilterOption = None, as_json: JsonOption = False
) -> None:
    """Show what `worker --role optimize` would do now for each tenant, and why. It publishes nothing."""
    state = KafkaPolicyRegistry(settings).read_state()
    rows = [summarize_plan(*planned) for planned in plan_steps(state, settings.store, tenant=tenant)]
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        columns = ("tenant", "action", "candidate", "percent", "model", "reason")
        print_table(columns, [[row[name] for name in columns] for row in rows], "Dry run")
    else:
        print("No live policy has a [rollout] table.")


@app.command("rollback")
@add_broker_flags
def roll_back_policy(settings: Settings, tenant: TenantOption = DEFAULT_TENANT) -> None:
    """Roll back the tenant's latest release. Repeat to roll back earlier ones."""
    print(KafkaPolicyRegistry(settings).roll_back_policy(tenant))


def _parse_tier_option(value: str) -> tuple[str, list[str]]:
    tier, _, models = value.partition("=")
    if not models:
        raise TurnoutError(f"--tier {value}: expected TIER=MODEL, such as simple=openai/gpt-4o-mini")
    return tier.strip(), [model.strip() for model in models.split(",")]
