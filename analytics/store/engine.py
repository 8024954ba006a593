"""DuckDB connections with a memory limit, and SQL quoting."""

import glob
from collections.abc import Iterable
from pathlib import Path

import duckdb

Connection = duckdb.DuckDBPyConnection


def open_engine(spill_directory: Path, memory_limit: str, thread_count: int | None = None) -> Connection:
    """Open an in-memory database in UTC that spills to `spill_directory` above `memory_limit`."""
    db = duckdb.connect(config={"memory_limit": memory_limit, "temp_directory": str(spill_directory)})
    db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    if thread_count:
        db.execute(f"SET threads = {thread_count}")
    return db


def quote_literal(value: object) -> str:
    """Return `str(value)` as an SQL string literal."""
    return "'" + str(value).replace("'", "''") + "'"


def build_parquet_scan(paths: Iterable[Path], *, include_filename: bool = False) -> str:
    """Return a `read_parquet` call for exactly `paths`, with glob characters escaped."""
    literals = ", ".join(quote_literal(glob.escape(str(path))) for path in paths)
    return f"read_parquet([{literals}], filename = {include_filename}, hive_partitioning = false)"
