"""The `execute` role: decisions to responses and outcomes."""

import asyncio
import uuid

import structlog

from router import Router
from router.errors import TurnoutError
from router.events.request import DEFAULT_TENANT
from streams.execution.executor import Executor
from streams.execution.http_checks import load_check_endpoints
from streams.judge.sampler import open_sampler
from streams.kafka import clients
from streams.kafka.grants import require_write_grants
from streams.kafka.producer import open_batch_producer
from streams.kafka.record_loader import RecordLoader
from streams.kafka.topics import require_uncompacted_topics
from streams.policies.archive import RouterArchive
from streams.policies.dispatch import RouterTable
from streams.policies.models import list_models
from streams.providers.client import ProviderClient
from streams.providers.config import Providers
from streams.scheduling.history import ExecutionHistory
from streams.scheduling.publisher import ResultPublisher
from streams.scheduling.requests import RequestLoader
from streams.scheduling.runner import DecisionRunner
from streams.stages.base import DeadLetterWriter
from streams.stages.execute import ExecuteStage
from streams.worker.context import RoleContext

# Stopping during a Kafka outage would discard answers that are paid for, so writes wait for its end.
_DELIVERY_TIMEOUT_S = 1e6
_SCAN_FETCH_WAIT_MS = 10

log = structlog.get_logger()


async def start_role(context: RoleContext) -> None:
    settings = context.settings
    executor_id = uuid.uuid4().hex.encode()
    routers = await context.get_router_archive()
    client = await context.open_provider_client()
    executor = await _open_executor(context, client)
    await _check_policies(context, executor, routers)
    publisher, dead_letters = await _open_publisher(context)
    history = await _open_history(context, executor_id)
    records = await _open_record_loader(context)
    requests = RequestLoader(records, context.topics.requests, settings.max_running_bytes)
    runner = DecisionRunner(
        executor, routers, requests, await context.get_state(), publisher, context.metrics
    )
    stage = ExecuteStage(
        settings,
        executor_id,
        runner.run_decision,
        client,
        history,
        records,
        publisher,
        dead_letters,
        context.metrics,
    )
    context.add_task(stage.renew_leases)
    context.add_task(stage.run_maintenance)
    await context.add_concurrent_consumer(
        context.topics.decisions, context.groups.executions, stage, skip_history=True
    )


async def _open_executor(context: RoleContext, client: ProviderClient) -> Executor:
    stack = context.exit_stack
    check_endpoints = load_check_endpoints(context.settings.providers)
    watcher = await context.get_policy_watcher()
    state = await context.get_state()
    sampler = await stack.enter_async_context(
        open_sampler(context.settings, client, state, context.metrics, watcher.get_controls)
    )
    executor = Executor(client, check_endpoints, state.is_disabled, sampler, state.is_over_limit)
    stack.push_async_callback(executor.close)
    return executor


async def _check_policies(context: RoleContext, executor: Executor, archive: RouterArchive) -> None:
    """Raise `TurnoutError` unless the default policy has its providers, keys and HTTP checks.

    Another tenant's policy only causes a warning. It would otherwise stop all tenants at the next restart.
    """
    table = (await context.get_policy_watcher()).table
    default_routers = await asyncio.to_thread(_list_default_routers, context, table, archive)
    if not default_routers:
        context.providers.check_declared_keys()
    _check_routers(default_routers, context.providers, executor)
    for tenant in table.deployments:
        published_routers = set(table.list_routers(tenant)) - {table.local_router}
        try:
            _check_routers(published_routers, context.providers, executor)
        except TurnoutError as error:
            log.warning("a tenant's policy cannot be fully executed", tenant=tenant, cause=str(error))


def _check_routers(routers: set[Router], providers: Providers, executor: Executor) -> None:
    providers.check_models(list_models(routers))
    for router in routers:
        executor.validate_policy(router.policy)


def _list_default_routers(context: RoleContext, table: RouterTable, archive: RouterArchive) -> set[Router]:
    """Without its own policy, a worker expects the one that a router announced last."""
    routers = set(table.list_routers(DEFAULT_TENANT))
    if context.has_own_policy or table.local_router not in routers:
        return routers
    announced = archive.find_announced_router()
    if announced or context.settings.providers:
        routers.remove(table.local_router)
    return routers | {announced} if announced else routers


async def _open_publisher(context: RoleContext) -> tuple[ResultPublisher, DeadLetterWriter]:
    settings = context.settings.model_copy(update={"delivery_timeout_s": _DELIVERY_TIMEOUT_S})
    topics = context.topics
    output_topics = (topics.outcomes, topics.responses, topics.leases, topics.dead_letters)
    await require_write_grants(settings, *output_topics)
    await require_uncompacted_topics(settings, topics.responses, topics.outcomes, topics.dead_letters)
    outcomes, responses, leases, dead_letters = [
        await context.exit_stack.enter_async_context(open_batch_producer(settings, topic))
        for topic in output_topics
    ]
    publisher = ResultPublisher(outcomes, responses, leases, dead_letters)
    context.add_task(publisher.publish_batches)
    return publisher, DeadLetterWriter(dead_letters, context.metrics)


async def _open_history(context: RoleContext, executor_id: bytes) -> ExecutionHistory:
    settings = context.settings
    stack = context.exit_stack
    follower = await stack.enter_async_context(clients.consumer(settings))
    scanner = await stack.enter_async_context(
        clients.consumer(settings, fetch_max_wait_ms=_SCAN_FETCH_WAIT_MS)
    )
    history = ExecutionHistory(settings, follower, scanner, executor_id)
    await history.start()
    context.add_task(history.follow_topics)
    context.add_task(history.scan_on_demand)
    context.add_task(history.expire_leases)
    return history


async def _open_record_loader(context: RoleContext) -> RecordLoader:
    consumer = await context.exit_stack.enter_async_context(
        clients.consumer(context.settings, fetch_max_wait_ms=_SCAN_FETCH_WAIT_MS)
    )
    return RecordLoader(context.settings, consumer)
