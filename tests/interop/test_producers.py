"""Compatibility with third-party producers: compression codecs, framing and headers."""

import json
import shutil
from contextlib import closing

import pytest

from tests.chaos.harness import ChaosHarness
from tests.chaos.snapshot import query_store
from tests.kafka import jars

pytestmark = pytest.mark.apache_kafka
requires_kcat = pytest.mark.skipif(not shutil.which("kcat"), reason="kcat is not installed")

CODECS = ["gzip", "snappy", "lz4", "zstd"]
PROMPT = "¿Qué hora es en 東京? " * 50  # long enough for producers to compress it


@pytest.fixture
def harness(broker, topic_prefix, tmp_path):
    with closing(ChaosHarness(broker, topic_prefix, tmp_path, seed=0)) as harness:
        yield harness


def format_keyed_requests(*request_ids):
    """Return one `key|value` line per request. The key is the request's id."""
    return "".join(
        f"{request_id}|{json.dumps({'id': request_id, 'prompt': PROMPT}, ensure_ascii=False)}\n"
        for request_id in request_ids
    )


def produce_with_kcat(harness, request_ids, *options):
    destination = ["-b", harness.workers.broker, "-t", harness.admin.get_full_name("requests")]
    command = ["kcat", "-P", *destination, "-K", "|", *options]
    jars.run_command(command, stdin=format_keyed_requests(*request_ids))


def route_requests(harness, **settings):
    """Run a worker, assert that each decision contains its complete prompt, and return the sorted keys."""
    harness.drain_and_verify(harness.start_worker(**settings))
    decisions = {
        record.key().decode(): json.loads(record.value())
        for record in harness.admin.iter_records("decisions")
    }
    for key, decision in decisions.items():
        assert decision["id"] == key
        assert PROMPT in json.dumps(decision["request"], ensure_ascii=False)
    return sorted(decisions)


@pytest.mark.parametrize("output_codec", CODECS)
def test_worker_reads_and_writes_each_codec(harness, output_codec):
    for codec in CODECS:
        traffic = harness.create_traffic_generator({"compression.type": codec})
        traffic.send_record("requests", {"id": codec, "prompt": PROMPT}, codec.encode())
        traffic.flush()
    assert route_requests(harness, compression=output_codec) == sorted(CODECS)


def test_worker_reads_schema_registry_framing(harness):
    header = b"\0" + (123).to_bytes(4, "big")  # the last byte of this schema id is `{`
    request = {"id": "framed", "prompt": PROMPT}
    harness.traffic.send_record("requests", header + json.dumps(request).encode(), b"framed")
    outcome = {"decision_id": "d", "model": "m", "quality": 0.5}
    harness.traffic.send_record("outcomes", header + json.dumps(outcome).encode(), outcome=outcome)
    assert route_requests(harness) == ["framed"]
    assert query_store(harness.workers.store, "SELECT quality FROM outcomes") == [(0.5,)]


@pytest.mark.skipif(not jars.is_available(), reason="the console producer requires Java and Maven")
def test_worker_reads_each_codec_from_the_java_console_producer(harness):
    """The Java client's snappy and lz4 framing differs from librdkafka's."""
    topic = harness.admin.get_full_name("requests")
    destination = ["--bootstrap-server", harness.workers.broker, "--topic", topic]
    key_options = ["--property", "parse.key=true", "--property", "key.separator=|"]
    command = jars.build_java_command("org.apache.kafka.tools.ConsoleProducer", *destination, *key_options)
    for codec in CODECS:
        jars.run_command([*command, "--compression-codec", codec], stdin=format_keyed_requests(codec))
    assert route_requests(harness) == sorted(CODECS)


@requires_kcat
def test_worker_reads_kcat_records_and_propagates_headers(harness):
    produce_with_kcat(harness, ["a", "b"], "-H", "traceparent=00-ab-cd-01")
    assert route_requests(harness) == ["a", "b"]
    for record in harness.admin.iter_records("decisions"):
        assert record.headers() == [("traceparent", b"00-ab-cd-01")]


@requires_kcat
def test_non_utf8_header_name_does_not_stop_the_worker(harness):
    """The Kafka protocol requires UTF-8 header names, but the broker does not validate them."""
    produce_with_kcat(harness, ["a"], "-p", "0")
    produce_with_kcat(harness, ["b", "c"], "-p", "0", "-z", "gzip", "-H", b"\xff=x")
    produce_with_kcat(harness, ["d"], "-p", "0")
    assert route_requests(harness) == ["a", "b", "c", "d"]
