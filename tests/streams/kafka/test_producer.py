import random
import time
from collections import defaultdict

import pytest
from aiokafka.partitioner import DefaultPartitioner

from streams.kafka import clients
from streams.kafka.producer import open_batch_producer
from streams.kafka.topics import fetch_max_message_bytes
from tests.support.processes import wait_until

NOW_MS = time.time_ns() // 1_000_000


def produce_and_read(topics, add_records, **setting_overrides):
    """Call `add_records` with a producer, flush it, and return the topic's records."""

    async def produce_records():
        settings = topics.settings.model_copy(update=setting_overrides)
        async with open_batch_producer(settings, topics.get_full_name("decisions")) as producer:
            add_records(producer)
            await producer.flush()

    clients.run(produce_records())
    return topics.read_records("decisions")


def test_keys_match_the_java_partitioner_and_stay_in_order_across_batches(topics):
    topics.ensure_topics()
    rng = random.Random(0)
    keys = [b"hot"] * 40 + [rng.randbytes(length) for length in range(1, 40)]
    records = [(rng.choice(keys), b"%06d" % index + bytes(4000)) for index in range(800)]
    expected_values_by_key = defaultdict(list)
    for key, value in records:
        expected_values_by_key[key].append(value)

    def add_records(producer):
        assert all(producer.add_record(key, value, [], NOW_MS, 0) for key, value in records)

    partitions = sorted(topics.get_partitions("decisions"))
    values_by_key = defaultdict(list)
    for record in produce_and_read(topics, add_records):
        assert record.partition() == DefaultPartitioner()(record.key(), partitions, partitions)
        values_by_key[record.key()].append(record.value())
    assert values_by_key == expected_values_by_key


@pytest.mark.apache_kafka
@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_broker_accepts_every_record_that_add_record_accepts(topics, codec):
    topics.create_topic("decisions", 1)
    topics.configure_topic("decisions", {"max.message.bytes": 20_000})
    topic = topics.get_full_name("decisions")
    wait_until(lambda: clients.run(fetch_max_message_bytes(topics.settings, topic)) == 20_000)
    rng = random.Random(0)
    add_results = []

    def add_records(producer):
        for value_bytes in [*range(18_000, 20_100, 25), *[900] * 60]:
            key = rng.randbytes(200)
            value = rng.randbytes(value_bytes)
            headers = [("é" * 9, rng.randbytes(99))] * 3
            add_results.append(producer.add_record(key, value, headers, NOW_MS, 0))

    assert len(produce_and_read(topics, add_records, compression=codec)) == add_results.count(True)
    assert add_results[0]
    assert not all(add_results)
