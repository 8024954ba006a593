"""Keeps the calls of judges and shadows within a tenant's daily budget, across processes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Protocol

from router.events.attempt import AttemptOutcome
from router.router import Router
from streams.state.spend import Purpose

_CATCH_UP_TIMEOUT_S = 30


class SpendState(Protocol):
    """The part of `streams.state.service.SharedState` that sampling needs."""

    async def wait_until_caught_up(self) -> None: ...

    def get_daily_spend(self, tenant: str, purpose: Purpose | None = None) -> float: ...

    def find_reached_limit(self, tenant: str, router: Router | None = None) -> str | None: ...

    def is_disabled(self, model: str) -> bool: ...

    def is_graded(self, decision_id: str) -> bool: ...

    def add_outcome(self, outcome: AttemptOutcome) -> None: ...


@dataclass(eq=False)
class _Reservation:
    tenant: str
    cost_usd: float
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)


class DailyBudget:
    """Admits calls for one purpose, at most `max_concurrency` at a time.

    Each admission first reads the outcomes topic to its end, and each call stays admitted until Kafka has
    its cost. So a budget is exceeded only by calls that were in flight when it ran out.
    """

    def __init__(self, state: SpendState, purpose: Purpose, max_concurrency: int) -> None:
        self._state = state
        self._purpose = purpose
        self._semaphore = asyncio.Semaphore(max_concurrency)
        self._reservations: list[_Reservation] = []

    @asynccontextmanager
    async def admit_call(
        self, tenant: str, daily_usd: float, expected_usd: float, router: Router
    ) -> AsyncIterator[bool]:
        """Yield whether the call may be made. Publish its cost before leaving the block.

        `router` has the `[limits]` of the routing worker, whose `--policy` this process can lack.
        Raises `TimeoutError` if the spend of other processes cannot be read.
        """
        async with self._semaphore:
            if not await self._wait_for_budget(tenant, daily_usd, router):
                yield False
                return
            reservation = _Reservation(tenant, expected_usd)
            self._reservations.append(reservation)
            try:
                yield True
            finally:
                self._reservations.remove(reservation)
                reservation.has_ended.set()

    async def _wait_for_budget(self, tenant: str, daily_usd: float, router: Router) -> bool:
        """Wait while this process's calls in flight are expected to use the rest of the budget."""
        while self._get_remaining_usd(tenant, daily_usd) > 0:
            async with asyncio.timeout(_CATCH_UP_TIMEOUT_S):
                await self._state.wait_until_caught_up()
            remaining_usd = self._get_remaining_usd(tenant, daily_usd)
            if remaining_usd <= 0 or self._state.find_reached_limit(tenant, router):
                break
            reservations = [other for other in self._reservations if other.tenant == tenant]
            if sum(other.cost_usd for other in reservations) < remaining_usd:
                return True
            await reservations[0].has_ended.wait()
        return False

    def _get_remaining_usd(self, tenant: str, daily_usd: float) -> float:
        return daily_usd - self._state.get_daily_spend(tenant, self._purpose)
