import asyncio
import struct

import pytest
from aiokafka import TopicPartition
from aiokafka.conn import create_conn
from aiokafka.consumer import fetcher
from aiokafka.errors import KafkaConnectionError, KafkaError
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from streams.kafka import clients
from streams.kafka.patches import patch_header_name_decoding


def test_write_to_a_just_closed_socket_raises_a_retriable_error(topics):
    async def write_after_abort():
        await clients.wait_for_broker(topics.settings)
        host, port = topics.settings.broker.split(",")[0].rsplit(":", 1)
        connection = await create_conn(host, int(port))
        connection._writer.transport.abort()
        await asyncio.sleep(0)  # the socket is closed, but aiokafka's read task has not yet detected it
        assert connection._writer is not None
        with pytest.raises(KafkaConnectionError):
            await connection.send(MetadataRequest([]))

    clients.run(write_after_abort())


def test_getmany_raises_after_the_fetch_task_fails(topics, monkeypatch):
    async def raise_error(*_):
        raise RuntimeError

    async def poll_until_error():
        async with clients.consumer(topics.settings) as consumer, asyncio.timeout(120):
            consumer.subscribe([topics.get_full_name("requests")])
            with pytest.raises(KafkaError, match="data retrieval"):
                while True:
                    await consumer.getmany(timeout_ms=50)

    topics.ensure_topics()
    monkeypatch.setattr(fetcher.Fetcher, "_proc_fetch_request", raise_error)
    clients.run(poll_until_error())


def encode_batch(base_offset, header_names):
    """Encode one record per header name, with its offset as the value. `BAD` becomes invalid UTF-8."""
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 10_000)
    for index, header_name in enumerate(header_names):
        builder.append(index, 1, None, b"%d" % (base_offset + index), [(header_name, b"v")])
    return struct.pack(">q", base_offset) + bytes(builder.build())[8:].replace(b"BAD", b"\xff\xfe!")


@pytest.mark.parametrize("start_offset", range(7))
def test_records_around_an_invalid_header_name_are_each_returned_once(start_offset):
    patch_header_name_decoding()
    header_names_by_base_offset = {0: ["a", "b"], 2: ["c", "BAD", "e"], 5: ["BAD", "g"]}
    fetched_bytes = b"".join(
        encode_batch(base_offset, header_names)
        for base_offset, header_names in header_names_by_base_offset.items()
        if base_offset + len(header_names) > start_offset
    )
    records = fetcher.PartitionRecords(
        TopicPartition("t", 0), fetcher.MemoryRecords(fetched_bytes), [], start_offset, None, None, False, 1
    )
    expected_names = ["a", "b", "c", "\ufffd\ufffd!", "e", "\ufffd\ufffd!", "g"]
    assert [(record.value, record.headers[0][0]) for record in records] == [
        (b"%d" % offset, expected_names[offset]) for offset in range(start_offset, 7)
    ]
    assert records.next_fetch_offset == 7
