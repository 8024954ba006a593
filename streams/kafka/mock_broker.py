"""librdkafka's mock cluster: an in-process broker for the demo and for tests that run without Java.

It implements the Kafka protocol, but creates each topic on first use, never compacts, and silently drops all
but the last few MiB of a partition. `turnout worker` never falls back to it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import Producer

PARTITION_COUNT = 4  # per topic
RETAINED_BYTES = 4 * 1024 * 1024  # per partition


@contextmanager
def start_mock_broker() -> Iterator[str]:
    """Start the broker on loopback and yield its `host:port`."""
    # The broker runs until this client is garbage-collected.
    client = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = client.list_topics(timeout=10).brokers.values()
    yield f"{broker.host}:{broker.port}"
