"""Copies a consistent snapshot of a store while workers write to it."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from stat import S_IRWXU

from analytics.store.catalog import publish_snapshot
from analytics.store.errors import StoreError, translate_read_errors, translate_write_errors
from analytics.store.integrity import iter_data_files
from analytics.store.io import count_rows, fsync_path
from analytics.store.layout import StoreLayout
from analytics.store.migration import migrate_manifest
from analytics.store.tombstones import map_tombstones


def copy_store(source: StoreLayout, target: StoreLayout, *, link_segments: bool = False) -> int:
    """Copy `source`, migrate the copy if it has an older format, and return the bytes copied.

    The manifest is written last, so an interrupted copy is never opened as a store.
    With `link_segments`, the copy has symbolic links to the segments, and no lock is taken on `source`.
    """
    source.read_manifest()  # raises for a missing store or a newer format before a lock file is created
    if target.directory.exists() and (target.directory.is_file() or any(target.directory.iterdir())):
        raise StoreError(f"{target.directory} is not an empty directory; expected a new or empty one")
    with (
        translate_write_errors(target.directory),
        nullcontext() if link_segments else source.lock_for_backup(),
    ):
        manifest = source.read_manifest()
        # `lookups` is listed last, so it covers the other tables' rows.
        paths = list(iter_data_files(source, manifest))
        with translate_read_errors(source.directory):
            count_rows(paths)  # reads each footer, which fails for a missing or truncated file
        for file in manifest.tombstones:
            map_tombstones(source, file)  # likewise
            paths.append(source.get_tombstone_path(file))
        paths += source.loads_directory.glob("[!.]*")
        target.directory.mkdir(parents=True, exist_ok=True)
        target.directory.chmod(source.directory.stat().st_mode | S_IRWXU)  # keeps a private store private
        for table_name in manifest.tables:
            target.get_segments_directory(table_name).mkdir(parents=True)
        byte_count = 0
        for path in paths:
            target_path = target.directory / path.relative_to(source.directory)
            if link_segments and path.parent.name == "segments":
                target_path.symlink_to(path)
            else:
                byte_count += _copy_file(path, target_path)
        for table_name in manifest.tables:
            target.write_latest_hot_number(table_name, max(target.list_hot_numbers(table_name)))
        for directory in target.directory.rglob("*/"):
            fsync_path(directory)
        migrate_manifest(target, manifest)
        publish_snapshot(target, manifest)
    return byte_count


def _copy_file(source_path: Path, target_path: Path) -> int:
    target_path.parent.mkdir(exist_ok=True)
    shutil.copy2(source_path, target_path)  # preserves the mode, and the mtime that `last_write` reports
    fsync_path(target_path)
    return target_path.stat().st_size
