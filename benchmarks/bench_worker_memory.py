"""Peak resident memory of a routing worker over a long run."""

import uuid

from benchmarks.harness import Result
from benchmarks.workers.environment import KafkaEnvironment, is_kafka_available, start_kafka


def run_benchmark(context):
    if not is_kafka_available():
        return
    event_count = context.scale_count(1_000_000)
    with start_kafka(context) as broker:
        peak_mb = _measure_peak_memory_mb(context, broker, event_count)
    yield Result(f"Routing worker, peak memory over {event_count:,} events", [peak_mb], limit=250, unit="MB")


def _measure_peak_memory_mb(context, broker, event_count):
    with KafkaEnvironment(context, broker) as environment:
        environment.produce_requests(event_count, compression="lz4")
        group_prefix = uuid.uuid4().hex
        worker = environment.start_worker("route", group_prefix=group_prefix)
        samples_bytes = []

        def sample_memory_and_check_drained():
            samples_bytes.append(worker.peak_memory)
            committed_count = environment.count_committed(
                f"{group_prefix}.route", environment.topics.requests
            )
            return committed_count == event_count

        worker.wait_until(sample_memory_and_check_drained, "the last commit", timeout_s=1800)
        return max(samples_bytes) / 1e6
