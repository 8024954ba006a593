"""Reads dead letters from the DLQ topic."""

from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import UTC, datetime
from heapq import nlargest
from operator import itemgetter
from typing import Any, NamedTuple, Self

from aiokafka import ConsumerRecord

from router.errors import TurnoutError
from streams.dlq.cursor import DeadLetterId, DlqCursors
from streams.kafka import clients
from streams.kafka.dead_letters import FOREIGN_KIND, DeadLetter
from streams.kafka.scanning import fetch_record, scan_ranges
from streams.kafka.topics import Topics
from streams.settings import Settings


class UnrecoverableDeadLetterError(TurnoutError):
    """One dead letter's original record cannot be restored. Other dead letters are unaffected."""


class DlqEntry(NamedTuple):
    """A dead letter with its position and timestamp on the DLQ topic."""

    id: DeadLetterId
    timestamp_ms: int
    dead_letter: DeadLetter

    @classmethod
    def from_record(cls, record: ConsumerRecord) -> Self:
        dead_letter_id = DeadLetterId(record.partition, record.offset)
        return cls(dead_letter_id, record.timestamp, DeadLetter.from_dlq_record(record))


async def scan_pending_entries(
    settings: Settings, cursors: DlqCursors, max_per_partition: int | None = None
) -> AsyncIterator[list[DlqEntry]]:
    """Yield pending entries in batches, each from one partition. `max_per_partition` keeps the newest."""
    ranges = {
        cursor.topic_partition: cursor.get_newest_range(max_per_partition or cursor.pending_count)
        for cursor in cursors.values()
        if cursor.pending_count
    }
    async with clients.consumer(settings) as consumer:
        async for records in scan_ranges(consumer, ranges, settings.request_timeout_s):
            cursor = cursors[records[0].partition]
            if entries := [
                DlqEntry.from_record(record) for record in records if cursor.is_pending(record.offset)
            ]:
                yield entries


async def list_newest_rows(settings: Settings, limit: int) -> tuple[list[dict[str, Any]], int]:
    """Return rows for the `limit` newest pending dead letters, oldest first, and the total pending count."""
    cursors = await DlqCursors.fetch_committed(settings)
    keyed_rows = [
        ((entry.timestamp_ms, entry.id), _build_row(entry))
        async for entries in scan_pending_entries(settings, cursors, limit)
        for entry in entries
    ]
    newest_first = nlargest(limit, keyed_rows, key=itemgetter(0))
    return [row for _, row in reversed(newest_first)], cursors.pending_count


def _build_row(entry: DlqEntry) -> dict[str, Any]:
    """The row excludes the record's value, which may contain a prompt."""
    dead_letter = entry.dead_letter
    return {
        "id": str(entry.id),
        "ts": datetime.fromtimestamp(entry.timestamp_ms / 1000, UTC).isoformat(timespec="seconds"),
        "topic": dead_letter.topic,
        "partition": dead_letter.partition,
        "offset": dead_letter.offset,
        "bytes": None if dead_letter.omitted else len(dead_letter.value or b""),
        "kind": dead_letter.kind,
        "reason": dead_letter.reason,
    }


async def fetch_original_value(settings: Settings, dead_letter_id: DeadLetterId) -> bytes:
    """Return the rejected record's value, whether the dead letter is pending or resolved."""
    cursor = (await DlqCursors.fetch_committed(settings)).get(dead_letter_id.partition)
    if cursor is None or dead_letter_id.offset >= cursor.end_offset:
        raise TurnoutError(f"no dead letter has id {dead_letter_id}; see `turnout dead-letters list`")
    entry = await restore_original_record(settings, await fetch_entry(settings, dead_letter_id))
    return entry.dead_letter.value or b""


async def fetch_entry(settings: Settings, dead_letter_id: DeadLetterId) -> DlqEntry:
    topic = Topics.of(settings).dead_letters
    record = await fetch_record(settings, topic, dead_letter_id.partition, dead_letter_id.offset)
    return DlqEntry.from_record(record)


async def restore_original_record(settings: Settings, entry: DlqEntry) -> DlqEntry:
    """Return `entry` with the complete original record, read from the origin topic if it was omitted.

    Raises `UnrecoverableDeadLetterError` if the origin is not an input topic, or no longer has the record.
    """
    topics = Topics.of(settings)
    input_topics = (topics.requests, topics.decisions, topics.outcomes)
    dead_letter = entry.dead_letter
    if dead_letter.kind == FOREIGN_KIND:
        raise UnrecoverableDeadLetterError(f"{entry.id} is {dead_letter.reason}")
    if dead_letter.topic not in input_topics:
        raise UnrecoverableDeadLetterError(
            f"{entry.id} has origin topic {dead_letter.topic!r}, expected one of {', '.join(input_topics)}"
        )
    if not dead_letter.omitted:
        return entry
    error_prefix = f"{entry.id} was too large for the dead-letter topic, and"
    try:
        record = await fetch_record(settings, dead_letter.topic, dead_letter.partition, dead_letter.offset)
    except TurnoutError as error:
        raise UnrecoverableDeadLetterError(f"{error_prefix} {error}") from None
    if record.timestamp != dead_letter.timestamp:
        raise UnrecoverableDeadLetterError(
            f"{error_prefix} {dead_letter.topic} was recreated: offset {dead_letter.offset} of partition "
            f"{dead_letter.partition} has timestamp {record.timestamp}, expected {dead_letter.timestamp}"
        )
    restored = replace(dead_letter, key=record.key, value=record.value, headers=record.headers, omitted=False)
    return entry._replace(dead_letter=restored)
