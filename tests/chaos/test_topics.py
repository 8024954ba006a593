"""Topic faults (rejected writes, truncation, deletion, added partitions) and non-request records."""

import json

import pytest

from tests.chaos import checker
from tests.chaos.harness import PARTITION_COUNTS
from tests.chaos.traffic import Disposition, TrafficGenerator
from tests.kafka.admin import GROUP_BY_TOPIC
from tests.support.workers import get_log_events, get_metric, wait_until_ready

pytestmark = pytest.mark.apache_kafka


def assert_exited_without_data_loss(harness, worker, topic):
    assert worker.wait() == 1
    assert harness.admin.get_full_name(topic) in worker.last_log_line
    assert harness.admin.get_lag("requests") > 0
    harness.check_safety()


@pytest.mark.parametrize("topic", [pytest.param("decisions", marks=pytest.mark.quick), "dead-letters"])
def test_rejected_produce_stops_the_worker(harness, topic):
    worker = wait_until_ready(harness.start_worker("route"))
    harness.admin.configure_topic(topic, {"max.message.bytes": 100})
    with harness.traffic.generate_load():
        worker.wait()
    assert_exited_without_data_loss(harness, worker, topic)
    harness.admin.configure_topic(topic, {"max.message.bytes": None})
    harness.drain_and_verify(harness.start_worker())


def test_deleted_dead_letter_topic_stops_the_worker(harness):
    worker = wait_until_ready(harness.start_worker("route", delivery_timeout_s=3))
    harness.admin.delete_topic("dead-letters")
    harness.traffic.send_invalid_record("requests")
    harness.traffic.send_burst()
    worker.wait()
    harness.admin.create_topic("dead-letters", 1)
    assert_exited_without_data_loss(harness, worker, "dead-letters")
    harness.drain_and_verify(harness.start_worker())


def test_many_invalid_records_do_not_block_valid_records_and_logging_is_rate_limited(harness):
    for _ in range(100):
        harness.traffic.send_mixed_traffic(1)
        for topic in ["requests"] * 80 + ["decisions", "outcomes"] * 10:
            harness.traffic.send_invalid_record(topic)
    worker = harness.start_worker()
    snapshot = harness.drain_and_verify(worker)
    assert len(snapshot.dead_lettered_positions) >= 10_000
    assert len(get_log_events(worker, "dead letters")) < 100


@pytest.mark.quick
def test_aborted_transactions_and_tombstones_are_not_routed(harness):
    transactional_traffic = harness.create_traffic_generator(
        {"transactional.id": harness.workers.topic_prefix}, seed=harness.rng.random()
    )
    producer = transactional_traffic.producer
    producer.init_transactions(120)
    worker = harness.start_worker()
    for disposition in (Disposition.IGNORED, Disposition.PROCESSED, Disposition.IGNORED):
        for topic in GROUP_BY_TOPIC:
            harness.traffic.send_record(topic, None, b"tombstone", Disposition.IGNORED)
        harness.traffic.send_burst(50)
        producer.begin_transaction()
        for _ in range(50):
            transactional_traffic.send_request(disposition)
        transactional_traffic.flush()
        wait_until_ready(worker)  # ensures that it fetches while the transaction is open
        worker.wait_until(
            lambda: get_metric(worker, "turnout_consumer_lag") >= 50, "the open transaction to count as lag"
        )
        status = json.loads(harness.workers.run_command("status", "--json").stdout)
        assert status["topics"][0]["lag"] >= 50
        if disposition is Disposition.PROCESSED:
            producer.commit_transaction(120)
        else:
            producer.abort_transaction(120)
    harness.drain_and_verify(worker)


def test_offset_out_of_range_stops_the_worker_or_logs_the_gap(harness):
    harness.traffic.send_burst()
    worker = harness.start_worker("route")
    harness.wait_for_zero_lag(worker, topics=["requests"])
    assert worker.stop() == 0
    for partition in range(3):
        harness.traffic.send_request(Disposition.IGNORED, partition=partition)
    harness.traffic.flush()
    harness.admin.truncate_topic("requests")
    harness.traffic.send_burst()

    expected_offsets = harness.admin.get_committed_offsets("requests")
    worker = harness.start_worker("route")
    assert worker.wait() == 1
    assert "before they were read" in worker.last_log_line
    assert harness.admin.get_committed_offsets("requests") == expected_offsets

    worker = harness.start_worker(on_offset_out_of_range="earliest")
    harness.wait_for_zero_lag(worker)
    assert [event["level"] for event in get_log_events(worker, "offset ")] == ["error"] * 3
    assert get_metric(worker, "turnout_offset_resets_total") == 3
    harness.drain_and_verify(worker)


def test_records_deleted_before_the_first_commit_log_a_warning(harness):
    harness.traffic.send_request(Disposition.IGNORED, partition=1)
    harness.traffic.flush()
    harness.admin.truncate_topic("requests")
    harness.traffic.send_burst(50)
    worker = harness.start_worker()
    harness.drain_and_verify(worker)
    events = get_log_events(worker, "no committed")
    assert [(event["partition"], event["resuming_at"]) for event in events] == [(1, 1)]


@pytest.mark.parametrize("topic", [pytest.param("requests", marks=pytest.mark.quick), "outcomes"])
def test_recreated_topic_stops_the_worker_and_is_consumed_from_offset_0(harness, topic):
    """The new topic's end offsets exceed the worker's positions, so no fetch is out of range."""
    role = "route" if topic == "requests" else "record"
    # With these timeouts the worker is still a group member on resume, and only a commit detects the change.
    worker = harness.start_worker(role, session_timeout_s=60, metadata_max_age_s=600)
    for index in range(12):
        harness.traffic.send_record(topic, None, b"%d" % index, Disposition.IGNORED)
    harness.wait_for_zero_lag(worker, topics=[topic])
    worker.suspend()
    harness.admin.delete_topic(topic)
    harness.admin.create_topic(topic, PARTITION_COUNTS[topic])
    harness.traffic = TrafficGenerator(
        harness.workers.broker, harness.workers.topic_prefix, harness.rng.random()
    )
    harness.traffic.send_burst(300)
    worker.resume()
    assert worker.wait() == 1
    assert f"{harness.admin.get_full_name(topic)} was deleted" in worker.last_log_line
    assert harness.admin.get_committed_offsets(topic) == {}
    harness.drain_and_verify(harness.start_worker(), skipped_rules=[checker.find_key_order_violations])


@pytest.mark.parametrize("topic", ["requests", "policies"])
def test_deleted_input_topic_stops_an_idle_worker(harness, topic):
    worker = wait_until_ready(harness.start_worker("route"))
    harness.admin.delete_topic(topic)
    assert worker.wait() == 1
    assert f"{harness.admin.get_full_name(topic)} was deleted" in worker.last_log_line


def test_partitions_added_at_runtime_are_consumed(harness):
    worker = harness.start_worker()
    with harness.traffic.generate_load():
        harness.wait_for_commit(worker)
        for topic in GROUP_BY_TOPIC:
            harness.admin.add_partitions(topic, total_count=5)
        harness.traffic.producer.list_topics(timeout=60)  # refreshes the producer's metadata
        for topic in GROUP_BY_TOPIC:
            worker.wait_until(
                lambda topic=topic: len(harness.admin.get_committed_offsets(topic)) == 5,
                f"a commit on every partition of {topic}",
            )
    harness.drain_and_verify(worker, skipped_rules=[checker.find_key_partition_changes])
