"""Consumer group membership: workers that join, leave, or are suspended past the session timeout."""

import time
from collections import Counter

import pytest

from tests.support.processes import wait_until
from tests.support.workers import wait_until_ready

pytestmark = pytest.mark.apache_kafka


def wait_for_rebalance(harness, worker, member_count):
    """Wait until `member_count` workers have partitions of both topics, and then for a commit."""

    def is_balanced():
        return all(
            harness.admin.count_assigned_members(topic) == member_count for topic in ("requests", "decisions")
        )

    worker.wait_until(is_balanced, f"{member_count} workers to be assigned partitions")
    harness.wait_for_commit(worker)


def test_graceful_rebalances_produce_no_duplicate_decisions(harness):
    with harness.traffic.generate_load():
        first_worker = harness.start_worker(session_timeout_s=30)
        wait_for_rebalance(harness, first_worker, 1)
        second_worker = harness.start_worker(session_timeout_s=30)
        wait_for_rebalance(harness, second_worker, 2)
        assert first_worker.stop() == 0
        wait_for_rebalance(harness, second_worker, 1)
    snapshot = harness.drain_and_verify(second_worker)
    assert len(snapshot.decisions) == len(snapshot.stored_decision_ids)


def test_worker_suspended_past_the_session_timeout_is_evicted_and_rejoins(harness):
    suspended_worker = harness.start_worker()
    active_worker = harness.start_worker()
    with harness.traffic.generate_load():
        wait_for_rebalance(harness, wait_until_ready(suspended_worker), 2)
        suspended_worker.suspend()
        # The suspended worker may hold the store's write lock, so only routing is guaranteed to continue.
        active_worker.wait_until(
            lambda: harness.admin.count_assigned_members("requests") == 1, "the session to expire"
        )
        harness.wait_for_commit(active_worker)
        harness.check_safety()
        suspended_worker.resume()
        wait_for_rebalance(harness, suspended_worker, 2)
    harness.drain_and_verify(suspended_worker, active_worker)


@pytest.mark.quick
def test_evicted_worker_does_not_commit_stale_offsets(harness):
    """The offsets are reset while the worker is suspended, so every request must be routed again."""
    router = harness.start_worker("route")
    recorder = harness.start_worker("record")
    with harness.traffic.generate_load():
        router.wait_until(
            lambda: sum(harness.admin.get_committed_offsets("requests").values()) > 100, "a commit"
        )
        time.sleep(0.5)  # accumulate uncommitted offsets
        router.suspend()
    wait_until(lambda: harness.admin.is_group_empty("requests"), "the session to expire")
    offsets_before_reset = harness.admin.get_committed_offsets("requests")
    harness.admin.reset_offsets("requests")
    router.resume()
    harness.traffic.send_burst(10)
    snapshot = harness.drain_and_verify(router, recorder)
    decision_counts = Counter(decision.origin for decision in snapshot.decisions)
    counts_below_old_offsets = [
        decision_count
        for origin, decision_count in decision_counts.items()
        if origin.offset < offsets_before_reset.get(origin.partition, 0)
    ]
    assert min(counts_below_old_offsets) >= 2
