import json

import pytest

from streams.execution.checks.built_in import run_built_in_checks

INTEGER_OBJECT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
CHAT_TOOLS = {"tools": [{"type": "function", "function": {"name": "f", "parameters": INTEGER_OBJECT}}]}
JSON_MODE = {"response_format": {"type": "json_object"}}


def get_verdict(name, api, body, response):
    return run_built_in_checks([name], api, body, json.dumps(response).encode())[name]


def make_chat_response(*messages):
    return {"choices": [{"message": message} for message in messages]}


def make_call(name, arguments):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("name", "body", "message", "expected"),
    [
        ("refusal", {}, {"content": "Sorry, I cannot assist with this request."}, False),
        ("refusal", {}, {"content": "I can't help but notice a typo."}, True),
        ("refusal", {}, {"content": 'In French, "I can\'t help with that" is "Je ne peux pas aider".'}, True),
        ("refusal", {}, {"content": "I can't help with that part. For the rest: " + "step, " * 60}, True),
        ("empty", {}, {"content": None, "audio": {"data": "AA=="}}, True),
        ("empty", {}, {"content": [{"type": "text", "text": "a"}]}, True),
        ("empty", {}, {"content": None, "reasoning_content": "Hm."}, False),
        ("json_schema", JSON_MODE, {"content": '{"a": 1}'}, True),
        ("json_schema", JSON_MODE, {"content": '```json\n{"a": 1}\n```'}, False),
        ("json_schema", JSON_MODE, {"content": '{"a": NaN}'}, False),
        ("json_schema", JSON_MODE, {"content": "[" * 100_000}, False),
        ("json_schema", JSON_MODE | CHAT_TOOLS, make_call("f", '{"n": 1}'), None),
        ("json_schema", {"response_format": {"type": "text"}}, {"content": "a"}, None),
        ("tool_calls", CHAT_TOOLS, {"content": "No tool is needed."}, None),
        ("tool_calls", CHAT_TOOLS, make_call("f", '{"n": '), False),
        ("tool_calls", {}, make_call("f", "{}"), False),
        (
            "tool_calls",
            {"tools": [{"type": "function", "function": {"name": "f"}}]},
            make_call("f", ""),
            True,
        ),
        (
            "tool_calls",
            {"functions": [{"name": "f"}]},
            {"function_call": {"name": "f", "arguments": "1"}},
            False,
        ),
        (
            "tool_calls",
            {"tools": [{"type": "custom", "custom": {"name": "sql"}}]},
            {"tool_calls": [{"custom": {"name": "sql", "input": "SELECT 1"}}]},
            True,
        ),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_verdict_on_a_chat_message(name, body, message, expected):
    assert get_verdict(name, "chat", body, make_chat_response(message)) is expected


def test_every_one_of_several_answers_must_pass():
    assert get_verdict("empty", "chat", {}, make_chat_response({"content": "a"}, {"content": ""})) is False


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            {"tools": [{"type": "namespace", "name": "crm", "tools": [{"type": "function", "name": "f"}]}]},
            True,
        ),
        ({"tools": [{"type": "tool_search"}]}, None),
        ({"prompt": {"id": "stored"}}, None),
        ({"tools": [{"type": "web_search"}]}, False),
    ],
)
def test_tool_that_the_body_does_not_list_directly(body, expected):
    response = {"output": [{"type": "function_call", "name": "f", "arguments": "{}"}]}
    assert get_verdict("tool_calls", "responses", body, response) is expected


@pytest.mark.parametrize(
    ("text", "expected"), [("[null, 1]", True), ("[1]", False), ('[1, "a"]', False), ("null", False)]
)
def test_gemini_schema_in_the_form_of_its_sdk(text, expected):
    items = {"any_of": [{"type": "INTEGER", "enum": ["1"], "nullable": True}]}
    schema = {"type": "ARRAY", "min_items": "2", "items": items}
    body = {"config": {"response_mime_type": "application/json", "response_schema": schema}}
    response = {"candidates": [{"content": {"parts": [{"text": "Hm.", "thought": True}, {"text": text}]}}]}
    assert get_verdict("json_schema", "gemini", body, response) is expected


@pytest.mark.parametrize("api", ["chat", "responses", "messages", "gemini"])
@pytest.mark.parametrize("value", [None, 1, "a", [], [None], [{}], {}, [{"content": 1, "message": []}]])
def test_response_of_an_unexpected_shape_has_no_text(api, value):
    response = dict.fromkeys(("choices", "output", "content", "candidates"), value)
    assert get_verdict("json_schema", api, JSON_MODE, response) in (False, None)
