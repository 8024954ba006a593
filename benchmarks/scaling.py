"""Measures how a `turnout` command scales on large simulated stores."""

import atexit
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from benchmarks.harness import BenchmarkContext, Result
from benchmarks.processes import TURNOUT_EXECUTABLE, get_durations, get_memory_peaks, measure_process

DEFAULT_ROW_COUNT = 10_000_000
_SCAN_SCRIPT = """
import sys
from analytics.store.reader import connect
aggregates = ", ".join(f"max({column})" for column in sys.argv[2].split())
with connect(sys.argv[1]) as connection:
    connection.execute(f"SELECT {aggregates} FROM routed").fetchall()
"""


@cache
def get_simulated_store(requests_path: Path, row_count: int) -> str:
    """Return the directory of a store, cached because generating it takes longer than the benchmarks."""
    directory = tempfile.mkdtemp(prefix="turnout-")
    atexit.register(shutil.rmtree, directory)
    measure_process(sys.executable, "-m", "benchmarks.stores", str(requests_path), directory, str(row_count))
    return directory


def write_simulated_policy(context: BenchmarkContext) -> str:
    """Write the policy that logged the simulated stores' decisions, and return its path."""
    path = context.temp_directory / "simulated.toml"
    path.write_text('extends = "default"\nexploration = 0.2\n')
    return str(path)


def compare_with_scan(
    context: BenchmarkContext, columns: str, command: str, *options: str
) -> Iterator[Result]:
    """Compare `turnout COMMAND` with a scan of `columns` (space-separated), and with a tenth of the rows."""
    row_count = context.scale_count(DEFAULT_ROW_COUNT)
    small_store = get_simulated_store(context.requests_path, row_count // 10)
    large_store = get_simulated_store(context.requests_path, row_count)
    large, small, scan = context.measure_interleaved(
        partial(measure_process, TURNOUT_EXECUTABLE, command, "--store", large_store, *options),
        partial(measure_process, TURNOUT_EXECUTABLE, command, "--store", small_store, *options),
        partial(measure_process, sys.executable, "-c", _SCAN_SCRIPT, large_store, columns),
        round_count=min(context.round_count, 3),
    )
    name = f"`turnout {command}`, {row_count:,} simulated decisions"
    yield Result(name, get_durations(large), "one plain scan of `routed`", get_durations(scan), limit=3)
    yield Result(name, get_durations(large), "a tenth of the decisions", get_durations(small), limit=10)
    yield Result("Its peak memory", get_memory_peaks(large), limit=2000, unit="MB")
