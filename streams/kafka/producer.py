"""A producer that writes complete record batches to one topic.

aiokafka's `send_batch` uses far less CPU than `send`, but neither assigns partitions nor checks record sizes.
`BatchProducer` does both.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import zip_longest

from aiokafka import AIOKafkaProducer, errors
from aiokafka.producer.message_accumulator import BatchBuilder
from murmurhash2 import murmurhash2

from router.errors import TurnoutError
from streams.kafka import clients
from streams.kafka.topics import fetch_max_message_bytes
from streams.settings import Settings

type Headers = list[tuple[str, bytes | None]]

_MAX_BATCH_BYTES = 1024 * 1024
_HEADER_OVERHEAD_BYTES = 10
_MURMUR2_SEED = 0x9747B28C  # the Java producer's seed, so that both map a key to the same partition
_INVALID_RECORD_ERRORS = (
    errors.InvalidTimestampError,
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
    errors.CorruptRecordException,
    errors.UnknownError,  # aiokafka has no class for INVALID_RECORD, such as a null key on a compacted topic
)


class DeliveryError(TurnoutError):
    """The broker rejected a write, or did not acknowledge it before the timeout."""


class RecordRejectedError(DeliveryError):
    """The broker rejected a batch because one of its records is invalid.

    `acknowledged_count` is the number of records acknowledged before that batch. It is exact only if all
    records of the flush were for one partition.
    """

    def __init__(self, message: str, acknowledged_count: int) -> None:
        super().__init__(message)
        self.acknowledged_count = acknowledged_count


class BatchProducer:
    """Buffers records from `add_record` until `flush`, preserving their order within each partition."""

    def __init__(
        self, producer: AIOKafkaProducer, topic: str, max_record_bytes: int, timeout_s: float, by_key: bool
    ) -> None:
        self.topic = topic
        self.max_record_bytes = max_record_bytes
        self._producer = producer
        self._timeout_s = timeout_s
        self._by_key = by_key
        self._batches_by_partition: dict[int, list[BatchBuilder]] = {}
        self._partition_count = 0
        self._refresh_partition_count()

    def add_record(
        self, key: bytes | None, value: bytes | None, headers: Headers, timestamp_ms: int, partition_hint: int
    ) -> bool:
        """Buffer a record, or return False if it exceeds `max_record_bytes`.

        The partition comes from the hash of `key`, or from `partition_hint` (modulo the partition count) if
        `key` is None or `by_key` is False.
        """
        record_bytes = len(value) if value else 0
        if key is not None:
            record_bytes += len(key)
            if self._by_key:
                partition_hint = murmurhash2(key, _MURMUR2_SEED) & 0x7FFFFFFF
        partition = partition_hint % self._partition_count
        for header_name, header_value in headers:
            record_bytes += len(header_name.encode()) + len(header_value or b"") + _HEADER_OVERHEAD_BYTES
        if record_bytes > self.max_record_bytes:
            return False
        batches = self._batches_by_partition.get(partition)
        if batches and batches[-1].append(timestamp=timestamp_ms, key=key, value=value, headers=headers):
            return True
        batch = self._producer.create_batch()
        batch.append(timestamp=timestamp_ms, key=key, value=value, headers=headers)
        self._batches_by_partition.setdefault(partition, []).append(batch)
        return True

    async def flush(self) -> None:
        """Send the buffered records, and wait until all in-sync replicas acknowledge them.

        Raises `RecordRejectedError` for an invalid record, and `DeliveryError` for any other failure.
        """
        pending = self._batches_by_partition
        if not pending:
            return
        self._batches_by_partition = {}
        completed_rounds = 0
        try:
            async with asyncio.timeout(self._timeout_s):  # an idempotent producer retries indefinitely
                # Each round sends one batch per partition, so nothing is written after a rejected batch.
                for batches in zip_longest(*pending.values()):
                    await self._send_batches(dict(zip(pending, batches, strict=True)))
                    completed_rounds += 1
        except TimeoutError:
            raise DeliveryError(
                f"Kafka did not acknowledge a write to {self.topic} within {self._timeout_s:g} s "
                "(delivery_timeout_s)"
            ) from None
        except errors.KafkaError as error:
            message = f"Kafka rejected a write to {self.topic}: {clients.describe_error(error)}"
            if not isinstance(error, _INVALID_RECORD_ERRORS):
                raise DeliveryError(message) from None
            acknowledged_count = sum(
                batch.record_count() for queue in pending.values() for batch in queue[:completed_rounds]
            )
            raise RecordRejectedError(message, acknowledged_count) from None
        self._refresh_partition_count()

    async def _send_batches(self, batch_by_partition: dict[int, BatchBuilder | None]) -> None:
        futures = [
            await self._producer.send_batch(batch, self.topic, partition=partition)
            for partition, batch in batch_by_partition.items()
            if batch
        ]
        await (futures[0] if len(futures) == 1 else asyncio.gather(*futures))

    def _refresh_partition_count(self) -> None:
        if partitions := self._producer.client.cluster.partitions_for_topic(self.topic):
            self._partition_count = len(partitions)


@asynccontextmanager
async def open_batch_producer(
    settings: Settings, topic: str, *, by_key: bool = True
) -> AsyncIterator[BatchProducer]:
    """Open a `BatchProducer` whose size limit is derived from the `max.message.bytes` of `topic`."""
    max_message_bytes = await fetch_max_message_bytes(settings, topic)
    # Reserve 0.1% for data that compression expands, and 256 bytes for the batch header.
    max_record_bytes = max_message_bytes - max_message_bytes // 1000 - 256
    async with clients.producer(settings, max_batch_size=min(max_record_bytes, _MAX_BATCH_BYTES)) as producer:
        await producer.partitions_for(topic)
        yield BatchProducer(producer, topic, max_record_bytes, settings.delivery_timeout_s, by_key)
