"""Merges outcome parts into attempts ahead of time, so that a query on `routed` is a plain join."""

import math
import shutil
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
from msgspec.structs import replace

from analytics.store import compaction
from analytics.store.attempts import build_attempt_ctes, build_attempts_query, build_decisions_query
from analytics.store.engine import Connection, build_parquet_scan, open_engine, quote_literal
from analytics.store.io import fsync_path, generate_segment_path, read_columns, seal_segment
from analytics.store.layout import StoreLayout
from analytics.store.manifest import Manifest, Segment
from analytics.store.scans import TableScanBuilder
from analytics.store.schema import ARRIVAL_COLUMN, KEY_COLUMNS_SQL, VERSION_COLUMN_BY_TABLE

_MIN_UNMERGED_ROWS = 20_000
# A merge reads every merged key. Waiting for this fraction of them keeps the amortized cost constant.
_MIN_UNMERGED_FRACTION = 0.05
_CHUNK_ROWS = 65_536
_PARTITION_ROWS = 100_000
_KEYS = KEY_COLUMNS_SQL


def open_maintenance_engine(layout: StoreLayout) -> Connection:
    return open_engine(layout.spill_directory, memory_limit="400MB", thread_count=1)


def is_merge_due(layout: StoreLayout, manifest: Manifest) -> bool:
    outcomes = manifest.tables["outcomes"]
    mergeable_count = _count_rows(outcomes.segments) - outcomes.orphan_row_count
    new_decision_count = _count_rows(manifest.tables["decisions"].segments) - outcomes.decision_count
    mergeable_count += max(0, min(outcomes.orphan_row_count, new_decision_count))
    rewritten_count = _count_rows(outcomes.merged_segments) + outcomes.orphan_row_count
    if mergeable_count >= max(_MIN_UNMERGED_ROWS, _MIN_UNMERGED_FRACTION * rewritten_count):
        return True
    missing_versions = {
        version for segment in outcomes.merged_segments for version in segment.missing_versions
    }
    return bool(missing_versions) and not missing_versions.isdisjoint(
        version
        for table_name, column in VERSION_COLUMN_BY_TABLE.items()
        for path in layout.list_row_paths(table_name, manifest.tables[table_name])
        for version in read_columns(path, column)[column].to_pylist()
    )


class OutcomeMerger:
    """Updates `manifest`, which must be fully compacted: only segments are read.

    An attempt's model and cost depend on its decision, so a part without one remains unmerged.
    """

    def __init__(self, db: Connection, layout: StoreLayout, manifest: Manifest) -> None:
        self._db = db
        self._layout = layout
        self._manifest = manifest
        self._table = manifest.tables["outcomes"]
        self._scans = TableScanBuilder(layout, manifest, "outcomes")

    def merge_parts(self) -> None:
        """Move the parts that have a decision into `merged_segments`, and apply late definitions."""
        if self._table.segments:
            self._split_orphans()
            self._merge_existing_keys()
            self._merge_new_keys()
        self._table.decision_count = _count_rows(self._manifest.tables["decisions"].segments)
        if any(segment.missing_versions for segment in self._table.merged_segments):
            stored_versions = {row[0] for row in self._db.execute(self._build_versions_query()).fetchall()}
            for segment in list(self._table.merged_segments):
                if not stored_versions.isdisjoint(segment.missing_versions):
                    self.replace_segment(segment, self._scans.build_segment_scan([segment]))

    def merge_again(self, segment: Segment) -> None:
        """Rebuild the merged `segment`, which may contain parts without a decision."""
        parts_query = self._scans.build_segment_scan([segment])
        self._table.segments += self._write_unmerged_segment(self._join_decisions(parts_query, "ANTI"))
        self.replace_segment(segment, self._join_decisions(parts_query, "SEMI"))

    def delete_parts(self, keys_table: str) -> None:
        """Delete the parts whose keys are in the DuckDB table `keys_table`."""
        for segment in self._find_segments_with_keys(self._table.all_segments, keys_table):
            parts_query = self._scans.build_segment_scan([segment])
            self.replace_segment(segment, f"{parts_query} ANTI JOIN {keys_table} USING ({_KEYS})")

    def replace_segment(self, segment: Segment, parts_query: str) -> None:
        """Replace the merged or unmerged `segment` by one with the result of `parts_query`."""
        if segment in self._table.merged_segments:
            segments = self._table.merged_segments
            replacement = self._write_merged_segment(parts_query)
        else:
            segments = self._table.segments
            replacement = self._write_unmerged_segment(parts_query)
        index = segments.index(segment)
        segments[index : index + 1] = replacement
        self._table.orphan_row_count = min(self._table.orphan_row_count, _count_rows(self._table.segments))

    def _split_orphans(self) -> None:
        """Move the unmerged parts that have a decision from `segments` to the DuckDB table `mergeable`."""
        parts_query = self._scans.build_segment_scan(self._table.segments)
        mergeable_query = self._join_decisions(parts_query, "SEMI")
        self._db.execute(f"CREATE OR REPLACE TEMP TABLE mergeable AS {mergeable_query}")
        has_new_parts = _count_rows(self._table.segments) != self._table.orphan_row_count
        if has_new_parts or len(self._db.table("mergeable")):
            orphans_query = f"{parts_query} ANTI JOIN mergeable USING ({_KEYS})"
            self._table.segments = self._write_unmerged_segment(orphans_query)
        self._table.orphan_row_count = _count_rows(self._table.segments)

    def _merge_existing_keys(self) -> None:
        """Move each mergeable part into the merged segment that already has its decision, if any."""
        for segment in self._find_segments_with_keys(self._table.merged_segments, "mergeable"):
            parts_query = self._scans.build_segment_scan([segment])
            new_parts_query = f"FROM mergeable SEMI JOIN ({parts_query}) USING ({_KEYS})"
            self.replace_segment(segment, f"{parts_query} UNION ALL {new_parts_query}")
            self._db.execute(
                f"DELETE FROM mergeable WHERE ({_KEYS}) IN (SELECT ({_KEYS}) FROM ({parts_query}))"
            )

    def _merge_new_keys(self) -> None:
        """Write the remaining mergeable parts to new segments, partitioned by key if there are many."""
        merged_segments = self._table.merged_segments
        row_count = len(self._db.table("mergeable"))
        if row_count > 2 * compaction.FULL_SEGMENT_ROWS:
            partition_count = row_count // compaction.FULL_SEGMENT_ROWS
            for partition in range(partition_count):
                condition = f"hash({_KEYS}) % {partition_count} = {partition}"
                merged_segments.extend(self._write_merged_segment(f"FROM mergeable WHERE {condition}"))
        elif row_count:
            small_segments = compaction.pop_small_segments(merged_segments, row_count, byte_count=0)
            parts_query = f"{self._scans.build_segment_scan(small_segments)} UNION ALL FROM mergeable"
            merged_segments.extend(self._write_merged_segment(parts_query))

    def _find_segments_with_keys(self, segments: list[Segment], keys_table: str) -> list[Segment]:
        segments_by_path = {
            self._layout.get_segment_path("outcomes", segment): segment for segment in segments
        }
        if not segments_by_path:
            return []
        scan = build_parquet_scan(segments_by_path, include_filename=True)
        query = f"SELECT DISTINCT filename FROM {scan} SEMI JOIN {keys_table} USING ({_KEYS})"
        return [segments_by_path[Path(filename)] for (filename,) in self._db.execute(query).fetchall()]

    def _write_unmerged_segment(self, parts_query: str) -> list[Segment]:
        batches = self._db.sql(_build_distinct_query(parts_query)).to_arrow_reader(_CHUNK_ROWS)
        chunks = (pa.Table.from_batches([batch]).cast(self._scans.schema) for batch in batches)
        return compaction.write_segment(self._layout, "outcomes", self._table, chunks)

    def _write_merged_segment(self, parts_query: str) -> list[Segment]:
        """Write the distinct parts and their merged attempts. Return an empty list if there are no parts."""
        parts_path = generate_segment_path(self._layout, "outcomes")
        self._export_query(_build_distinct_query(parts_query), parts_path)
        segment = seal_segment(parts_path, self._table.schema_id)
        if segment is None:
            return []
        parts_scan = f"FROM {build_parquet_scan([parts_path])}"
        decisions_query = build_decisions_query(self._build_scan("decisions"), parts_scan)
        self._db.execute(f"CREATE OR REPLACE TEMP TABLE segment_decisions AS {decisions_query}")
        self._write_attempts(parts_scan, segment)
        missing_versions = self._db.execute(
            f"""SELECT unnest([policy, prices]) FROM (SELECT DISTINCT policy, prices FROM segment_decisions)
            EXCEPT ({self._build_versions_query()} UNION ALL SELECT NULL) ORDER BY ALL"""
        ).fetchall()
        return [replace(segment, missing_versions=tuple(version for (version,) in missing_versions))]

    def _write_attempts(self, parts_query: str, segment: Segment) -> None:
        """Write the merged file of `segment`, in partitions by key that fit in memory."""
        partition_count = math.ceil(segment.row_count / _PARTITION_ROWS)
        bounds = [2**64 * index // partition_count - 2**63 for index in range(partition_count + 1)]
        lookups_query = self._build_scan("lookups")
        directory = self._layout.spill_directory / "attempts"
        directory.mkdir(parents=True, exist_ok=True)
        paths = [directory / f"{partition}.parquet" for partition in range(partition_count)]
        for (start, end), path in zip(pairwise(bounds), paths, strict=True):
            # Keys are hashes. DuckDB estimates one row for a modulo filter, and so plans slow joins.
            condition = f"key_low BETWEEN {start} AND {end - 1}"
            decisions_query = f"FROM segment_decisions WHERE {condition}"
            ctes = build_attempt_ctes(
                "FROM unmerged", self._scans.schema.names, decisions_query, lookups_query
            )
            with_clause = f"WITH unmerged AS MATERIALIZED ({parts_query} WHERE {condition}), {ctes}"
            self._export_query(f"{with_clause} {build_attempts_query()}", path)
        merged_path = self._layout.get_merged_path(segment)
        self._export_query(f"FROM {build_parquet_scan(paths)}", merged_path)
        shutil.rmtree(directory)
        fsync_path(merged_path)
        fsync_path(merged_path.parent)

    def _join_decisions(self, parts_query: str, join_type: str) -> str:
        return f"{parts_query} {join_type} JOIN ({self._build_scan('decisions')}) USING ({_KEYS})"

    def _build_versions_query(self) -> str:
        return " UNION ALL ".join(
            f"SELECT {column} FROM ({self._build_scan(table_name)})"
            for table_name, column in VERSION_COLUMN_BY_TABLE.items()
        )

    def _build_scan(self, table_name: str) -> str:
        scans = TableScanBuilder(self._layout, self._manifest, table_name)
        return scans.build_segment_scan(self._manifest.tables[table_name].segments)

    def _export_query(self, query: str, path: Path) -> None:
        self._db.execute(f"COPY ({query}) TO {quote_literal(path)} (COMPRESSION zstd, PARQUET_VERSION v1)")


def _build_distinct_query(parts_query: str) -> str:
    """Return a query without the redelivered parts of `parts_query`."""
    return f"SELECT * REPLACE (min({ARRIVAL_COLUMN}) AS {ARRIVAL_COLUMN}) FROM ({parts_query}) GROUP BY ALL"


def _count_rows(segments: list[Segment]) -> int:
    return sum(segment.row_count for segment in segments)
