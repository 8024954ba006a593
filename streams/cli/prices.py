"""`turnout prices`."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from analytics.cli.options import (
    LIVE_POLICY,
    LivePolicyOption,
    LivePricesOption,
    NoLivePolicyError,
    RegistryOptions,
)
from router.cli import JsonOption
from router.events.request import DEFAULT_TENANT
from streams.cli.flags import add_broker_flags
from streams.cli.policy import TenantOption
from streams.settings import Settings
lazy from analytics.output import escape_unprintable, print_table
lazy from router.policy.schema import Policy
lazy from router.pricing.rates import PICODOLLARS_PER_USD
lazy from router.pricing.resolver import PriceResolver
lazy from router.pricing.table import PriceTable, load_shared_prices
lazy from streams.policies import price_registry
lazy from streams.policies.registry import KafkaPolicyRegistry, open_registry

# The keys of a price file, and the fields of `Rates` that they set.
_RATE_FIELDS = {
    "input_price": "input",
    "output_price": "output",
    "cached_input_price": "cache_read",
    "cache_write_price": "cache_write",
}
_PRICE_UNIT_TOKENS = 1_000_000

app = typer.Typer(help="Publish, inspect and roll back the prices that all policies share.")


@app.command("publish")
@add_broker_flags
def run_publish(
    settings: Settings, file: Annotated[Path, typer.Argument(metavar="FILE", help="A shared price file.")]
) -> None:
    """Replace the shared prices of every tenant, without a restart or a new policy."""
    print(price_registry.publish_prices(settings, load_shared_prices(file)))


@app.command("show")
@add_broker_flags
def run_show(
    settings: Settings,
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help="By default, those of the tiers and the shared prices."),
    ] = None,
    policy_source: LivePolicyOption = LIVE_POLICY,
    prices_source: LivePricesOption = None,
    tenant: TenantOption = DEFAULT_TENANT,
    as_json: JsonOption = False,
) -> None:
    """Show each model's rates now, and their source: the policy, the shared prices or the library."""
    registry = RegistryOptions(open_registry, settings.broker, settings.topic_prefix, tenant)
    policy: Policy | None
    try:
        _, policy, table = registry.load_starting_point(policy_source, prices_source)
    except NoLivePolicyError:
        policy = None
        table = registry.load_prices(prices_source or LIVE_POLICY)
    document = _build_price_document(policy, table, models)
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        _print_price_document(document)


@app.command("list")
@add_broker_flags
def run_list(settings: Settings, as_json: JsonOption = False) -> None:
    """List the releases of shared prices, newest first."""
    prices = KafkaPolicyRegistry(settings).read_state().prices
    rows = price_registry.build_price_release_rows(prices)
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        print_table(["version", "state", "models", "published"], [list(row.values()) for row in rows])
    else:
        print(price_registry.describe_live_prices(prices))


@app.command("rollback")
@add_broker_flags
def run_rollback(settings: Settings) -> None:
    """Roll back the latest release of shared prices. Repeat to roll back earlier ones."""
    print(price_registry.roll_back_prices(settings))


def _build_price_document(
    policy: Policy | None, table: PriceTable, models: list[str] | None
) -> dict[str, Any]:
    """Return the `--json` document."""
    resolver = PriceResolver(policy, table)
    if not models:
        tier_models = [model for tier in policy.tiers for model in tier.models] if policy else []
        models = tier_models + [resolver.resolve(name) or name for name in table.shared.models]
    return {
        "policy": policy.version if policy else None,
        "prices": table.version,
        "shared": table.shared.version if table.shared.models else None,
        "library": table.library.source,
        "models": [_build_model_row(resolver, model) for model in dict.fromkeys(models)],
    }


def _build_model_row(resolver: PriceResolver, model: str) -> dict[str, Any]:
    row: dict[str, Any] = {"model": model, "source": resolver.find_source(model)}
    if (prices := resolver.find_prices(model)) is None:
        return row | dict.fromkeys([*_RATE_FIELDS, "request_price"]) | {"varies_by": []}
    rates = prices.get_rates(datetime.now(UTC))
    for key, field in _RATE_FIELDS.items():
        row[key] = getattr(rates, field) * _PRICE_UNIT_TOKENS / PICODOLLARS_PER_USD
    conditions = {
        "date": prices.start_times,
        "time of day": prices.day_seconds,
        "input size": prices.token_thresholds,
        "service tier": prices.service_tiers,
    }
    row["request_price"] = rates.request / PICODOLLARS_PER_USD
    row["varies_by"] = [name for name, breakpoints in conditions.items() if breakpoints]
    return row


def _print_price_document(document: dict[str, Any]) -> None:
    for key in ("policy", "shared", "library"):
        print(escape_unprintable(f"{key:<9}{document[key] or 'none'}"))
    rows = [
        [
            row["model"],
            row["source"] or "no price",
            *(None if row[key] is None else f"{row[key]:g}" for key in _RATE_FIELDS),
            f"{row['request_price']:g}" if row["request_price"] else None,
            ", ".join(row["varies_by"]),
        ]
        for row in document["models"]
    ]
    if rows:
        print()
        headers = ["model", "source", "input", "output", "cache read", "cache write", "per call", "varies by"]
        print_table(headers, rows, "USD per million tokens, now, for a short standard request")
