"""Route the bodies that the vendors' SDKs send, and check each forwarded body against their types."""

import copy

import pytest
from google.genai import types as gemini_types
from hypothesis import given, settings
from hypothesis import strategies as st

from router.forwarding import build_body, forwarded, get_api
from tests.support.policies import get_router
from tests.support.sdks import RecordingServer, assert_valid_body

HARD_QUESTION = "Design a lock-free queue for many producers and prove that it is linearizable."
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
USER_MESSAGE = {"role": "user", "content": HARD_QUESTION}
CHAT_TOOL = {"type": "function", "function": {"name": "read_file", "parameters": SCHEMA}}
RESPONSES_TOOL = {"type": "function", "name": "read_file", "parameters": SCHEMA, "strict": False}
MESSAGES_TOOL = {"name": "read_file", "input_schema": SCHEMA}
CHAT_CALL = {"id": "c1", "type": "function", "function": {"name": "read_file", "arguments": "{}"}}
RESPONSES_STEP = [
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln"},
    {"type": "function_call", "call_id": "c1", "name": "read_file", "arguments": "{}"},
]
RESPONSES_RESULT = {"type": "function_call_output", "call_id": "c1", "output": "ok"}
MESSAGES_STEP = [
    {"type": "thinking", "thinking": "Read it first.", "signature": "c2ln"},
    {"type": "tool_use", "id": "t1", "name": "read_file", "input": {}},
]
MESSAGES_RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "ok"}]}
GEMINI_STEP = {
    "role": "model",
    "parts": [{"functionCall": {"name": "read_file", "args": {"path": "a"}}, "thoughtSignature": "c2ln"}],
}


def record_chat_loop():
    server = RecordingServer({"choices": [{"message": {"role": "assistant", "tool_calls": [CHAT_CALL]}}]})
    create = server.create_openai_client().chat.completions.create
    messages = [{"role": "system", "content": "Be brief."}, USER_MESSAGE]
    options = {"model": "auto", "tools": [CHAT_TOOL], "temperature": 0.2, "max_tokens": 2000}
    step = create(messages=messages, **options).choices[0].message
    create(messages=[*messages, step, {"role": "tool", "tool_call_id": "c1", "content": "ok"}], **options)
    return server.bodies


def record_responses_loop():
    server = RecordingServer({"output": RESPONSES_STEP})
    create = server.create_openai_client().responses.create
    options = {"model": "auto", "tools": [RESPONSES_TOOL], "instructions": "Be brief.", "temperature": 0.2}
    step = create(input=HARD_QUESTION, max_output_tokens=2000, **options).output
    create(input=[USER_MESSAGE, *step, RESPONSES_RESULT], max_output_tokens=2000, **options)
    return server.bodies


def record_messages_loop():
    server = RecordingServer({"role": "assistant", "content": MESSAGES_STEP})
    create = server.create_anthropic_client().messages.create
    options = {"model": "auto", "tools": [MESSAGES_TOOL], "system": "Be brief.", "max_tokens": 2000}
    step = create(messages=[USER_MESSAGE], **options).content
    create(messages=[USER_MESSAGE, {"role": "assistant", "content": step}, MESSAGES_RESULT], **options)
    return server.bodies


def record_gemini_loop():
    def read_file(path: str) -> str:
        """Return the text of a file."""
        return "ok"

    answer = {"role": "model", "parts": [{"text": "Done."}]}
    server = RecordingServer(
        {"candidates": [{"content": GEMINI_STEP}]}, {"candidates": [{"content": answer}]}
    )
    config = gemini_types.GenerateContentConfig(
        tools=[read_file], system_instruction="Be brief.", temperature=0.2, max_output_tokens=2000
    )
    with server.create_gemini_client() as client:
        client.chats.create(model="auto", config=config).send_message(HARD_QUESTION)
    return server.bodies


def list_bodies(decision):
    """Return (model, api, body) for the decision's model and each fallback."""
    return [
        (model, get_api(decision, model), build_body(decision["request"], decision, model))
        for model in (decision["model"], *decision["fallbacks"])
    ]


@pytest.mark.parametrize(
    ("api", "record_loop", "providers"),
    [
        ("chat", record_chat_loop, {"openai", "gemini"}),
        ("responses", record_responses_loop, {"openai"}),
        ("messages", record_messages_loop, {"anthropic"}),
        ("gemini", record_gemini_loop, {"gemini"}),
    ],
)
def test_sdk_tool_loop_is_routed_in_its_api(api, record_loop, providers):
    bodies = record_loop()
    first, second = map(get_router("default").route, bodies)
    assert first["tier"] in ("complex", "reasoning")
    assert second["model"] == first["model"]
    assert first["workload"] == second["workload"] is not None
    assert second["constraints"]["tool_loop"]
    assert second["constraints"].get("signed_thinking", False) == (api != "chat")
    for body, decision in zip(bodies, (first, second), strict=True):
        assert (decision["constraints"]["needs"], decision["constraints"]["max_tokens"]) == (["tools"], 2000)
        content_key = next(key for key in ("messages", "input", "contents") if key in body)
        assert decision["request"][content_key] == body[content_key]
        for model, model_api, model_body in list_bodies(decision):
            assert (model_api, model.partition("/")[0] in providers) == (api, True)
            assert_valid_body(api, remove_extensions(model, model_body))


def test_sdk_type_check_rejects_an_invalid_body():
    body = {"model": "m", "max_tokens": 1, "messages": [USER_MESSAGE]}
    assert_valid_body("messages", body)
    for fields in ({"n": 1}, {"max_tokens": None}, {"messages": [{"role": "tool", "content": "ok"}]}):
        with pytest.raises(AssertionError):
            assert_valid_body("messages", body | fields)


def remove_extensions(model, body):
    """Remove the fields that a model's endpoint accepts although the SDK does not declare them."""
    body = copy.deepcopy(body)
    if "claude-haiku-4-5" in model:  # the SDK declares the sampling parameters of current models only
        for key in ("temperature", "top_p", "top_k"):
            body.pop(key, None)
    if model.startswith("gemini/"):
        for message in body.get("messages", ()):
            for call in message.get("tool_calls") or ():
                call.pop("extra_content", None)
    return body


def build_body_strategy(required, **optional):
    """Return a strategy for bodies. Each argument maps a key to the list of its values."""
    routing = {
        "budget_usd": [0.002, 0.03, 1],
        "pin": ["simple", "moderate", "complex", "reasoning"],
        "current_model": ["claude-sonnet-5", "openai/gpt-6-luna", "gemini/gemini-3.8-flash"],
        "metadata": [{"app": "faq"}, {"user_id": "u", "retries": 2}],
        "workload": ["support"],
    }
    return st.fixed_dictionaries(
        {key: st.sampled_from(values) for key, values in required.items()},
        optional={key: st.sampled_from(values) for key, values in (routing | optional).items()},
    )


def build_histories(user_message, *steps):
    """Return a single turn, a tool loop, and a new turn after that loop."""
    return [[user_message], [user_message, *steps], [user_message, *steps, user_message]]


SAMPLING = {"temperature": [0, 0.7, 1.5], "top_p": [0.9]}
EFFORTS = ["none", "minimal", "low", "high", "xhigh", "max"]
PLAIN_HISTORIES = [
    [{"role": "user", "content": "/max Hi"}],
    [{"role": "user", "parts": [{"type": "text", "content": HARD_QUESTION}]}],
    [USER_MESSAGE, {"role": "assistant", "content": "{"}],
]
SIGNED_CHAT_CALL = CHAT_CALL | {"extra_content": {"google": {"thought_signature": "c2ln"}}}
CHAT_RESULT = {"role": "tool", "tool_call_id": "c1", "content": "ok"}
GEMINI_RESULT = {"role": "user", "parts": [{"functionResponse": {"name": "read_file", "response": {}}}]}
BODY_STRATEGIES = {
    "plain": build_body_strategy(
        {"messages": PLAIN_HISTORIES},
        **SAMPLING,
        top_k=[40],
        max_tokens=[None, 0, 50, 5000],
        max_completion_tokens=[300],
        presence_penalty=[0.5],
        seed=[1],
        n=[1],
        stop=[None, []],
    ),
    "prompt": build_body_strategy({"prompt": ["Hi", HARD_QUESTION]}, **SAMPLING, max_tokens=[50]),
    "chat": build_body_strategy(
        {
            "messages": [
                *build_histories(USER_MESSAGE, {"role": "assistant", "tool_calls": [CHAT_CALL]}, CHAT_RESULT),
                [
                    USER_MESSAGE,
                    {"role": "assistant", "tool_calls": [SIGNED_CHAT_CALL]},
                    CHAT_RESULT,
                    USER_MESSAGE,
                ],
            ],
            "user": ["u"],
        },
        **SAMPLING,
        tools=[[CHAT_TOOL]],
        max_tokens=[0, 50],
        reasoning_effort=EFFORTS,
        stop=[None, ["\n"]],
        n=[1, 1, 2],
        frequency_penalty=[1],
        store=[True],
    ),
    "responses": build_body_strategy(
        {"input": ["/max Hi", *build_histories(USER_MESSAGE, *RESPONSES_STEP, RESPONSES_RESULT)]},
        **SAMPLING,
        tools=[[RESPONSES_TOOL], [{"type": "web_search"}]],
        max_output_tokens=[50, 5000],
        reasoning=[{"effort": effort} for effort in EFFORTS],
        previous_response_id=["resp_1"],
    ),
    "messages": build_body_strategy(
        {
            "messages": build_histories(
                USER_MESSAGE, {"role": "assistant", "content": MESSAGES_STEP}, MESSAGES_RESULT
            ),
            "system": ["Be brief."],
        },
        **SAMPLING,
        tools=[[MESSAGES_TOOL]],
        max_tokens=[0, 50, 5000],
        thinking=[{"type": "enabled", "budget_tokens": 4000}, {"type": "adaptive"}, {"type": "disabled"}],
        output_config=[{"effort": "max"}],
        stop_sequences=[["\n"]],
    ),
    "gemini": build_body_strategy(
        {
            "contents": build_histories(
                {"role": "user", "parts": [{"text": "/max Hi"}]}, GEMINI_STEP, GEMINI_RESULT
            )
        },
        generationConfig=[
            {"temperature": 0.2, "topK": 40, "maxOutputTokens": 5000, "presencePenalty": 1},
            {"thinkingConfig": {"thinkingLevel": "MINIMAL"}},
            {"top_p": 0.9, "max_output_tokens": 50},
        ],
        tools=[[{"googleSearch": {}}], [{"function_declarations": [{"name": "read_file"}]}]],
    ),
}


def assert_accepted_by_model(model, body):
    """Check the vendors' documented rules that their types do not express."""
    config = body.get("generationConfig", body)
    effort = body.get("reasoning_effort") or body.get("reasoning", {}).get("effort")
    if "gpt-6" in model:
        assert not {"max_tokens", "stop", "presence_penalty", "frequency_penalty"} & body.keys()
        assert effort != "minimal"
        assert effort == "none" or not ("tools" in body and "messages" in body)
    if not ("haiku-4-5" in model or (model.startswith("openai/") and effort == "none")):
        assert not {"temperature", "top_p", "topP", "top_k", "topK"} & config.keys()
    if model.startswith("anthropic/"):
        thinking = body.get("thinking", {})
        assert thinking.get("type") != ("adaptive" if "haiku-4-5" in model else "enabled")
        assert "budget_tokens" not in thinking or 1024 <= thinking["budget_tokens"] < body["max_tokens"]
        assert body.get("temperature", 1) <= 1 and not {"temperature", "top_p"} <= body.keys()
        assert "haiku-4-5" in model or body["messages"][-1]["role"] == "user"


@pytest.mark.parametrize("kind", BODY_STRATEGIES)
@settings(max_examples=120)
@given(data=st.data())
def test_every_forwarded_and_fallback_body_has_its_sdk_type(kind, data):
    request = data.draw(BODY_STRATEGIES[kind])
    original = copy.deepcopy(request)
    decision = get_router("default").route(request)
    if decision["status"] == "refused":
        assert "budget_usd" in request or "previous_response_id" in request or "n" in request
        return
    assert forwarded(request, decision) == decision["request"]
    bodies = list_bodies(decision)
    assert "prompt" in request or bodies[0][2] == decision["request"]
    for model, api, body in bodies:
        assert body["model"] == model
        assert_valid_body(api, remove_extensions(model, body))
        assert_accepted_by_model(model, body)
        for key in ("stop", "stop_sequences", "tools", "system"):
            assert not request.get(key) or body[key] == request[key]
    assert request == original
