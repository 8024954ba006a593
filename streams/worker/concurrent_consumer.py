"""The consumer loop for a stage whose records finish after their batch, and in any order."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from streams.kafka.topic_ids import TopicIdMonitor
from streams.stages.base import ConcurrentStage, Stage
from streams.worker.consumer import BatchConsumer, BatchFetcher, Offsets


class ConcurrentConsumer(BatchConsumer):
    """Commits each partition only up to its first pending record.

    `agent` passes batches to `stage`. A drain waits up to `idle_timeout_s` for the running records, so that
    their offsets are committed. The rest continue after it.
    """

    def __init__(
        self,
        topic: str,
        client: AIOKafkaConsumer,
        fetcher: BatchFetcher,
        agent: Stage,
        topic_id_monitor: TopicIdMonitor,
        stage: ConcurrentStage,
        idle_timeout_s: float,
    ) -> None:
        super().__init__(topic, client, fetcher, agent, topic_id_monitor)
        self.stage = stage
        self._idle_timeout_s = idle_timeout_s
        self._is_draining = False

    async def drain(self) -> None:
        self._is_draining = True
        self.stage.is_paused = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self.stage.tasks.wait_until_idle(), self._idle_timeout_s)
        await super().drain()

    async def leave_group(self) -> None:
        await self.stage.prepare_revocation()
        await super().leave_group()

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        self.is_assigned = False
        self.stage.is_paused = True
        await self.stage.prepare_revocation()
        await super().on_partitions_revoked(revoked)
        self._processed_offsets = {}
        self.stage.discard_pending()
        self.stage.is_paused = self._is_draining

    async def _fetch_batch(self) -> tuple[list[ConsumerRecord], Offsets]:
        """While the stage is full, poll with all partitions paused, which keeps the group membership."""
        if self.stage.is_full:
            self.client.pause(*self.client.assignment())
            self.last_batch_time = time.monotonic()  # readiness then expects no fetch
        else:
            self.client.resume(*self.client.paused())
        return await super()._fetch_batch()

    def _take_finished_offsets(self) -> Offsets:
        offsets = {}
        for partition, processed_offset in self._processed_offsets.items():
            pending_offset = self.stage.get_first_pending_offset(partition.partition)
            offsets[partition] = processed_offset if pending_offset is None else pending_offset
        return offsets
