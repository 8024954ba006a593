"""`turnout dead-letters`."""

import json
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from router.cli import JsonOption
from router.errors import TurnoutError
from streams.cli.flags import add_setting_flags
from streams.settings import Settings
lazy from analytics.output import escape_unprintable, print_table
lazy from streams.dlq.cursor import DeadLetterId, dismiss_dead_letters
lazy from streams.dlq.reader import fetch_original_value, list_newest_rows
lazy from streams.dlq.resend import ResendProgress, resend_all_pending, resend_by_id
lazy from streams.kafka import clients


class _DefaultToListGroup(TyperGroup):
    """Runs `list` when the arguments name no subcommand."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names):
            args = ["list", *args]
        return super().parse_args(ctx, args)


app = typer.Typer(cls=_DefaultToListGroup, help="List the records that workers rejected, and resend them.")
_GROUP_SETTINGS = ("broker", "topic_prefix", "group_prefix")
_add_group_flags = add_setting_flags(*_GROUP_SETTINGS)

IdsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="ID", help="From `list`; every pending dead letter if omitted.")
]


@app.command("list")
@_add_group_flags
def run_list(
    settings: Settings,
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many, keeping the newest.")] = 100,
    as_json: JsonOption = False,
) -> None:
    """List the pending dead letters: those neither resent nor dismissed."""
    rows, pending_count = clients.run(list_newest_rows(settings, limit))
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    else:
        print("No pending dead letters.")
    if pending_count > limit:
        typer.echo(f"Showing the newest {len(rows):,} of {pending_count:,}; see --limit.", err=True)


@app.command("show")
@_add_group_flags
def run_show(
    settings: Settings, dead_letter_id: Annotated[str, typer.Argument(metavar="ID", help="From `list`.")]
) -> None:
    """Print a dead letter's original value: byte for byte, or escaped on a terminal."""
    value = clients.run(fetch_original_value(settings, DeadLetterId.from_string(dead_letter_id)))
    if sys.stdout.isatty():
        print(escape_unprintable(value.decode(errors="backslashreplace")))
    else:
        sys.stdout.buffer.write(value)


@app.command("resend")
@add_setting_flags(*_GROUP_SETTINGS, "max_event_bytes")
def run_resend(
    settings: Settings,
    ids: IdsArgument = None,
    fixed: Annotated[
        typer.FileBinaryRead | None,
        typer.Option(metavar="FILE", help="Replace one dead letter's value with this; - is standard input."),
    ] = None,
) -> None:
    """Resend dead letters to their topics, once each. Those rejected again become new dead letters."""
    dead_letter_ids = _parse_unique_ids(ids)
    if fixed and len(dead_letter_ids) != 1:
        raise TurnoutError(f"--fixed requires exactly one ID, got {len(dead_letter_ids)}")
    fixed_value = fixed.read() if fixed else None
    progress = ResendProgress(on_failure=_print_resend_failure)
    try:
        if dead_letter_ids:
            clients.run(resend_by_id(settings, progress, dead_letter_ids, fixed_value))
        else:
            clients.run(resend_all_pending(settings, progress))
    finally:
        print(f"Resent {progress.sent_count:,}.")
    if progress.failed_count:
        raise TurnoutError(
            f"{progress.failed_count:,} could not be sent, and will stay pending until resent or dismissed"
        )


@app.command("dismiss")
@_add_group_flags
def run_dismiss(settings: Settings, ids: IdsArgument = None) -> None:
    """Resolve dead letters without resending them. They stay on the topic for its retention period."""
    dismissed_count = clients.run(dismiss_dead_letters(settings, _parse_unique_ids(ids)))
    print(f"Dismissed {dismissed_count:,}.")


def _parse_unique_ids(ids: list[str] | None) -> list[DeadLetterId]:
    return list(dict.fromkeys(map(DeadLetterId.from_string, ids or ())))


def _print_resend_failure(message: str) -> None:
    typer.echo(f"not sent: {escape_unprintable(message)}", err=True)
