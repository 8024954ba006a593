"""Deduplication on write: drops the rows of a batch whose keys are already stored."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from analytics.store.io import read_columns
from analytics.store.manifest import Segment, TimeRange
from analytics.store.schema import KEY_COLUMNS

_ALWAYS_SEARCHED_ROWS = 500_000
_MAX_CACHED_KEYS = 8_000_000  # 8 bytes each
_PREFIX_COLUMN = KEY_COLUMNS[0]

type KeyPrefixes = NDArray[np.int64]  # the high 64 bits of each key


class FileSlice(NamedTuple):
    """The rows of the file at `path`: all of them, or those whose `ts` is in `time_range`."""

    path: Path
    time_range: TimeRange | None = None

    def read_columns(self, *columns: str) -> pa.Table:
        if self.time_range is None:
            return read_columns(self.path, *columns)
        start, end = self.time_range
        in_range = (pc.field("ts") >= start) & (pc.field("ts") <= end)
        return read_columns(self.path, *columns, "ts").filter(in_range)


class KeyIndex:
    """An LRU cache of sorted key prefixes by file slice. A prefix match is confirmed against the file."""

    def __init__(self) -> None:
        self._cache: OrderedDict[FileSlice, KeyPrefixes] = OrderedDict()
        self._cached_key_count = 0

    def drop_duplicates(self, rows: pa.Table, file_slices: Sequence[FileSlice]) -> pa.Table:
        """Return the first of `rows` for each key that is in none of `file_slices`."""
        prefixes = np.sort(rows[_PREFIX_COLUMN].to_numpy())
        seen_keys: set[tuple[int, int]] = set()
        for file_slice in file_slices:
            matching_prefixes = prefixes[_test_membership(prefixes, self._load_prefixes(file_slice))]
            if len(matching_prefixes):
                stored_keys = file_slice.read_columns(*KEY_COLUMNS)
                is_match = _test_membership(stored_keys[_PREFIX_COLUMN].to_numpy(), matching_prefixes)
                seen_keys.update(_iter_keys(stored_keys.filter(is_match)))
        self._evict_unused_files(file_slices)
        if not seen_keys and np.diff(prefixes).all():
            return rows
        is_new = np.zeros(len(rows), np.bool_)
        for index, key in enumerate(_iter_keys(rows)):
            if key not in seen_keys:
                seen_keys.add(key)
                is_new[index] = True
        return rows.filter(is_new)

    def _load_prefixes(self, file_slice: FileSlice) -> KeyPrefixes:
        if file_slice not in self._cache:
            while self._cached_key_count > _MAX_CACHED_KEYS:
                self._evict_slice(next(iter(self._cache)))
            prefixes = np.sort(file_slice.read_columns(_PREFIX_COLUMN)[_PREFIX_COLUMN].to_numpy())
            self._cache[file_slice] = prefixes
            self._cached_key_count += len(prefixes)
        self._cache.move_to_end(file_slice)
        return self._cache[file_slice]

    def _evict_unused_files(self, searched_slices: Sequence[FileSlice]) -> None:
        """An entire file that was not searched is old or compacted. A time range may be searched again."""
        for file_slice in self._cache.keys() - searched_slices:
            if file_slice.time_range is None:
                self._evict_slice(file_slice)

    def _evict_slice(self, file_slice: FileSlice) -> None:
        self._cached_key_count -= len(self._cache.pop(file_slice))


def find_candidate_slices(
    rows: pa.Table, segments: Sequence[Segment], get_path: Callable[[Segment], Path]
) -> Iterator[FileSlice]:
    """Yield the slices of `segments` that could contain a duplicate of one of `rows`.

    `decision_id` is a hash that includes `ts`, so a duplicate lies in a time range that contains its `ts`.
    The newest segments are searched entirely, which covers policies and ids that were generated otherwise.
    """
    timestamps = np.sort(rows["ts"].to_numpy())

    def has_row_between(start: datetime, end: datetime) -> bool:
        start_index = timestamps.searchsorted(_to_datetime64(start))
        end_index = timestamps.searchsorted(_to_datetime64(end), "right")
        return bool(start_index < end_index)

    newer_row_count = 0
    for segment in reversed(segments):
        if newer_row_count < _ALWAYS_SEARCHED_ROWS:
            yield FileSlice(get_path(segment))
        elif has_row_between(segment.min_time, segment.max_time):
            for time_range in segment.iter_time_ranges():
                if has_row_between(*time_range):
                    yield FileSlice(get_path(segment), time_range)
        newer_row_count += segment.row_count


def _to_datetime64(timestamp: datetime) -> np.datetime64:
    return np.datetime64(timestamp.replace(tzinfo=None), "us")


def _test_membership(values: KeyPrefixes, sorted_values: KeyPrefixes) -> NDArray[np.bool_]:
    """Return `np.isin(values, sorted_values)`, computed by binary search."""
    if not len(sorted_values):
        return np.zeros(len(values), np.bool_)
    return np.equal(sorted_values.take(sorted_values.searchsorted(values), mode="clip"), values)


def _iter_keys(rows: pa.Table) -> Iterator[tuple[int, int]]:
    return zip(rows[KEY_COLUMNS[0]].to_pylist(), rows[KEY_COLUMNS[1]].to_pylist(), strict=True)
