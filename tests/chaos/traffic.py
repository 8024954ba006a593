"""Generate seeded traffic, and record each acknowledged record with its expected disposition."""

import json
import random
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Flag, auto
from itertools import count
from typing import NamedTuple

from confluent_kafka import Producer

from router.router import compute_decision_id
from tests.kafka.admin import MAX_RECORD_BYTES, build_client_config

PROMPTS = [
    "Hi",
    "What is the capital of Peru?",
    "Write a Python function that merges two sorted lists, and explain its complexity.",
    "Compare three designs for a rate limiter.\n1. Which fails best?\n2. Why?\n3. Prove it step by step.",
]
INVALID_PAYLOADS = [b"", b"not json", b"\xff\xfe{", b"[1, 2]", b'{"prompt": 7}', b'{"prompt": "Hi"', b"{}"]
REQUEST_KEYS = [None, *(b"session-%d" % index for index in range(12))]


class Disposition(Flag):
    """What a worker may do with a record. A union allows any of its members."""

    PROCESSED = auto()  # a request is routed, or an outcome is stored
    DEAD_LETTERED = auto()
    IGNORED = auto()


class RecordPosition(NamedTuple):
    topic: str  # without the prefix
    partition: int
    offset: int

    @classmethod
    def from_record(cls, topic, record):
        return cls(topic, record.partition(), record.offset())


@dataclass(frozen=True)
class SentRecord:
    position: RecordPosition
    timestamp_ms: int
    key: bytes | None
    disposition: Disposition
    outcome: dict | None = None


class TrafficGenerator:
    """Appends each acknowledged record to `sent_records`, which several generators may share."""

    def __init__(self, broker, topic_prefix, seed, sent_records=None, producer_config=None):
        self.sent_records = [] if sent_records is None else sent_records
        self.rng = random.Random(seed)
        self._topic_prefix = topic_prefix
        self._sequence_numbers = count()
        self._delivery_errors = []
        defaults = {"enable.idempotence": True, "message.max.bytes": 2 * MAX_RECORD_BYTES}
        self.producer = Producer(build_client_config(broker) | defaults | (producer_config or {}))

    def send_record(self, topic, value, key=None, disposition=Disposition.PROCESSED, outcome=None, **options):
        """Encode a dict `value` as JSON. `outcome` is the outcome part that the store must then contain."""

        def handle_delivery(error, record):
            if error:
                self._delivery_errors.append(error)
                return
            position = RecordPosition.from_record(topic, record)
            self.sent_records.append(SentRecord(position, record.timestamp()[1], key, disposition, outcome))

        payload = json.dumps(value).encode() if isinstance(value, dict) else value
        full_name = f"{self._topic_prefix}.{topic}"
        self.producer.produce(full_name, payload, key, on_delivery=handle_delivery, **options)
        self.producer.poll(0)

    def send_request(self, disposition=Disposition.PROCESSED, **options):
        """Send a random request. Return its `decision_id`, or None if it lacks `id` or `ts`."""
        request = {"prompt": self.rng.choice(PROMPTS)}
        if self.rng.random() < 0.8:
            request["id"] = f"{self.rng.getrandbits(32):x}-{next(self._sequence_numbers)}"
        now = datetime.now(UTC)
        if self.rng.random() < 0.6:
            request["ts"] = now.isoformat()
        self.send_record("requests", request, self.rng.choice(REQUEST_KEYS), disposition, **options)
        if "id" in request and "ts" in request:
            return compute_decision_id("default", request["id"], now)
        return None

    def send_outcome(self, decision_id, timestamp_ms=0, **fields):
        """Send one outcome part. A `timestamp_ms` of 0 means the current time."""
        part = {"decision_id": decision_id, "model": "acme/small", **fields}
        self.send_record("outcomes", part, decision_id.encode(), outcome=part, timestamp=timestamp_ms)

    def send_invalid_record(self, topic):
        self.send_record(topic, self.rng.choice(INVALID_PAYLOADS), b"invalid", Disposition.DEAD_LETTERED)

    def send_mixed_traffic(self, request_count):
        """Send requests, two outcome parts for each known `decision_id`, and 3% invalid records."""
        for _ in range(request_count):
            if decision_id := self.send_request():
                self.send_outcome(decision_id, cost_usd=self.rng.random())
                self.send_outcome(decision_id, quality=self.rng.random())
            if self.rng.random() < 0.03:
                self.send_invalid_record(self.rng.choice(["requests", "outcomes"]))

    def send_burst(self, request_count=300):
        self.send_mixed_traffic(request_count)
        self.flush()

    @contextmanager
    def generate_load(self, requests_per_second=100):
        """Send mixed traffic from a background thread until the block exits."""
        stop_requested = threading.Event()

        def send_until_stopped():
            while not stop_requested.wait(0.1):
                self.send_mixed_traffic(requests_per_second // 10)

        thread = threading.Thread(target=send_until_stopped)
        thread.start()
        try:
            yield
        finally:
            stop_requested.set()
            thread.join()
        self.flush()

    def flush(self):
        assert self.producer.flush(120) == 0
        assert not self._delivery_errors, self._delivery_errors[:3]
