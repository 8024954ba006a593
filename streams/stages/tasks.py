"""A stage that runs a coroutine for each record, a bounded number at a time and in no order."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from aiokafka import ConsumerRecord

from streams.stages.task_pool import TaskPool

RETRY_DELAY_S = 2.0


class TaskStage:
    """A `ConcurrentStage`. `process_record` returns True once its results are durable, or False for a retry.

    Each try is a task of its own, so a record that waits delays neither a rebalance nor a shutdown.
    """

    def __init__(
        self, process_record: Callable[[ConsumerRecord], Awaitable[bool]], max_concurrency: int
    ) -> None:
        self.is_paused = False
        self.tasks = TaskPool(self._start_tasks)
        self._process_record = process_record
        self._max_concurrency = max_concurrency
        self._waiting: deque[ConsumerRecord] = deque()
        self._pending: set[tuple[int, int]] = set()  # partition and offset

    @property
    def is_full(self) -> bool:
        return bool(self._waiting)

    async def process_batch(self, records: list[ConsumerRecord]) -> None:
        self._waiting += records
        self._pending.update((record.partition, record.offset) for record in records)
        self._start_tasks()

    async def flush(self) -> None:
        """Nothing is buffered."""

    def get_first_pending_offset(self, partition: int) -> int | None:
        return min((offset for index, offset in self._pending if index == partition), default=None)

    async def prepare_revocation(self) -> None:
        await self.tasks.wait_until_idle()

    def discard_pending(self) -> None:
        self._waiting.clear()
        self._pending.clear()

    async def close(self) -> None:
        await self.tasks.cancel_all()

    def _start_tasks(self) -> None:
        while self._waiting and len(self.tasks) < self._max_concurrency and not self.is_paused:
            self.tasks.start_task(self._run_record(self._waiting.popleft()))

    async def _run_record(self, record: ConsumerRecord) -> None:
        position = (record.partition, record.offset)
        if await self._process_record(record):
            self._pending.discard(position)
            return
        await asyncio.sleep(RETRY_DELAY_S)
        if position in self._pending:
            self._waiting.appendleft(record)
