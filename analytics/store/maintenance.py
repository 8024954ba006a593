"""Maintenance operations and their locking: compaction, expiry and erasure.

Each operation writes new files first, and then publishes them atomically.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import astuple
from datetime import UTC, datetime, timedelta

import pyarrow as pa

from analytics.store.catalog import publish_snapshot, republish_stale_catalog
from analytics.store.compaction import compact_hot_files
from analytics.store.errors import StoreBusyError, translate_write_errors
from analytics.store.garbage_collection import DEFAULT_GRACE_S, DEFAULT_READER_GRACE_S, collect_garbage
from analytics.store.integrity import require_data_files
from analytics.store.layout import TEMPORARY_FILE_NAME, StoreLayout
from analytics.store.manifest import Manifest, TableManifest
from analytics.store.merging import OutcomeMerger, is_merge_due, open_maintenance_engine
from analytics.store.retention import Retention, RowDeleter

# Compaction starts when the hot files of any table reach either limit.
DEFAULT_HOT_FILE_LIMIT = 32
_HOT_BYTE_LIMIT = 32 * 1024 * 1024
_MAX_EXPIRY_INTERVAL = timedelta(hours=1)


class StoreMaintenance:
    def __init__(self, layout: StoreLayout, retention: Retention, hot_file_limit: int) -> None:
        self._layout = layout
        self._retention = retention
        self._hot_file_limit = hot_file_limit
        self._next_expiry_time = 0.0  # on the monotonic clock

    def run_due_tasks(self, grace_s: float = DEFAULT_GRACE_S) -> bool:
        """Expire and compact if due, then collect garbage.

        Return False, without doing anything, if another process holds the maintenance lock.
        """
        with ExitStack() as stack:
            try:
                stack.enter_context(self._lock_store(grace_s, blocking=False))
            except StoreBusyError:
                return False
            self._expire_if_due()
            with self._edit_manifest() as manifest:
                if any(self._is_compaction_due(name, table) for name, table in manifest.tables.items()):
                    self._compact_tables(manifest)
                if is_merge_due(self._layout, manifest):
                    self._merge_outcomes(manifest)
        return True

    def compact_store(self) -> None:
        """Compact every hot file, merge every outcome part, and delete files that no open reader needs."""
        with self._lock_store(grace_s=0), self._edit_manifest() as manifest:
            self._merge_outcomes(manifest)

    def expire_rows(self, retention: Retention) -> tuple[int, int]:
        """Return the number of decisions deleted, and the number of others whose prompts were cleared."""
        with self._lock_store(grace_s=0):
            return self._apply_retention(retention)

    def erase_decisions(self, tenants: list[str] | None = None, sessions: list[str] | None = None) -> int:
        """Delete the matching decisions with their outcomes, and return the decision count.

        On return no file contains them, and open readers must reconnect.
        """
        values_by_column = {"tenant": tenants, "session_id": sessions}
        filters = {column: values for column, values in values_by_column.items() if values}
        if not filters:
            raise ValueError(f"expected at least one tenant or session, got {tenants=} and {sessions=}")
        with self._lock_store(grace_s=0, reader_grace_s=0):
            with self._open_deleter() as deleter:
                erased_count = deleter.erase_decisions(filters)
            with self._open_deleter() as deleter:
                deleter.delete_late_outcomes()
        return erased_count

    def erase_orphans(self) -> int:
        """Delete the outcomes that have no decision, and return the number of distinct decision ids.

        On return no file contains them, and open readers must reconnect.
        """
        with self._lock_store(grace_s=0, reader_grace_s=0), self._open_deleter() as deleter:
            return deleter.delete_orphan_outcomes()

    def has_superseded_snapshots(self) -> bool:
        """Return whether replaced files, and therefore deleted rows, are still on disk for a reader."""
        return len(list(self._layout.snapshots_directory.iterdir())) > 1

    def _expire_if_due(self) -> None:
        periods = [period for period in astuple(self._retention) if period is not None]
        if periods and time.monotonic() >= self._next_expiry_time:
            self._apply_retention(self._retention)
            interval = min(_MAX_EXPIRY_INTERVAL, min(periods) / 10)
            self._next_expiry_time = time.monotonic() + interval.total_seconds()

    def _apply_retention(self, retention: Retention) -> tuple[int, int]:
        now = datetime.now(UTC)
        deleted_count = 0
        cleared_count = 0
        with self._open_deleter() as deleter:
            if retention.decisions is not None:
                deleted_count = deleter.expire_decisions(now - retention.decisions)
            if retention.prompts is not None:
                cleared_count = deleter.expire_prompts(now - retention.prompts)
        return deleted_count, cleared_count

    def _is_compaction_due(self, table_name: str, table: TableManifest) -> bool:
        hot_paths = self._layout.list_hot_paths(table_name, table)
        if len(hot_paths) >= self._hot_file_limit:
            return True
        return sum(path.stat().st_size for path in hot_paths) >= _HOT_BYTE_LIMIT

    def _compact_tables(self, manifest: Manifest) -> None:
        for table_name, table in manifest.tables.items():
            compact_hot_files(self._layout, table_name, table)

    def _merge_outcomes(self, manifest: Manifest) -> None:
        self._compact_tables(manifest)
        with open_maintenance_engine(self._layout) as db:
            OutcomeMerger(db, self._layout, manifest).merge_parts()

    @contextmanager
    def _open_deleter(self) -> Iterator[RowDeleter]:
        with self._edit_manifest() as manifest, open_maintenance_engine(self._layout) as db:
            self._merge_outcomes(manifest)
            yield RowDeleter(db, self._layout, manifest)

    @contextmanager
    def _edit_manifest(self) -> Iterator[Manifest]:
        """Yield the manifest, and publish it if the block changed it and did not raise."""
        manifest = self._layout.read_manifest()
        original_manifest = deepcopy(manifest)
        yield manifest
        if manifest != original_manifest:
            with self._layout.lock_for_write():
                # A reader may have republished the catalog since the manifest was read.
                manifest.snapshot_number = self._layout.read_manifest().snapshot_number
                publish_snapshot(self._layout, manifest)

    @contextmanager
    def _lock_store(
        self, grace_s: float, reader_grace_s: float = DEFAULT_READER_GRACE_S, *, blocking: bool = True
    ) -> Iterator[None]:
        """Hold the maintenance lock. Collect garbage on exit even after an error, to free a full disk."""
        layout = self._layout
        layout.read_manifest()  # raises for a missing store or a newer format before a lock file is created
        with translate_write_errors(layout.directory), layout.lock_for_maintenance(blocking=blocking):
            require_data_files(layout)
            try:
                yield
            finally:
                self._recover_from_crash()
                collect_garbage(layout, grace_s, reader_grace_s)
                pa.default_memory_pool().release_unused()  # Arrow would retain much of a rewrite's memory

    def _recover_from_crash(self) -> None:
        """Clean up after any process that died while writing a hot file or publishing a snapshot."""
        with self._layout.lock_for_write():
            for temporary_path in self._layout.parquet_directory.glob(f"*/hot/{TEMPORARY_FILE_NAME}"):
                temporary_path.unlink()
            republish_stale_catalog(self._layout)
