"""Wall-clock time of `turnout send`, at the base request count and at ten times that count."""

import time
from functools import partial
from itertools import cycle, islice

from benchmarks.harness import Result
from benchmarks.workers.environment import KafkaEnvironment, encode_requests, is_kafka_available, start_kafka


def run_benchmark(context):
    if not is_kafka_available():
        return
    base_count = context.scale_count(20_000)
    with start_kafka(context) as broker:
        measurements = [
            partial(_measure_send, context, broker, _write_requests(context, count), count)
            for count in (base_count, 10 * base_count)
        ]
        small, large = context.measure_interleaved(*measurements, round_count=min(context.round_count, 3))
    yield Result(f"`turnout send`, {10 * base_count:,} requests", large, f"{base_count:,}", small, limit=10)


def _write_requests(context, count):
    path = context.temp_directory / f"{count}.jsonl"
    with path.open("wb") as file:
        file.writelines(payload + b"\n" for payload in islice(cycle(encode_requests(context)), count))
    return path


def _measure_send(context, broker, path, expected_count):
    with KafkaEnvironment(context, broker) as environment:
        start_time = time.perf_counter()
        sender = environment.start_process("streams", "send", "requests", path)
        assert sender.wait(600) == 0, sender.log
        duration_s = time.perf_counter() - start_time
        assert environment.count_records(environment.topics.requests) == expected_count
    return duration_s
