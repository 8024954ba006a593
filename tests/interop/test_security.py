"""TLS, mutual TLS and SASL against Apache Kafka, and redaction of prompts and passwords."""

import json
import time

import duckdb
import pytest

from tests.chaos.traffic import Disposition
from tests.interop.secure_cluster import MAX_REAUTH_MS, PASSWORD, SUPERUSER
from tests.support.workers import fetch_endpoint, wait_until_ready

pytestmark = pytest.mark.own_kafka

TLS = {"security_protocol": "SSL", "ssl_ca_location": "ca.pem"}
SASL = {**TLS, "security_protocol": "SASL_SSL", "sasl_username": SUPERUSER, "sasl_password": PASSWORD}
WRONG_PASSWORD = PASSWORD + "-wrong"


def build_mutual_tls_settings(certificate_name, key_password=PASSWORD):
    return TLS | {
        "ssl_certificate_location": f"{certificate_name}.pem",
        "ssl_key_location": f"{certificate_name}.key",
        "ssl_key_password": key_password,
    }


# Listener and worker settings.
VALID_CONNECTIONS = {
    "tls": ("TLS", TLS),
    "mutual-tls": ("MUTUAL", build_mutual_tls_settings("client")),
    "plain": ("SASL", SASL),
    "scram-256": ("SASL", SASL | {"sasl_mechanism": "SCRAM-SHA-256"}),
    "scram-512": ("SASL", SASL | {"sasl_mechanism": "SCRAM-SHA-512"}),
    "sasl-without-tls": (
        "SASLPLAINTEXT",
        SASL | {"security_protocol": "SASL_PLAINTEXT", "ssl_ca_location": None},
    ),
}
# Listener, worker settings and a substring of the expected error.
INVALID_CONNECTIONS = {
    "system-cas": ("TLS", {"security_protocol": "SSL"}, "certificate failed verification"),
    "other-ca": ("TLS", TLS | {"ssl_ca_location": "other-ca.pem"}, "certificate failed verification"),
    "hostname-mismatch": ("WRONGHOST", TLS, "mismatch"),
    "expired": ("EXPIRED", TLS, "expired"),
    "no-client-certificate": ("MUTUAL", TLS, "cannot reach Kafka"),
    "untrusted-certificate": ("MUTUAL", build_mutual_tls_settings("untrusted-client"), "cannot reach Kafka"),
    "wrong-key-password": (
        "MUTUAL",
        build_mutual_tls_settings("client", WRONG_PASSWORD),
        "TURNOUT_SSL_KEY_PASSWORD",
    ),
    "wrong-password": ("SASL", SASL | {"sasl_password": WRONG_PASSWORD}, "Authentication failed"),
    "wrong-scram-password": (
        "SASL",
        SASL | {"sasl_mechanism": "SCRAM-SHA-512", "sasl_password": WRONG_PASSWORD},
        "Authentication failed",
    ),
    "plaintext-to-tls": ("TLS", {}, "cannot reach Kafka"),
    "tls-to-plaintext": ("SASLPLAINTEXT", TLS, "cannot reach Kafka"),
}


@pytest.fixture
def settings_factory(cluster, cluster_directory):
    def resolve_settings(listener, settings):
        """Return `settings` with the listener's address as `broker`, and with absolute file paths."""
        paths = {
            name: cluster_directory / value
            for name, value in settings.items()
            if name.endswith("location") and value
        }
        return settings | paths | {"broker": cluster.listeners[listener]}

    return resolve_settings


@pytest.mark.parametrize("connection", VALID_CONNECTIONS)
def test_worker_routes_and_records_over_a_secure_connection(harness, settings_factory, connection):
    harness.traffic.send_burst(50)
    harness.drain_and_verify(harness.start_worker(**settings_factory(*VALID_CONNECTIONS[connection])))


def test_worker_recovers_from_sasl_session_expiry(harness, settings_factory):
    with harness.traffic.generate_load():
        worker = wait_until_ready(harness.start_worker(**settings_factory("REAUTH", SASL)))
        time.sleep(4 * MAX_REAUTH_MS / 1000)
    harness.drain_and_verify(worker)


@pytest.mark.parametrize("connection", INVALID_CONNECTIONS)
def test_failed_connection_exits_with_a_one_line_error(harness, settings_factory, connection):
    listener, settings, expected_error = INVALID_CONNECTIONS[connection]
    worker = harness.start_worker("route", connect_timeout_s=0.1, **settings_factory(listener, settings))
    assert worker.wait() == 1
    [message] = worker.log.splitlines()
    assert expected_error in message
    assert PASSWORD not in message


def send_marked_requests(traffic, marker):
    """Send valid and invalid requests that have `marker` in every field that can contain user text."""
    text = f"Compare {marker} with https://example.test/{marker}, step by step. ```{marker}```"
    tool_call = {"id": "1", "type": "function", "function": {"name": marker, "arguments": json.dumps(text)}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": text}]},
        {"role": "assistant", "content": text, "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": "1", "content": text},
    ]
    valid_requests = [
        {"prompt": text},
        {"prompt": f"/{marker} hi", "system": text, marker: text},
        {"prompt": text, "attachments": [f"{marker}.png", f"data:{marker}/{marker};base64,AA"]},
        {"prompt": text, "budget_usd": 0},
        {"messages": messages, "tools": [tool_call], "response_format": {"type": marker}},
    ]
    invalid_requests = [
        text.encode(),
        json.dumps(text).encode(),
        json.dumps({"prompt": text}).encode()[:-1],
        b'{"prompt": "\xff' + text.encode() + b'"}',
        {"prompt": {marker: text}},
        {"messages": [{"content": text}, text, {"role": "user", "content": {marker: text}}]},
        {"prompt": text, "ts": text, "max_tokens": text},
        {"prompt": text * 1000},
    ]
    for request in valid_requests:
        traffic.send_record("requests", request)
    for request in invalid_requests:
        traffic.send_record("requests", request, disposition=Disposition.DEAD_LETTERED)


def read_store_contents(store_directory):
    """Return every file's bytes, plus the decoded Parquet rows, because compression can hide a substring."""
    with duckdb.connect() as db:
        rows = [
            db.read_parquet(str(path)).select("COLUMNS(*)::VARCHAR").fetchall()
            for path in store_directory.rglob("*.parquet")
        ]
    raw_contents = [path.read_text("latin-1") for path in store_directory.rglob("*") if path.is_file()]
    return str(rows) + "".join(raw_contents)


@pytest.mark.parametrize(
    ("policy", "store_prompts"), [("default", None), ("council", None), ("structural", True)]
)
def test_prompts_and_passwords_do_not_leak_into_logs_metrics_or_the_default_store(
    harness, settings_factory, policy, store_prompts
):
    marker = "zebramarker"
    worker = harness.start_worker(
        policy=policy,
        log_level="debug",
        max_event_bytes=50_000,
        store_prompts=store_prompts,
        **settings_factory("SASL", build_mutual_tls_settings("client") | SASL),
    )
    send_marked_requests(harness.traffic, marker)
    harness.wait_for_zero_lag(worker)
    _, metrics = fetch_endpoint(worker, "/metrics")
    harness.drain_and_verify(worker)
    store_contents = read_store_contents(harness.workers.store)
    assert "turnout_dead_letters_total{" in metrics
    assert marker not in worker.log + metrics
    assert PASSWORD not in worker.log + metrics + store_contents
    assert (marker in store_contents) == bool(store_prompts)
