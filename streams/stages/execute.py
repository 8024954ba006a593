"""The stage that consumes decisions, calls the models, and produces outcomes and responses."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import structlog
from aiokafka import ConsumerRecord, TopicPartition
from xxhash import xxh3_128_intdigest

from router.errors import TurnoutError
from router.events.attempt import AttemptOutcome
from router.events.codec import parse_decision
from router.events.decision import Decision
from streams.execution.result import Result
from streams.kafka.framing import unframed
from streams.kafka.record_loader import RecordLoader
from streams.kafka.topics import Topics
from streams.metrics import Metrics
from streams.providers.client import ProviderClient
from streams.scheduling.history import ExecutionHistory
from streams.scheduling.publisher import ResponseAddress, ResultPublisher
from streams.scheduling.scheduler import Job, Scheduler
from streams.settings import Settings
from streams.stages.base import DeadLetterWriter, Rejection, get_trace_headers
from streams.stages.task_pool import TaskPool

type RunDecision = Callable[[Decision, list[AttemptOutcome]], Awaitable[Result]]

_MAINTENANCE_INTERVAL_S = 0.1

log = structlog.get_logger()


@dataclass(repr=False, eq=False)
class ExecuteStage:
    """A `ConcurrentStage`. `run_decision` gets a decision and the outcomes of its interrupted execution."""

    settings: Settings
    executor_id: bytes
    run_decision: RunDecision
    client: ProviderClient
    history: ExecutionHistory
    records: RecordLoader
    publisher: ResultPublisher
    dead_letters: DeadLetterWriter  # on a producer that `publisher` flushes
    metrics: Metrics

    def __post_init__(self) -> None:
        settings = self.settings
        self.is_paused = False
        self.tasks = TaskPool(self._start_jobs)
        self._topic = Topics.of(settings).decisions
        self._scheduler = Scheduler(settings.max_running, settings.max_running_bytes)
        self._running_ids: set[str] = set()
        self._is_history_current = False
        self._has_dead_letters = False
        self._renewal_time = time.monotonic()

    @property
    def is_full(self) -> bool:
        return self._scheduler.pending_count >= self.settings.max_pending

    async def process_batch(self, records: list[ConsumerRecord]) -> None:
        if not self._is_history_current:  # the partitions' previous owner has published its leases by now
            await self.history.catch_up()
            self._is_history_current = True
        jobs = [job for record in records if (job := self._create_job(record))]
        for job in jobs:
            self._scheduler.add_job(job)
        self._start_jobs()
        self._scheduler.evict_records(reversed(jobs))

    async def flush(self) -> None:
        if self._has_dead_letters:
            self._has_dead_letters = False
            await self.publisher.flush()
            self.dead_letters.log_summary()

    def get_first_pending_offset(self, partition: int) -> int | None:
        return self._scheduler.get_first_pending_offset(partition)

    async def prepare_revocation(self) -> None:
        await self._publish_leases()

    async def _publish_leases(self) -> None:
        """Lease the running decisions, so that their partitions' next owner waits for them."""
        if self._running_ids:
            self.publisher.add_leases(self.executor_id, self._running_ids, self.settings.session_timeout_s)
            await self.publisher.flush()

    def discard_pending(self) -> None:
        self._scheduler.discard_pending()
        self._is_history_current = False

    async def close(self) -> None:
        """Cancel the running calls, and publish what they cost. Their decisions are executed again."""
        if self.tasks:
            log.warning("calls canceled; the next executor repeats them", decisions=len(self.tasks))
            await self.tasks.cancel_all()
            await self.publisher.flush()

    async def renew_leases(self) -> None:
        """Run at all times, since a worker can lose its partitions without notice."""
        interval_s = self.settings.session_timeout_s / 3
        self._renewal_time = time.monotonic()
        while True:
            await asyncio.sleep(interval_s)
            await self._publish_leases()
            if self._has_lease_expired():  # a heartbeat must first show whether the partitions have moved
                await asyncio.sleep(interval_s)
            self._renewal_time = time.monotonic()

    async def run_maintenance(self) -> None:
        while True:
            await asyncio.sleep(_MAINTENANCE_INTERVAL_S)
            self._scheduler.resume_deferred(self._is_blocked)
            self._start_jobs()
            self.metrics.pending_decisions = self._scheduler.pending_count
            self.metrics.calls_in_flight = self.client.count_in_flight()
            self.metrics.open_circuits = dict.fromkeys(self.client.list_open_circuits(), 1)

    def _create_job(self, record: ConsumerRecord) -> Job | None:
        try:
            decision = parse_decision(unframed(record.value))
        except Exception as error:
            self.dead_letters.add_rejection(Rejection.from_error(record, error))
            self._has_dead_letters = True
            return None
        if (executor := decision.get("executor")) not in (None, "worker"):
            self.metrics.skipped_decisions[str(executor)] += 1
            return None
        provider = self.client.providers.find_provider(decision["model"] or "")
        return Job(
            decision_id=decision["decision_id"],
            partition=record.partition,
            offset=record.offset,
            key=None if record.key is None else xxh3_128_intdigest(record.key, record.partition),
            queue_id=(decision["tenant"], provider),
            byte_count=len(record.value) + len(record.key or b""),
            request_time_ms=int(decision["ts"].timestamp() * 1000),
            decision_time_ms=record.timestamp,
            record=record,
        )

    def _has_lease_expired(self) -> bool:
        """Return whether this process was frozen, or cut off from Kafka, for a whole session timeout."""
        return time.monotonic() - self._renewal_time > self.settings.session_timeout_s

    def _start_jobs(self) -> None:
        if self.is_paused or self._has_lease_expired():
            return
        scheduler = self._scheduler
        while job := scheduler.take_job():
            if self.history.has_response(job.decision_id):
                self.metrics.skipped_decisions["duplicate"] += 1
                scheduler.finish_job(job)
                job.record = None
            elif self._is_blocked(job):
                scheduler.defer_job(job)
            else:
                self._running_ids.add(job.decision_id)
                self.tasks.start_task(self._run_job(job))

    def _is_blocked(self, job: Job) -> bool:
        """Return whether `job` may be running elsewhere, or may have a response that is not read yet."""
        history = self.history
        if job.decision_id in self._running_ids or job.decision_id in history.leases:
            return not history.has_response(job.decision_id)
        return not history.require_records(job.request_time_ms, job.decision_time_ms)

    async def _run_job(self, job: Job) -> None:
        decision, address = await self._load_decision(job)
        result = await self.run_decision(decision, self.history.get_outcomes(job.decision_id))
        self.publisher.add_result(result, address)
        await self.publisher.flush()
        self.history.add_response(job.decision_id)
        self._running_ids.remove(job.decision_id)
        self._scheduler.finish_job(job)
        status = result.event["status"]
        self.metrics.responses[status, result.event["error"] if status == "failed" else None] += 1
        self.metrics.response_latency.observe_timestamps([job.decision_time_ms])

    async def _load_decision(self, job: Job) -> tuple[Decision, ResponseAddress]:
        partition = TopicPartition(self._topic, job.partition)
        record = job.record or await self.records.fetch_record(partition, job.offset)
        job.record = None
        if record is None:
            raise TurnoutError(
                f"Kafka deleted offset {job.offset} of {self._topic} partition {job.partition} "
                "before its decision was executed"
            )
        address = ResponseAddress(record.key, get_trace_headers(record), record.partition)
        return parse_decision(unframed(record.value)), address
