import pytest

from analytics.store.redaction import classify_error, redact_metadata
from tests.support.stores import (
    make_decisions,
    make_outcome,
    query_store,
    read_stored_text,
    write_decisions,
    write_outcomes,
)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("timeout", "timeout"),
        ("overloaded_error", "overloaded_error"),
        ("HTTP 503", "HTTP 503"),
        ("ClientConnectorError", "ClientConnectorError"),
        ("openai.BadRequestError: invalid prompt 'my diagnosis'", "openai.BadRequestError"),
        ("Error code: 429 - Rate limit reached for 'how to cancel'", "rate_limit"),
        ("Error code: 400 - cannot parse 'my diagnosis'", "HTTP 400"),
        ("Error: 429 Too Many Requests", "rate_limit"),
        ("Exception: status 502", "HTTP 502"),
        ("Error: my diagnosis", "Error"),
        ("my diagnosis", "other"),
        ("jane@example.com", "other"),
        ("我的诊断", "other"),
    ],
)
def test_an_error_is_reduced_to_a_stable_class(error, expected):
    assert classify_error(error) == expected
    assert classify_error(expected) == expected


@pytest.mark.parametrize(
    "value",
    [
        "search",
        "Customer Success EMEA",
        "R&D",
        "営業部",
        "Café Zürich",
        "v1.2.3",
        "0af7651916cd43dd" * 4,
        7,
        True,
    ],
)
def test_labels_are_kept(value):
    metadata = {"team": value, "nested": {"tags": [value]}, "prompt_version": "v3"}
    assert redact_metadata(metadata) == metadata


@pytest.mark.parametrize(
    "value",
    [
        "write a letter to my landlord",
        "Am I pregnant?",
        "a\nb",
        "请帮我写一封辞职信给我的老板",
        "x" * 200,
        ["a"] * 17,
    ],
)
def test_text_is_removed(value):
    assert redact_metadata({"note": value, "list": [{"note": value}]}) == {
        "note": None,
        "list": [{"note": None}],
    }


def test_text_is_removed_from_keys_and_under_prompt_keys():
    assert redact_metadata({"write a letter to my landlord": 1, "user_query": "hiv test"}) == {
        "user_query": None
    }


def test_a_prompt_key_applies_at_any_depth():
    metadata = {
        "messages": [{"role": "user", "parts": ["hiv test"], "hiv test": 1}],
        "context": {"team": "Data Platform"},
    }
    assert redact_metadata(metadata) == metadata | {"messages": [{"role": "user", "parts": [None]}]}


def test_a_store_without_prompts_has_no_text(store, store_directory):
    text = "tell me about marker-7f3a right now"
    [decision] = make_decisions([1], prompt=text, metadata={"team": "search", "note": text})
    write_decisions(store, [decision])
    write_outcomes(store, [make_outcome(decision, error=f"HTTP 400: {text}")])
    sql = "SELECT metadata->>'team', error FROM decisions JOIN outcomes USING (decision_id)"
    assert query_store(store_directory, sql) == [("search", "HTTP 400")]
    assert "marker-7f3a" not in read_stored_text(store_directory)
