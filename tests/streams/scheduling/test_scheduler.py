from collections import Counter
from random import Random

import pytest

from streams.providers.config import Provider, ProviderSettings
from streams.scheduling.scheduler import Job, Scheduler


def build_job(offset, key=None, tenant="a", byte_count=1, provider=None):
    return Job(str(offset), 0, offset, key, (tenant, provider), byte_count, 0, 0, record=object())


def build_provider(name):
    return Provider(name, ProviderSettings(base_url="http://127.0.0.1:1"), {})


def take_jobs(scheduler):
    return list(iter(scheduler.take_job, None))


@pytest.mark.parametrize("seed", range(30))
def test_limits_key_order_and_the_commit_offset_hold_under_any_completion_order(seed):
    random = Random(seed)
    scheduler = Scheduler(max_running=5, max_bytes=20)
    providers = [None, build_provider("a"), build_provider("b")]
    jobs = [
        build_job(offset, *map(random.choice, ([None, 1, 2, 3], "abc", [1, 5, 30], providers)))
        for offset in range(80)
    ]
    unread = jobs.copy()
    pending = []
    running = []
    while unread or pending:
        batch = [unread.pop(0) for _ in range(min(len(unread), random.randrange(4)))]
        for job in batch:
            scheduler.add_job(job)
        pending += batch
        scheduler.resume_deferred(lambda _: False)
        running += take_jobs(scheduler)
        scheduler.evict_records(reversed(batch))
        assert bool(running) == bool(pending)
        assert len(running) == 1 or (len(running) <= 5 and sum(job.byte_count for job in running) <= 20)
        for job in running:
            assert job.key is None or job is next(other for other in pending if other.key == job.key)
        assert scheduler.get_first_pending_offset(0) == (pending[0].offset if pending else None)
        if running:
            job = running.pop(random.randrange(len(running)))
            if random.random() < 0.2:
                scheduler.defer_job(job)
            else:
                scheduler.finish_job(job)
                pending.remove(job)
    assert scheduler.pending_count == 0


def test_a_free_slot_goes_to_the_tenant_with_the_fewest():
    scheduler = Scheduler(max_running=5, max_bytes=1000)
    for offset in range(100):
        scheduler.add_job(build_job(offset))
    first_jobs = take_jobs(scheduler)
    for offset in range(100, 200):
        scheduler.add_job(build_job(offset, tenant="b"))
    tenants = Counter()
    for job in first_jobs:
        scheduler.finish_job(job)
        tenants[scheduler.take_job().queue_id[0]] += 1
    assert tenants == {"a": 2, "b": 2}


@pytest.mark.parametrize(("tenant_count", "byte_count"), [(16, 1), (5000, 1), (1, 500_000)])
def test_a_stalled_provider_leaves_slots_and_bytes_to_the_others(tenant_count, byte_count):
    scheduler = Scheduler(max_running=4096, max_bytes=64 * 2**20)
    stalled = build_provider("stalled")
    healthy = build_provider("healthy")
    for offset in range(5000):
        scheduler.add_job(build_job(offset, None, str(offset % tenant_count), byte_count, stalled))
    take_jobs(scheduler)
    for offset in range(5000, 5020):
        scheduler.add_job(build_job(offset, None, "0", byte_count, healthy))
    assert [job.provider for job in take_jobs(scheduler)] == [healthy] * 20


def test_providers_alternate_in_one_slot():
    scheduler = Scheduler(max_running=1, max_bytes=10)
    providers = [build_provider("a"), build_provider("b")]
    for offset in range(4):
        scheduler.add_job(build_job(offset, provider=providers[offset // 2]))
    offsets = []
    while job := scheduler.take_job():
        offsets.append(job.offset)
        scheduler.finish_job(job)
    assert offsets == [0, 2, 1, 3]


def test_waiting_jobs_keep_at_most_max_bytes_of_records():
    scheduler = Scheduler(max_running=4, max_bytes=25)
    jobs = [build_job(offset, key=1, byte_count=10) for offset in range(6)]
    for job in jobs:
        scheduler.add_job(job)
    take_jobs(scheduler)
    scheduler.evict_records(reversed(jobs))
    assert [job.record is not None for job in jobs] == [True, True, True, False, False, False]


def test_a_job_from_before_a_rebalance_keeps_its_slot_and_finishes_no_new_offset():
    scheduler = Scheduler(max_running=1, max_bytes=10)
    scheduler.add_job(build_job(0, key=1))
    scheduler.add_job(build_job(1, key=1))
    (old_job,) = take_jobs(scheduler)
    scheduler.discard_pending()
    new_job = build_job(0, key=1)
    scheduler.add_job(new_job)
    assert take_jobs(scheduler) == []
    scheduler.finish_job(old_job)
    assert scheduler.get_first_pending_offset(0) == 0
    assert take_jobs(scheduler) == [new_job]
