"""Store faults: disk full, held locks, concurrent writers, relocation, restore and out-of-order outcomes."""

import shutil
import signal
import time

import pytest
from filelock import FileLock

from tests.chaos.snapshot import query_store
from tests.support.workers import get_metric, wait_until_ready

pytestmark = pytest.mark.apache_kafka

DAY_MS = 86_400_000


def assert_routing_continues_without_store(harness, worker):
    harness.traffic.send_burst()
    worker.wait_until(lambda: get_metric(worker, "turnout_store_errors_total") > 2, "three store errors")
    harness.wait_for_zero_lag(worker, topics=["requests"])
    assert harness.admin.get_lag("decisions") > 0
    harness.check_safety()


def wait_for_compaction(worker, store_directory):
    worker.wait_until(lambda: list(store_directory.glob("parquet/decisions/segments/*")), "a compaction")


def test_full_disk_delays_rows_without_loss(harness):
    worker = harness.start_worker("all", "disk-full")
    with harness.run_store_reader():
        harness.traffic.send_burst()
        harness.wait_for_zero_lag(worker)
        worker.send_signal(signal.SIGUSR1)
        assert_routing_continues_without_store(harness, worker)
        worker.send_signal(signal.SIGUSR2)
        harness.drain_and_verify(worker)


def test_held_write_lock_delays_rows_without_loss(harness):
    worker = wait_until_ready(harness.start_worker())
    with FileLock(harness.workers.store / "write.lock"):
        assert_routing_continues_without_store(harness, worker)
    harness.drain_and_verify(worker)


def test_held_maintenance_lock_logs_a_warning_and_does_not_block_writes(harness):
    worker = wait_until_ready(harness.start_worker("all", "fast-maintenance", stall_timeout_s=2))
    with FileLock(harness.workers.store / "upkeep.lock"):
        harness.traffic.send_burst()
        worker.wait_until(lambda: "upkeep.lock" in worker.log, "a warning that names the lock file")
        harness.drain_and_verify(worker)


def test_recorder_takes_over_a_shared_store_from_a_killed_recorder(harness):
    router = harness.start_worker("route")
    killed_recorder = harness.start_worker("record", "fast-maintenance")
    surviving_recorder = harness.start_worker("record", "fast-maintenance")
    with harness.run_store_reader():
        with harness.traffic.generate_load():
            surviving_recorder.wait_until(
                lambda: harness.admin.count_assigned_members("decisions") == 2,
                "both recorders to be assigned partitions",
            )
            for _ in range(3):
                harness.wait_for_commit(killed_recorder, "decisions")
            killed_recorder.kill()
            harness.check_safety()
        harness.drain_and_verify(router, surviving_recorder)


def test_recorders_in_different_groups_write_no_duplicate_rows(harness):
    """Simulates a second deployment that has its own consumer groups and the same store directory."""
    worker = harness.start_worker("all", "fast-maintenance")
    group_prefix = f"{harness.workers.topic_prefix}-second"
    second_recorder = harness.start_worker("record", "fast-maintenance", group_prefix=group_prefix)
    with harness.traffic.generate_load():
        wait_until_ready(second_recorder)
        for _ in range(3):
            harness.wait_for_commit(worker, "decisions")
    harness.drain_and_verify(worker, second_recorder)


@pytest.mark.parametrize("relocate_store", [shutil.move, shutil.copytree], ids=["moved", "copied"])
def test_recording_resumes_in_a_relocated_store(harness, relocate_store):
    original_store = harness.workers.store
    worker = harness.start_worker("all", "fast-maintenance")
    with harness.traffic.generate_load():
        wait_for_compaction(worker, original_store)
    worker.kill()
    expected_count = query_store(original_store, "SELECT count(*) FROM decisions")
    harness.workers.store = relocate_store(original_store, original_store.with_name("relocated"))
    harness.traffic.send_burst()
    harness.drain_and_verify(harness.start_worker())
    if original_store.exists():
        assert query_store(original_store, "SELECT count(*) FROM decisions") == expected_count


def test_moving_an_open_store_stops_the_worker_without_recreating_it(harness):
    original_store = harness.workers.store
    worker = harness.start_worker()
    with harness.traffic.generate_load():
        harness.wait_for_commit(worker, "decisions")
        harness.workers.store = original_store.rename(original_store.with_name("relocated"))
        assert worker.wait() == 1
    assert str(original_store) in worker.last_log_line
    assert not original_store.exists()
    harness.drain_and_verify(harness.start_worker())


def test_backup_taken_under_load_is_complete_after_restore_and_offset_reset(harness):
    workers = harness.workers
    backup_directory = workers.directory / "backup"
    worker = harness.start_worker("all", "fast-maintenance", session_timeout_s=30)
    with harness.traffic.generate_load():
        wait_for_compaction(worker, workers.store)
        assert workers.run_command("store", "backup", backup_directory).returncode == 0
    harness.traffic.send_burst(50)
    final_row_count = len(harness.drain_and_verify(worker).stored_decision_ids)
    shutil.rmtree(workers.store)

    assert workers.run_command("store", "restore", backup_directory).returncode == 0
    assert 0 < len(harness.take_snapshot().stored_decision_ids) < final_row_count
    for topic in ("decisions", "outcomes"):
        harness.admin.reset_offsets(topic)
    harness.drain_and_verify(harness.start_worker("record"))


def test_early_duplicate_partial_and_clock_skewed_outcomes_are_merged(harness):
    rng = harness.rng
    now_ms = time.time_ns() // 1_000_000
    harness.admin.configure_topic("outcomes", {"message.timestamp.after.max.ms": 30 * DAY_MS})
    decision_ids = [decision_id for _ in range(200) if (decision_id := harness.traffic.send_request())]

    def send_outcomes():
        for decision_id in decision_ids * 2:
            timestamp_ms = now_ms + rng.randint(-3, 3) * DAY_MS
            field = rng.choice(["quality", "cost_usd", "latency_ms"])
            # A rating without `attempt` would belong to the attempt that served, which changes over time.
            attempts = [1, 2] if field == "quality" else [None, 1, 2]
            part = {field: rng.random(), "attempt": rng.choice(attempts)}
            for _ in range(rng.choice([1, 1, 2])):
                harness.traffic.send_outcome(decision_id, timestamp_ms, shadow=rng.random() < 0.1, **part)

    recorder = harness.start_worker("record", "fast-maintenance")
    send_outcomes()
    harness.wait_for_zero_lag(recorder, topics=["outcomes"])
    assert not query_store(harness.workers.store, "FROM routed")
    router = harness.start_worker("route")
    send_outcomes()
    snapshot = harness.drain_and_verify(router, recorder)

    expected_cost = sum(
        values["cost_usd"] or 0 for (*_, is_shadow), values in snapshot.outcome_rows if not is_shadow
    )
    assert query_store(harness.workers.store, "SELECT count(*), sum(cost_usd) FROM routed") == [
        (200, pytest.approx(expected_cost))
    ]
