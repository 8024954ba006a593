"""Selects the next decision: in order within a key, fair between tenants and providers, within limits."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from aiokafka import ConsumerRecord

from streams.providers.config import Provider

type QueueId = tuple[str, Provider | None]  # a tenant, and the provider of the decision's model

_MAX_USED_TO_FREE_RATIO = 3  # so one provider gets three quarters of what the others leave


@dataclass(slots=True, eq=False, repr=False)
class Job:
    """One decision. While it waits, `record` can be evicted, and is then read again by its offset."""

    decision_id: str
    partition: int
    offset: int
    key: int | None  # a hash of the partition and the record's key; None for no order
    queue_id: QueueId
    byte_count: int
    request_time_ms: int  # the decision's `ts`
    decision_time_ms: int  # the timestamp of its record
    record: ConsumerRecord | None
    successor: Job | None = None  # the next job with the same key

    @property
    def provider(self) -> Provider | None:
        return self.queue_id[1]


@dataclass(slots=True)
class _Queue:
    max_running: int
    running_count: int = 0
    jobs: deque[Job] = field(default_factory=deque)


@dataclass(slots=True)
class _ProviderLoad:
    running_count: int = 0
    running_bytes: int = 0
    # The queues that are non-empty and below their limit.
    ready_queues: OrderedDict[QueueId, _Queue] = field(default_factory=OrderedDict)

    def select_queue(self) -> _Queue:
        # At most `max_running` queues have a running job, which bounds this search.
        for queue in self.ready_queues.values():
            if not queue.running_count:
                return queue
        return min(self.ready_queues.values(), key=lambda queue: queue.running_count)


class Scheduler:
    """A job is pending from `add_job` until `finish_job`, and running from `take_job`.

    `max_bytes` limits the running jobs, and separately the records that waiting jobs keep in memory.
    A tenant runs at most `max_concurrency` jobs for each provider. More would only wait for the provider, in
    slots that other providers and tenants need. Together, its tenants get only a share of each limit.
    """

    def __init__(self, max_running: int, max_bytes: int) -> None:
        self._max_running = max_running
        self._max_bytes = max_bytes
        self._running: set[Job] = set()
        self._running_bytes = 0
        self._waiting_bytes = 0
        self._pending: defaultdict[int, OrderedDict[int, Job]] = defaultdict(OrderedDict)  # by partition
        self._last_job_by_key: dict[int, Job] = {}
        self._queues: dict[QueueId, _Queue] = {}
        self._loads: defaultdict[Provider | None, _ProviderLoad] = defaultdict(_ProviderLoad)
        self._deferred: list[Job] = []

    @property
    def pending_count(self) -> int:
        return sum(map(len, self._pending.values()))

    def get_first_pending_offset(self, partition: int) -> int | None:
        return next(iter(self._pending[partition]), None)

    def add_job(self, job: Job) -> None:
        """Add the jobs of a partition in offset order."""
        self._pending[job.partition][job.offset] = job
        self._waiting_bytes += _count_cached_bytes(job)
        predecessor = None
        if job.key is not None:
            predecessor = self._last_job_by_key.get(job.key)
            self._last_job_by_key[job.key] = job
        if predecessor:
            predecessor.successor = job
        else:
            self._enqueue_job(job)

    def evict_records(self, jobs: Iterable[Job]) -> None:
        """Drop the records of waiting `jobs`, in the given order, until the rest fit in `max_bytes`."""
        for job in jobs:
            if self._waiting_bytes <= self._max_bytes:
                return
            if job not in self._running:
                self._waiting_bytes -= _count_cached_bytes(job)
                job.record = None

    def take_job(self) -> Job | None:
        """Start the next job of the queue with the fewest running, or return None if none may start."""
        queues = [load.select_queue() for load in self._loads.values() if self._can_start(load)]
        if not queues:
            return None
        queue = min(queues, key=lambda queue: queue.running_count)
        job = queue.jobs[0]
        if self._running and self._running_bytes + job.byte_count > self._max_bytes:
            return None
        queue.jobs.popleft()
        queue.running_count += 1
        # The provider and the queue move to the end, so that those with equal counts alternate.
        load = self._loads.pop(job.provider)
        self._loads[job.provider] = load
        del load.ready_queues[job.queue_id]
        load.running_count += 1
        load.running_bytes += job.byte_count
        self._update_queue(job.queue_id)
        self._running.add(job)
        self._running_bytes += job.byte_count
        self._waiting_bytes -= _count_cached_bytes(job)
        return job

    def finish_job(self, job: Job) -> None:
        self._release_slot(job)
        pending = self._pending[job.partition]
        if pending.get(job.offset) is not job:  # it was running at `discard_pending`
            return
        del pending[job.offset]
        if job.successor:
            self._enqueue_job(job.successor)
            job.successor = None
        elif job.key is not None:
            del self._last_job_by_key[job.key]

    def defer_job(self, job: Job) -> None:
        """Release the slot of a job just taken. It keeps its key's later jobs waiting."""
        self._release_slot(job)
        self._waiting_bytes += _count_cached_bytes(job)
        self._deferred.append(job)

    def resume_deferred(self, is_blocked: Callable[[Job], bool]) -> None:
        deferred = self._deferred
        self._deferred = []
        for job in deferred:
            if is_blocked(job):
                self._deferred.append(job)
            else:
                self._enqueue_job(job)

    def discard_pending(self) -> None:
        """Forget all offsets and waiting jobs. The running jobs keep their slots until they finish."""
        self._pending.clear()
        self._last_job_by_key.clear()
        self._deferred.clear()
        self._waiting_bytes = 0
        for job in self._running:
            job.successor = None
        for queue_id, queue in list(self._queues.items()):
            queue.jobs.clear()
            self._update_queue(queue_id)

    def _enqueue_job(self, job: Job) -> None:
        if job.queue_id not in self._queues:
            max_running = job.provider.max_concurrency if job.provider else self._max_running
            self._queues[job.queue_id] = _Queue(max_running)
        self._queues[job.queue_id].jobs.append(job)
        self._update_queue(job.queue_id)

    def _release_slot(self, job: Job) -> None:
        self._running.remove(job)
        self._running_bytes -= job.byte_count
        load = self._loads[job.provider]
        load.running_count -= 1
        load.running_bytes -= job.byte_count
        self._queues[job.queue_id].running_count -= 1
        self._update_queue(job.queue_id)

    def _update_queue(self, queue_id: QueueId) -> None:
        queue = self._queues[queue_id]
        _, provider = queue_id
        ready_queues = self._loads[provider].ready_queues
        if queue.jobs and queue.running_count < queue.max_running:
            ready_queues[queue_id] = queue
            return
        ready_queues.pop(queue_id, None)
        if not queue.running_count:
            del self._queues[queue_id]

    def _can_start(self, load: _ProviderLoad) -> bool:
        return (
            bool(load.ready_queues)
            and is_below_share(load.running_count, self._max_running - len(self._running))
            and is_below_share(load.running_bytes, self._max_bytes - self._running_bytes)
        )


def is_below_share(used_amount: int, free_amount: int) -> bool:
    """Return whether a provider that holds `used_amount` of a limit may take more of it.

    A stalled provider therefore leaves a part of the limit to the others.
    """
    return used_amount < _MAX_USED_TO_FREE_RATIO * free_amount


def _count_cached_bytes(job: Job) -> int:
    return job.byte_count if job.record else 0
