import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

from router.events.codec import encode_json
from streams.scheduling.requests import RequestLoader
from tests.support.execution import get_tier_router

REQUEST = {"id": 1, "prompt": "Hi"}


def test_bodies_of_a_stalled_provider_leave_bytes_to_the_others():
    value = encode_json(REQUEST)
    origin = {"topic": "requests", "partition": 0, "offset": 0}
    stalled, healthy = (
        get_tier_router().route(REQUEST | {"pin": model}) | {"request": None, "origin": origin}
        for model in ("a/tiny", "b/big")
    )

    async def fetch_record(partition, offset):
        return SimpleNamespace(value=value)

    async def open_bodies():
        loader = RequestLoader(SimpleNamespace(fetch_record=fetch_record), "requests", 4 * len(value))
        async with AsyncExitStack() as stack:
            tasks = [
                asyncio.create_task(stack.enter_async_context(loader.open_body(decision)))
                for decision in [stalled] * 5 + [healthy]
            ]
            await asyncio.sleep(0)
            assert [task.done() for task in tasks] == [True, True, True, False, False, True]
            await stack.aclose()
            assert all(await asyncio.gather(*tasks))

    asyncio.run(open_bodies())
