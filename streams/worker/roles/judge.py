"""The `judge` role: samples to ratings."""

from contextlib import aclosing

import structlog
from aiokafka import ConsumerRecord

from router.errors import BadEvent
from router.events.codec import parse_event
from router.events.request import DEFAULT_TENANT
from router.events.sample import Sample
from streams.judge.grading import Grader
from streams.judge.publisher import KafkaPublisher
from streams.judge.service import MAX_CONCURRENT_GRADES, JudgeService
from streams.kafka.grants import require_write_grants
from streams.logs import format_error_location
from streams.policies.dispatch import RouterTable
from streams.providers.client import ProviderClient
from streams.stages.tasks import TaskStage
from streams.worker.context import RoleContext

log = structlog.get_logger()


async def start_role(context: RoleContext) -> None:
    await require_write_grants(context.settings, context.topics.outcomes)
    watcher = await context.get_policy_watcher()
    stack = context.exit_stack
    client = await context.open_provider_client()
    _check_judges(watcher.table, client)
    # A worker without a policy of its own follows the `--policy` of the router that made each decision.
    archive = None if context.has_own_policy else await context.get_router_archive()
    state = await context.get_state()
    publisher = await stack.enter_async_context(aclosing(KafkaPublisher(context.settings)))
    metrics = context.metrics
    service = JudgeService(
        client, state, publisher, metrics, lambda tenant: watcher.table.list_routers(tenant)
    )

    async def grade_record(record: ConsumerRecord) -> bool:
        """A bad sample is not a dead letter, which would keep its prompt for longer than this topic does."""
        try:
            sample: Sample = parse_event(Sample, record.value)
            router = None
            if archive and watcher.table.local_router in watcher.table.list_routers(sample["tenant"]):
                router = await archive.find_router(sample["policy"], sample.get("prices"))
            return await service.grade_sample(sample, router)
        except Exception as error:
            if not metrics.grades["invalid"]:
                cause = str(error) if isinstance(error, BadEvent) else format_error_location(error)
                log.warning("invalid sample", partition=record.partition, offset=record.offset, cause=cause)
            metrics.grades["invalid"] += 1
            return True

    stage = TaskStage(grade_record, MAX_CONCURRENT_GRADES)
    await context.add_concurrent_consumer(
        context.topics.samples, context.groups.samples, stage, skip_gaps=True
    )


def _check_judges(table: RouterTable, client: ProviderClient) -> None:
    """Raise `TurnoutError` if the default policy's judge cannot be called. No tenant's can stop the start."""
    for router in table.list_routers(DEFAULT_TENANT):
        if judge := router.policy.judge:
            client.providers.check_models([Grader(judge, router, client).model])
