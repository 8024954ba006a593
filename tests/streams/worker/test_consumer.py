"""The commit order, with a real broker, a real Faust agent, and a stage that can fail at each step."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from streams.kafka import clients
from streams.kafka.topic_ids import open_topic_id_monitor
from streams.metrics import Metrics
from streams.worker.agents import AgentStage, FaustApp
from streams.worker.consumer import MAX_BATCH_BYTES, BatchConsumer, BatchFetcher


class FakeStage:
    """Records the value sizes of each batch, and raises `RuntimeError` in the method `failing_method`."""

    def __init__(self, failing_method=None):
        self.failing_method = failing_method
        self.batches = []
        self.flushed_count = 0
        self.batch_started = asyncio.Event()
        self.unblocked = asyncio.Event()
        self.unblocked.set()

    @property
    def processed_count(self):
        return sum(map(len, self.batches))

    async def process_batch(self, records):
        self.batch_started.set()
        await self.unblocked.wait()
        if self.failing_method == "process_batch":
            raise RuntimeError("process_batch")
        self.batches.append([len(record.value) for record in records])

    async def flush(self):
        if self.failing_method == "flush" and self.batches:
            self.failing_method = None  # a later successful flush must not commit the lost records
            raise RuntimeError("flush")
        self.flushed_count = self.processed_count


@pytest.fixture(autouse=True)
def backlog(topics, monkeypatch):
    monkeypatch.setattr("streams.worker.consumer.CHECKPOINT_INTERVAL_S", 0.05)
    topics.ensure_topics()
    topics.produce_records("requests", *[b"x"] * 50, partition=0)


@asynccontextmanager
async def start_consumer(topics, stage, **overrides):
    """Yield a `BatchConsumer` of the requests topic, and the task that runs it."""
    settings = topics.settings.model_copy(update=overrides)
    topic = topics.get_full_name("requests")
    app = FaustApp()
    agent_stage = AgentStage(app, "test", stage)
    async with (
        clients.consumer(
            settings, group_id=topics.get_full_name("route"), auto_offset_reset="none"
        ) as client,
        open_topic_id_monitor(settings, [topic]) as topic_id_monitor,
        app,
    ):
        fetcher = BatchFetcher(client, settings, Metrics())
        consumer = BatchConsumer(topic, client, fetcher, agent_stage, topic_id_monitor)
        consumer_task = asyncio.create_task(consumer.consume_batches())
        try:
            yield consumer, consumer_task
        finally:
            consumer_task.cancel()


def count_committed_records(topics):
    return sum(topics.get_committed_offsets("requests").values())


async def wait_until(condition):
    async with asyncio.timeout(120):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("failing_method", ["process_batch", "flush"])
def test_stage_error_stops_the_consumer_and_blocks_commits_on_revoke_and_drain(topics, failing_method):
    async def run_scenario():
        async with start_consumer(topics, FakeStage(failing_method)) as (consumer, consumer_task):
            with pytest.raises(RuntimeError, match=failing_method):
                await consumer_task
            await consumer.on_partitions_revoked([])
            with pytest.raises(RuntimeError, match=failing_method):
                await consumer.drain()

    clients.run(run_scenario())
    assert count_committed_records(topics) == 0


def test_drain_finishes_and_commits_only_the_in_flight_batch(topics):
    async def run_scenario():
        stage = FakeStage()
        stage.unblocked.clear()
        async with start_consumer(topics, stage, batch_records=20) as (consumer, consumer_task):
            await stage.batch_started.wait()
            drain_task = asyncio.create_task(consumer.drain())
            assert await asyncio.to_thread(count_committed_records, topics) == 0
            assert not drain_task.done()
            stage.unblocked.set()
            await asyncio.gather(drain_task, consumer_task)
        return stage

    stage = clients.run(run_scenario())
    assert len(stage.batches) == 1
    assert 0 < count_committed_records(topics) == stage.flushed_count <= 20


@pytest.mark.apache_kafka
def test_highly_compressed_fetch_is_split_into_bounded_batches(topics):
    topics.configure_topic("requests", {"compression.type": "zstd"})
    topics.produce_records("requests", *[bytes(1_000_000)] * 60, partition=0)

    async def measure_largest_batch():
        stage = FakeStage()
        async with start_consumer(topics, stage, max_event_bytes=2**27):  # two records per poll
            await wait_until(lambda: stage.processed_count == 110)
        return max(map(sum, stage.batches))

    assert clients.run(measure_largest_batch()) <= MAX_BATCH_BYTES + 2_000_000
