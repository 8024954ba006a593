"""Keeps a trial's spend within its cap: a call is sent only if its maximum cost fits."""

import asyncio
from collections.abc import Awaitable, Callable

from streams.trial.journal import Entry, Journal


class CapReachedError(Exception):
    """The next call could take the spend over the cap."""


class Budget:
    def __init__(self, journal: Journal, max_usd: float) -> None:
        self._journal = journal
        self._max_usd = max_usd
        self._in_flight_count = 0
        self._call_ended = asyncio.Event()

    @property
    def remaining_usd(self) -> float:
        """What is left if every call of unknown cost, in flight or interrupted, costs its maximum."""
        return self._max_usd - self._journal.spent_usd - self._journal.reserved_usd

    async def run_call_once(
        self, key: str, max_cost_usd: float, send: Callable[[], Awaitable[Entry]]
    ) -> Entry:
        """Return the journal's entry for `key`, calling `send` only if that has not been billed.

        Waits for calls in flight to release their reservations. Raises `CapReachedError`.
        """
        if self._journal.is_billed(key):
            return self._journal.entries[key]
        while max_cost_usd > self.remaining_usd:
            if not self._in_flight_count:
                raise CapReachedError
            self._call_ended.clear()
            await self._call_ended.wait()
        self._journal.append_entry(Entry(key=key, max_cost_usd=max_cost_usd))
        self._in_flight_count += 1
        try:
            entry = await send()
            self._journal.append_entry(entry)
            return entry
        finally:
            self._in_flight_count -= 1
            self._call_ended.set()
