import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from router import BadEvent
from router.errors import EVENT_MAP_FIELDS
from router.events.codec import encode_json, parse_decision, parse_outcome, parse_request
from router.events.decision import Decision
from router.events.outcome import Outcome
from router.events.request import Request
from tests.support.policies import get_router

NOW = datetime(2026, 5, 1, tzinfo=UTC)


def parse_body(body, position="1"):
    return parse_request(body if isinstance(body, bytes) else json.dumps(body).encode(), position, NOW)


def get_decision_id(**fields):
    return get_router("structural").make_decision(parse_body({"prompt": "Hi", **fields}))["decision_id"]


def test_absent_or_null_fields_get_defaults():
    request = parse_body({"prompt": "Hi", "id": None, "ts": None, "tenant": None, "messages": None})
    assert (request["ts"], request["tenant"]) == (NOW, "default")
    assert (
        parse_body({"prompt": "Hi"})["id"]
        == parse_body({"prompt": "Hi"})["id"]
        != parse_body({"prompt": "Hi"}, "2")["id"]
    )


@pytest.mark.parametrize(
    "ts", [1777593600, 1777593600.0, 1777593600000, "2026-05-01 00:00:00", "2026-05-01T02:00:00+02:00"]
)
def test_decision_id_is_independent_of_timestamp_format(ts):
    assert get_decision_id(id=7, ts=ts) == get_decision_id(id="7", ts="2026-05-01T00:00:00Z")


def test_decision_id_depends_on_tenant_id_and_timestamp():
    keys = [("a", "bc", 1), ("ab", "c", 1), ("a", "bc", 1.000001), ("b", "bc", 1)]
    assert len(
        {get_decision_id(tenant=tenant, id=request_id, ts=ts) for tenant, request_id, ts in keys}
    ) == len(keys)


def test_decision_id_of_a_request_with_id_and_timestamp_never_changes():
    fields = {"id": "r1", "ts": "2026-05-01T00:00:00Z", "tenant": "acme"}
    expected = "916cb980f2175b86ffbe95837877b5bf"
    assert get_decision_id(**fields) == get_decision_id(**fields, prompt="Other") == expected
    assert get_decision_id(**fields, decision_id="forged", _fingerprint="forged") == expected


def test_requests_with_one_id_and_no_timestamp_get_distinct_repeatable_decision_ids():
    router = get_router("structural")
    records = [({"id": 1, "prompt": prompt}, position) for prompt in ("Hi", "Bye") for position in "12"]
    decisions = [router.make_decision(parse_body(*record)) for record in records]
    assert len({decision["decision_id"] for decision in decisions}) == len(records)
    assert [router.make_decision(parse_body(*record)) for record in records] == decisions
    assert decisions[0]["request"].keys() == {"prompt", "model"}


def test_lone_surrogate_in_a_python_string_is_replaced():
    assert get_router("structural").route("cut \ud83d")["request"]["prompt"] == "cut \ufffd"


@pytest.mark.parametrize(
    ("payload", "expected_message"),
    [
        (b'{"prompt": "SECRET', "not valid JSON"),
        (b'{"prompt": "SECRET\xff"}', "not valid JSON"),
        (b'{"prompt": "SECRET", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "SECRET", "x": ' + b"[" * 500 + b"]" * 500 + b"}", "recursion limit"),
        (b'{"prompt": "SECRET", "budget_usd": 1e999}', "budget_usd"),
        ([{"prompt": "SECRET"}], "an array"),
        ({"text": "SECRET"}, "needs `prompt` or `messages`"),
        ({"messages": []}, "needs `prompt` or `messages`"),
        ({"messages": [{"content": "SECRET"}]}, "messages.0.role"),
        ({"messages": [{"role": "Human", "content": "SECRET"}]}, "messages.0.role: Input should be 'system'"),
        ({"messages": [{"role": "user", "content": ["SECRET"]}]}, "messages.0.content"),
        ({"prompt": "Hi", "id": True}, "id: Input should be an integer, or a string"),
        ({"prompt": "Hi", "ts": "SECRET"}, "ts"),
        ({"prompt": "Hi", "ts": "9999-01-01"}, "between 1970 and 2200"),
        ({"prompt": "Hi", "max_tokens": -1}, "max_tokens"),
        ({"prompt": "Hi", "metadata": {"k": "SECRET" * 3000}}, "metadata: size 18008 bytes"),
    ],
)
def test_invalid_request_error_names_field_without_prompt_text(payload, expected_message):
    with pytest.raises(BadEvent) as error:
        parse_body(payload)
    assert expected_message in str(error.value)
    assert "SECRET" not in str(error.value)


def test_outcome_quality_is_validated():
    assert parse_outcome(b'{"decision_id": "d", "model": "m", "quality": 1}')["quality"] == 1
    with pytest.raises(BadEvent, match="quality"):
        parse_outcome(b'{"decision_id": "d", "model": "m", "quality": 5}')


@pytest.mark.parametrize(
    "fields",
    [
        {"quality": 0},
        {"council": {"value_added": 0.5}},
        {"model": "m", "error": "timeout"},
        {"model": "m", "input_tokens": 9, "cache_read_tokens": 4, "cache_write_tokens": 5},
    ],
)
def test_outcome_with_a_measurement_is_accepted(fields):
    assert parse_outcome(encode_json({"decision_id": "d", **fields})) == {"decision_id": "d", **fields}


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"rating": 1, "Star Count": 5}, "got only the keys decision_id, rating, Star Count$"),
        ({"model": "m", "quality": None, "council": {}}, "keys decision_id, model, quality, council$"),
        ({"my SECRET is in this key": 1}, r"keys decision_id, \*$"),
        ({"cost_usd": 1}, "model: required"),
        ({"quality": 1, "shadow": True}, "model: required"),
        ({"model": "m", "input_tokens": 5, "cache_read_tokens": 900}, r"input_tokens: .*\(900\), got 5"),
        ({"model": "m", "output_tokens": 5, "reasoning_tokens": 6}, "output_tokens: .*reasoning_tokens"),
    ],
)
def test_incomplete_or_inconsistent_outcome_is_rejected(fields, expected_message):
    with pytest.raises(BadEvent, match=expected_message):
        parse_outcome(encode_json({"decision_id": "d", **fields}))


def find_map_fields(schema, name=None):
    """Return the names of the map fields in `schema` whose values can fail validation."""
    if isinstance(schema, list):
        return {field for child in schema for field in find_map_fields(child, name)}
    if not isinstance(schema, dict):
        return set()
    children = [*schema.get("properties", {}).items(), *schema.get("$defs", {}).items()]
    children += [(name, schema.get(key)) for key in ("anyOf", "items")]
    fields = {name} if isinstance(schema.get("additionalProperties"), dict) else set()
    return fields.union(*(find_map_fields(child, field) for field, child in children))


def test_errors_mask_map_keys():
    schemas = [TypeAdapter(event).json_schema() for event in (Request, Decision, Outcome)]
    assert find_map_fields(schemas) == set(EVENT_MAP_FIELDS)
    with pytest.raises(BadEvent, match=r"^council\.ranks\.\*: ") as error:
        parse_outcome(b'{"decision_id": "d", "model": "m", "council": {"ranks": {"SECRET": "first"}}}')
    assert "SECRET" not in str(error.value)


@pytest.mark.parametrize("preset", ["structural", "council"])
def test_decision_is_rejected_as_outcome_unless_it_has_an_outcome_field(preset):
    decision = get_router(preset).route("Hi")
    with pytest.raises(BadEvent, match="got a decision"):
        parse_outcome(encode_json(decision))
    assert parse_outcome(encode_json(decision | {"quality": 1}))["quality"] == 1


_KEYS = st.sampled_from(
    "type text content source data input thinking signature format role function_call".split(" ")
)
_TYPE_NAMES = st.sampled_from(
    "text tool_use tool_result thinking image document user json_schema /max".split(" ")
)
json_strategy = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(max_size=5)
    | _TYPE_NAMES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=4),
)
parts_strategy = st.lists(
    st.builds(
        lambda part_type, fields: fields | {"type": part_type},
        _TYPE_NAMES,
        st.dictionaries(_KEYS, json_strategy),
    )
)
message_strategy = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool", "system", "other"])},
    optional={
        "content": parts_strategy | json_strategy,
        "function_call": json_strategy,
        "thinking_blocks": json_strategy,
    },
)


@given(
    st.lists(message_strategy, max_size=3),
    st.dictionaries(st.sampled_from(["functions", "output_config"]), json_strategy),
)
def test_arbitrary_request_is_rejected_or_routed(messages, extra):
    try:
        decision = get_router("default").make_decision(parse_body({"messages": messages, **extra}))
    except BadEvent:
        return
    assert parse_decision(encode_json(decision)) == decision
