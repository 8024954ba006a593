"""Latency from producing a request to consuming its decision, at a constant rate, on Apache Kafka."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from statistics import quantiles

from confluent_kafka import Consumer, Producer, TopicPartition

from benchmarks.harness import Result
from benchmarks.workers.environment import (
    PARTITION_COUNT,
    KafkaEnvironment,
    encode_requests,
    is_kafka_available,
    start_kafka,
)

WARMUP_S = 2
POLL_TIMEOUT_S = 60
# The worker roles to start, by deployment name.
DEPLOYMENTS = {
    "no recorder": ["route"],
    "a recorder beside it": ["route", "record"],
    "`--role all`": ["all"],
}


def run_benchmark(context):
    if not is_kafka_available():
        return
    launchers = [_start_echo, *(partial(_start_workers, roles) for roles in DEPLOYMENTS.values())]
    with start_kafka(context) as broker:
        for events_per_s, default_duration_s in ((100, 8), (2000, 5)):
            duration_s = max(4, context.scale_count(default_duration_s))
            echo_samples, *deployment_samples = context.measure_interleaved(
                *(
                    partial(_measure_p99, context, broker, events_per_s, duration_s, launcher)
                    for launcher in launchers
                )
            )
            for deployment, samples in zip(DEPLOYMENTS, deployment_samples, strict=True):
                name = f"p99 from request to decision at {events_per_s:,} events/s, {deployment}"
                yield Result(name, samples, "a bare aiokafka echo", echo_samples, limit=1.5)


def _start_echo(environment):
    return [environment.start_process("benchmarks.workers.echo")]


def _start_workers(roles, environment):
    return [environment.start_worker(role) for role in roles]


def _measure_p99(context, broker, events_per_s, duration_s, start_processes):
    with KafkaEnvironment(context, broker) as environment, ThreadPoolExecutor() as executor:
        environment.produce_requests(1)
        for process in start_processes(environment):
            process.wait_until(
                lambda: environment.count_records(environment.topics.decisions), "the first decision"
            )
        event_count = events_per_s * (WARMUP_S + duration_s)
        consume_future = executor.submit(_consume_decisions, environment, event_count + 1)
        send_times = _produce_at_rate(environment, events_per_s, event_count)
        receive_times = consume_future.result()
    latencies = [receive_times[key] - send_time for key, send_time in send_times.items()]
    return quantiles(latencies[events_per_s * WARMUP_S :], n=100)[-1]


def _produce_at_rate(environment, events_per_s, event_count):
    """Return send times by key. The load is open-loop, which avoids coordinated omission."""
    options = {"linger.ms": 0, "max.in.flight": 1, "socket.nagle.disable": True}  # batches only under load
    producer = Producer({"bootstrap.servers": environment.broker, **options})
    payloads = cycle(encode_requests(environment.context))
    send_times = {}
    start_time = time.perf_counter()
    for index in range(event_count):
        delay_s = start_time + index / events_per_s - time.perf_counter()
        if delay_s > 0:
            time.sleep(delay_s)
        key = b"%d" % index
        send_times[key] = time.perf_counter()
        producer.produce(environment.topics.requests, next(payloads), key)
        producer.poll(0)
    producer.flush()
    return send_times


def _consume_decisions(environment, expected_count):
    """Return the first receive time of each key."""
    options = {
        "group.id": environment.topic_prefix,
        "enable.auto.commit": False,
        "socket.nagle.disable": True,
    }
    consumer = Consumer({"bootstrap.servers": environment.broker, **options})
    topic = environment.topics.decisions
    consumer.assign([TopicPartition(topic, partition, 0) for partition in range(PARTITION_COUNT)])
    receive_times = {}
    while len(receive_times) < expected_count:
        if not (message := consumer.poll(POLL_TIMEOUT_S)):
            raise TimeoutError(
                f"no decision for {POLL_TIMEOUT_S} s: expected {expected_count}, got {len(receive_times)}"
            )
        receive_times.setdefault(message.key(), time.perf_counter())
    consumer.close()
    return receive_times
