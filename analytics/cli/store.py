"""`turnout load` and the `turnout store` commands."""

import os
import sys
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
lazy from rich import filesize

from analytics.cli.options import DEFAULT_STORE, StoreOption, is_from_environment
from analytics.scope import parse_retention
from router.cli import EventsArgument, JsonOption, MaxEventBytesOption, PricesOption, load_price_table
from router.errors import TurnoutError
from router.events.codec import MAX_EVENT_BYTES, encode_json
from router.jsonl import require_file
lazy from analytics.importers.jsonl import JsonlImporter
lazy from analytics.output import escape_unprintable, format_timestamp, print_table, show_progress
lazy from analytics.store.backup import copy_store
lazy from analytics.store.errors import StoreNotFoundError
lazy from analytics.store.layout import StoreLayout
lazy from analytics.store.maintenance import StoreMaintenance
lazy from analytics.store.reader import connect, find_unknown_policies, find_unknown_prices, get_usage
lazy from analytics.store.retention import Retention
lazy from analytics.store.writer import Store
lazy from router.policy.loading import load_policy

_MAX_LISTED_VERSIONS = 5

app = typer.Typer(help="Maintain the store: compact, expire, erase, back up and restore.")


class EventKind(StrEnum):
    DECISIONS = "decisions"
    OUTCOMES = "outcomes"


def run_load(
    kind: Annotated[EventKind, typer.Argument(metavar="KIND", help="The type of the events in the file.")],
    file: EventsArgument,
    store: StoreOption = DEFAULT_STORE,
    policy: Annotated[
        str | None,
        typer.Option(envvar="TURNOUT_POLICY", help="The policy file that made the decisions, to store too."),
    ] = None,
    prices: PricesOption = None,
    store_prompts: Annotated[
        bool,
        typer.Option(
            envvar="TURNOUT_STORE_PROMPTS", help="Store requests, and the text in `metadata` and `error`."
        ),
    ] = False,
    max_event_bytes: MaxEventBytesOption = MAX_EVENT_BYTES,
) -> None:
    """Backfill the store from a file, without Kafka. Outcomes can be CSV. Reloading it changes nothing."""
    require_file(file)
    policies = [load_policy(policy)] if policy and kind is EventKind.DECISIONS else []
    price_tables = [load_price_table(prices)] if prices else []
    writer = Store(store)
    writer.write_policies(policies)
    writer.write_prices(price_tables)
    with show_progress(f"Loading {kind}") as report_progress:
        importer = JsonlImporter(writer, max_event_bytes, report_progress)
        if kind is EventKind.OUTCOMES:
            reader = importer.import_outcomes(file, store_prompts=store_prompts)
        else:
            reader = importer.import_decisions(file, store_prompts=store_prompts)
            importer.write_preset_policies()
        writer.maintenance.run_due_tasks(grace_s=0)  # there may be no worker to do this later
    if kind is EventKind.OUTCOMES:
        print(f"Loaded {reader.valid_count:,} outcome parts.")
        if importer.reloaded_row_count:
            note = f"{importer.reloaded_row_count:,} of them were loaded before, and override no later part"
            print(f"note: {note}", file=sys.stderr)
    else:
        skipped_count = reader.valid_count - importer.added_row_count
        manifest = writer.layout.read_manifest()
        cause = (
            "duplicate or deleted ones" if manifest.tombstones or manifest.expired_before else "duplicates"
        )
        print(f"Added {importer.added_row_count:,} decisions; skipped {skipped_count:,} {cause}.")
        with connect(store) as db:
            _warn_of_unknown_versions("policy", find_unknown_policies(db, importer.policy_versions))
            _warn_of_unknown_versions("prices", find_unknown_prices(db, importer.prices_versions))
    reader.raise_if_invalid()


@app.command("info")
def run_info(store: StoreOption = DEFAULT_STORE, as_json: JsonOption = False) -> None:
    """Show row counts, file counts and disk usage."""
    usage_by_table = get_usage(store)
    if as_json:
        print(encode_json({name: asdict(usage) for name, usage in usage_by_table.items()}).decode())
        return
    rows = []
    for table_name, usage in usage_by_table.items():
        last_write = format_timestamp(usage.last_write) if usage.last_write else None
        rows.append([table_name, f"{usage.rows:,}", usage.files, filesize.decimal(usage.bytes), last_write])
    print_table(["table", "rows", "files", "size", "last write (UTC)"], rows)


@app.command("compact")
def run_compact(store: StoreOption = DEFAULT_STORE) -> None:
    """Merge small files now, and rebuild the catalog of a moved store. Workers do both automatically."""
    with show_progress("Compacting"):
        _open_maintenance(store).compact_store()
    run_info(store)


@app.command("expire")
def run_expire(
    retention: Annotated[
        str | None, typer.Option(help="The retention period of decisions and outcomes, such as 400d.")
    ] = None,
    prompt_retention: Annotated[
        str | None, typer.Option(help="The retention period of prompts, such as 30d.")
    ] = None,
    store: StoreOption = DEFAULT_STORE,
) -> None:
    """Delete data older than its retention period. Workers with a retention period do this automatically.

    With neither option, TURNOUT_STORE_RETENTION and TURNOUT_STORE_PROMPT_RETENTION apply.
    """
    # An environment variable must never extend a deletion that the command line specifies.
    if retention is None and prompt_retention is None:
        retention = os.environ.get("TURNOUT_STORE_RETENTION")
        prompt_retention = os.environ.get("TURNOUT_STORE_PROMPT_RETENTION")
    if not (retention or prompt_retention):
        raise TurnoutError("no retention period given; expected --retention, --prompt-retention or both")
    periods = Retention(
        decisions=parse_retention(retention) if retention else None,
        prompts=parse_retention(prompt_retention) if prompt_retention else None,
    )
    with show_progress("Expiring"):
        maintenance = _open_maintenance(store)
        deleted_count, cleared_count = maintenance.expire_rows(periods)
    print(
        f"Deleted {deleted_count:,} decisions with their outcomes, and the prompts of {cleared_count:,} more."
    )
    if (deleted_count or cleared_count) and maintenance.has_superseded_snapshots():
        typer.echo(
            "note: the old files are retained for an open DuckDB client; close it and run `store compact`",
            err=True,
        )


@app.command("erase")
def run_erase(
    context: typer.Context,
    tenants: Annotated[
        list[str] | None,
        typer.Option(
            "--tenant",
            metavar="TENANT",
            envvar="TURNOUT_TENANT",
            help="Erase this tenant's decisions. Repeatable. TURNOUT_TENANT only narrows --session.",
        ),
    ] = None,
    sessions: Annotated[
        list[str] | None,
        typer.Option(
            "--session",
            metavar="ID",
            help="Erase this session_id in the given --tenant, or else in all tenants. Repeatable.",
        ),
    ] = None,
    orphans: Annotated[
        bool,
        typer.Option(
            "--orphans", help="Erase outcomes that have no decision, even if it has yet to be recorded."
        ),
    ] = False,
    store: StoreOption = DEFAULT_STORE,
) -> None:
    """Delete a tenant's or a session's decisions, prompts and outcomes from disk. This is irreversible."""
    if not sessions and is_from_environment(context, "tenants"):
        tenants = None  # only the command line selects what to erase
    if not (tenants or sessions or orphans):
        raise TurnoutError("nothing selected to erase; expected --tenant, --session or --orphans")
    tenant_count = len(set(tenants or ()))
    if sessions and tenant_count > 1:
        raise TurnoutError(
            f"--session is ambiguous with {tenant_count} tenants; expected at most one --tenant"
        )
    if tenants or sessions:
        with show_progress("Erasing"):
            erased_count = _open_maintenance(store).erase_decisions(tenants, sessions)
        print(f"Erased {erased_count:,} decisions with their outcomes.")
    if orphans:
        with show_progress("Erasing"):
            erased_count = _open_maintenance(store).erase_orphans()
        print(f"Erased the outcomes of {erased_count:,} decisions that are not in the store.")


@app.command("backup")
def run_backup(
    directory: Annotated[Path, typer.Argument(metavar="DIRECTORY", help="A new or empty directory.")],
    store: StoreOption = DEFAULT_STORE,
) -> None:
    """Copy a consistent snapshot of the store while workers write. The copy is itself a store."""
    _copy_with_progress(store, directory)


@app.command("restore")
def run_restore(
    directory: Annotated[Path, typer.Argument(metavar="DIRECTORY", help="The backup directory.")],
    store: StoreOption = DEFAULT_STORE,
) -> None:
    """Copy a backup to --store, which must be new or empty."""
    try:
        _copy_with_progress(directory, store)
    except StoreNotFoundError:  # its message suggests --store, which is the target here
        raise TurnoutError(f"{directory}: expected a directory from `turnout store backup`") from None


def _warn_of_unknown_versions(option_name: str, versions: list[str]) -> None:
    if versions:
        listed_versions = escape_unprintable(", ".join(versions[:_MAX_LISTED_VERSIONS]))
        print(
            f"note: the store has no {option_name} {listed_versions}, so it cannot price those decisions' "
            f"tokens; load again with --{option_name} FILE",
            file=sys.stderr,
        )


def _open_maintenance(directory: Path) -> StoreMaintenance:
    StoreLayout(directory).read_manifest()  # raises for a mistyped path, where Store would create a new store
    return Store(directory).maintenance


def _copy_with_progress(source: Path, target: Path) -> None:
    with show_progress("Copying"):
        byte_count = copy_store(StoreLayout(source), StoreLayout(target))
    print(f"Copied {filesize.decimal(byte_count)} from {source} to {target}.")
