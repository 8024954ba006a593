"""Runs each stage in a Faust agent that receives complete batches over a channel.

Faust's topic consumer acknowledges a record even if the agent raises or Kafka rejects its output. It is
therefore disabled, and `BatchConsumer` fetches and commits instead.
"""

import asyncio
from collections.abc import AsyncIterable
from typing import NamedTuple

import faust
import faust.app
from aiokafka import ConsumerRecord

from streams.stages.base import Stage


class FaustApp(faust.App):
    class BootStrategy(faust.app.BootStrategy):
        enable_kafka = False
        enable_web = False  # it cannot respond while the event loop is blocked; see health.py

    def __init__(self) -> None:
        super().__init__("turnout", loop=asyncio.get_running_loop())

    async def on_first_start(self) -> None:
        """Skip creating Faust's table directory, since the app has no tables."""
        self.flow_control.resume()


class _PendingBatch(NamedTuple):
    records: list[ConsumerRecord]
    completion: asyncio.Future[None]


class AgentStage:
    """A `Stage` that runs `stage.process_batch` in an agent of `app`, and propagates its exceptions."""

    def __init__(self, app: FaustApp, name: str, stage: Stage) -> None:
        self._loop = app.loop
        self._stage = stage
        self._channel = app.channel(maxsize=1)

        @app.agent(self._channel, name=name)
        async def run_agent(batches: AsyncIterable[_PendingBatch]) -> None:
            async for records, completion in batches:
                try:
                    await stage.process_batch(records)
                except Exception as error:  # Faust would restart the agent and skip the batch
                    if not completion.cancelled():
                        completion.set_exception(error)
                else:
                    if not completion.cancelled():
                        completion.set_result(None)

    async def process_batch(self, records: list[ConsumerRecord]) -> None:
        batch = _PendingBatch(records, self._loop.create_future())
        await self._channel.put(batch)  # type: ignore[arg-type]
        await batch.completion

    async def flush(self) -> None:
        await self._stage.flush()
