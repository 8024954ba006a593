"""Extracts the JSON payload from a record's value."""

from codecs import BOM_UTF8

from router.errors import BadEvent

# Confluent Schema Registry's wire format: a zero byte, a 4-byte schema id, then the payload.
_SCHEMA_REGISTRY_MAGIC = b"\0"
_SCHEMA_REGISTRY_HEADER_BYTES = 5


class OversizedEventError(BadEvent):
    """An event exceeds `max_event_bytes` or a topic's `max.message.bytes`."""


def extract_payload(value: bytes, max_bytes: int) -> bytes:
    """Return `unframed(value)`, or raise `OversizedEventError` if `value` is longer than `max_bytes`."""
    if len(value) > max_bytes:
        raise OversizedEventError(f"{len(value)} bytes is over the limit of {max_bytes} (max_event_bytes)")
    return unframed(value)


def unframed(value: bytes) -> bytes:
    """Return `value` without a leading Schema Registry header or UTF-8 byte order mark."""
    if value.startswith(_SCHEMA_REGISTRY_MAGIC):
        return value[_SCHEMA_REGISTRY_HEADER_BYTES:]
    return value.removeprefix(BOM_UTF8)
