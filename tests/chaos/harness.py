"""The topics, traffic, workers and store of one scenario, and the invariant checks on them."""

import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.chaos import checker
from tests.chaos.snapshot import take_snapshot
from tests.chaos.traffic import TrafficGenerator
from tests.kafka.admin import GROUP_BY_TOPIC, KafkaAdmin
from tests.support.processes import Process, wait_until
from tests.support.workers import WorkerManager

# Short timeouts reduce the time that a scenario waits for a fault to be detected.
WORKER_SETTINGS = {"policy": "structural", "session_timeout_s": 3, "metadata_max_age_s": 2, "http_port": 0}
# The counts differ, because the worker must not assume that topics are co-partitioned.
PARTITION_COUNTS = {"requests": 3, "decisions": 2, "outcomes": 2, "dead-letters": 1}


class ChaosHarness:
    def __init__(self, broker, topic_prefix, directory, seed):
        self.admin = KafkaAdmin(broker, topic_prefix)
        self.traffic = TrafficGenerator(broker, topic_prefix, seed)
        self.rng = self.traffic.rng
        self.workers = WorkerManager(broker, topic_prefix, directory, **WORKER_SETTINGS)
        for topic, partition_count in PARTITION_COUNTS.items():
            self.admin.create_topic(topic, partition_count)

    def start_worker(self, role="all", *faults, **settings):
        """Start a worker. Each of `faults` names a fault or a crash point in `fault_injector`."""
        launcher = ("tests.chaos.fault_injector", ",".join(faults)) if faults else ("streams",)
        return self.workers.start_worker(role, launcher, **settings)

    def create_traffic_generator(self, producer_config, seed=0):
        """Return an additional generator whose records are checked too."""
        return TrafficGenerator(
            self.workers.broker, self.workers.topic_prefix, seed, self.traffic.sent_records, producer_config
        )

    def take_snapshot(self):
        return take_snapshot(self.admin, self.traffic.sent_records, self.workers.store)

    def check_safety(self):
        """Check the invariants that must hold even during a fault."""
        checker.check_invariants(self.take_snapshot(), checker.SAFETY_RULES)

    def wait_for_zero_lag(self, *workers, topics=GROUP_BY_TOPIC, timeout_s=120):
        """Wait until `topics` have no lag. Fail immediately if one of `workers` exits."""

        def has_zero_lag(topic):
            for worker in workers:
                assert worker.is_running, f"a worker exited with status {worker.wait()}:\n{worker.log_tail}"
            return self.admin.get_lag(topic) == 0

        self.traffic.flush()
        for topic in topics:
            wait_until(partial(has_zero_lag, topic), f"zero lag on {topic}", timeout_s, interval_s=0.2)

    def wait_for_commit(self, worker, topic="requests"):
        """Wait until the committed offsets of `topic` change."""
        initial_offsets = self.admin.get_committed_offsets(topic)
        worker.wait_until(
            lambda: self.admin.get_committed_offsets(topic) != initial_offsets, f"a commit on {topic}"
        )

    def drain_and_verify(self, *workers, skipped_rules=()):
        """Wait for zero lag, stop `workers`, check every invariant, and return the snapshot."""
        self.wait_for_zero_lag(*workers)
        for worker in workers:
            assert worker.stop() == 0, worker.log_tail
        snapshot = self.take_snapshot()
        assert snapshot.decisions
        rules = [rule for rule in checker.FINAL_STATE_RULES if rule not in skipped_rules]
        checker.check_invariants(snapshot, rules)
        for process in self.workers.processes:
            assert "Traceback" not in process.log, process.log_tail
        return snapshot

    @contextmanager
    def run_store_reader(self, interval_s=0.3):
        """Query the store from another process until the block exits, and assert that no query failed."""
        script = Path(__file__).with_name("store_reader.py")
        command = [sys.executable, "-I", script, self.workers.store, str(interval_s)]
        reader = Process(command, self.workers.directory / "store-reader.log").start()
        try:
            yield reader
            reader.wait_until(lambda: "query 3:" in reader.log, "the first three query results")
            assert reader.stop() == 0, reader.log_tail
        finally:
            reader.kill()

    def close(self):
        self.workers.kill_all()
        self.admin.close()
