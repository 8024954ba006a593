"""`turnout sql`: runs a query and streams its result, so memory does not depend on the result's size."""

import csv
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime
from enum import StrEnum
from itertools import chain, count
from typing import Annotated, Any

import msgspec
import typer
lazy import duckdb
lazy from rich.console import Console

from analytics.cli.options import DEFAULT_STORE, StoreOption
from router.errors import TurnoutError
lazy from analytics.output import escape_formula, escape_unprintable, print_table
lazy from analytics.store.engine import Connection
lazy from analytics.store.errors import StoreError
lazy from analytics.store.reader import connect, require_decisions

_PAGE_ROWS = 2048
_MIN_COLUMN_WIDTH = 10

type Page = list[tuple[Any, ...]]

_encode_json = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode


class OutputFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


def run_sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="DuckDB SQL; - reads standard input.")],
    store: StoreOption = DEFAULT_STORE,
    output_format: Annotated[
        OutputFormat, typer.Option("--format", envvar="TURNOUT_FORMAT", help="The output format.")
    ] = OutputFormat.TABLE,
) -> None:
    """Query the store's views: decisions, outcomes, routed and policies. SHOW TABLES lists them all."""
    printers = {
        OutputFormat.TABLE: _print_tables,
        OutputFormat.JSON: _print_json,
        OutputFormat.CSV: _print_csv,
    }
    with connect(store) as db:
        try:
            require_decisions(db)
        except StoreError as error:
            print(f"note: {error}", file=sys.stderr)
        try:
            statements = db.extract_statements(sys.stdin.read() if query == "-" else query)
            if not statements:
                raise TurnoutError(
                    'the query is empty; expected SQL such as "SELECT count(*) FROM decisions"'
                )
            for statement in statements:
                _execute_statement(db, statement)
            printers[output_format](db)
        except duckdb.Error as error:
            raise TurnoutError("\n".join(map(escape_unprintable, str(error).splitlines()))) from None


def _execute_statement(db: Connection, statement: duckdb.Statement) -> None:
    """Run `statement` on another thread, because DuckDB may not check for Ctrl-C until a query ends."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(db.execute, statement)
        try:
            future.result()
        finally:
            while not wait([future], timeout=0.05).done:
                db.interrupt()


def _print_json(result: Connection) -> None:
    """Print a JSON array with one object per line."""
    column_names = _deduplicate_names(_get_column_names(result))
    json_columns = [
        name for name, column in zip(column_names, result.description, strict=True) if column[1] == "JSON"
    ]
    pages = _fetch_pages(result)
    output = sys.stdout.buffer
    output.write(b"[")
    separator = b""
    for row in chain.from_iterable(pages):
        values = dict(zip(column_names, row, strict=True))
        values.update((name, msgspec.Raw(values[name])) for name in json_columns if values[name] is not None)
        output.write(separator + _encode_json(values))
        separator = b",\n"
    output.write(b"]\n")


def _print_csv(result: Connection) -> None:
    is_terminal = sys.stdout.isatty()

    def escape_text(text: str) -> str:
        return escape_unprintable(escape_formula(text)) if is_terminal else escape_formula(text)

    pages = _fetch_pages(result)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(escape_text, _get_column_names(result)))
    for page in pages:
        writer.writerows([_format_cell(value, escape_text) for value in row] for row in page)


def _print_tables(result: Connection) -> None:
    """Print one table per page, or one per row if the terminal is too narrow for the columns."""
    column_names = _get_column_names(result)
    console = Console()
    row_numbers = count(1)
    for page in _fetch_pages(result):
        rows = [[_format_cell(value, str) for value in row] for row in page]
        if rows and console.is_terminal and len(column_names) * _MIN_COLUMN_WIDTH > console.width:
            for row in rows:
                print_table([f"row {next(row_numbers)}", ""], zip(column_names, row, strict=True))
        else:
            print_table(column_names, rows)


def _get_column_names(result: Connection) -> list[str]:
    return [column[0] for column in result.description]


def _fetch_pages(result: Connection) -> Iterator[Page]:
    """Fetch the first page eagerly, so that a query that fails early prints nothing."""
    return chain([result.fetchmany(_PAGE_ROWS)], iter(lambda: result.fetchmany(_PAGE_ROWS), []))


def _format_cell(value: object, escape_text: Callable[[str], str]) -> object:
    if isinstance(value, str):
        return escape_text(value)
    if isinstance(value, bool | list | tuple | dict):
        return escape_text(_encode_json(value).decode())
    return value.isoformat() if isinstance(value, datetime) else value


def _deduplicate_names(names: Iterable[str]) -> list[str]:
    """Append `_1`, `_2`, ... to repeated `names`."""
    unique_names: list[str] = []
    for name in names:
        candidates = chain([name], (f"{name}_{suffix}" for suffix in count(1)))
        unique_names.append(next(candidate for candidate in candidates if candidate not in unique_names))
    return unique_names
