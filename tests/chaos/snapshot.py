"""Read the contents of Kafka and the store into a Snapshot for the checker."""

import hashlib
import json
from dataclasses import dataclass
from typing import NamedTuple

import duckdb

from tests.chaos.traffic import RecordPosition, SentRecord
from tests.kafka.admin import GROUP_BY_TOPIC

OUTCOME_KEY_COLUMNS = ("decision_id", "model", "attempt", "shadow")
OUTCOME_VALUE_COLUMNS = ("quality", "cost_usd", "latency_ms", "error")


class DecisionRecord(NamedTuple):
    position: RecordPosition
    origin: RecordPosition  # of the request
    key: bytes | None
    decision_id: str
    policy: str
    digest: bytes


@dataclass
class Snapshot:
    sent_records: list[SentRecord]
    committed_offsets: dict[str, dict[int, int]]  # by topic, then partition
    end_offsets: dict[str, dict[int, int]]
    decisions: list[DecisionRecord]
    dead_lettered_positions: set[RecordPosition]
    stored_decision_ids: list[str]  # one per row
    outcome_rows: list[tuple[tuple, dict]]  # key and values

    @property
    def routed_positions(self):
        return {decision.origin for decision in self.decisions}

    def is_committed(self, position):
        return position.offset < self.committed_offsets[position.topic].get(position.partition, 0)


def take_snapshot(admin, sent_records, store_directory):
    """Read offsets before outputs, so that the snapshot is valid even while workers are running."""
    sent_records = list(sent_records)
    end_offsets = {topic: admin.get_end_offsets(topic) for topic in GROUP_BY_TOPIC}
    committed_offsets = {topic: admin.get_committed_offsets(topic) for topic in GROUP_BY_TOPIC}
    # Some scenarios write to the decisions topic themselves. Those records are not worker output.
    sent_positions = {record.position for record in sent_records}
    decisions = [
        _parse_decision_record(record)
        for record in admin.iter_records("decisions")
        if RecordPosition.from_record("decisions", record) not in sent_positions
    ]
    dead_lettered_positions = set(map(_parse_dead_letter_origin, admin.iter_records("dead-letters")))
    outcome_rows = _read_outcome_rows(store_directory)
    decision_rows = query_store(store_directory, "SELECT decision_id FROM decisions")
    return Snapshot(
        sent_records=sent_records,
        committed_offsets=committed_offsets,
        end_offsets=end_offsets,
        decisions=decisions,
        dead_lettered_positions=dead_lettered_positions,
        stored_decision_ids=[decision_id for (decision_id,) in decision_rows],
        outcome_rows=outcome_rows,
    )


def query_store(store_directory, sql):
    """Run `sql` with plain DuckDB. Return no rows if the store does not exist yet."""
    catalog_path = store_directory / "turnout.duckdb"
    if not catalog_path.exists():
        return []
    with duckdb.connect(config={"threads": 1}) as db:
        db.execute(f"ATTACH '{catalog_path}' AS store (READ_ONLY); USE store")
        return db.execute(sql).fetchall()


def _read_outcome_rows(store_directory):
    columns = ", ".join(OUTCOME_KEY_COLUMNS + OUTCOME_VALUE_COLUMNS)
    key_length = len(OUTCOME_KEY_COLUMNS)
    return [
        (row[:key_length], dict(zip(OUTCOME_VALUE_COLUMNS, row[key_length:], strict=True)))
        for row in query_store(store_directory, f"SELECT {columns} FROM outcomes")
    ]


def _parse_decision_record(record):
    decision = json.loads(record.value())
    return DecisionRecord(
        position=RecordPosition.from_record("decisions", record),
        origin=RecordPosition("requests", decision["origin"]["partition"], decision["origin"]["offset"]),
        key=record.key(),
        decision_id=decision["decision_id"],
        policy=decision["policy"],
        digest=hashlib.sha1(record.value()).digest(),
    )


def _parse_dead_letter_origin(record):
    headers = dict(record.headers())
    topic = headers["turnout.topic"].decode().rpartition(".")[2]
    return RecordPosition(topic, int(headers["turnout.partition"]), int(headers["turnout.offset"]))
