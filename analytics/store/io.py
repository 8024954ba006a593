"""Parquet file I/O. A file is complete and synced to disk before anything refers to it."""

import os
import secrets
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from analytics.store.layout import TEMPORARY_FILE_NAME, StoreLayout
from analytics.store.manifest import Segment, TimeRange
from analytics.store.schema import (
    HAS_TEXT_COLUMN,
    JSON_COLUMNS,
    KEY_COLUMNS,
    PROMPT_COLUMNS,
    RETENTION_TIME_COLUMNS,
    TEXT_COLUMNS,
    TIMESTAMP_TYPE,
    conform_to_schema,
    find_text_rows,
    get_retention_times,
)

_STATISTICS_COLUMNS = ["ts", "tenant", "policy"]  # the columns that queries filter on
_HIGH_CARDINALITY_COLUMNS = {"decision_id", "id", "ts", "position", *KEY_COLUMNS, *PROMPT_COLUMNS}
_ROW_GROUP_ROWS = 64 * 1024
_ROW_GROUP_TEXT_BYTES = 16 * 1024 * 1024  # counts only the prompt and JSON columns
_MAX_GAP_COUNT = 16
_MIN_GAP_DURATION = np.timedelta64(1, "h")


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, then sync it and rename it to `path`.

    The caller must hold a store lock, because each directory has only one temporary file name.
    """
    temporary_path = path.with_name(TEMPORARY_FILE_NAME)
    temporary_path.unlink(missing_ok=True)
    try:
        yield temporary_path
        fsync_path(temporary_path)
        temporary_path.replace(path)
        fsync_path(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def generate_segment_path(layout: StoreLayout, table_name: str) -> Path:
    return layout.get_segments_directory(table_name) / f"{secrets.token_hex(8)}.parquet"


def read_schema(layout: StoreLayout, table_name: str, schema_id: str) -> pa.Schema:
    return pq.read_schema(layout.get_schema_path(table_name, schema_id))


def write_parquet(path: Path, schema: pa.Schema, chunks: Iterable[pa.Table] = ()) -> None:
    with pq.ParquetWriter(
        path,
        schema,
        store_schema=False,
        compression="zstd",
        write_statistics=_STATISTICS_COLUMNS,
        use_dictionary=_list_dictionary_columns(schema),
    ) as writer:
        text_columns = JSON_COLUMNS.union(PROMPT_COLUMNS).intersection(schema.names)
        conformed_chunks = (conform_to_schema(chunk, schema) for chunk in chunks)
        for row_group in _build_row_groups(conformed_chunks, text_columns):
            writer.write_table(row_group)
            del row_group  # free it before the next one is accumulated


def read_row_groups(path: Path, columns: list[str] | None = None) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as parquet_file:
        for index in range(parquet_file.num_row_groups):
            yield parquet_file.read_row_group(index, columns, use_threads=False)


def read_columns(path: Path, *columns: str) -> pa.Table:
    with pq.ParquetFile(path) as parquet_file:
        return parquet_file.read(columns, use_threads=False)


def get_modification_time(path: Path) -> datetime:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC)


def count_rows(paths: Iterable[Path]) -> int:
    return sum(pq.read_metadata(path).num_rows for path in paths)


def seal_segment(path: Path, schema_id: str) -> Segment | None:
    """Sync the new file at `path` and return its manifest entry, or None if it has no rows."""
    fsync_path(path)
    fsync_path(path.parent)
    rows = read_columns(path, *RETENTION_TIME_COLUMNS)
    if not len(rows):
        return None
    return Segment(
        name=path.stem,
        schema_id=schema_id,
        row_count=len(rows),
        byte_count=path.stat().st_size,
        min_time=pc.min(get_retention_times(rows)).as_py(),
        max_time=pc.max(rows["ts"]).as_py(),
        min_prompt_time=_find_min_prompt_time(path),
        gaps=_find_longest_gaps(rows["ts"]),
    )


def _find_min_prompt_time(path: Path) -> datetime | None:
    """Return the earliest retention time of the rows that may contain text."""
    if set(TEXT_COLUMNS).isdisjoint(pq.read_schema(path).names):
        return None
    min_times = [
        pc.min(get_retention_times(rows).filter(find_text_rows(rows))).as_py()
        for rows in read_row_groups(path, [*RETENTION_TIME_COLUMNS, *TEXT_COLUMNS, HAS_TEXT_COLUMN])
    ]
    return min(filter(None, min_times), default=None)


def _find_longest_gaps(timestamps: pa.ChunkedArray) -> tuple[TimeRange, ...]:
    """Return the pairs of consecutive `timestamps` that are furthest apart, in chronological order."""
    sorted_timestamps = np.sort(timestamps.to_numpy())
    durations = np.diff(sorted_timestamps)
    gap_indices = np.flatnonzero(durations > _MIN_GAP_DURATION)
    longest_indices = np.sort(gap_indices[np.argsort(durations[gap_indices])[-_MAX_GAP_COUNT:]])
    starts = pa.array(sorted_timestamps[longest_indices], TIMESTAMP_TYPE).to_pylist()
    ends = pa.array(sorted_timestamps[longest_indices + 1], TIMESTAMP_TYPE).to_pylist()
    return tuple(zip(starts, ends, strict=True))


@cache
def _list_dictionary_columns(schema: pa.Schema) -> list[str]:
    """Return the Parquet paths of the leaf columns that benefit from dictionary encoding."""
    buffer = pa.BufferOutputStream()
    pq.write_table(schema.empty_table(), buffer)
    leaf_columns = pq.ParquetFile(buffer.getvalue()).schema
    return [column.path for column in leaf_columns if column.path not in _HIGH_CARDINALITY_COLUMNS]


def _build_row_groups(chunks: Iterable[pa.Table], text_columns: Set[str]) -> Iterator[pa.Table]:
    """Yield row groups that compress and scan well, and fit in memory however large the prompts are."""
    pending_batches: list[pa.RecordBatch] = []
    row_count = 0
    text_bytes = 0
    for batch in (batch for chunk in chunks for batch in chunk.to_batches(_ROW_GROUP_ROWS)):
        pending_batches.append(batch)
        row_count += len(batch)
        text_bytes += sum(batch[name].nbytes for name in text_columns)
        if row_count >= _ROW_GROUP_ROWS or text_bytes >= _ROW_GROUP_TEXT_BYTES:
            yield pa.Table.from_batches(pending_batches)
            pending_batches = []
            row_count = 0
            text_bytes = 0
    if row_count:
        yield pa.Table.from_batches(pending_batches)
