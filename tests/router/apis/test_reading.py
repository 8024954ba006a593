import base64
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router import BadEvent
from router.apis.conversation import Media
from router.apis.media import find_media_kind
from router.apis.reading import read_conversation
from router.events.codec import parse_request
from router.forwarding import build_body
from tests.support.policies import get_router, make_user_message

HI = make_user_message("Hi")
GEMINI_HI = {"role": "user", "parts": [{"text": "Hi"}]}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
LONG_TEXT = "x" * 1000


def read_body(body):
    return read_conversation(parse_request(json.dumps(body).encode(), "", datetime.now(UTC)))


def make_parts_body(*parts):
    return {"messages": [make_user_message(list(parts))]}


def make_history(**assistant_fields):
    return {"messages": [HI, {"role": "assistant", **assistant_fields}, HI]}


def make_gemini_body(*parts, role="user"):
    return {"contents": [{"role": role, "parts": list(parts)}]}


def make_tool_result(content):
    return {"type": "tool_result", "tool_use_id": "t", "content": content}


TOOL_LOOPS = {
    "chat": {
        "tools": [{"type": "function", "function": {"name": "run"}}],
        "messages": [
            {"role": "developer", "content": "Rules."},
            make_user_message([{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]),
            {"role": "assistant", "content": "Wait.", "tool_calls": [{"id": "1"}, {"id": "2"}]},
            {"role": "tool", "content": "Output."},
        ],
    },
    "messages": {
        "tools": [{"name": "run", "input_schema": {}}],
        "system": [{"type": "text", "text": "Rules."}],
        "messages": [
            make_user_message([{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]),
            {
                "role": "assistant",
                "content": [{"type": "text", "text": "Wait."}, *[{"type": "tool_use"}] * 2],
            },
            make_user_message([make_tool_result("Output.")]),
        ],
    },
    "responses": {
        "tools": [{"type": "function", "name": "run"}],
        "instructions": "Rules.",
        "input": [
            make_user_message([{"type": "input_text", "text": "One"}, {"type": "input_text", "text": "two"}]),
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            *[{"type": "function_call", "arguments": "{}"}] * 2,
            {"type": "function_call_output", "output": "Output."},
        ],
    },
    "gemini": {
        "tools": [{"functionDeclarations": [{"name": "run"}]}],
        "system_instruction": {"parts": [{"text": "Rules."}]},
        "contents": [
            {"parts": [{"text": "One"}, {"text": "two"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Wait."},
                    {"functionCall": {"name": "run"}},
                    {"function_call": {"name": "run"}},
                ],
            },
            {"role": "user", "parts": [{"function_response": {"name": "run", "response": "Output."}}]},
        ],
    },
}


@pytest.mark.parametrize("api", TOOL_LOOPS)
def test_each_api_gives_the_same_conversation(api):
    conversation = read_body(TOOL_LOOPS[api])
    messages = conversation.messages
    assert [(message.role, message.text, message.tool_call_count) for message in messages] == [
        ("user", "One\ntwo", 0),
        ("assistant", "Wait.", 2),
        ("tool", "", 0),
    ]
    assert (conversation.system_texts, conversation.tool_names) == (["Rules."], ["run"])
    assert conversation.texts[1 : messages[0].text_end] == ["Rules.", "One", "two"]
    assert conversation.texts[-1] == "Output."
    assert conversation.find_latest_turn() is messages[0]
    assert (conversation.constraints["api"], conversation.constraints["needs"]) == (api, ["tools"])
    assert "provider" not in conversation.constraints


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"prompt": "Hi"}, None),
        ({"messages": [HI], "temperature": 1, "max_tokens": 9, "n": 1, "stop": None, "seed": 1}, None),
        (make_history(content=[{"type": "text", "text": "Hello"}]), None),
        ({"messages": [{"role": "system", "content": "Rules."}, HI]}, "chat"),
        ({"messages": [HI | {"name": "ann"}]}, "chat"),
        ({"messages": [HI], "response_format": {"type": "json_object"}}, "chat"),
        ({"messages": [HI], "service_tier": "flex"}, "chat"),
        ({"messages": [HI], "tools": [{"type": "function"}], "thinking": {"type": "enabled"}}, "chat"),
        ({"messages": [HI], "system": "Rules."}, "messages"),
        ({"messages": [HI], "stop_sequences": ["\n"]}, "messages"),
        ({"messages": [HI], "max_tokens": 0}, "messages"),
        ({"messages": [HI], "tools": [{"type": "bash_20250124", "name": "bash"}]}, "messages"),
        (make_parts_body(IMAGE), "messages"),
        (make_parts_body({"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}), "messages"),
        ({"messages": [HI], "api": "messages"}, "messages"),
        ({"prompt": "Hi", "api": "gemini"}, "gemini"),
        ({"input": "Hi"}, "responses"),
        ({"prompt": {"id": "pmpt_1"}}, "responses"),
        ({"contents": "Hi"}, "gemini"),
    ],
)
def test_api_is_inferred(body, expected):
    assert read_body(body).constraints.get("api") == expected


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "parts": [{"type": "text", "content": "Hi"}]}]},
        {"messages": [{"role": "user", "id": "m1", "parts": [{"type": "text", "text": "Hi"}]}]},
        {"messages": [GEMINI_HI]},
        {"input": [HI]},
        {"contents": "Hi"},
        {"contents": ["Hi"]},
        {"contents": {"parts": {"text": "Hi"}}},
        {"prompt": "Hi", "api": "responses"},
        {"prompt": "Hi", "api": "gemini"},
    ],
)
def test_shorthands_are_read(body):
    assert read_body(body).find_latest_turn().text == "Hi"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            {"messages": [{"role": "user"}]},
            "messages.0.content: expected a string or an array of parts, got null",
        ),
        ({"messages": [{"role": "user", "text": "SECRET"}]}, "messages.0.content"),
        (make_parts_body(), "messages.0.content: expected a text"),
        (
            make_parts_body({"type": "text", "value": "SECRET"}),
            "messages.0.content.0.text: expected a string",
        ),
        (make_parts_body({"type": "SECRET", "body": "SECRET"}), "messages.0.content: expected a text"),
        ({"messages": [{"role": "user", "parts": [{"value": "SECRET"}]}]}, "messages.0.parts.0.text"),
        ({"input": 7}, "input: expected a string or an array of items, got a number"),
        ({"input": ["SECRET"]}, "input.0: expected an object"),
        ({"input": [{"text": "SECRET"}]}, "input.0: expected a message"),
        ({"input": [{"role": "SECRET", "content": "SECRET"}]}, "input.0.role"),
        ({"input": [{"role": "user", "content": {"text": "SECRET"}}]}, "input.0.content"),
        ({"contents": [{"role": "user", "content": "SECRET"}]}, "contents.0.parts: expected a text"),
        (make_gemini_body({"txt": "SECRET"}), "contents.0.parts: expected a text"),
        (make_gemini_body({"text": ["SECRET"]}), "contents.0.parts.0.text"),
        (
            {"contents": "Hi", "generationConfig": {"maxOutputTokens": "SECRET"}},
            "maxOutputTokens: expected an",
        ),
        ({"contents": "Hi", "generationConfig": {"candidateCount": -2}}, "from 0 to 128, got -2"),
        ({"messages": [HI], "api": "gemini"}, "expects a body with `contents`"),
        ({"prompt": {"text": "SECRET"}}, "stored prompt with an `id`"),
        ({"prompt": {"id": "SECRET"}, "api": "chat"}, "expects a body with `messages`"),
        ({"input": [], "contents": []}, "a request needs"),
    ],
)
def test_unreadable_content_is_an_error_without_its_text(body, expected):
    with pytest.raises(BadEvent, match=expected) as error:
        get_router("default").route(body)
    assert "SECRET" not in str(error.value)


@given(
    st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool"]), max_size=4),
    st.sampled_from([None, 0, 50]),
)
def test_fast_path_matches_the_adapters(roles, max_tokens):
    messages = [{"role": role, "content": f"Text {index}"} for index, role in enumerate(roles)]
    body = {"prompt": "Hi", "messages": messages, "max_tokens": max_tokens}
    assert vars(read_body(body)) == vars(read_body(body | {"unknown_key": 1}))


def test_lone_surrogate_in_a_tool_result_is_replaced():
    body = {"messages": [HI, make_user_message([make_tool_result("cut \ud83d")])], "max_tokens": 9}
    assert (
        get_router("default").route(body)["request"]["messages"][1]["content"][0]["content"] == "cut \ufffd"
    )


def test_image_in_tool_result_requires_vision_but_is_not_an_attachment():
    conversation = read_body({"messages": [HI, make_user_message([make_tool_result([IMAGE])])]})
    assert conversation.constraints["needs"] == ["tools", "vision"]
    assert (conversation.texts, conversation.media) == (["Hi"], [Media("image", "AAAA")])
    assert [message.media_count for message in conversation.messages] == [0, 0]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            make_parts_body(
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA", "detail": "low"}}
            ),
            Media("image", "AA", "low"),
        ),
        (
            make_parts_body({"type": "image_url", "image_url": "data:video/mp4;base64,AA"}),
            Media("video", "AA"),
        ),
        (make_parts_body({"type": "input_audio", "input_audio": {"data": "AA"}}), Media("audio", "AA")),
        (
            make_parts_body({"type": "file", "file": {"file_data": "data:application/pdf;base64,AA"}}),
            Media("document", "AA"),
        ),
        (make_parts_body({"type": "blob", "mime_type": "audio/wav", "content": "AA"}), Media("audio", "AA")),
        (
            {
                "input": [
                    make_user_message(
                        [{"type": "input_image", "image_url": "https://a.example/b", "detail": "high"}]
                    )
                ]
            },
            Media("image", "", "high"),
        ),
        (make_gemini_body({"inline_data": {"mime_type": "video/mp4", "data": "AA"}}), Media("video", "AA")),
        (make_gemini_body({"fileData": {"fileUri": "https://youtu.be/a"}}), Media("video")),
        ({"prompt": "", "attachments": ["notes.txt", "call.mp3"]}, Media("audio")),
    ],
)
def test_media_is_not_text(body, expected):
    conversation = read_body(body)
    assert (conversation.media, "".join(conversation.texts)) == ([expected], "")


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "", "system": LONG_TEXT},
        {"prompt": "", "tools": [{"description": LONG_TEXT}]},
        {"prompt": "", "response_format": {"type": "json_schema", "json_schema": {"title": LONG_TEXT}}},
        make_history(tool_calls=[{"function": {"arguments": LONG_TEXT}}]),
        make_history(content="", reasoning_content=LONG_TEXT),
        make_history(content=[{"type": "tool_use", "input": {"a": LONG_TEXT}}]),
        make_history(content=[{"type": "thinking", "thinking": LONG_TEXT, "signature": "s" * 500}]),
        make_parts_body(make_tool_result([{"type": "text", "text": LONG_TEXT}])),
        make_parts_body({"type": "document", "source": {"type": "text", "data": LONG_TEXT}}),
        make_parts_body({"type": "text", "text": "Hi"}, {"type": "new_type", "value": LONG_TEXT}),
        {"input": "", "text": {"format": {"type": "json_schema", "schema": {"title": LONG_TEXT}}}},
        {"input": [{"type": "shell_call_output", "output": [{"stdout": LONG_TEXT}]}]},
        {"contents": "Hi", "generationConfig": {"responseSchema": {"title": LONG_TEXT}}},
        {"contents": "Hi", "config": {"system_instruction": LONG_TEXT}},
        make_gemini_body(
            {"inlineData": {"mimeType": "text/csv", "data": base64.b64encode(b"x" * 1000).decode()}}
        ),
    ],
)
def test_all_text_input_is_counted_once(body):
    assert 1000 <= len("".join(read_body(body).texts)) < 1100


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tools": [], "response_format": {"type": "text"}, "n": 1, "stop": [], "service_tier": "auto"}, {}),
        ({"output_config": {"format": {"type": "json_schema"}}}, {"needs": ["json"]}),
        ({"modalities": ["text", "audio"]}, {"needs": ["audio_output"]}),
        ({"n": 3, "stop": "\n"}, {"answers": 3, "parameters": ["n", "stop"]}),
        ({"tool_choice": {"type": "any"}}, {"parameters": ["forced_tool"]}),
        ({"tool_choice": {"type": "function", "function": {"name": "run"}}}, {"parameters": ["forced_tool"]}),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}}, {}),
        ({"max_tokens": 0}, {"max_tokens": 0}),
        ({"max_tokens": 0, "user": "u"}, {}),
        ({"speed": "fast"}, {"service_tier": "fast"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, {"thinking_tokens": 2000}),
        (
            {"messages": [HI, {"role": "assistant", "content": "{"}]},
            {"parameters": ["final_assistant_message", "prefill"]},
        ),
        (
            {"messages": [HI, {"role": "assistant", "content": "Hello"}], "api": "chat"},
            {"parameters": ["final_assistant_message"]},
        ),
        (
            {
                "messages": None,
                "contents": "Hi",
                "serviceTier": "flex",
                "tool_config": {"functionCallingConfig": {"mode": "ANY"}},
                "generation_config": {
                    "candidate_count": 2,
                    "maxOutputTokens": 900,
                    "response_mime_type": "application/json",
                    "thinking_config": {"thinkingBudget": 500},
                },
            },
            {
                "needs": ["json"],
                "answers": 2,
                "max_tokens": 900,
                "thinking_tokens": 500,
                "service_tier": "flex",
                "parameters": ["forced_tool", "n"],
            },
        ),
    ],
)
def test_settings_become_constraints(fields, expected):
    constraints = read_body({"messages": [HI], **fields}).constraints
    assert {key: value for key, value in constraints.items() if key != "api"} == expected


def test_cache_spans_end_at_the_last_breakpoint_of_each_ttl():
    body = make_parts_body(IMAGE | {"cache_control": {"type": "ephemeral"}}, {"type": "text", "text": "Hi"})
    body["system"] = [{"type": "text", "text": "Rules.", "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    assert read_body(body).cache_spans == {"1h": (1, 0), "5m": (1, 1)}
    assert read_body(body | {"cache_control": {"type": "ephemeral"}}).cache_spans["5m"] == (2, 1)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"messages": [HI], "tools": [{"type": "web_search_20260209"}]}, "anthropic"),
        ({"messages": [HI], "mcp_servers": [{"name": "a"}]}, "anthropic"),
        (make_parts_body({"type": "document", "source": {"type": "file", "file_id": "file_1"}}), "anthropic"),
        (make_history(content=[{"type": "server_tool_use"}]), "anthropic"),
        (make_parts_body({"type": "file", "file": {"file_id": "file-1"}}), "openai"),
        (make_parts_body({"type": "file", "file": {"file_id": "gs://bucket/a.pdf"}}), "gemini"),
        (make_parts_body({"type": "file", "file": {"file_id": "https://a.example/a.pdf"}}), None),
        (make_history(audio={"id": "audio_1"}), "openai"),
        ({"messages": [HI], "tools": [{"googleSearch": {}}]}, "gemini"),
        ({"input": "Hi", "tools": [{"type": "file_search"}]}, "openai"),
        ({"input": "Hi", "tools": [{"type": "custom", "name": "run"}]}, None),
        ({"input": [make_user_message([{"type": "input_file", "file_id": "file-1"}])]}, "openai"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}, HI]}, "openai"),
        ({"input": "Hi", "conversation": "conv_1"}, "openai"),
        ({"input": "Hi", "previous_response_id": "resp_1", "current_model": "azure/gpt-6-sol"}, "azure"),
        ({"input": "Hi", "tools": [{"type": "file_search"}], "current_model": "local/tiny"}, "openai"),
        ({"contents": "Hi", "tools": [{"url_context": {}}]}, "gemini"),
        ({"contents": "Hi", "cachedContent": "cachedContents/1"}, "gemini"),
        (make_gemini_body({"fileData": {"fileUri": "gs://bucket/a.pdf"}}), "gemini"),
    ],
)
def test_own_tools_files_and_stored_responses_bind_the_provider(body, expected):
    assert read_body(body).constraints.get("provider") == expected


def test_two_providers_in_one_request_are_an_error():
    body = make_parts_body({"type": "file", "file": {"file_id": "file-1"}})
    with pytest.raises(BadEvent, match="got gemini and openai"):
        read_body(body | {"tools": [{"googleSearch": {}}]})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (make_history(content=[{"type": "redacted_thinking", "data": "c2ln"}]), "anthropic"),
        (make_history(thinking_blocks=[{"type": "thinking", "signature": "c2ln"}]), "anthropic"),
        (
            make_history(content=[{"type": "thinking", "signature": "s"}]) | {"current_model": "zai/glm"},
            "zai",
        ),
        (make_history(tool_calls=[{"extra_content": {"google": {"thought_signature": "c2ln"}}}]), "gemini"),
        (make_history(tool_calls=[{"provider_specific_fields": {"thought_signature": "c2ln"}}]), "gemini"),
        (make_history(tool_calls=[{"id": "c1__thought__c2ln"}]), "gemini"),
        (make_history(reasoning_details=[{"data": "c2ln", "format": "openai-responses-v1"}]), "openai"),
        ({"input": [HI, {"type": "reasoning", "encrypted_content": "c2ln"}]}, "openai"),
        (make_gemini_body({"text": "Hello", "thought_signature": "c2ln"}, role="model"), "gemini"),
        (make_history(content=[{"type": "thinking", "thinking": "Hm.", "signature": None}]), None),
        (make_history(content="Hello", reasoning_content="Hm."), None),
    ],
)
def test_signed_reasoning_is_found_in_each_format(body, expected):
    constraints = read_body(body).constraints
    assert (constraints["reasoning_provider"] if "signed_thinking" in constraints else None) == expected
    assert "provider" not in constraints


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Scan.JPG", "image"),
        ("https://example.org/a.png?size=2", "image"),
        ("application/pdf", "document"),
        ("data:audio/wav;base64,AAAA", "audio"),
        ("image/call.mp3", "audio"),
        ("clip.mov", "video"),
        ("notes.txt", None),
        ("images.csv", None),
    ],
)
def test_file_type_determines_media_kind(name, expected):
    assert find_media_kind(name) == expected


def list_paths(value, path=()):
    children = value.items() if type(value) is dict else enumerate(value) if type(value) is list else ()
    return [path, *(child_path for key, child in children for child_path in list_paths(child, (*path, key)))]


MUTABLE_BODIES = [
    *TOOL_LOOPS.values(),
    make_history(
        content=[{"type": "thinking", "thinking": "Hm.", "signature": "s"}, IMAGE],
        tool_calls=[{"id": "c", "extra_content": {"google": {"thought_signature": "s"}}}],
        reasoning_details=[{"format": "a", "text": "Hm."}],
    )
    | {"reasoning_effort": "low", "temperature": 1, "tool_choice": {"type": "any"}, "modalities": ["text"]},
    {
        "messages": [{"role": "user", "parts": [{"type": "text", "content": "/max Hi"}]}],
        "system": "Rules.",
        "thinking": {"type": "enabled", "budget_tokens": 2000},
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
        "output_config": {"effort": "low"},
    },
    {
        "input": [make_user_message("/max Hi"), {"type": "reasoning", "id": "rs_1"}],
        "prompt": {"id": "p", "variables": {}},
        "reasoning": {"effort": "low"},
        "api": "responses",
    },
    {
        "contents": [
            {
                "role": "user",
                "parts": [{"text": "/max Hi"}, {"inlineData": {"mimeType": "text/x", "data": "AA"}}],
            },
            {"role": "model", "parts": [{"text": "Hm.", "thought": True, "thoughtSignature": "s"}]},
            GEMINI_HI,
        ],
        "generationConfig": {
            "temperature": 1,
            "thinkingConfig": {"thinkingBudget": 1, "thinkingLevel": "LOW"},
        },
    },
]


@settings(max_examples=400)
@given(st.data())
def test_body_with_a_value_of_the_wrong_type_is_rejected_or_routed(data):
    body = json.loads(json.dumps(data.draw(st.sampled_from(MUTABLE_BODIES))))
    body |= data.draw(st.sampled_from([{}, {"current_model": "a/b"}, {"budget_usd": 0.05}]))
    *parent_path, key = data.draw(st.sampled_from(list_paths(body)[1:]))
    parent = body
    for parent_key in parent_path:
        parent = parent[parent_key]
    parent[key] = data.draw(st.sampled_from([None, True, -1, 0.5, "", "text", [], [1], [{}], {}, {"a": []}]))
    try:
        decision = get_router("default").route(body)
    except BadEvent:
        return
    for model in decision["fallbacks"]:
        assert build_body(decision["request"], decision, model)["model"] == model
