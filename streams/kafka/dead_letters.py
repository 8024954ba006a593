"""The dead-letter format: the original record, byte for byte, with its origin and the error in headers."""

import time
from dataclasses import dataclass
from typing import Literal, Self

from aiokafka import ConsumerRecord

from streams.kafka.producer import BatchProducer, DeliveryError, Headers

type DeadLetterKind = Literal["invalid", "oversized", "error"]

FOREIGN_KIND = "foreign"  # never written; assigned on reading a DLQ record that another producer wrote

_HEADER_BY_FIELD = {
    field: f"turnout.{field}" for field in ("kind", "reason", "topic", "partition", "offset", "timestamp")
}
_OMITTED_HEADER = "turnout.omitted"
_METADATA_HEADERS = frozenset({*_HEADER_BY_FIELD.values(), _OMITTED_HEADER})
_MAX_REASON_CHARS = 500


@dataclass(frozen=True)
class DeadLetter:
    """A rejected record. The fields from `topic` to `headers` are those of the original record."""

    kind: str
    reason: str
    topic: str
    partition: int
    offset: int
    timestamp: int  # epoch milliseconds
    key: bytes | None
    value: bytes | None
    headers: Headers
    omitted: bool = False  # the value was too large for the DLQ topic and must be read from the origin

    @classmethod
    def from_rejected_record(cls, record: ConsumerRecord, kind: str, reason: str) -> Self:
        return cls(
            kind=kind,
            reason=reason[:_MAX_REASON_CHARS],
            topic=record.topic,
            partition=record.partition,
            offset=record.offset,
            timestamp=record.timestamp,
            key=record.key,
            value=record.value,
            headers=_strip_metadata_headers(record.headers),
        )

    @classmethod
    def from_dlq_record(cls, record: ConsumerRecord) -> Self:
        """Parse a record of the DLQ topic. Its kind is `FOREIGN_KIND` if it has no valid origin headers."""
        headers = {name: (value or b"").decode(errors="replace") for name, value in record.headers}
        metadata = {field: headers.get(name, "") for field, name in _HEADER_BY_FIELD.items()}
        try:
            return cls(
                kind=metadata["kind"],
                reason=metadata["reason"],
                topic=metadata["topic"],
                partition=int(metadata["partition"]),
                offset=int(metadata["offset"]),
                timestamp=int(metadata["timestamp"]),
                key=record.key,
                value=record.value,
                headers=_strip_metadata_headers(record.headers),
                omitted=bool(headers.get(_OMITTED_HEADER)),
            )
        except ValueError:
            return cls.from_rejected_record(record, FOREIGN_KIND, "not a dead letter that Turnout wrote")

    def add_to_producer(self, producer: BatchProducer) -> None:
        """Add this dead letter. If it is too large, omit the value, and then the key and original headers."""
        metadata: Headers = [
            (name, str(getattr(self, field)).encode(errors="replace"))
            for field, name in _HEADER_BY_FIELD.items()
        ]
        omitted_metadata: Headers = [*metadata, (_OMITTED_HEADER, b"true")]
        now_ms = time.time_ns() // 1_000_000
        if not (
            producer.add_record(self.key, self.value, [*self.headers, *metadata], now_ms, self.partition)
            or producer.add_record(self.key, None, [*self.headers, *omitted_metadata], now_ms, self.partition)
            or producer.add_record(None, None, omitted_metadata, now_ms, self.partition)
        ):
            raise DeliveryError(
                f"max.message.bytes of {producer.topic} allows {producer.max_record_bytes} bytes per record, "
                "which is too small for the headers of a dead letter"
            )


def _strip_metadata_headers(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name not in _METADATA_HEADERS]
