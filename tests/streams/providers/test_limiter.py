import asyncio
import random
from collections import Counter

import pytest

from streams.providers.limiter import FairLimiter


async def enqueue_tenants(limiter, tenants):
    """Queue a waiter for each of `tenants`. Return the list to which each is added once it has a slot."""
    granted = []

    async def acquire_slot(tenant):
        await limiter.acquire(tenant)
        granted.append(tenant)

    tasks = [asyncio.create_task(acquire_slot(tenant)) for tenant in tenants]
    await asyncio.sleep(0)
    assert not any(task.done() for task in tasks)
    return granted


def test_tenants_alternate_whatever_their_backlog():
    async def run_scenario():
        limiter = FairLimiter(1)
        await limiter.acquire("a")
        granted = await enqueue_tenants(limiter, "aaaaaabbcc")
        for _ in range(7):
            limiter.release(granted[-1] if granted else "a")
            await asyncio.sleep(0)
        return "".join(granted)

    assert asyncio.run(run_scenario()) == "abcabca"


def test_free_slots_go_to_the_tenant_that_holds_the_fewest():
    async def run_scenario():
        limiter = FairLimiter(8)
        assert all(limiter.try_acquire("a") for _ in range(8))
        granted = await enqueue_tenants(limiter, "a" * 50 + "b" * 50)
        for _ in range(6):
            limiter.release("a")
        await asyncio.sleep(0)
        return Counter(granted)

    assert asyncio.run(run_scenario()) == {"a": 2, "b": 4}  # each tenant now holds 4


@pytest.mark.parametrize("seed", range(20))
def test_cancellation_never_leaks_a_slot_or_exceeds_the_limit(seed):
    rng = random.Random(seed)
    limiter = FairLimiter(3)
    holders = set()
    holder_counts = []

    async def hold_slot(index, tenant):
        await limiter.acquire(tenant)
        holders.add(index)
        holder_counts.append(len(holders))
        try:
            for _ in range(rng.randrange(1, 4)):
                await asyncio.sleep(0)
        finally:
            holders.remove(index)
            limiter.release(tenant)

    async def run_scenario():
        tasks = [asyncio.create_task(hold_slot(index, rng.choice("abcd"))) for index in range(60)]
        for _ in range(40):
            await asyncio.sleep(0)
            rng.choice(tasks).cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() or task.exception() is None for task in tasks)

    asyncio.run(run_scenario())
    assert max(holder_counts) == 3
    assert limiter.in_flight_count == 0
