"""Rebuilds the body of a decision that omits it, from the request's own record."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import TopicPartition

from router.errors import BadEvent
from router.events.codec import parse_request
from router.events.decision import Decision
from router.forwarding import forwarded
from streams.kafka.framing import unframed
from streams.kafka.record_loader import RecordLoader
from streams.scheduling.scheduler import is_below_share


class RequestLoader:
    """Reads only `topic`. It waits while the bodies in use fill their provider's share of `max_bytes`."""

    def __init__(self, records: RecordLoader, topic: str, max_bytes: int) -> None:
        self._records = records
        self._topic = topic
        self._max_bytes = max_bytes
        self._bytes_by_provider: Counter[str | None] = Counter()
        self._locks: defaultdict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._has_released = asyncio.Event()

    @asynccontextmanager
    async def open_body(self, decision: Decision) -> AsyncIterator[dict[str, Any] | None]:
        """Yield the body to send, or None if Kafka no longer has the request."""
        body = decision.get("request")
        origin = decision.get("origin")
        if body is not None or not origin or origin["topic"] != self._topic:
            yield body
            return
        provider = decision["provider"]
        byte_counts = self._bytes_by_provider
        async with self._locks[provider]:
            while not is_below_share(byte_counts[provider], self._max_bytes - byte_counts.total()):
                self._has_released.clear()
                await self._has_released.wait()
            partition = TopicPartition(self._topic, origin["partition"])
            record = await self._records.fetch_record(partition, origin["offset"])
            value = (record.value if record else None) or b""
            byte_counts[provider] += len(value)
        try:
            yield _rebuild_body(value, f"{self._topic}:{origin['partition']}:{origin['offset']}", decision)
        finally:
            byte_counts[provider] -= len(value)
            self._has_released.set()


def _rebuild_body(value: bytes, position: str, decision: Decision) -> dict[str, Any] | None:
    try:
        request = parse_request(unframed(value), position, decision["ts"])
    except BadEvent:
        return None
    # In a recreated topic, the offset holds another request.
    is_same_request = request["id"] == decision["id"] and request["tenant"] == decision["tenant"]
    return forwarded(request, decision) if is_same_request else None
