"""Compaction: rewrites hot files into segments."""

from collections import deque
from collections.abc import Iterable
from itertools import chain

import pyarrow as pa

from analytics.store.io import (
    count_rows,
    generate_segment_path,
    get_modification_time,
    read_row_groups,
    read_schema,
    seal_segment,
    write_parquet,
)
from analytics.store.layout import StoreLayout
from analytics.store.manifest import Segment, TableManifest

# A segment that reaches either size is not compacted again. None grows much beyond twice this size.
FULL_SEGMENT_ROWS = 500_000
_FULL_SEGMENT_BYTES = 128 * 1024 * 1024


def compact_hot_files(layout: StoreLayout, table_name: str, table: TableManifest) -> None:
    """Rewrite every hot file into segments, together with trailing small segments, and update `table`."""
    pending_numbers = deque(layout.get_hot_range(table_name, table.watermark))
    while pending_numbers:
        hot_paths = []
        row_count = 0
        byte_count = 0
        while pending_numbers and row_count < FULL_SEGMENT_ROWS and byte_count < _FULL_SEGMENT_BYTES:
            table.watermark = pending_numbers.popleft()
            hot_path = layout.get_hot_path(table_name, table.watermark)
            hot_paths.append(hot_path)
            row_count += count_rows([hot_path])
            byte_count += hot_path.stat().st_size
        table.watermark_time = get_modification_time(hot_paths[-1])
        small_segments = pop_small_segments(table.segments, row_count, byte_count)
        segment_paths = [layout.get_segment_path(table_name, segment) for segment in small_segments]
        chunks = chain.from_iterable(map(read_row_groups, [*segment_paths, *hot_paths]))
        table.segments += write_segment(layout, table_name, table, chunks)


def write_segment(
    layout: StoreLayout, table_name: str, table: TableManifest, chunks: Iterable[pa.Table]
) -> list[Segment]:
    """Write `chunks` to a new file. Return a list of its one segment, or an empty list if it has no rows."""
    path = generate_segment_path(layout, table_name)
    write_parquet(path, read_schema(layout, table_name, table.schema_id), chunks)
    segment = seal_segment(path, table.schema_id)
    return [segment] if segment else []


def pop_small_segments(segments: list[Segment], row_count: int, byte_count: int) -> list[Segment]:
    """Remove and return the trailing `segments` that are small enough to combine with `row_count` new rows.

    A row is only rewritten into a segment at least 1.5 times as large, which bounds write amplification.
    """
    small_segments: list[Segment] = []
    while segments and _is_small_segment(segments[-1], row_count, byte_count):
        segment = segments.pop()
        small_segments.insert(0, segment)
        row_count += segment.row_count
        byte_count += segment.byte_count
    return small_segments


def _is_small_segment(segment: Segment, new_row_count: int, new_byte_count: int) -> bool:
    return (
        segment.row_count < min(2 * new_row_count, FULL_SEGMENT_ROWS)
        and max(segment.byte_count, new_byte_count) < _FULL_SEGMENT_BYTES
    )
