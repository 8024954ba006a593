"""Brings a manifest up to this release's tables, columns and format.

It only adds files, so a crash at any step leaves the store as it was. The caller publishes the manifest.
"""

from functools import partial

import pyarrow as pa
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from analytics.store.compaction import write_segment
from analytics.store.io import (
    fsync_path,
    generate_segment_path,
    get_modification_time,
    read_row_groups,
    read_schema,
    replace_atomically,
    seal_segment,
    write_parquet,
)
from analytics.store.layout import StoreLayout
from analytics.store.lookups import MENTION_COLUMNS, LookupBuilder, Mentions, load_definition
from analytics.store.manifest import STORE_FORMAT, Manifest, TableManifest
from analytics.store.merging import OutcomeMerger, open_maintenance_engine
from analytics.store.schema import conform_to_schema, get_table_schemas


def is_migration_due(layout: StoreLayout, manifest: Manifest) -> bool:
    return manifest.format < STORE_FORMAT or bool(_find_extended_schemas(layout, manifest))


def migrate_manifest(layout: StoreLayout, manifest: Manifest) -> None:
    """The caller must hold the write lock and, unless `manifest` is empty, the maintenance lock."""
    is_format_1 = manifest.format == 1
    extended_schemas = _find_extended_schemas(layout, manifest)
    for table_name in list(manifest.tables):
        if is_format_1 or table_name in extended_schemas:
            _seal_hot_files(layout, table_name, manifest.tables[table_name])
    for table_name, schema in extended_schemas.items():
        layout.get_segments_directory(table_name).mkdir(parents=True, exist_ok=True)
        layout.get_hot_directory(table_name).mkdir(exist_ok=True)
        schema_id = _write_schema(layout, table_name, schema)
        manifest.tables.setdefault(table_name, TableManifest(schema_id)).schema_id = schema_id
    fsync_path(layout.parquet_directory)
    if is_format_1:
        _migrate_format_1(layout, manifest)
    manifest.format = STORE_FORMAT


def _find_extended_schemas(layout: StoreLayout, manifest: Manifest) -> dict[str, pa.Schema]:
    """Return the union of the stored schema and this release's, for each table that lacks a column.

    Columns are never removed, so an older release of the same format can write alongside a newer one.
    """
    extended_schemas = {}
    for table_name, release_schema in get_table_schemas().items():
        if table_name not in manifest.tables:
            extended_schemas[table_name] = release_schema
            continue
        stored_schema = read_schema(layout, table_name, manifest.tables[table_name].schema_id)
        unified_schema = pa.unify_schemas([stored_schema, release_schema], promote_options="permissive")
        if unified_schema != stored_schema:
            extended_schemas[table_name] = unified_schema
    return extended_schemas


def _seal_hot_files(layout: StoreLayout, table_name: str, table: TableManifest) -> None:
    """Turn the hot files into segments, because hot files must share one schema."""
    for sequence_number in layout.get_hot_range(table_name, table.watermark):
        hot_path = layout.get_hot_path(table_name, sequence_number)
        segment_path = generate_segment_path(layout, table_name)
        segment_path.hardlink_to(hot_path)
        if segment := seal_segment(segment_path, table.schema_id):
            table.segments.append(segment)
        table.watermark = sequence_number
        table.watermark_time = get_modification_time(hot_path)


def _write_schema(layout: StoreLayout, table_name: str, schema: pa.Schema) -> str:
    """Write the schema file and hot file 0, both without rows, and return the schema id."""
    schema_id = xxh3_64_hexdigest(schema.serialize().to_pybytes())
    for path in (layout.get_schema_path(table_name, schema_id), layout.get_hot_path(table_name, 0)):
        with replace_atomically(path) as temporary_path:
            write_parquet(temporary_path, schema)
    return schema_id


def _migrate_format_1(layout: StoreLayout, manifest: Manifest) -> None:
    """Format 1 had no `lookups`, merged parts without their decision, and counted only prompts as text."""
    builder = LookupBuilder((), partial(load_definition, layout, manifest))
    for table_name, columns in MENTION_COLUMNS.items():
        table = manifest.tables[table_name]
        schema = pa.schema(map(get_table_schemas()[table_name].field, columns))
        for path in layout.list_row_paths(table_name, table):
            for rows in read_row_groups(path, list(columns)):
                builder.add_mentions(Mentions.from_rows(table_name, conform_to_schema(rows, schema)))
        table.segments = [replace(segment, min_prompt_time=segment.min_time) for segment in table.segments]
    lookups = manifest.tables["lookups"]
    lookups.segments = write_segment(layout, "lookups", lookups, [builder.pop_rows()])
    with open_maintenance_engine(layout) as db:
        merger = OutcomeMerger(db, layout, manifest)
        for segment in list(manifest.tables["outcomes"].merged_segments):
            merger.merge_again(segment)
