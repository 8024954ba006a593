import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from streams.execution.checks.schemas import compute_cpu_deadline, validate_instance

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
json_values = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, 1.5, "", "1", "ab", "b"]),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(["a", "ab", "c"]), values),
    max_leaves=6,
)
TREE_SCHEMA = {
    "pattern": "^a",
    "uniqueItems": True,
    "items": {"$ref": "#"},
    "properties": {"c": {"$ref": "#/$defs/number"}},
    "patternProperties": {"b$": {"$ref": "#"}},
    "additionalProperties": False,
    "$defs": {"number": {"type": "number"}},
}


def validate(instance, schema):
    return validate_instance(instance, schema, compute_cpu_deadline())


@given(json_values)
def test_result_equals_that_of_the_stock_validator(instance):
    for schema in (TREE_SCHEMA, {"uniqueItems": True}):
        assert validate(instance, schema) is Draft202012Validator(schema).is_valid(instance)


def test_declared_draft_applies():
    schema = {"$schema": DRAFT_7, "items": [{"type": "string"}]}
    assert (validate(["a", 1], schema), validate([1], schema)) == (True, False)


def test_remote_reference_is_not_read(simulator, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps({"type": "object"}))
    for reference in (path.as_uri(), f"{simulator.url}/simulator/bill"):
        assert validate({}, {"$ref": reference}) is None


@pytest.mark.parametrize(
    ("instance", "schema"),
    [
        ("a" * 100 + "!", {"pattern": "^(a+)+$"}),
        (["a" * 100 + "!"], {"items": {"$schema": DRAFT_7, "pattern": "^(a+)+$"}}),
        ({"a" * 100 + "!": 1}, {"patternProperties": {"^(a+)+$": True}, "additionalProperties": False}),
        ([{"n": number % 9999} for number in range(10_000)], {"uniqueItems": True}),
    ],
    ids=["pattern", "nested-draft", "property-pattern", "unique-items"],
)
def test_keyword_that_is_slow_in_the_stock_validator_gives_a_verdict(instance, schema):
    assert validate(instance, schema) is False


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"type": "no_such_type"},
        {"pattern": "(?=lookahead)"},
        {"unevaluatedProperties": False},
        "not a schema",
        {
            "$ref": "#/$defs/0",
            "$defs": {str(depth): {"allOf": [{"$ref": f"#/$defs/{depth + 1}"}] * 2} for depth in range(40)}
            | {"40": True},
        },
    ],
    ids=["cycle", "type", "lookahead", "unevaluated", "string", "exponential"],
)
def test_invalid_or_unbounded_schema_gives_no_verdict(schema):
    assert validate("a", schema) is None
