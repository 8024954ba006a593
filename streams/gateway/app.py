"""Assembles the gateway, runs it, and drains it on shutdown."""

import asyncio
import gc
import os
import signal
from collections.abc import Coroutine, Mapping
from contextlib import AsyncExitStack, suppress
from typing import Any

import structlog
from aiohttp import web

from router.errors import TurnoutError
from streams.execution.executor import Executor
from streams.execution.http_checks import load_check_endpoints
from streams.gateway.admission import AdmissionControl
from streams.gateway.handler import RequestHandler
from streams.gateway.keys import load_keys
from streams.gateway.monitoring import GatewayHealth, GatewayMetrics
from streams.gateway.options import GatewayOptions
from streams.gateway.policies import PolicyFollower
from streams.gateway.publisher import EventPublisher
from streams.judge.sampler import open_sampler
from streams.kafka import clients
from streams.kafka.topics import Topics, ensure_topics
from streams.logs import configure_logging
from streams.policies.controls import Controls
from streams.policies.models import list_models
from streams.providers.client import ProviderClient
from streams.providers.config import load_providers
from streams.providers.file_limit import raise_open_file_limit
from streams.settings import Settings
from streams.state.service import SharedState
from streams.worker.health import HEARTBEAT_INTERVAL_S, serve_endpoints

_LISTEN_BACKLOG = 4096
_CLOSE_TIMEOUT_S = 0.5

log = structlog.get_logger()


def run_gateway(settings: Settings, options: GatewayOptions) -> None:
    """Run a gateway until SIGTERM or SIGINT. Raise `TurnoutError` or `OSError` if it fails."""
    configure_logging(settings)
    gateway = Gateway(settings, options)
    gc.set_threshold(50_000)  # reference counting frees a request, so frequent collections find little
    raise_open_file_limit()
    clients.run(_run_until_signal(gateway))


async def _run_until_signal(gateway: Gateway) -> None:
    stop_event = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
    await gateway.run(stop_event)


class Gateway:
    """The constructor raises `TurnoutError` for an invalid file or key, before any connection."""

    def __init__(
        self, settings: Settings, options: GatewayOptions, environ: Mapping[str, str] = os.environ
    ) -> None:
        self.port: int | None = None  # set once it accepts requests
        self._settings = settings
        self._options = options
        self._keys = load_keys(options.keys, options.host, environ)
        self._client = ProviderClient(load_providers(options.providers, environ))
        self._check_endpoints = load_check_endpoints(options.providers, environ)
        self._policies = PolicyFollower(settings)
        self._topics = Topics.of(settings)
        self._decisions = EventPublisher(settings, self._topics.decisions)
        self._outcomes = EventPublisher(settings, self._topics.outcomes)
        self._publishers = (self._decisions, self._outcomes)
        self._admission = AdmissionControl(options, self._publishers)
        self._metrics = GatewayMetrics(self._admission, self._publishers)
        self._health = GatewayHealth(settings, self._metrics, self._admission)
        self._exit_stack = AsyncExitStack()
        self._background_tasks: list[asyncio.Task[Any]] = []

    async def run(self, stop_event: asyncio.Event) -> None:
        """Serve until `stop_event` is set, then drain. Raise `TurnoutError` if an event was lost."""
        async with self._exit_stack:
            self._start_task(stop_event.wait())
            start_task = asyncio.create_task(self._start())
            try:
                await self._wait_for_first_task(start_task)
            finally:
                await _cancel_task(start_task)
            if self.port is not None:
                try:
                    await self._wait_for_first_task()
                finally:
                    await self._drain()
        log.info("stopped")

    async def _start(self) -> None:
        settings = self._settings
        stack = self._exit_stack
        http_port = stack.enter_context(serve_endpoints(settings, self._metrics, self._health))
        self._start_task(self._run_heartbeat())
        await clients.wait_for_broker(settings, settings.connect_timeout_s)
        log.info("listening", endpoints="metrics,health", host=settings.http_host, port=http_port)
        await ensure_topics(settings, self._topics.decisions, self._topics.outcomes, self._topics.policies)
        await self._policies.start()
        stack.push_async_callback(self._policies.stop)
        state = SharedState(settings, self._metrics, lambda: self._policies.watcher)
        stack.push_async_callback(self._client.close)
        await stack.enter_async_context(state)
        sampler = await stack.enter_async_context(
            open_sampler(settings, self._client, state, self._metrics, self._get_controls)
        )
        executor = Executor(
            self._client, self._check_endpoints, state.is_disabled, sampler, state.is_over_limit
        )
        stack.push_async_callback(executor.close)
        self._validate_policies(executor)
        self._start_task(self._policies.follow_topic())
        for publisher in self._publishers:
            task = self._start_task(publisher.publish_events())
            await _wait_for_first([task, self._create_task(publisher.has_connected.wait())])
        handler = RequestHandler(
            settings,
            self._options,
            self._keys,
            self._policies,
            state,
            executor,
            self._decisions,
            self._outcomes,
            self._admission,
            self._metrics,
            self._health,
        )
        await self._listen(handler)
        gc.freeze()  # startup objects live until exit, so collections can skip them
        log.info("started", host=self._options.host, port=self.port, tenants=len(self._keys.tenants))

    def _get_controls(self, tenant: str) -> Controls:
        return self._policies.watcher.get_controls(tenant)

    def _validate_policies(self, executor: Executor) -> None:
        """Require a provider, a key and each HTTP check for the live policies of the keys' tenants."""
        table = self._policies.watcher.table
        routers = {router for tenant in self._keys.tenants for router in table.list_routers(tenant)}
        self._client.providers.check_models(list_models(routers))
        for router in routers:
            executor.validate_policy(router.policy)

    async def _listen(self, handler: RequestHandler) -> None:
        options = self._options
        server = web.Server(
            handler.handle_request, handler_cancellation=True, access_log=None, auto_decompress=False
        )
        runner = web.ServerRunner(server, shutdown_timeout=_CLOSE_TIMEOUT_S)
        await runner.setup()
        self._exit_stack.push_async_callback(runner.cleanup)
        self._site = web.TCPSite(runner, options.host, options.port, backlog=_LISTEN_BACKLOG)
        try:
            await self._site.start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise TurnoutError(
                f"cannot listen on {options.host}:{options.port}: {cause}; see --port"
            ) from None
        self.port = runner.addresses[0][1]
        self._health.is_serving = True

    async def _drain(self) -> None:
        log.info("draining", requests=len(self._admission.tasks))
        await self._site.stop()
        if canceled_count := await self._admission.drain():
            log.warning("shutdown timed out; requests were canceled", requests=canceled_count)
        timeout_s = self._settings.drain_timeout_s
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                for publisher in self._publishers:
                    await publisher.wait_until_empty()
        if lost_count := sum(publisher.buffered_count for publisher in self._publishers):
            raise TurnoutError(
                f"Kafka did not acknowledge {lost_count} decisions and outcomes within {timeout_s:g} s "
                "(drain_timeout_s), so they may be lost"
            )

    async def _run_heartbeat(self) -> None:
        while True:
            self._health.record_heartbeat()
            if self.port is not None:
                watcher = self._policies.watcher
                self._metrics.policies = dict.fromkeys(sorted(watcher.table.get_live_versions()), 1)
                self._metrics.prices = dict.fromkeys(sorted(watcher.table.price_tables), 1)
                self._metrics.policies_rejected = watcher.rejected_count
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)

    def _create_task(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine)
        self._exit_stack.push_async_callback(_cancel_task, task)
        return task

    def _start_task(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task whose end stops the gateway."""
        task = self._create_task(coroutine)
        self._background_tasks.append(task)
        return task

    async def _wait_for_first_task(self, *other_tasks: asyncio.Task[Any]) -> None:
        await _wait_for_first([*self._background_tasks, *other_tasks])


async def _wait_for_first(tasks: list[asyncio.Task[Any]]) -> None:
    """Wait until one of `tasks` ends, and raise its error, if any."""
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()


async def _cancel_task(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])
