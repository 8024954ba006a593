import gzip
import json
import subprocess
import sys
from codecs import BOM_UTF8
from operator import itemgetter

import pytest

from tests.support.processes import wait_until


def test_valid_lines_are_sent_unmodified_and_invalid_lines_are_reported(topics, workers, tmp_path):
    lines = [b'{"prompt":  "H\xc3\xa9", "session_id": "s"}', b"", b"invalid", b'{"prompt": "Hi"}']
    input_file = tmp_path / "requests.jsonl.gz"
    input_file.write_bytes(gzip.compress(BOM_UTF8 + b"\r\n".join(lines)))
    result = workers.run_command("send", "requests", input_file)
    assert result.returncode == 1
    assert "line 3: not valid JSON" in result.stderr
    assert "Sent 2 requests" in result.stderr
    records = {(record.key(), record.value()) for record in topics.read_records("requests")}
    assert records == {(b"s", lines[0]), (None, lines[3])}


@pytest.mark.apache_kafka
def test_outcome_parts_stay_in_order_across_batches(topics, workers):
    parts = [
        {"decision_id": str(index % 7), "model": "m", "latency_ms": index, "x": "x" * 2000}
        for index in range(6000)
    ]
    result = workers.run_command("send", "outcomes", "-", stdin="\n".join(map(json.dumps, parts)))
    assert result.returncode == 0
    get_decision_id = itemgetter("decision_id")
    assert sorted(topics.read_events("outcomes"), key=get_decision_id) == sorted(parts, key=get_decision_id)


@pytest.mark.apache_kafka
def test_line_over_the_topic_limit_is_reported_with_its_number(topics, workers):
    topics.ensure_topics(max_event_bytes=1000)
    stdin = json.dumps({"prompt": "x" * 2**21}) + '\n{"prompt": "Hi"}'
    result = workers.run_command("send", "requests", "-", stdin=stdin)
    assert result.returncode == 1
    assert "line 1" in result.stderr
    assert "max.message.bytes" in result.stderr
    assert topics.read_events("requests") == [{"prompt": "Hi"}]


def test_line_from_an_open_pipe_is_sent_without_waiting_for_more_input(topics, broker, topic_prefix):
    topics.ensure_topics()
    command = [sys.executable, "-m", "streams", "send", "requests", "-"]
    flags = ["--broker", broker, "--topic-prefix", topic_prefix]
    with subprocess.Popen([*command, *flags], stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b'{"prompt": "Hi"}\n')
        wait_until(lambda: topics.count_records("requests") == 1)
    assert process.returncode == 0
