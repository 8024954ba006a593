"""Produce to and read from one test's topics through librdkafka."""

import json

from confluent_kafka import Producer

from streams.kafka import clients
from streams.kafka.topics import ensure_topics
from streams.settings import Settings
from tests.kafka.admin import MAX_RECORD_BYTES, KafkaAdmin, build_client_config


class TopicClient(KafkaAdmin):
    """`settings` holds the Turnout settings for the same broker and topic prefix."""

    def __init__(self, broker, topic_prefix, **settings):
        super().__init__(broker, topic_prefix)
        overrides = {"fetch_wait_ms": 10} | settings
        self.settings = Settings.load(broker=broker, topic_prefix=topic_prefix, **overrides)
        config = {
            "message.max.bytes": 2 * MAX_RECORD_BYTES,
            "enable.idempotence": True,
            "partitioner": "murmur2_random",
        }
        self._producer = Producer(build_client_config(broker) | config)

    @classmethod
    def from_workers(cls, workers, **settings):
        """Create the topics of the WorkerManager `workers`, and return a client for them."""
        client = cls(workers.broker, workers.topic_prefix, **settings)
        client.ensure_topics()
        return client

    def ensure_topics(self, **settings):
        return clients.run(ensure_topics(self.settings.model_copy(update=settings)))

    def produce_records(self, topic, *values, **options):
        """Produce `values` and wait for delivery. Values other than bytes and None are encoded as JSON."""
        errors = []

        def record_error(error, _record):
            if error:
                errors.append(error)

        for value in values:
            payload = value if isinstance(value, bytes | None) else json.dumps(value).encode()
            self._producer.produce(self.get_full_name(topic), payload, on_delivery=record_error, **options)
        assert self._producer.flush(120) == 0
        assert not errors, errors

    def count_records(self, topic):
        return sum(self.get_end_offsets(topic).values())

    def read_records(self, topic):
        return list(self.iter_records(topic))

    def read_events(self, topic, min_count=0):
        """Return the values parsed as JSON, or None if there are fewer than `min_count`."""
        events = [json.loads(record.value()) for record in self.iter_records(topic)]
        return events if len(events) >= min_count else None
