"""`turnout send`: publishes each valid line of a JSON Lines file unmodified, or a CSV row as JSON."""

import asyncio
import sys
import threading
import time
from collections import deque
from datetime import datetime
from itertools import count
from typing import Annotated, Literal

import typer

from router.cli import EventsArgument
from router.errors import BadEvent
from router.events.codec import parse_outcome, parse_request
from streams.cli.flags import add_setting_flags
from streams.settings import Settings
lazy from router.apis.reading import read_conversation
lazy from router.jsonl import JsonlReader, require_file
lazy from router.outcome_files import OutcomeFileReader
lazy from router.request_files import RequestFileReader
lazy from streams.kafka import clients
lazy from streams.kafka.producer import BatchProducer, open_batch_producer
lazy from streams.kafka.topics import Topics, ensure_topics

EventKind = Literal["requests", "outcomes"]  # not a `type` statement: Typer reads the choices from it
type KeyedPayload = tuple[bytes | None, bytes]

_MAX_READ_AHEAD_BYTES = 4 * 1024 * 1024
_POLL_INTERVAL_S = 0.01


@add_setting_flags("broker", "topic_prefix", "max_event_bytes")
def run_send(
    settings: Settings,
    kind: Annotated[EventKind, typer.Argument(metavar="KIND", help="The type of the events in the file.")],
    file: EventsArgument,
) -> None:
    """Publish a file of requests or outcomes to Kafka. Outcomes can be CSV. Invalid lines are skipped."""
    topic: str = getattr(Topics.of(settings), kind)
    require_file(file)
    reader = clients.run(_send_file(settings, kind, file, topic))
    noun = kind.removesuffix("s") if reader.valid_count == 1 else kind
    print(f"Sent {reader.valid_count:,} {noun} to {topic}.", file=sys.stderr)
    reader.raise_if_invalid()


async def _send_file(settings: Settings, kind: EventKind, path: str, topic: str) -> JsonlReader[KeyedPayload]:
    """Return the exhausted reader, which has the counts of valid and invalid lines."""
    if created_topics := await ensure_topics(settings, topic):
        print(f"note: created {', '.join(created_topics)}", file=sys.stderr)
    async with open_batch_producer(settings, topic) as producer:

        def parse_line(payload: bytes, position: str, now: datetime) -> KeyedPayload:
            key = _extract_record_key(kind, payload, position, now)
            record_bytes = len(payload) + len(key or b"")
            if record_bytes > producer.max_record_bytes:
                raise BadEvent(
                    f"size {record_bytes} bytes exceeds the limit of {producer.max_record_bytes} bytes "
                    f"for {topic} (see max.message.bytes)"
                )
            return key, payload

        reader_type = OutcomeFileReader if kind == "outcomes" else RequestFileReader
        reader = reader_type(path, parse_line, settings.max_event_bytes)
        await _publish_events(_ReadAheadThread(reader), producer)
    return reader


def _extract_record_key(kind: EventKind, payload: bytes, position: str, now: datetime) -> bytes | None:
    """Validate `payload`, and return the key that keeps a session's turns or an outcome's parts in order."""
    if kind == "outcomes":
        return parse_outcome(payload)["decision_id"].encode()
    request = parse_request(payload, position, now)
    read_conversation(request)  # raises for content that a worker would dead-letter
    session_id = request.get("session_id")
    return session_id.encode() if session_id else None


class _ReadAheadThread(threading.Thread):
    """Reads in the background, so that lines from a slow pipe are sent without waiting for more input."""

    def __init__(self, reader: JsonlReader[KeyedPayload]) -> None:
        super().__init__(daemon=True)
        self.error: Exception | None = None
        self._reader = reader
        self._buffer: deque[KeyedPayload] = deque()
        self._drained = threading.Event()

    def run(self) -> None:
        buffered_bytes = 0
        try:
            for event in self._reader:
                self._buffer.append(event)
                buffered_bytes += len(event[1])
                if buffered_bytes >= _MAX_READ_AHEAD_BYTES:
                    buffered_bytes = 0
                    self._drained.clear()
                    self._drained.wait()
        except Exception as error:
            self.error = error

    def drain_buffer(self) -> list[KeyedPayload]:
        events = [self._buffer.popleft() for _ in range(len(self._buffer))]
        self._drained.set()
        return events


async def _publish_events(thread: _ReadAheadThread, producer: BatchProducer) -> None:
    thread.start()
    partition_hints = count()  # round-robin for records without a key
    is_reading = True
    while is_reading:
        is_reading = thread.is_alive()  # checked before draining, so that the last events are not missed
        events = thread.drain_buffer()
        now_ms = time.time_ns() // 1_000_000
        for key, payload in events:
            producer.add_record(key, payload, [], now_ms, next(partition_hints))
        if events:
            await producer.flush()
        else:
            await asyncio.sleep(_POLL_INTERVAL_S)
    if thread.error:
        raise thread.error
