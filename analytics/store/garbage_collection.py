"""Deletes superseded snapshots, and the data files that no remaining snapshot references."""

import fcntl
import shutil
import time
from pathlib import Path

from analytics.store.errors import StoreError
from analytics.store.layout import StoreLayout
from analytics.store.manifest import Manifest, read_manifest

# How long a superseded snapshot is retained: without a detected reader, and with one.
DEFAULT_GRACE_S = 60.0
DEFAULT_READER_GRACE_S = 3600.0
_CLIENT_LOCK_DELAY_S = 0.2  # the time allowed for a client between opening a catalog and locking it


def collect_garbage(
    layout: StoreLayout, grace_s: float = DEFAULT_GRACE_S, reader_grace_s: float = DEFAULT_READER_GRACE_S
) -> None:
    """Delete unreferenced files. The caller must hold the maintenance lock.

    Snapshots are deleted first, so that their readers get an error instead of a partial result.
    """
    current_manifest = layout.read_manifest()
    retained_manifests = [current_manifest]
    for directory in layout.snapshots_directory.glob("[0-9]" * 12):
        if int(directory.name) >= current_manifest.snapshot_number:
            continue
        is_retained = _is_snapshot_retained(directory / layout.catalog_path.name, grace_s, reader_grace_s)
        if is_retained and (manifest := _read_snapshot_manifest(layout, directory)):
            retained_manifests.append(manifest)
        else:
            shutil.rmtree(directory)
    for table_name in current_manifest.tables:
        _delete_unreferenced_files(layout, table_name, retained_manifests)
    for path in set(layout.tombstones_directory.glob("*")).difference(
        layout.get_tombstone_path(file) for manifest in retained_manifests for file in manifest.tombstones
    ):
        path.unlink()
    shutil.rmtree(layout.spill_directory, ignore_errors=True)


def _is_snapshot_retained(catalog_path: Path, grace_s: float, reader_grace_s: float) -> bool:
    age_s = max(0.0, time.time() - catalog_path.parent.stat().st_mtime)
    if age_s < grace_s:
        return True
    if age_s >= reader_grace_s:
        return False
    time.sleep(max(0.0, _CLIENT_LOCK_DELAY_S - age_s))
    return _is_catalog_open(catalog_path)


def _is_catalog_open(catalog_path: Path) -> bool:
    """Probe for the shared lock that DuckDB holds while a client has the file open."""
    try:
        catalog_path.chmod(0o644)  # an exclusive lock requires write access
        with catalog_path.open("r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError, PermissionError:
        return True
    return False


def _read_snapshot_manifest(layout: StoreLayout, directory: Path) -> Manifest | None:
    try:
        return read_manifest(directory / layout.manifest_path.name)
    except StoreError:  # an earlier collection crashed while deleting this snapshot
        return None


def _delete_unreferenced_files(layout: StoreLayout, table_name: str, manifests: list[Manifest]) -> None:
    tables = [manifest.tables[table_name] for manifest in manifests if table_name in manifest.tables]
    referenced_names = {segment.name for table in tables for segment in table.all_segments}
    for path in layout.get_segments_directory(table_name).iterdir():
        if path.name.partition(".")[0] not in referenced_names:
            path.unlink()
    min_watermark = min(table.watermark for table in tables)
    for sequence_number in layout.list_hot_numbers(table_name):
        if 0 < sequence_number <= min_watermark:
            layout.get_hot_path(table_name, sequence_number).unlink()
