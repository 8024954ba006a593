"""Detects store files that were deleted or replaced externally, before new data is written on top."""

import os
import weakref
from collections.abc import Iterator
from pathlib import Path

from analytics.store.errors import StoreCorruptedError, StoreError
from analytics.store.layout import StoreLayout
from analytics.store.manifest import Manifest


def iter_data_files(layout: StoreLayout, manifest: Manifest) -> Iterator[Path]:
    """Yield every Parquet file that `manifest` requires."""
    for table_name, table in manifest.tables.items():
        yield layout.get_hot_path(table_name, 0)
        yield from layout.list_hot_paths(table_name, table)
        for schema_id in {table.schema_id, *(segment.schema_id for segment in table.all_segments)}:
            yield layout.get_schema_path(table_name, schema_id)
        yield from layout.list_segment_paths(table_name, table)


def require_data_files(layout: StoreLayout) -> None:
    """Raise `StoreCorruptedError` if a data file is missing.

    No lock is needed: if a concurrent compaction deleted the file, the manifest has changed too.
    """
    while True:
        manifest = layout.read_manifest()
        paths = [*iter_data_files(layout, manifest), *map(layout.get_tombstone_path, manifest.tombstones)]
        missing_path = next((path for path in paths if not path.exists()), None)
        if missing_path is None:
            return
        if layout.read_manifest() == manifest:
            relative_path = missing_path.relative_to(layout.directory)
            raise StoreCorruptedError(layout.directory, f"{relative_path} is missing")


class RollbackDetector:
    """Checks that the store still contains a writer's earlier writes, whose Kafka offsets are committed."""

    def __init__(self, layout: StoreLayout) -> None:
        self._layout = layout
        # Kept open so that a replacement directory cannot reuse the inode.
        self._directory_descriptor = os.open(layout.parquet_directory, os.O_RDONLY)
        weakref.finalize(self, os.close, self._directory_descriptor)
        self._latest_numbers: dict[str, int] = {}

    def check_sequence_number(self, table_name: str, sequence_number: int) -> None:
        """Record the table's latest hot file number. The caller must hold the write lock.

        Raise `StoreError` if `sequence_number` decreased or the directory was replaced.
        """
        original_stat = os.fstat(self._directory_descriptor)
        is_same_directory = os.path.samestat(original_stat, self._layout.parquet_directory.stat())
        if not is_same_directory or sequence_number < self._latest_numbers.get(table_name, 0):
            raise StoreError(
                f"the store at {self._layout.directory} was replaced or lost files while in use; "
                "to recover the missing rows, reset the recorders' consumer group offsets, as after a restore"
            )
        self._latest_numbers[table_name] = sequence_number
