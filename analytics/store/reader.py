"""The store's read API: SQL connections, stored policies and disk usage."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import duckdb
from pyarrow import ArrowInvalid

from analytics.scope import Scope
from analytics.store.engine import Connection, open_engine, quote_literal
from analytics.store.errors import (
    StoreBusyError,
    StoreError,
    StoreUnwritableError,
    translate_read_errors,
    translate_write_errors,
)
from analytics.store.integrity import require_data_files
from analytics.store.io import count_rows, get_modification_time
from analytics.store.layout import StoreLayout
from analytics.store.manifest import TableManifest
lazy from analytics.store.backup import copy_store
lazy from analytics.store.catalog import is_store_prepared, prepare_store
lazy from analytics.store.migration import is_migration_due
lazy from analytics.store.views import build_view_statements
lazy from router.policy.loading import parse_policy
lazy from router.policy.schema import Policy
lazy from router.pricing.table import PriceTable, parse_price_table

_DEFAULT_MEMORY_LIMIT = "1300MB"
_LOCK_TIMEOUT_S = 5


@dataclass(frozen=True)
class TableUsage:
    """The field names are the keys of `turnout store info --json`."""

    rows: int  # for outcomes, the number of parts before merging
    files: int
    bytes: int
    last_write: datetime | None  # of new rows; compaction, retention and copying do not change it


@contextmanager
def connect(folder: Path | str) -> Iterator[Connection]:
    """Yield a DuckDB connection with the views of the store directory `folder`.

    The connection uses UTC, can create its own tables, and spills to disk above TURNOUT_QUERY_MEMORY.
    """
    layout = StoreLayout(folder, _LOCK_TIMEOUT_S)
    if not is_store_prepared(layout, layout.read_manifest()):
        with suppress(StoreBusyError, StoreUnwritableError), translate_write_errors(layout.directory):
            prepare_store(layout)
    require_data_files(layout)
    with (
        tempfile.TemporaryDirectory(prefix="turnout-") as temporary_directory,
        _open_query_engine(Path(temporary_directory) / "spill") as db,
    ):
        try:
            _attach_views(db, layout, Path(temporary_directory) / "store")
            yield db
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise StoreError(f"cannot read the store at {layout.directory}: {error}") from None


def require_decisions(db: Connection, scope: Scope | None = None) -> None:
    """Raise `StoreError` if no decision is in `scope`."""
    scope = scope or Scope()
    if db.execute(f"SELECT 1 FROM decisions WHERE {scope.where} LIMIT 1", scope.parameters).fetchall():
        return
    [(min_time, max_time)] = db.execute("SELECT min(ts), max(ts) FROM decisions").fetchall()
    if min_time is None:
        raise StoreError(
            "the store has no decisions yet; record some with `turnout worker` or `turnout load decisions`, "
            "or try `turnout demo`"
        )
    raise StoreError(
        f"the store has no decisions {scope}; its decisions run from "
        f"{min_time:%Y-%m-%d %H:%M:%S} to {max_time:%Y-%m-%d %H:%M:%S} UTC"
    )


def load_stored_policies(db: Connection, versions: list[str]) -> dict[str, Policy]:
    """Return those of `versions` that are stored, with one scan."""
    query = """SELECT policy, encode(definition::VARCHAR) FROM policies
               WHERE policy IN (SELECT unnest($1::VARCHAR[]))"""
    rows = iter(db.execute(query, [versions]).fetchone, None)
    return {version: parse_policy(definition) for version, definition in rows}


def load_stored_prices(db: Connection, version: str) -> PriceTable | None:
    rows = db.execute("SELECT definition FROM prices WHERE prices = $1", [version]).fetchall()
    return parse_price_table(rows[0][0].encode()) if rows else None


def find_unknown_policies(db: Connection, versions: set[str]) -> list[str]:
    """Return the `versions` that are not in the `policies` view, sorted."""
    return sorted(versions - {version for (version,) in db.execute("SELECT policy FROM policies").fetchall()})


def find_unknown_prices(db: Connection, versions: set[str]) -> list[str]:
    """Return the `versions` that are not in the `prices` view, sorted."""
    return sorted(versions - {version for (version,) in db.execute("SELECT prices FROM prices").fetchall()})


def get_usage(directory: Path | str) -> dict[str, TableUsage]:
    """Return usage by table name, without a query or a lock. Superseded files are not counted."""
    layout = StoreLayout(directory)
    with suppress(FileNotFoundError, ArrowInvalid):  # retry once: a concurrent compaction may delete a file
        return _measure_tables(layout)
    with translate_read_errors(layout.directory):
        return _measure_tables(layout)


def _measure_tables(layout: StoreLayout) -> dict[str, TableUsage]:
    return {
        name: _measure_table(layout, name, table) for name, table in layout.read_manifest().tables.items()
    }


def _measure_table(layout: StoreLayout, table_name: str, table: TableManifest) -> TableUsage:
    hot_paths = layout.list_hot_paths(table_name, table)
    paths = hot_paths + layout.list_segment_paths(table_name, table)
    return TableUsage(
        rows=count_rows(hot_paths) + sum(segment.row_count for segment in table.all_segments),
        files=len(paths),
        bytes=sum(path.stat().st_size for path in paths),
        last_write=get_modification_time(hot_paths[-1]) if hot_paths else table.watermark_time,
    )


def _attach_views(db: Connection, layout: StoreLayout, copy_directory: Path) -> None:
    if is_migration_due(layout, layout.read_manifest()):  # and it failed, as in a read-only backup
        copy_store(layout, StoreLayout(copy_directory), link_segments=True)
        layout = StoreLayout(copy_directory)
    manifest = layout.read_manifest()
    if is_store_prepared(layout, manifest):
        with suppress(duckdb.Error):
            # Use the snapshot's path: DuckDB would reuse a stale catalog that this process still has open.
            catalog_path = layout.get_snapshot_catalog_path(manifest.snapshot_number)
            db.execute(f"ATTACH {quote_literal(catalog_path)} AS turnout (READ_ONLY)")
            db.execute("SET search_path = 'memory.main,turnout.main'")
            return
    # Fall back to in-memory views: the store is a read-only copy, such as a mounted backup,
    # or another client has opened the catalog in read-write mode.
    for statement in build_view_statements(layout, manifest):
        db.execute(statement)


def _open_query_engine(spill_directory: Path) -> Connection:
    memory_limit = os.environ.get("TURNOUT_QUERY_MEMORY") or _DEFAULT_MEMORY_LIMIT
    try:
        return open_engine(spill_directory, memory_limit)
    except duckdb.Error:
        raise StoreError(f"TURNOUT_QUERY_MEMORY: expected a size such as 4GB, got {memory_limit!r}") from None
