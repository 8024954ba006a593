"""What the roles of one worker share, and how a role adds its consumers and tasks."""

import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import structlog
from aiokafka import AIOKafkaConsumer

from router import Router
from router.cli import load_price_table
from router.policy.loading import load_policy
from router.routes import MissingPriceError
from streams.kafka import clients
from streams.kafka.group_start import commit_start_offsets
from streams.kafka.producer import BatchProducer, open_batch_producer
from streams.kafka.topic_ids import open_topic_id_monitor
from streams.kafka.topics import ConsumerGroups, Topics, ensure_topics
from streams.metrics import Metrics
from streams.policies.archive import RouterArchive
from streams.policies.watcher import PolicyWatcher
from streams.settings import Settings
from streams.stages.base import ConcurrentStage, DeadLetterWriter, Stage
from streams.state.service import SharedState
from streams.worker.agents import AgentStage, FaustApp
from streams.worker.concurrent_consumer import ConcurrentConsumer
from streams.worker.consumer import BatchConsumer, BatchFetcher, monitor_lag
lazy from streams.providers.client import ProviderClient
lazy from streams.providers.config import load_providers

type TaskFactory = Callable[[], Coroutine[Any, Any, None]]

log = structlog.get_logger()


class RoleContext:
    """The constructor raises `TurnoutError` for an invalid local file, before any connection to Kafka."""

    def __init__(self, settings: Settings, start_time_ms: int | None = None) -> None:
        self.settings = settings
        self.topics = Topics.of(settings)
        self.groups = ConsumerGroups.from_settings(settings)
        self.metrics = Metrics()
        self.exit_stack = AsyncExitStack()
        self.app = FaustApp()
        self.start_time_ms = start_time_ms or time.time_ns() // 1_000_000
        self.consumers: list[BatchConsumer] = []
        self.concurrent_stages: list[ConcurrentStage] = []
        self.task_factories: list[TaskFactory] = []
        self.policy_watcher: PolicyWatcher | None = None  # set by `get_policy_watcher`
        self._state: SharedState | None = None
        self._router_archive: RouterArchive | None = None
        if settings.roles != ("record",):
            self._local_policy = load_policy(settings.policy)
            prices = load_price_table(settings.prices)
            with suppress(MissingPriceError):  # the price may be published
                Router(self._local_policy, prices)
            self._local_prices = prices.shared
        if {"execute", "judge"} & set(settings.roles):
            self.providers = load_providers(settings.providers)

    @property
    def has_own_policy(self) -> bool:
        """False if the worker neither routes nor has `--policy`, and so follows that of the routers."""
        return "route" in self.settings.roles or "policy" in self.settings.model_fields_set

    async def prepare_topics(self) -> None:
        """Create the missing topics, and open the clients that monitor topic ids and end offsets."""
        settings = self.settings
        if created_topics := await ensure_topics(settings, *self.topics.get_required_topics(settings.roles)):
            log.info("topics created", topics=created_topics)
        self._topic_id_monitor = await self.exit_stack.enter_async_context(
            open_topic_id_monitor(settings, self.topics.get_input_topics(settings.roles))
        )
        self.add_task(self._topic_id_monitor.watch_ids)
        self._offset_client = await self.exit_stack.enter_async_context(
            clients.open_offset_consumer(settings)
        )

    async def get_policy_watcher(self) -> PolicyWatcher:
        """Return the worker's one watcher, which has read all that is published so far."""
        if self.policy_watcher is None:
            watcher = PolicyWatcher(
                self.settings,
                self._local_policy,
                self._local_prices,
                follows_announcements=not self.has_own_policy,
            )
            self.exit_stack.push_async_callback(watcher.stop)
            # The newest announcement counts as the live policy, so executors and judges make none.
            may_announce = bool({"route", "optimize"} & set(self.settings.roles))
            await watcher.start(announce=may_announce and self.has_own_policy)
            self.add_task(watcher.watch_topic)
            self.policy_watcher = watcher
        return self.policy_watcher

    async def get_state(self) -> SharedState:
        """Return the worker's one view of sessions and spend, once it has caught up."""
        if self._state is None:
            watcher = await self.get_policy_watcher()
            state = SharedState(self.settings, self.metrics, lambda: watcher)
            self._state = await self.exit_stack.enter_async_context(state)
        return self._state

    async def get_router_archive(self) -> RouterArchive:
        if self._router_archive is None:
            self._router_archive = RouterArchive(self.settings, self._local_policy, self._local_prices)
            await self._router_archive.refresh()
        return self._router_archive

    async def open_provider_client(self) -> ProviderClient:
        """Open one client per role, so that roles share no concurrency slots or circuit breakers."""
        return await self.exit_stack.enter_async_context(ProviderClient(self.providers))

    def add_task(self, create_coroutine: TaskFactory) -> None:
        """Run a task once every role has started. If it raises, the worker stops with its error."""
        self.task_factories.append(create_coroutine)

    async def open_producer(self, topic: str) -> BatchProducer:
        return await self.exit_stack.enter_async_context(open_batch_producer(self.settings, topic))

    async def open_dead_letter_writer(self) -> DeadLetterWriter:
        """Open one writer per stage, so that its `flush` waits for exactly that stage's dead letters."""
        return DeadLetterWriter(await self.open_producer(self.topics.dead_letters), self.metrics)

    async def add_consumer(self, topic: str, group: str, stage: Stage, **client_options: int) -> None:
        """Run `stage` on the batches of `topic`, in a Faust agent."""
        client, fetcher = await self._open_fetcher(self.settings, group, **client_options)
        agent = AgentStage(self.app, group, stage)
        self._register_consumer(BatchConsumer(topic, client, fetcher, agent, self._topic_id_monitor))

    async def add_concurrent_consumer(
        self,
        topic: str,
        group: str,
        stage: ConcurrentStage,
        *,
        skip_history: bool = False,
        skip_gaps: bool = False,
    ) -> None:
        """Like `add_consumer`. With `skip_history`, a new group starts at `start_time_ms`.

        With `skip_gaps`, records that Kafka deleted unread never stop the worker.
        """
        if skip_history:
            await commit_start_offsets(self.settings, topic, group, self.start_time_ms)
        overrides = {"on_offset_out_of_range": "earliest"} if skip_gaps else {}
        client, fetcher = await self._open_fetcher(self.settings.model_copy(update=overrides), group)
        agent = AgentStage(self.app, group, stage)
        idle_timeout_s = self.settings.drain_timeout_s / 2
        self._register_consumer(
            ConcurrentConsumer(topic, client, fetcher, agent, self._topic_id_monitor, stage, idle_timeout_s)
        )
        self.concurrent_stages.append(stage)
        self.add_task(stage.tasks.raise_first_error)
        self.exit_stack.push_async_callback(stage.tasks.cancel_all)

    async def _open_fetcher(
        self, settings: Settings, group: str, **client_options: int
    ) -> tuple[AIOKafkaConsumer, BatchFetcher]:
        client = await self.exit_stack.enter_async_context(
            clients.consumer(settings, group_id=group, auto_offset_reset="none", **client_options)
        )
        return client, BatchFetcher(client, settings, self.metrics)

    def _register_consumer(self, consumer: BatchConsumer) -> None:
        self.consumers.append(consumer)
        self.add_task(consumer.consume_batches)
        self.add_task(partial(monitor_lag, consumer, self._offset_client, self.metrics))
