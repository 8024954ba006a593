import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from analytics.store.batches import DecisionBatch, OutcomeBatch
from analytics.store.schema import UNSTORED_DECISION_FIELDS
from router import Router
from router.errors import BadEvent
from router.events.codec import encode_json, parse_request
from tests.support.mutation import encode_mutated_event
from tests.support.stores import (
    START_TIME,
    fill_store,
    make_decisions,
    query_store,
    read_stored_text,
    write_decisions,
)

SECRET = "marker-7f3a"


@pytest.mark.parametrize("preset", ["default", "dimensions", "council"])
def test_every_decision_field_round_trips(store_directory, preset):
    request = {"id": 2**70, "prompt": "Compare 東京 and Paris: why?", "metadata": {"a": [1]}, "budget_usd": 1}
    [decision] = fill_store(store_directory, [request], preset)
    expected = decision | {"id": str(2**70), "request": None}
    for name in UNSTORED_DECISION_FIELDS:
        expected.pop(name, None)
    for name in ("metadata", "options"):
        expected[name] = encode_json(decision[name]).decode()
    [row] = query_store(store_directory, f"SELECT {', '.join(expected)} FROM decisions")
    actual = dict(zip(expected, row, strict=True))
    actual["constraints"] = {key: value for key, value in actual["constraints"].items() if value is not None}
    assert actual == expected


def test_prompts_are_not_stored_by_default(store, store_directory):
    write_decisions(store, make_decisions([1], prompt=f"My code is {SECRET}", system=SECRET))
    assert query_store(store_directory, "SELECT prompt, request FROM decisions") == [(None, None)]
    assert SECRET not in read_stored_text(store_directory)


def test_a_stored_request_yields_the_same_features(store_directory):
    messages = [
        {"role": "user", "content": "One"},
        {"role": "assistant", "content": "Two"},
        {"role": "user", "content": [{"type": "text", "text": SECRET}]},
    ]
    [decision] = fill_store(store_directory, [{"messages": messages}], store_prompts=True)
    [(prompt, request_json)] = query_store(store_directory, "SELECT prompt, request FROM decisions")
    assert prompt == SECRET
    request = parse_request(request_json.encode(), "1", START_TIME)
    assert Router().extract_features(request).numeric == decision["features"]


def test_nullable_fields_and_features_are_optional(store, store_directory):
    [decision] = make_decisions([1])
    del decision["session_id"]
    del decision["features"]["commas"]
    write_decisions(store, [decision])
    sql = "SELECT session_id, features.commas, features.chars FROM decisions"
    assert query_store(store_directory, sql) == [(None, None, 11)]


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        ({"propensity": 2}, r"^propensity: .* 1"),
        ({"score": float("nan")}, "not valid JSON"),
        ({"ts": "9999-01-01T00:00:00Z"}, r"^ts: .*2200"),
        ({"decision_id": ""}, r"^decision_id: .* 1"),
    ],
)
def test_an_invalid_decision_does_not_affect_its_batch(store, overrides, expected_error):
    first, middle, last = make_decisions(range(3))
    batch = DecisionBatch()
    batch.add_event(encode_json(first))
    with pytest.raises(BadEvent, match=expected_error):
        batch.add_event(json.dumps(middle | overrides, default=str).encode())
    batch.add_event(encode_json(last))
    assert store.write_batch(batch) == 2


@pytest.mark.parametrize(
    "payload",
    [b"", b"[]", b'{"tenant": "\xff"}', b'{"request": ' + b"[" * 100_000],
    ids=["empty", "array", "invalid-utf8", "deep-nesting"],
)
def test_a_payload_that_is_not_a_json_object_is_rejected(payload):
    with pytest.raises(BadEvent, match="JSON"):
        DecisionBatch().add_event(payload)


@settings(max_examples=200)
@given(st.data())
def test_every_accepted_event_converts_to_valid_arrow(data):
    decisions = DecisionBatch(store_prompts=True)
    outcomes = OutcomeBatch()
    council = {"ranks": {"a": 1}, "self_preferred": ["a"], "value_added": 1}
    outcome = {"decision_id": "d", "model": "m", "attempt": 1, "error": "e", "council": council}
    with suppress(BadEvent):
        decisions.add_event(encode_mutated_event(make_decisions([1])[0], data))
    with suppress(BadEvent):
        outcomes.add_event(encode_mutated_event(outcome, data), data.draw(st.integers()), 0)
    for batch in (decisions, outcomes):
        batch.to_arrow().validate(full=True)
        assert len(batch.to_arrow()) == len(batch)
