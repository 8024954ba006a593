"""The `Stage` interface, and the per-record error handling that every stage shares."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, Self

import structlog
from aiokafka import ConsumerRecord

from router.errors import BadEvent
from streams.kafka.dead_letters import DeadLetter, DeadLetterKind
from streams.kafka.framing import OversizedEventError
from streams.kafka.producer import BatchProducer, Headers
from streams.logs import format_error_location
from streams.metrics import Metrics
from streams.stages.task_pool import TaskPool

# Bounds the parsed data held in memory: a larger record ends its chunk and is freed before the next.
CHUNK_BYTES = 128 * 1024
_TRACE_HEADERS = frozenset({"traceparent", "tracestate"})

log = structlog.get_logger()


class Stage(Protocol):
    """Processes the records of one topic. Tombstones are removed before they reach it."""

    async def process_batch(self, records: list[ConsumerRecord]) -> None:
        """Return once Kafka has acknowledged every record produced for `records`."""

    async def flush(self) -> None:
        """Return once the results of all processed batches are durable."""


class ConcurrentStage(Stage, Protocol):
    """A stage whose `process_batch` only queues the records. Each is pending until it has finished."""

    is_paused: bool  # while it is set, no queued record starts
    tasks: TaskPool  # the running records

    @property
    def is_full(self) -> bool:
        """Whether fetching must pause."""

    def get_first_pending_offset(self, partition: int) -> int | None: ...

    async def prepare_revocation(self) -> None:
        """Return once another worker can take the partitions without repeating a running record."""

    def discard_pending(self) -> None:
        """Forget the queued records and all offsets. Running records continue."""

    async def close(self) -> None:
        """Cancel the running records."""


def get_trace_headers(record: ConsumerRecord) -> Headers:
    return [(name, value) for name, value in record.headers if name in _TRACE_HEADERS]


class Rejection(NamedTuple):
    """A record that a stage could not process.

    It omits the exception, whose traceback would keep the batch in a rarely collected reference cycle.
    """

    record: ConsumerRecord
    kind: DeadLetterKind
    reason: str

    @classmethod
    def from_error(cls, record: ConsumerRecord, error: Exception) -> Self:
        """Accept any exception: a worker that exited would fail on the same record at every restart."""
        if isinstance(error, BadEvent):
            kind: DeadLetterKind = "oversized" if isinstance(error, OversizedEventError) else "invalid"
            return cls(record, kind, str(error))
        return cls(record, "error", f"unexpected {format_error_location(error, max_frames=3)}")


class Chunk[Value]:
    """Consecutive records of a batch, each paired with the result of the last step applied to it.

    Applying one step to all records before the next step keeps its code in the CPU caches, which saves
    about 20% of routing time compared with applying all steps to one record at a time.
    """

    def __init__(self, items: list[tuple[ConsumerRecord, Value]], rejections: list[Rejection]) -> None:
        self._items = items
        self._rejections = rejections

    def apply_step[Result](self, step: Callable[[ConsumerRecord, Value], Result]) -> Chunk[Result]:
        """Return the results of `step(record, value)`. A record for which `step` raises is rejected."""
        results = []
        rejections = self._rejections.copy()
        for record, value in self._items:
            try:
                results.append((record, step(record, value)))
            except Exception as error:
                rejections.append(Rejection.from_error(record, error))
        return Chunk(results, rejections)

    def get_rejections(self) -> list[Rejection]:
        """Return the rejections of all steps so far, in offset order."""
        return sorted(self._rejections, key=lambda rejection: rejection.record.offset)


def split_into_chunks(records: Sequence[ConsumerRecord]) -> Iterator[Chunk[bytes]]:
    """Yield chunks of record values. A chunk ends with the record that brings it to `CHUNK_BYTES`."""
    items = []
    byte_count = 0
    for record in records:
        items.append((record, record.value))
        byte_count += len(record.value)
        if byte_count >= CHUNK_BYTES:
            yield Chunk(items, [])
            items = []
            byte_count = 0
    if items:
        yield Chunk(items, [])


class DeadLetterWriter:
    """Produces rejections to the dead-letter topic, counts them, and logs a summary of them."""

    def __init__(self, producer: BatchProducer, metrics: Metrics) -> None:
        self._producer = producer
        self._metrics = metrics
        self._unlogged_counts: Counter[DeadLetterKind] = Counter()
        self._first_examples: dict[DeadLetterKind, dict[str, object]] = {}

    def add_rejection(self, rejection: Rejection) -> None:
        record, kind, reason = rejection
        dead_letter = DeadLetter.from_rejected_record(record, kind, reason)
        dead_letter.add_to_producer(self._producer)
        self._metrics.dead_letters[record.topic, kind] += 1
        self._unlogged_counts[kind] += 1
        if kind not in self._first_examples:
            self._first_examples[kind] = {
                "topic": record.topic,
                "partition": record.partition,
                "offset": record.offset,
                "reason": dead_letter.reason,
            }

    async def flush(self) -> None:
        """Return once Kafka has acknowledged every dead letter added so far."""
        await self._producer.flush()

    def log_summary(self) -> None:
        """Log one line per kind since the last call, so that many bad records cannot fill the log."""
        for kind, count in self._unlogged_counts.items():
            write_log = log.error if kind == "error" else log.warning
            write_log("dead letters", kind=kind, count=count, first=self._first_examples.pop(kind))
        self._unlogged_counts.clear()
