"""Tombstones: the keys of deleted rows, which writers must not store again.

A file holds sorted 128-bit hashes and nothing else. Writers search it in place, through a memory map.
"""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from analytics.store.errors import StoreCorruptedError
from analytics.store.io import fsync_path
from analytics.store.layout import StoreLayout
from analytics.store.manifest import Manifest, TombstoneFile
from analytics.store.schema import KEY_COLUMNS, TIMESTAMP_TYPE

# Tombstones of expired rows are replaced by one timestamp after this period, so retention bounds disk usage.
_EXPIRY_TOMBSTONE_LIFETIME = timedelta(days=90)
_FULL_FILE_KEYS = 2_000_000

type Keys = NDArray[np.int64]  # two rows: the high and the low 64 bits


def get_decision_keys(rows: pa.Table) -> Keys:
    return np.stack([rows[name].to_numpy() for name in KEY_COLUMNS])


def compute_part_keys(parts: pa.Table) -> Keys:
    """Return keys that match only a redelivery of the outcome `parts`, not their decision or later parts."""
    timestamps = parts["ts"].cast(pa.int64()).to_numpy()
    return get_decision_keys(parts) ^ np.stack([~timestamps, parts["position"].to_numpy()])


def add_tombstones(
    layout: StoreLayout, manifest: Manifest, keys: Keys, expiry_cutoff: datetime | None = None
) -> None:
    """Write `keys` to a file and add it to `manifest`. Pass `expiry_cutoff` unless they were erased."""
    if not keys.size:
        return
    for file in manifest.tombstones[::-1]:
        is_same_kind = (file.expiry_cutoff is None) == (expiry_cutoff is None)
        if is_same_kind and file.key_count < min(2 * keys.shape[1], _FULL_FILE_KEYS):
            manifest.tombstones.remove(file)
            keys = np.hstack([keys, map_tombstones(layout, file)])
    file = TombstoneFile(secrets.token_hex(8), keys.shape[1], datetime.now(UTC), expiry_cutoff)
    path = layout.get_tombstone_path(file)
    path.parent.mkdir(exist_ok=True)
    np.save(path, np.ascontiguousarray(keys[:, np.argsort(keys[0])]))
    for synced_path in (path, path.parent, layout.directory):
        fsync_path(synced_path)
    manifest.tombstones.append(file)


def prune_tombstones(manifest: Manifest, current_cutoff: datetime) -> None:
    """Replace old tombstones of expired rows by `manifest.expired_before`."""
    for file in list(manifest.tombstones):
        if file.expiry_cutoff and file.created_at < datetime.now(UTC) - _EXPIRY_TOMBSTONE_LIFETIME:
            manifest.tombstones.remove(file)
            cutoff = min(file.expiry_cutoff, current_cutoff)  # the retention period may have been extended
            manifest.expired_before = max(cutoff, manifest.expired_before or cutoff)


def drop_deleted_rows(layout: StoreLayout, manifest: Manifest, table_name: str, rows: pa.Table) -> pa.Table:
    """Return the `rows` that have not been erased or expired. The caller must hold a store lock."""
    if table_name == "decisions" and manifest.expired_before:
        rows = rows.filter(pc.greater_equal(rows["ts"], pa.scalar(manifest.expired_before, TIMESTAMP_TYPE)))
    if table_name not in ("decisions", "outcomes") or not manifest.tombstones or not len(rows):
        return rows
    tombstones = [map_tombstones(layout, file) for file in manifest.tombstones]
    is_deleted = _test_membership(get_decision_keys(rows), tombstones)
    if table_name == "outcomes":
        is_deleted |= _test_membership(compute_part_keys(rows), tombstones)
    return rows.filter(~is_deleted) if is_deleted.any() else rows


def map_tombstones(layout: StoreLayout, file: TombstoneFile) -> Keys:
    """Raise `StoreCorruptedError` if `file` is missing or truncated."""
    try:
        keys: Keys = np.load(layout.get_tombstone_path(file), mmap_mode="r")
    except (FileNotFoundError, ValueError, EOFError) as error:
        raise StoreCorruptedError(layout.directory, f"tombstones/{file.name}.npy: {error}") from None
    return keys


def _test_membership(keys: Keys, tombstones: Sequence[Keys]) -> NDArray[np.bool_]:
    is_member = np.zeros(keys.shape[1], np.bool_)
    for high, low in tombstones:
        indices = high.searchsorted(keys[0])
        ends = high.searchsorted(keys[0], "right")
        while len(candidates := np.flatnonzero(indices < ends)):
            is_member[candidates] |= low[indices[candidates]] == keys[1][candidates]
            indices += 1
    return is_member
