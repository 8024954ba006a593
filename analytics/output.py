"""Human-readable output: escaping of untrusted text, number formats, tables and progress bars."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from functools import partial

lazy from rich import box
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
lazy from rich.table import Table
lazy from rich.text import Text

# The `format_*` functions return this for None, so that a missing value is not mistaken for zero.
MISSING = "–"

# Control characters, line separators and bidirectional overrides.
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_NUMERIC_CELL_PATTERN = re.compile(r"[-+−<>~]?\$?[-+]?\d[\d,.]*(e[-+]?\d+)?[%×]?|[-–]?")
_FORMULA_PREFIX_PATTERN = re.compile(r"[\t\r]|\s*[-=+@＝＋－＠]")
# Console width for redirected output, large enough to disable line wrapping.
_REDIRECTED_WIDTH = 100_000


def escape_unprintable(value: object) -> str:
    """Return `str(value)` with control characters escaped, so that a terminal does not interpret them."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if _FORMULA_PREFIX_PATTERN.match(text) else text


def format_count(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.0f}"


def format_percent(fraction: float | None) -> str:
    if fraction is None:
        return MISSING
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:z.1%}"


def format_percentage_points(difference: float | None) -> str:
    """Format a `difference` of two fractions: 0.012 is "+1.2 pt"."""
    return MISSING if difference is None else f"{100 * difference:+z.1f} pt"


def format_dollars(amount: float | None) -> str:
    """Format `amount` with two decimals, or with three significant digits if it is below $1."""
    if amount is None:
        return MISSING
    magnitude = abs(amount) if abs(amount) >= 1e-9 else 0
    decimal_count = 2 - math.floor(math.log10(magnitude)) if 0 < magnitude < 1 else 2
    sign = "-" if magnitude and amount < 0 else ""
    return f"{sign}${magnitude:,.{decimal_count}f}"


def format_decimal(value: float | None, margin: float | None = None) -> str:
    """Format `value` with three decimals, followed by "±`margin`" unless `margin` is None."""
    if value is None:
        return MISSING
    return f"{value:z.3f}" if margin is None else f"{value:z.3f} ±{margin:.3f}"


def format_timestamp(timestamp: datetime) -> str:
    return f"{timestamp:%Y-%m-%d %H:%M:%S}"


def add_sign(formatted_number: str) -> str:
    """Prefix "+" unless `formatted_number` is negative, an upper bound or `MISSING`."""
    return formatted_number if formatted_number.startswith(("-", "<", MISSING)) else f"+{formatted_number}"


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Print a table to stdout. Numeric columns are right-aligned, and None is an empty cell."""
    formatted_rows = [[_format_cell(value) for value in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        is_numeric = all(_NUMERIC_CELL_PATTERN.fullmatch(row[index]) for row in formatted_rows)
        table.add_column(
            Text(escape_unprintable(header)), justify="right" if is_numeric else "left", overflow="fold"
        )
    for row in formatted_rows:
        table.add_row(*map(Text, row))
    console = Console()
    if not console.is_terminal:
        console.width = _REDIRECTED_WIDTH
    if title:
        console.print(Text(escape_unprintable(title), style="bold"))
    console.print(table)


@contextmanager
def show_progress(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show a transient progress bar if stderr is a terminal, and yield `advance(amount)`.

    If `total` is None, the bar is indeterminate and shows the cumulative amount.
    """
    console = Console(stderr=True)
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(text_format_no_percentage="{task.completed:,.0f}"),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    with progress:
        yield partial(progress.advance, progress.add_task(description, total=total))


def _format_cell(value: object) -> str:
    if isinstance(value, float | Decimal):
        return f"{value:.10g}"
    return "" if value is None else escape_unprintable(value)
