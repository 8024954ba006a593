"""Starts a worker's roles, runs their tasks, and drains their consumers on shutdown."""

import asyncio
import gc
from contextlib import suppress
from importlib import import_module
from typing import Any

import structlog

from streams.kafka import clients
from streams.settings import Settings
from streams.worker.context import RoleContext, TaskFactory
from streams.worker.health import HEARTBEAT_INTERVAL_S, HealthMonitor, serve_endpoints

log = structlog.get_logger()


async def run_until_stopped(
    settings: Settings, stop_event: asyncio.Event, start_time_ms: int | None = None
) -> None:
    """Run a worker until `stop_event` is set, then drain it. Raise any error that ends it earlier.

    Setting `stop_event` again cancels the model calls that the drain waits for.
    """
    worker = Worker(settings, start_time_ms)
    worker_task = asyncio.create_task(worker.run())
    stop_task = asyncio.create_task(stop_event.wait())
    try:
        await asyncio.wait([worker_task, stop_task], return_when=asyncio.FIRST_COMPLETED)
        if not worker_task.done():
            stop_event.clear()
            worker_task.add_done_callback(lambda _: stop_event.set())
            await worker.drain(stop_event)
    finally:
        stop_task.cancel()
        worker_task.cancel()
        await asyncio.wait([worker_task])
        if not worker_task.cancelled():
            worker_task.result()
    log.info("stopped")


class Worker:
    def __init__(self, settings: Settings, start_time_ms: int | None = None) -> None:
        self._settings = settings
        self._context = RoleContext(settings, start_time_ms)
        self._metrics = self._context.metrics
        self._health = HealthMonitor(settings, self._metrics)

    async def run(self) -> None:
        """Connect and process records until canceled, or until a task raises."""
        settings = self._settings
        context = self._context
        async with context.exit_stack as stack:
            port = stack.enter_context(serve_endpoints(settings, self._metrics, self._health))
            stack.callback(asyncio.create_task(self._run_heartbeat()).cancel)
            await clients.wait_for_broker(settings, settings.connect_timeout_s)
            # Logged after connecting, so that a connection error is the only line of output.
            log.info("listening", endpoints="metrics,health", host=settings.http_host, port=port)
            await context.prepare_topics()
            for role in settings.roles:
                # Imported on demand, so that a worker with role "route" loads neither DuckDB nor Arrow.
                await import_module(f"streams.worker.roles.{role}").start_role(context)
            await stack.enter_async_context(context.app)
            self._health.consumers = context.consumers
            self._health.is_started = True
            gc.freeze()  # startup objects live until exit, so collections can skip them
            log.info("started", role=settings.role, broker=settings.broker)
            await _run_until_first_error(context.task_factories)

    async def drain(self, cancel_event: asyncio.Event) -> None:
        """Finish and commit the in-flight batches, then wait for model calls until `cancel_event`."""
        log.info("draining")
        try:
            async with asyncio.timeout(self._settings.drain_timeout_s):
                # `_health.consumers` is empty until startup completes, when there is nothing to drain.
                await asyncio.gather(*(consumer.drain() for consumer in self._health.consumers))
        except TimeoutError:
            log.warning("drain timed out; the next worker will reprocess the uncommitted records")
        stages = self._context.concurrent_stages
        if running_count := sum(len(stage.tasks) for stage in stages):
            log.info("waiting for model calls; a second signal cancels them", records=running_count)
            await self._wait_for_calls(cancel_event)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.drain_timeout_s):
                    await asyncio.gather(*(stage.close() for stage in stages))

    async def _wait_for_calls(self, cancel_event: asyncio.Event) -> None:
        stages = self._context.concurrent_stages
        waits = [consumer.leave_group() for consumer in self._context.consumers]
        waits += [stage.tasks.wait_until_idle() for stage in stages]
        futures: list[asyncio.Future[Any]] = [
            asyncio.gather(*waits),
            asyncio.create_task(cancel_event.wait()),
        ]
        timeout_s = self._settings.call_drain_timeout_s
        await asyncio.wait(futures, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for future in futures:
            future.cancel()
        await asyncio.gather(*futures, return_exceptions=True)

    async def _run_heartbeat(self) -> None:
        while True:
            self._health.record_heartbeat()
            if watcher := self._context.policy_watcher:
                self._metrics.policies = dict.fromkeys(sorted(watcher.table.get_live_versions()), 1)
                self._metrics.prices = dict.fromkeys(sorted(watcher.table.price_tables), 1)
                self._metrics.policies_rejected = watcher.rejected_count
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)


async def _run_until_first_error(task_factories: list[TaskFactory]) -> None:
    """Run the tasks concurrently. If one raises, cancel the others and raise its error."""
    try:
        async with asyncio.TaskGroup() as task_group:
            for create_coroutine in task_factories:
                task_group.create_task(create_coroutine())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
