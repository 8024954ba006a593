"""SIGKILL at random times and at each crash point, and SIGTERM under load."""

import signal
import time

import pytest

from tests.chaos import checker
from tests.support.workers import wait_until_ready

pytestmark = pytest.mark.apache_kafka

# For each processing step: its crash points, and a worker role that reaches each.
CRASH_POINTS_BY_STEP = {
    "fetch": {"after-requests-fetch": "route", "after-decisions-fetch": "all"},
    "produce": {"before-decisions-send": "route", "before-dlq-send": "route"},
    "store-write": {
        "before-decisions-rename": "all",
        "after-decisions-rename": "all",
        "before-outcomes-rename": "all",
    },
    "commit": {
        "before-requests-commit": "route",
        "after-requests-commit": "route",
        "before-decisions-commit": "all",
    },
}


@pytest.mark.quick
def test_ten_sigkills_under_load_cause_no_loss_or_duplicate_rows(harness):
    with harness.run_store_reader():
        with harness.traffic.generate_load(200):
            for _ in range(10):
                worker = harness.start_worker("all", "fast-maintenance")
                harness.wait_for_commit(worker, harness.rng.choice(["requests", "decisions"]))
                time.sleep(harness.rng.random())
                worker.kill()
        harness.check_safety()
        snapshot = harness.drain_and_verify(harness.start_worker())
    assert len(snapshot.decisions) > len(snapshot.stored_decision_ids), (
        "expected duplicate decisions: no SIGKILL occurred between a produce and its commit"
    )


@pytest.mark.parametrize("step", CRASH_POINTS_BY_STEP)
def test_invariants_hold_after_sigkill_at_each_crash_point(harness, step):
    with harness.traffic.generate_load():
        for crash_point, role in CRASH_POINTS_BY_STEP[step].items():
            worker = harness.start_worker(role, f"{crash_point}={harness.rng.randint(1, 3)}")
            assert worker.wait() == -signal.SIGKILL, worker.log
            harness.check_safety()
    harness.drain_and_verify(harness.start_worker())


def test_invariants_hold_after_sigkill_between_lookups_and_their_rows(harness):
    with harness.traffic.generate_load():
        worker = harness.start_worker("all", "after-lookups-rename")
        assert worker.wait() == -signal.SIGKILL, worker.log
        harness.check_safety()
    harness.drain_and_verify(harness.start_worker())


def test_invariants_hold_after_sigkill_during_compaction(harness):
    with harness.run_store_reader():
        with harness.traffic.generate_load():
            # Crash on the second occurrence: a worker's first manifest write creates or repairs the store.
            for crash_point in ("before-manifest-rename", "after-manifest-rename", "after-hot-file-unlink"):
                worker = harness.start_worker("all", "fast-maintenance", f"{crash_point}=2")
                assert worker.wait() == -signal.SIGKILL, worker.log
                harness.check_safety()
        harness.drain_and_verify(harness.start_worker("all", "fast-maintenance"))
    assert list(harness.workers.store.glob("parquet/decisions/segments/*"))


@pytest.mark.parametrize(
    ("role", "crash_point"),
    [
        pytest.param("route", "before-decisions-send", marks=pytest.mark.quick),
        ("all", "before-decisions-rename"),
    ],
)
def test_checker_detects_premature_commits(harness, role, crash_point):
    harness.traffic.send_burst()
    assert harness.start_worker(role, "commit-on-fetch", crash_point).wait() == -signal.SIGKILL
    with pytest.raises(checker.InvariantError) as exc_info:
        harness.check_safety()
    assert exc_info.value.rules == {checker.find_premature_commits}


def test_sigterm_under_load_drains_without_duplicate_decisions(harness):
    with harness.traffic.generate_load(300):
        for _ in range(2):
            worker = wait_until_ready(harness.start_worker(session_timeout_s=30))
            harness.wait_for_commit(worker)
            time.sleep(harness.rng.random())
            assert worker.stop() == 0, worker.log
            harness.check_safety()
    snapshot = harness.drain_and_verify(harness.start_worker(session_timeout_s=30))
    assert len(snapshot.decisions) == len(snapshot.stored_decision_ids)
