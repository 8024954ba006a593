"""CPU time per event of the recorder against the routing worker, from startup to the last commit."""

import uuid

from benchmarks.harness import Result
from benchmarks.workers.environment import KafkaEnvironment, get_cpu_seconds, is_kafka_available, start_kafka
from tests.support.processes import wait_until


def run_benchmark(context):
    if not is_kafka_available():
        return
    event_count = max(context.scale_count(150_000), 30_000)
    with start_kafka(context) as broker:
        rounds = [_measure_round(context, broker, event_count) for _ in range(min(context.round_count, 3))]
    routing, recording = zip(*rounds, strict=True)
    yield Result("Recorder, CPU per decision", recording, "the routing worker", routing, limit=1)


def _measure_round(context, broker, event_count):
    """Return the CPU seconds per event to route a backlog, and then to record its decisions."""
    with KafkaEnvironment(context, broker) as environment:
        environment.produce_requests(event_count)
        topics = environment.topics
        return (
            _measure_cpu_per_event(environment, "route", "route", topics.requests, event_count),
            _measure_cpu_per_event(environment, "record", "record-decisions", topics.decisions, event_count),
        )


def _measure_cpu_per_event(environment, role, group_suffix, topic, event_count):
    group_prefix = uuid.uuid4().hex
    worker = environment.start_worker(role, group_prefix=group_prefix)
    wait_until(lambda: '"started"' in worker.log, "worker startup", interval_s=0.005)
    start_cpu_s = get_cpu_seconds(worker)
    worker.wait_until(
        lambda: environment.count_committed(f"{group_prefix}.{group_suffix}", topic) == event_count,
        "the last commit",
        timeout_s=600,
    )
    cpu_s = get_cpu_seconds(worker) - start_cpu_s
    worker.kill()
    return cpu_s / event_count
