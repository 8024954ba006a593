"""Resends dead letters to their origin partitions, resolving exactly those that Kafka acknowledged."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self

from router.apis.reading import read_conversation
from router.errors import BadEvent
from router.events.codec import parse_decision, parse_outcome, parse_request
from streams.dlq.cursor import DeadLetterId, DlqCursors
from streams.dlq.reader import (
    DlqEntry,
    UnrecoverableDeadLetterError,
    fetch_entry,
    restore_original_record,
    scan_pending_entries,
)
from streams.kafka.framing import extract_payload, unframed
from streams.kafka.producer import BatchProducer, RecordRejectedError, open_batch_producer
from streams.kafka.topics import Topics
from streams.settings import Settings

_COMMIT_INTERVAL_S = 1.0


@dataclass
class ResendProgress:
    """Counters that the caller owns, so that it can still read them after an exception."""

    on_failure: Callable[[str], None]  # receives one message per dead letter that could not be sent
    sent_count: int = 0
    failed_count: int = 0


async def resend_all_pending(settings: Settings, progress: ResendProgress) -> None:
    cursors = await DlqCursors.fetch_committed(settings)
    async with _Resender(settings, cursors, progress) as resender:
        async for entries in scan_pending_entries(settings, cursors):
            await resender.resend_entries(entries)


async def resend_by_id(
    settings: Settings, progress: ResendProgress, ids: Sequence[DeadLetterId], fixed_value: bytes | None
) -> None:
    """Resend `ids`. `fixed_value` replaces the value; the key, headers and timestamp are preserved."""
    cursors = await DlqCursors.fetch_committed(settings)
    for dead_letter_id in ids:
        cursors.require_pending(dead_letter_id)
    async with _Resender(settings, cursors, progress) as resender:
        for dead_letter_id in ids:
            entry = await fetch_entry(settings, dead_letter_id)
            if fixed_value is not None:
                _validate_fixed_value(settings, entry.dead_letter.topic, fixed_value)
                entry = entry._replace(
                    dead_letter=replace(entry.dead_letter, value=fixed_value, omitted=False)
                )
            await resender.resend_entries([entry])


def _validate_fixed_value(settings: Settings, topic: str, value: bytes) -> None:
    """Raise `BadEvent` if a worker would reject `value`, which would only create another dead letter."""
    topics = Topics.of(settings)
    try:
        if topic == topics.requests:
            payload = extract_payload(value, settings.max_event_bytes)
            read_conversation(parse_request(payload, "", datetime.now(UTC)))
        elif topic == topics.outcomes:
            parse_outcome(extract_payload(value, settings.max_event_bytes))
        elif topic == topics.decisions:
            parse_decision(unframed(value))
    except BadEvent as error:
        raise BadEvent(f"--fixed: {error}") from None


class _Resender:
    """A dead letter that cannot be sent stays pending, and does not block the others.

    Leaving the context commits what was sent, including after an exception or SIGINT.
    """

    def __init__(self, settings: Settings, cursors: DlqCursors, progress: ResendProgress) -> None:
        self._settings = settings
        self._cursors = cursors
        self._progress = progress
        self._producer_by_topic: dict[str, BatchProducer] = {}
        self._exit_stack = AsyncExitStack()
        # Commit before the first send, so that nothing is sent if the group cannot commit.
        self._next_commit_time = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close_producers()
        if self._progress.sent_count:
            await self._cursors.commit_offsets(self._settings)

    async def resend_entries(self, entries: list[DlqEntry]) -> None:
        """Resend `entries`, which must be from one DLQ partition and in offset order."""
        # Omitted values are large, so they are loaded one at a time.
        has_omitted_value = any(entry.dead_letter.omitted for entry in entries)
        while entries:
            if time.monotonic() >= self._next_commit_time:
                await self._cursors.commit_offsets(self._settings)
                self._next_commit_time = time.monotonic() + _COMMIT_INTERVAL_S
            capacity = self._cursors.require_capacity(entries[0].id)
            chunk_size = 1 if has_omitted_value else capacity
            for group in await self._group_by_origin(entries[:chunk_size]):
                await self._send_group(group)
            entries = entries[chunk_size:]

    async def _group_by_origin(self, entries: list[DlqEntry]) -> list[list[DlqEntry]]:
        """Restore `entries` and group them by origin partition, for which `acknowledged_count` is exact."""
        groups = defaultdict(list)
        for entry in entries:
            try:
                restored = await restore_original_record(self._settings, entry)
            except UnrecoverableDeadLetterError as error:
                self._report_failure(str(error))
            else:
                groups[restored.dead_letter.topic, restored.dead_letter.partition].append(restored)
        return list(groups.values())

    async def _send_group(self, entries: list[DlqEntry]) -> None:
        """Kafka rejects a whole batch for one invalid record, so bisect a rejected batch to isolate it."""
        producer = await self._get_producer(entries[0].dead_letter.topic)
        buffered = [entry for entry in entries if self._add_entry(producer, entry)]
        try:
            await producer.flush()
        except RecordRejectedError as error:
            self._mark_sent(buffered[: error.acknowledged_count])
            await self._close_producers()  # a rejection leaves a gap in the producer's sequence numbers
            unsent = buffered[error.acknowledged_count :]
            if len(unsent) > 1:
                midpoint = len(unsent) // 2
                await self._send_group(unsent[:midpoint])
                await self._send_group(unsent[midpoint:])
            else:
                self._report_failure(f"{unsent[0].id}: {error}")
        else:
            self._mark_sent(buffered)

    def _add_entry(self, producer: BatchProducer, entry: DlqEntry) -> bool:
        """Buffer `entry`, or report a failure and return False if it is too large."""
        dead_letter = entry.dead_letter
        # The original timestamp is a request's default `ts`, and orders the parts of an outcome.
        timestamp_ms = max(dead_letter.timestamp, 0)
        is_added = producer.add_record(
            dead_letter.key, dead_letter.value, list(dead_letter.headers), timestamp_ms, dead_letter.partition
        )
        if not is_added:
            self._report_failure(
                f"{entry.id} exceeds the limit of {producer.max_record_bytes} bytes for {dead_letter.topic}; "
                "raise its max.message.bytes, or fix or dismiss the dead letter"
            )
        return is_added

    def _mark_sent(self, entries: list[DlqEntry]) -> None:
        for entry in entries:
            self._cursors.mark_resolved(entry.id)
        self._progress.sent_count += len(entries)

    def _report_failure(self, message: str) -> None:
        self._progress.failed_count += 1
        self._progress.on_failure(message)

    async def _get_producer(self, topic: str) -> BatchProducer:
        if topic not in self._producer_by_topic:
            # Keep the origin partition: the original producer may have used another partitioner.
            context = open_batch_producer(self._settings, topic, by_key=False)
            self._producer_by_topic[topic] = await self._exit_stack.enter_async_context(context)
        return self._producer_by_topic[topic]

    async def _close_producers(self) -> None:
        self._producer_by_topic.clear()
        await self._exit_stack.aclose()
