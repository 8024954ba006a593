import asyncio
from contextlib import asynccontextmanager

import pytest

from streams.kafka import clients
from streams.kafka.mock_broker import start_mock_broker
from streams.settings import Settings


@asynccontextmanager
async def open_proxy(broker, stalled_indexes):
    """Yield the address of a proxy to `broker`. Its connections at `stalled_indexes` get no response."""
    writers = []

    async def copy_bytes(reader, writer):
        while chunk := await reader.read(65536):
            writer.write(chunk)
        writer.close()

    async def handle_connection(reader, writer):
        writers.append(writer)
        if len(writers) - 1 not in stalled_indexes:
            broker_reader, broker_writer = await asyncio.open_connection(*broker.split(":"))
            await asyncio.gather(copy_bytes(reader, broker_writer), copy_bytes(broker_reader, writer))

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as server:
        try:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            for writer in writers:
                writer.close()


@pytest.fixture
def open_stalling_broker(monkeypatch):
    monkeypatch.setattr(clients, "_PROBE_TIMEOUT_S", 0.5)
    monkeypatch.setattr(clients, "_reached_brokers", set())
    with start_mock_broker() as broker:
        yield lambda stalled_indexes: open_proxy(broker, stalled_indexes)


def test_client_waits_for_a_broker_that_stalls_after_its_first_response(open_stalling_broker):
    async def fetch_brokers():
        async with open_stalling_broker({1, 2}) as address:
            settings = Settings.load(broker=address)
            await clients.wait_for_broker(settings, settings.connect_timeout_s)
            async with clients.open_raw_client(settings) as client:
                return client.cluster.brokers()

    assert len(clients.run(fetch_brokers())) == 1


def test_client_does_not_wait_for_an_address_that_has_never_responded(open_stalling_broker):
    async def open_client():
        async with (
            open_stalling_broker({0}) as address,
            clients.open_raw_client(Settings.load(broker=address)),
        ):
            pass

    with pytest.raises(clients.BrokerUnreachableError, match="no response within"):
        clients.run(open_client())
