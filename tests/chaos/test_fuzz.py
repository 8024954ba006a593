"""Fuzz a running worker with mutated policies, requests, decisions and outcomes."""

import json
from collections import Counter

import pytest

from router import BadPolicy, Router
from router.events.codec import encode_json
from router.policy.loading import load_policy
from router.policy.schema import Policy
from streams.policies.topic import PolicyKey
from tests.chaos import checker
from tests.chaos.mutation import mutate_document
from tests.chaos.snapshot import query_store
from tests.chaos.traffic import PROMPTS, Disposition
from tests.support.workers import get_metric, wait_until_ready

pytestmark = pytest.mark.apache_kafka

TENANTS = [f"tenant-{index}" for index in range(40)]
TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
REQUEST_BODIES = [
    *({"prompt": prompt} for prompt in PROMPTS),
    {"prompt": "Hi", "pin": "simple", "budget_usd": 0.01, "max_tokens": 50, "attachments": ["a.png"]},
    {"prompt": "Go on", "current_model": "anthropic/claude-sonnet-5", "cached_tokens": 900},
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "What is this?"}, IMAGE_PART]},
            {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "A cat."},
        ],
        "tools": [TOOL_CALL],
        "response_format": {"type": "json_object"},
    },
    {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "input": {"q": "cats"}}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "content": [{"type": "text", "text": "9"}]}],
            },
        ],
    },
]
OPTIONAL_REQUEST_FIELDS = {"ts": "2026-01-01T00:00:00Z", "session_id": "s", "metadata": {"a": [1]}}
OUTCOME = {
    "model": "acme/small",
    "attempt": 1,
    "shadow": False,
    "error": "timeout",
    "quality": 0.5,
    "cost_usd": 0.01,
    "latency_ms": 80,
    "input_tokens": 9,
    "output_tokens": 9,
    "council": {"value_added": 0.2, "ranks": {"acme/small": 1}, "self_preferred": ["acme/small"]},
}
RECORD_KEYS = [None, b"", b"\xff\0", b"k" * 3000]
RECORD_HEADERS = [
    [],
    [("traceparent", None)],
    [("traceparent", b"\xff"), ("", b"")],
    [("turnout.topic", b"\xff")],
]


def send_mutated_policies(traffic, presets):
    for tenant in TENANTS:
        value = mutate_document(traffic.rng.choice(presets), traffic.rng)
        try:
            version = Policy.model_validate_json(value).version
        except ValueError, BadPolicy:
            version = "mutated@0"
        key_fields = PolicyKey(kind="release", version=version, tenant=tenant).model_dump(exclude_none=True)
        key = mutate_document(key_fields, traffic.rng) if tenant.endswith("9") else json.dumps(key_fields)
        traffic.send_record("policies", value, key, Disposition.IGNORED)


def send_mutated_events(traffic, request_ids, decision):
    rng = traffic.rng
    for request_id in request_ids:
        envelope = {"id": request_id, "tenant": rng.choice([*TENANTS, *["default"] * 20])}
        envelope |= rng.choice([{}, OPTIONAL_REQUEST_FIELDS])
        request = mutate_document(envelope | rng.choice(REQUEST_BODIES), rng)
        headers = rng.choice(RECORD_HEADERS)
        key = rng.choice(RECORD_KEYS)
        traffic.send_record(
            "requests", request, key, Disposition.PROCESSED | Disposition.DEAD_LETTERED, headers=headers
        )
        id_field = {"decision_id": f"d{request_id}"}
        for topic, event in {"outcomes": id_field | OUTCOME, "decisions": decision | id_field}.items():
            traffic.send_record(
                topic,
                mutate_document(event, rng),
                disposition=Disposition.IGNORED | Disposition.DEAD_LETTERED,
            )


@pytest.mark.quick
def test_mutated_events_and_policies_do_not_stop_the_worker(harness):
    presets = [load_policy(name).to_dict() for name in ("structural", "intent", "council")]
    decision = json.loads(encode_json(Router("council").route(PROMPTS[-1])))
    worker = harness.start_worker("all", "fast-maintenance", policy="default", store_prompts=True)
    wait_until_ready(worker)
    for first_id in (0, 1000):
        send_mutated_policies(harness.traffic, presets)
        send_mutated_events(harness.traffic, range(first_id, first_id + 1000), decision)
        harness.wait_for_zero_lag(worker)
    worker.wait_until(lambda: get_metric(worker, "turnout_policy_info") > 1, "a valid mutated policy to load")
    assert get_metric(worker, "turnout_policies_rejected_total") > 0
    snapshot = harness.drain_and_verify(worker, skipped_rules=[checker.find_orphan_rows])

    dlq_headers = [dict(record.headers()) for record in harness.admin.iter_records("dead-letters")]
    unexpected_errors = Counter(
        headers["turnout.reason"] for headers in dlq_headers if headers["turnout.kind"] == b"error"
    )
    assert not unexpected_errors
    assert len(snapshot.decisions) > 400
    assert len(dlq_headers) > 400
    assert query_store(harness.workers.store, "SELECT count(r::VARCHAR) FROM routed r") == [
        (len(snapshot.stored_decision_ids),)
    ]
