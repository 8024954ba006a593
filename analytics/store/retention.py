"""Retention and erasure: deletes decisions, their outcomes or their prompts by rewriting segments."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc

from analytics.store.compaction import write_segment
from analytics.store.engine import Connection
from analytics.store.io import read_columns, read_row_groups, read_schema
from analytics.store.layout import StoreLayout
from analytics.store.manifest import Manifest, Segment
from analytics.store.merging import OutcomeMerger
from analytics.store.redaction import classify_error, redact_metadata
from analytics.store.scans import TableScanBuilder
from analytics.store.schema import (
    HAS_TEXT_COLUMN,
    KEY_COLUMNS,
    KEY_COLUMNS_SQL,
    PROMPT_COLUMNS,
    RETENTION_TIME_COLUMNS,
    RETENTION_TIME_SQL,
    conform_to_schema,
    find_text_rows,
    get_retention_times,
)
from analytics.store.tombstones import (
    add_tombstones,
    compute_part_keys,
    drop_deleted_rows,
    get_decision_keys,
    prune_tombstones,
)
from router.events.codec import encode_json

type RowPredicate = Callable[[pa.Table], pa.ChunkedArray]  # returns a boolean mask


@dataclass(frozen=True)
class Retention:
    """Retention periods, measured from a decision's `ts`. None means unlimited.

    Outcomes are deleted with their decision. Policies are never deleted.
    """

    decisions: timedelta | None = None
    prompts: timedelta | None = None


class RowDeleter:
    """Updates `manifest`, which must be compacted and merged. Methods return the affected decision count."""

    def __init__(self, db: Connection, layout: StoreLayout, manifest: Manifest) -> None:
        self._db = db
        self._layout = layout
        self._manifest = manifest
        self._decisions = manifest.tables["decisions"]
        self._outcomes = manifest.tables["outcomes"]
        self._outcome_scans = TableScanBuilder(layout, manifest, "outcomes")
        self._merger = OutcomeMerger(db, layout, manifest)

    def erase_decisions(self, filters: dict[str, list[str]]) -> int:
        """Delete the decisions that have one of the listed values in every column of `filters`."""

        def match_filters(rows: pa.Table) -> pa.ChunkedArray:
            masks = (pc.is_in(rows[column], pa.array(values)) for column, values in filters.items())
            return reduce(pc.and_, masks)

        return self._delete_decisions(self._decisions.segments, match_filters, list(filters))

    def expire_decisions(self, cutoff: datetime) -> int:
        """Delete the decisions and orphan outcomes whose retention time is before `cutoff`."""
        prune_tombstones(self._manifest, cutoff)
        segments = [segment for segment in self._decisions.segments if segment.min_time < cutoff]
        deleted_count = self._delete_decisions(
            segments, lambda rows: pc.less(get_retention_times(rows), cutoff), RETENTION_TIME_COLUMNS, cutoff
        )
        self.delete_orphan_outcomes(cutoff)
        return deleted_count

    def expire_prompts(self, cutoff: datetime) -> int:
        """Reduce the decisions before `cutoff`, and their outcomes, to what is stored without prompts."""
        cleared_count = 0

        def clear_text(rows: pa.Table) -> pa.Table:
            nonlocal cleared_count
            is_expired = pc.and_(pc.less(get_retention_times(rows), cutoff), find_text_rows(rows))
            metadata = _redact_metadata_column(rows["metadata"], is_expired)
            has_changed = pc.or_kleene(pc.is_valid(rows["request"]), pc.not_equal(metadata, rows["metadata"]))
            cleared_count += pc.sum(pc.and_(has_changed, is_expired), min_count=0).as_py()
            columns = {name: pc.if_else(is_expired, None, rows[name]) for name in PROMPT_COLUMNS}
            columns["metadata"] = metadata
            columns[HAS_TEXT_COLUMN] = pc.and_not(find_text_rows(rows), is_expired)
            return pa.table({name: columns.get(name, rows[name]) for name in rows.column_names})

        for segment in list(self._decisions.segments):
            if segment.min_prompt_time and segment.min_prompt_time < cutoff:
                self._rewrite_segment(segment, clear_text)
        self._expire_errors(cutoff)
        return cleared_count

    def delete_orphan_outcomes(self, cutoff: datetime | None = None) -> int:
        """Delete the outcomes that have no stored decision: all, or those last added to before `cutoff`."""
        segments = self._outcomes.segments
        if not any(cutoff is None or segment.min_time < cutoff for segment in segments):
            return 0
        parts_query = self._outcome_scans.build_segment_scan(segments)
        decisions_query = TableScanBuilder(self._layout, self._manifest, "decisions").build_table_scan()
        self._db.execute(
            f"""CREATE OR REPLACE TEMP TABLE keys_to_delete AS
            FROM (
                SELECT {KEY_COLUMNS_SQL} FROM ({parts_query})
                GROUP BY ALL HAVING coalesce(max({RETENTION_TIME_SQL}) < $cutoff::TIMESTAMPTZ, true)
            )
            ANTI JOIN ({decisions_query}) USING ({KEY_COLUMNS_SQL})""",
            {"cutoff": cutoff},
        )
        # The decision may still arrive, so only these parts get tombstones.
        parts = self._db.sql(
            f"SELECT {KEY_COLUMNS_SQL}, ts, position FROM ({parts_query}) "
            f"SEMI JOIN keys_to_delete USING ({KEY_COLUMNS_SQL})"
        ).to_arrow_table()
        add_tombstones(self._layout, self._manifest, compute_part_keys(parts), cutoff)
        self._merger.delete_parts("keys_to_delete")
        return len(self._db.table("keys_to_delete"))

    def delete_late_outcomes(self) -> None:
        """Delete the parts that were written while their decision was being erased."""
        for segment in list(self._outcomes.segments):
            path = self._layout.get_segment_path("outcomes", segment)
            parts = read_columns(path, *KEY_COLUMNS, "ts", "position")
            if len(drop_deleted_rows(self._layout, self._manifest, "outcomes", parts)) < len(parts):
                transform = partial(drop_deleted_rows, self._layout, self._manifest, "outcomes")
                self._rewrite_segment(segment, transform, "outcomes")

    def _expire_errors(self, cutoff: datetime) -> None:
        """Replace an error's text by its class if its part or its decision is from before `cutoff`."""
        decision_scans = TableScanBuilder(self._layout, self._manifest, "decisions")
        old_decisions = [segment for segment in self._decisions.segments if segment.min_time < cutoff]
        for segment in self._outcomes.all_segments:
            if segment.min_prompt_time is None:
                continue
            parts_query = self._outcome_scans.build_segment_scan([segment])
            text_query = f"FROM ({parts_query}) WHERE coalesce({HAS_TEXT_COLUMN}, error IS NOT NULL)"
            errors = self._db.sql(
                f"""SELECT DISTINCT {KEY_COLUMNS_SQL}, error FROM (
                    {text_query} AND {RETENTION_TIME_SQL} < $cutoff
                    UNION ALL FROM ({text_query}) SEMI JOIN (
                        FROM ({decision_scans.build_segment_scan(old_decisions)})
                        WHERE {RETENTION_TIME_SQL} < $cutoff
                    ) USING ({KEY_COLUMNS_SQL})
                )""",
                params={"cutoff": cutoff},
            ).to_arrow_table()
            if len(errors):
                classes = pa.array(map(classify_error, errors["error"].to_pylist()), pa.string())
                self._db.register("expired_errors", errors.append_column("error_class", classes))
                self._merger.replace_segment(
                    segment,
                    f"""SELECT p.* REPLACE (
                        coalesce(error_class, p.error) AS error,
                        error_class IS NULL AND {HAS_TEXT_COLUMN} AS {HAS_TEXT_COLUMN}
                    ) FROM ({parts_query}) p LEFT JOIN expired_errors USING ({KEY_COLUMNS_SQL}, error)""",
                )

    def _delete_decisions(
        self,
        segments: list[Segment],
        predicate: RowPredicate,
        predicate_columns: Sequence[str],
        expiry_cutoff: datetime | None = None,
    ) -> int:
        column_definitions = ", ".join(f"{column} BIGINT" for column in KEY_COLUMNS)
        self._db.execute(f"CREATE OR REPLACE TEMP TABLE keys_to_delete ({column_definitions})")
        deleted_count = 0
        for segment in list(segments):
            path = self._layout.get_segment_path("decisions", segment)
            candidates = read_columns(path, *KEY_COLUMNS, *predicate_columns)
            keys = candidates.filter(predicate(candidates)).select(KEY_COLUMNS)
            if len(keys) == segment.row_count:
                self._decisions.segments.remove(segment)
            elif len(keys):
                self._rewrite_segment(segment, lambda rows: rows.filter(pc.invert(predicate(rows))))
            add_tombstones(self._layout, self._manifest, get_decision_keys(keys), expiry_cutoff)
            self._db.from_arrow(keys).insert_into("keys_to_delete")
            deleted_count += len(keys)
        self._merger.delete_parts("keys_to_delete")
        return deleted_count

    def _rewrite_segment(
        self, segment: Segment, transform: Callable[[pa.Table], pa.Table], table_name: str = "decisions"
    ) -> None:
        table = self._manifest.tables[table_name]
        schema = read_schema(self._layout, table_name, table.schema_id)
        stored_chunks = read_row_groups(self._layout.get_segment_path(table_name, segment))
        chunks = (transform(conform_to_schema(chunk, schema)) for chunk in stored_chunks)
        index = table.segments.index(segment)
        table.segments[index : index + 1] = write_segment(self._layout, table_name, table, chunks)


def _redact_metadata_column(values: pa.ChunkedArray, mask: pa.ChunkedArray) -> pa.ChunkedArray:
    """Redact the `values` that `mask` selects, once for each distinct value."""
    distinct_values = values.filter(mask).unique().drop_null()
    replacements = pa.array(map(_redact_metadata_json, distinct_values.to_pylist()), pa.string())
    return pc.if_else(mask, replacements.take(pc.index_in(values, distinct_values)), values)


def _redact_metadata_json(text: str) -> str:
    metadata = json.loads(text)
    redacted = redact_metadata(metadata)
    return text if redacted == metadata else encode_json(redacted).decode()
