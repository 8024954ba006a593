"""Decides whether the gateway accepts a request, and tracks the requests in flight."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from streams.gateway.errors import ApiError
from streams.gateway.options import GatewayOptions
from streams.gateway.publisher import EventPublisher


class AdmissionControl:
    def __init__(self, options: GatewayOptions, publishers: Sequence[EventPublisher]) -> None:
        self.is_draining = False
        self.tasks: set[asyncio.Task[Any]] = set()
        self._options = options
        self._publishers = publishers
        self._request_bytes = 0

    def get_readiness_error(self) -> str | None:
        """Return why every request is refused, or None."""
        if self.is_draining:
            return "the gateway is shutting down"
        limit = self._options.buffer_bytes
        if sum(publisher.buffered_bytes for publisher in self._publishers) >= limit:
            return f"events that Kafka has not acknowledged fill --buffer-bytes={limit}"
        return None

    @contextmanager
    def admit_request(self, body_bytes: int) -> Iterator[None]:
        """Count the current task as a request in flight, or raise `ApiError`."""
        if cause := self.get_readiness_error() or self._get_overload_error(body_bytes):
            raise ApiError(503, "unavailable", cause, {"retry-after": "1"})
        task = asyncio.current_task()
        assert task
        self.tasks.add(task)
        self._request_bytes += body_bytes
        try:
            yield
        finally:
            self.tasks.discard(task)
            self._request_bytes -= body_bytes

    async def drain(self) -> int:
        """Wait `shutdown_timeout_s` for the requests in flight, cancel the rest, and return their count."""
        self.is_draining = True
        if not self.tasks:
            return 0
        _, pending = await asyncio.wait(self.tasks, timeout=self._options.shutdown_timeout_s)
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        return len(pending)

    def _get_overload_error(self, body_bytes: int) -> str | None:
        options = self._options
        if len(self.tasks) >= options.max_requests:
            return f"the requests in flight have reached --max-requests={options.max_requests}"
        if self.tasks and self._request_bytes + body_bytes > options.max_request_bytes:
            return f"the bodies in flight have reached --max-request-bytes={options.max_request_bytes}"
        return None
