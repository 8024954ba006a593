"""Provides a benchmark with Apache Kafka, private topics and measurable subprocesses."""

import json
import os
import sys
import uuid
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path

import psutil
from confluent_kafka import ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from streams.kafka import clients
from streams.kafka.topics import Topics, ensure_topics
from streams.settings import Settings
from tests.kafka import jars
from tests.kafka.cluster import Cluster
from tests.support.processes import Process

PROJECT_ROOT = Path(__file__).parents[2]
PARTITION_COUNT = 6


def is_kafka_available():
    """Return whether `start_kafka` can provide a broker. If not, print the reason to stderr."""
    if "TURNOUT_TEST_BROKER" in os.environ or jars.is_available():
        return True
    print("Apache Kafka requires Java and Maven; skipping the benchmarks that use it.", file=sys.stderr)
    return False


@contextmanager
def start_kafka(context):
    """Yield a broker address: TURNOUT_TEST_BROKER if it is set, or else that of a new local cluster."""
    if address := os.environ.get("TURNOUT_TEST_BROKER"):
        yield address
    else:
        settings = {"log.segment.delete.delay.ms": 1000}
        with Cluster(context.temp_directory / "kafka", settings=settings) as cluster:
            yield cluster.address


class KafkaEnvironment(ExitStack):
    """Creates a private set of topics. On exit, it kills the processes it started and deletes the topics."""

    def __init__(self, context, broker):
        super().__init__()
        self.context = context
        self.broker = broker
        self.topic_prefix = f"bench-{uuid.uuid4().hex[:8]}"
        settings = Settings.load(broker=broker, topic_prefix=self.topic_prefix, partitions=PARTITION_COUNT)
        self.topics = Topics.of(settings)
        self._admin = AdminClient({"bootstrap.servers": broker, "log_level": 0})
        clients.run(ensure_topics(settings))
        self.callback(self._delete_topics)

    def produce_requests(self, count, compression="none"):
        """Produce `count` real requests, each with a unique key."""
        options = {"message.max.bytes": 16 << 20, "compression.type": compression, "linger.ms": 50}
        producer = Producer({"bootstrap.servers": self.broker, "enable.idempotence": True, **options})
        for index, payload in enumerate(islice(cycle(encode_requests(self.context)), count)):
            producer.produce(self.topics.requests, payload, str(uuid.UUID(int=index)))
            if index % 10_000 == 0:
                producer.flush()
        producer.flush()
        assert self.count_records(self.topics.requests) == count

    def start_process(self, module, *arguments, group_prefix=None):
        """Run `python -m module`. Without `group_prefix`, it joins a new group and reads from offset 0."""
        process_name = uuid.uuid4().hex[:8]
        env = {name: value for name, value in os.environ.items() if not name.startswith("TURNOUT_")}
        env |= {
            "TURNOUT_BROKER": self.broker,
            "TURNOUT_TOPIC_PREFIX": self.topic_prefix,
            "TURNOUT_GROUP_PREFIX": group_prefix or process_name,
            "TURNOUT_STORE": f"store-{process_name}",
            "TURNOUT_HTTP_PORT": "0",
            "PYTHONPATH": str(PROJECT_ROOT),
        }
        command = [sys.executable, "-m", module, *arguments]
        directory = self.context.temp_directory
        process = Process(command, directory / f"{process_name}.log", env, directory)
        self.callback(process.kill)
        return process.start()

    def start_worker(self, role, group_prefix=None):
        return self.start_process("streams", "worker", "--role", role, group_prefix=group_prefix)

    def count_records(self, topic):
        futures = self._admin.list_offsets(dict.fromkeys(_list_partitions(topic), OffsetSpec.latest()))
        return sum(future.result().offset for future in futures.values())

    def count_committed(self, group, topic):
        request = ConsumerGroupTopicPartitions(group, _list_partitions(topic))
        future = self._admin.list_consumer_group_offsets([request])[group]
        if future.exception():  # a new cluster has no group coordinator yet
            return 0
        return sum(max(0, partition.offset) for partition in future.result().topic_partitions)

    def _delete_topics(self):
        for future in self._admin.delete_topics([*self.topics]).values():
            future.result()


def encode_requests(context):
    return [json.dumps(request, ensure_ascii=False).encode() for request in context.requests]


def get_cpu_seconds(*processes):
    """Return the total user and system CPU time of `processes`."""
    all_times = [psutil.Process(process.pid).cpu_times() for process in processes]
    return sum(times.user + times.system for times in all_times)


def _list_partitions(topic):
    return [TopicPartition(topic, partition) for partition in range(PARTITION_COUNT)]
