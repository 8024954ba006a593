"""The paths in a store directory, and the two file locks that guard them."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock, Timeout

from analytics.store.errors import StoreBusyError, StoreNotFoundError
from analytics.store.manifest import Manifest, Segment, TableManifest, TombstoneFile, read_manifest

TEMPORARY_FILE_NAME = ".draft"
DEFAULT_LOCK_TIMEOUT_S = 30.0
# An empty file with this prefix and the latest sequence number. Views read the number from a glob.
LATEST_MARKER_PREFIX = "newest-"
_MAINTENANCE_TIMEOUT_FACTOR = 20


class StoreLayout:
    """Each write adds a hot file with the next sequence number. Compaction turns hot files into segments."""

    def __init__(self, directory: Path | str, lock_timeout_s: float = DEFAULT_LOCK_TIMEOUT_S) -> None:
        self.directory = Path(directory).resolve()
        self.catalog_path = self.directory / "turnout.duckdb"
        self.manifest_path = self.directory / "manifest.json"
        self.parquet_directory = self.directory / "parquet"
        self.snapshots_directory = self.directory / "snapshots"
        self.spill_directory = self.directory / "spill"
        self.loads_directory = self.directory / "loads"
        self.tombstones_directory = self.directory / "tombstones"
        self._lock_timeout_s = lock_timeout_s

    def list_data_paths(self) -> list[Path]:
        """Return the store's top-level files and directories, excluding lock files. Some may not exist."""
        return [
            self.catalog_path,
            self.manifest_path,
            self.parquet_directory,
            self.snapshots_directory,
            self.spill_directory,
            self.loads_directory,
            self.tombstones_directory,
        ]

    def read_manifest(self) -> Manifest:
        return read_manifest(self.manifest_path)

    def get_hot_directory(self, table_name: str) -> Path:
        return self.parquet_directory / table_name / "hot"

    def get_hot_path(self, table_name: str, sequence_number: int) -> Path:
        """File 0 has no rows and always exists, because DuckDB rejects a glob that matches nothing."""
        return self.get_hot_directory(table_name) / f"{sequence_number:012}.parquet"

    def get_hot_range(self, table_name: str, watermark: int) -> range:
        """Return the sequence numbers above `watermark` that must exist.

        This is a range because a directory listing can miss a file that is added concurrently.
        """
        latest = max([self._read_latest_hot_number(table_name), *self.list_hot_numbers(table_name)])
        return range(watermark + 1, latest + 1)

    def list_hot_paths(self, table_name: str, table: TableManifest) -> list[Path]:
        """Return the hot files that have not been compacted, oldest first."""
        sequence_numbers = self.get_hot_range(table_name, table.watermark)
        return [self.get_hot_path(table_name, number) for number in sequence_numbers]

    def list_row_paths(self, table_name: str, table: TableManifest) -> list[Path]:
        """Return the segments and hot files that together contain every row of `table`."""
        segment_paths = [self.get_segment_path(table_name, segment) for segment in table.all_segments]
        return [*segment_paths, *self.list_hot_paths(table_name, table)]

    def list_hot_numbers(self, table_name: str) -> list[int]:
        """Return the sequence numbers in the directory listing, in arbitrary order."""
        names = os.listdir(self.get_hot_directory(table_name))  # noqa: PTH208 (runs on every write)
        return [int(name[:12]) for name in names if name[12:] == ".parquet" and name[:12].isdigit()]

    def write_latest_hot_number(self, table_name: str, sequence_number: int) -> None:
        """Record `sequence_number` once its file is durable, because losing the last file leaves no gap."""
        directory = self.get_hot_directory(table_name)
        previous_paths = list(directory.glob("newest*"))
        path = directory / f"{LATEST_MARKER_PREFIX}{sequence_number:012}"
        # No fsync: a stale sequence number only weakens missing-file detection.
        path.touch()
        for previous_path in previous_paths:
            if previous_path != path:
                previous_path.unlink()

    def _read_latest_hot_number(self, table_name: str) -> int:
        directory = self.get_hot_directory(table_name)
        if numbers := [int(path.name[-12:]) for path in directory.glob(LATEST_MARKER_PREFIX + "[0-9]" * 12)]:
            return max(numbers)
        try:
            return int((directory / "newest").read_bytes())  # format 1
        except FileNotFoundError, ValueError:
            return 0

    def get_segments_directory(self, table_name: str) -> Path:
        return self.parquet_directory / table_name / "segments"

    def get_segment_path(self, table_name: str, segment: Segment) -> Path:
        return self.get_segments_directory(table_name) / f"{segment.name}.parquet"

    def get_merged_path(self, segment: Segment) -> Path:
        """Return the file of attempts that were merged from the outcome parts in `segment`."""
        return self.get_segments_directory("outcomes") / f"{segment.name}.merged.parquet"

    def list_segment_paths(self, table_name: str, table: TableManifest) -> list[Path]:
        """Return the file of every segment in `table`, followed by the merged files."""
        paths = [self.get_segment_path(table_name, segment) for segment in table.all_segments]
        return [*paths, *map(self.get_merged_path, table.merged_segments)]

    def get_schema_path(self, table_name: str, schema_id: str) -> Path:
        return self.parquet_directory / table_name / f"schema-{schema_id}.parquet"

    def get_tombstone_path(self, file: TombstoneFile) -> Path:
        return self.tombstones_directory / f"{file.name}.npy"

    def get_snapshot_directory(self, snapshot_number: int) -> Path:
        return self.snapshots_directory / f"{snapshot_number:012}"

    def get_snapshot_catalog_path(self, snapshot_number: int) -> Path:
        return self.get_snapshot_directory(snapshot_number) / self.catalog_path.name

    def get_marker_path(self, snapshot_number: int, table_name: str) -> Path:
        """Return a file that the snapshot's views require. DuckDB's error shows its name once it is gone."""
        return self.get_snapshot_directory(snapshot_number) / f"reconnect-to-read-{table_name}.parquet"

    def lock_for_write(self) -> AbstractContextManager[None]:
        """Acquire the write lock, which is held briefly to add a hot file or replace the manifest."""
        return self._acquire_lock("write.lock", self._lock_timeout_s)

    def lock_for_maintenance(self, *, blocking: bool = True) -> AbstractContextManager[None]:
        """Acquire the lock for creating or deleting segments. Acquire it before the write lock."""
        timeout_s = _MAINTENANCE_TIMEOUT_FACTOR * self._lock_timeout_s if blocking else 0
        return self._acquire_lock("upkeep.lock", timeout_s)

    def lock_for_load(self) -> AbstractContextManager[None]:
        """Acquire the lock for adding a file to `loads_directory`. Acquire it before the other locks."""
        return self._acquire_lock("loads.lock", _MAINTENANCE_TIMEOUT_FACTOR * self._lock_timeout_s)

    def lock_for_backup(self) -> AbstractContextManager[None]:
        """Prevent the deletion of files. A read-only store, such as a mounted backup, needs no lock."""
        return self.lock_for_maintenance() if os.access(self.directory, os.W_OK) else nullcontext()

    @contextmanager
    def _acquire_lock(self, file_name: str, timeout_s: float) -> Iterator[None]:
        if not self.directory.is_dir():  # FileLock would recreate the directory of a moved store
            raise StoreNotFoundError(self.directory)
        lock = FileLock(self.directory / file_name)  # a new instance per call also excludes other threads
        try:
            lock.acquire(timeout_s, poll_interval=0.01)
        except Timeout:
            raise StoreBusyError(
                f"timed out after {timeout_s:g} s waiting for {lock.lock_file}, which another process holds"
            ) from None
        try:
            yield
        finally:
            lock.release()
