"""A concurrency limit that is fair between tenants."""

import asyncio
from collections import OrderedDict


class FairLimiter:
    """A semaphore whose next free slot goes to the waiting tenant that holds the fewest.

    Tenants with equal counts alternate, and each tenant's waiters are served in order.
    """

    def __init__(self, limit: int) -> None:
        self.in_flight_count = 0
        self._limit = limit
        self._slot_counts: dict[str | None, int] = {}
        self._waiters: OrderedDict[str | None, OrderedDict[asyncio.Future[None], None]] = OrderedDict()

    def try_acquire(self, tenant: str | None) -> bool:
        if self.in_flight_count >= self._limit:
            return False
        self.in_flight_count += 1
        self._slot_counts[tenant] = self._slot_counts.get(tenant, 0) + 1
        return True

    async def acquire(self, tenant: str | None) -> None:
        if self.try_acquire(tenant):
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(tenant, OrderedDict())[waiter] = None
        try:
            await waiter
        except asyncio.CancelledError:
            if waiter.cancelled():
                self._remove_waiter(tenant, waiter)
            else:  # canceled after the slot was granted
                self.release(tenant)
            raise

    def release(self, tenant: str | None) -> None:
        self.in_flight_count -= 1
        self._slot_counts[tenant] -= 1
        if not self._slot_counts[tenant]:
            del self._slot_counts[tenant]
        while self._waiters and self.in_flight_count < self._limit:
            self._wake_next_waiter()

    def _wake_next_waiter(self) -> None:
        tenant = self._select_tenant()
        waiter = next(iter(self._waiters[tenant]))
        self._waiters.move_to_end(tenant)
        self._remove_waiter(tenant, waiter)
        if not waiter.cancelled():
            self.try_acquire(tenant)
            waiter.set_result(None)

    def _select_tenant(self) -> str | None:
        # At most `limit` tenants hold a slot, which bounds this search.
        for tenant in self._waiters:
            if tenant not in self._slot_counts:
                return tenant
        return min(self._waiters, key=self._slot_counts.__getitem__)

    def _remove_waiter(self, tenant: str | None, waiter: asyncio.Future[None]) -> None:
        if waiters := self._waiters.get(tenant):
            waiters.pop(waiter, None)
            if not waiters:
                del self._waiters[tenant]
