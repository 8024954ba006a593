import pytest

from router.forwarding import build_body, forwarded, limit_output
from tests.support.policies import (
    THINKING,
    TOOL,
    TOOL_LOOP,
    get_four_tier_router,
    get_router,
    make_user_message,
)


def make_text_part(text):
    return {"type": "text", "text": text}


def test_only_routing_fields_are_removed():
    provider_fields = {"prompt": "Hi", "seed": 2**70, "metadata": {"app": "faq"}, "stop": None}
    routing_fields = {
        "id": 1,
        "ts": 1,
        "tenant": "t",
        "session_id": "s",
        "attachments": [],
        "cached_tokens": 0,
        "workload": "faq",
        "api": "chat",
    }
    assert get_four_tier_router().route(provider_fields | routing_fields)["request"] == provider_fields | {
        "model": "a/tiny"
    }


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("/max\n\nHi", "Hi"),
        ([make_text_part("/max"), make_text_part("Hi")], [make_text_part("Hi")]),
        (
            [make_text_part("/max Hi"), make_text_part("/max there")],
            [make_text_part("Hi"), make_text_part("/max there")],
        ),
        ([{"type": "image"}, make_text_part("/MAX Hi")], [{"type": "image"}, make_text_part("Hi")]),
    ],
)
def test_prefix_is_stripped_from_latest_user_turn(content, expected):
    decision = get_four_tier_router().route({"messages": [make_user_message(content), *TOOL_LOOP]})
    assert decision["source"] == "prefix"
    assert decision["request"]["messages"] == [make_user_message(expected), *TOOL_LOOP]


@pytest.mark.parametrize(
    "prompt", ["[deep](https://example.org) is a link", " /max Hi", "/maximum Hi", "/ſimple Hi"]
)
def test_text_similar_to_a_prefix_is_preserved(prompt):
    decision = get_four_tier_router().route(prompt)
    assert (decision["source"], decision["request"]["prompt"]) == ("score", prompt)


def test_prefixes_can_be_disabled():
    decision = get_four_tier_router("prefixes = false").route("/max Hi")
    assert (decision["tier"], decision["request"]["prompt"]) == ("simple", "/max Hi")


def test_budget_caps_the_output_limit_key_of_the_request():
    decision = get_four_tier_router().route(
        {"prompt": "/medium Hi", "max_completion_tokens": 3000, "budget_usd": 0.007}
    )
    input_tokens = decision["features"]["input_tokens"]
    limits = {"a/mid": (7000 - 2 * input_tokens) // 6, "b/mid": (7000 - 3 * input_tokens) // 7}
    assert decision["request"] == {"prompt": "Hi", "model": "a/mid", "max_completion_tokens": limits["a/mid"]}
    assert decision["output_limits"] == limits


def test_body_can_be_rebuilt_from_request_and_decision():
    request = {"prompt": "/max Hi", "budget_usd": 0.1, "tenant": "t"}
    decision = get_four_tier_router().route(request)
    assert forwarded(request, decision | {"request": None}) == decision["request"]


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (3900, {"type": "enabled", "budget_tokens": 3500}),
        (3000, {"type": "enabled", "budget_tokens": 2200}),
        (1000, {"type": "disabled"}),
    ],
)
def test_thinking_budget_stays_below_output_limit(limit, expected):
    body = {"prompt": "Hi", "max_tokens": 3900, "thinking": {"type": "enabled", "budget_tokens": 3500}}
    limit_output(body, limit)
    assert (body["max_tokens"], body["thinking"]) == (limit, expected)


def test_budget_is_divided_among_answers():
    decision = get_four_tier_router().route({"prompt": "Hi", "pin": "a/mid", "n": 4, "budget_usd": 0.024})
    input_microdollars = 2 * decision["features"]["input_tokens"]
    assert decision["request"]["max_tokens"] == (24_000 - input_microdollars) // (4 * 6)
    assert decision["estimated_cost"] == (input_microdollars + 4 * 800 * 6) / 1e6


HI = make_user_message("Hi")


def get_single_tier_router(*models, settings=""):
    """Return a router whose only tier has `models`, in order. Each reads all APIs."""
    spec = 'input_price = 1, output_price = 2, context_window = 200000, capabilities = ["tools"]'
    apis = 'apis = ["chat", "responses", "messages", "gemini"]'
    declarations = "".join(f'models."{model}" = {{ {spec}, {apis} }}\n' for model in models)
    tiers = f'tiers = [{{ name = "only", models = {list(models)} }}]'
    return get_router(f'extends = "structural"\n{settings}\nboundaries = []\n{tiers}\n{declarations}')


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"input": "/max Hi"}, {"input": "Hi"}),
        (
            {"input": [make_user_message([{"type": "input_text", "text": "/max Hi"}])]},
            {"input": [make_user_message([{"type": "input_text", "text": "Hi"}])]},
        ),
        (
            {"contents": [{"parts": [{"text": "/max"}, {"text": "Hi"}]}]},
            {"contents": [{"parts": [{"text": "Hi"}]}]},
        ),
        (
            {"messages": [{"role": "user", "parts": [{"type": "text", "content": "/max Hi"}]}]},
            {"messages": [make_user_message([make_text_part("Hi")])]},
        ),
    ],
)
def test_prefix_is_stripped_in_each_api(body, expected):
    assert get_four_tier_router().route(body)["request"] == expected | {"model": "b/top"}


def test_prefix_is_stripped_behind_a_wrapper():
    reminder = "<system-reminder>It is Monday.</system-reminder>"
    for content, expected in [
        (f"{reminder}\n/max Hi", f"{reminder}\nHi"),
        (
            [make_text_part(reminder), make_text_part("/max Hi")],
            [make_text_part(reminder), make_text_part("Hi")],
        ),
    ]:
        decision = get_router("default").route({"messages": [make_user_message(content)]})
        assert decision["request"]["messages"] == [make_user_message(expected)]


@pytest.mark.parametrize(
    ("model", "fields", "expected_fields", "expected_changes"),
    [
        ("anthropic/claude-opus-5", {"api": "messages"}, {"max_tokens": 16384}, ["set max_tokens"]),
        (
            "openai/gpt-6-luna",
            {"temperature": 0, "max_tokens": 50, "stop": None, "metadata": {"a": 1}},
            {"max_completion_tokens": 50},
            ["renamed max_tokens to max_completion_tokens", "dropped metadata", "dropped temperature"],
        ),
        (
            "openai/gpt-6-luna",
            {"temperature": 0, "tools": [TOOL]},
            {"temperature": 0, "tools": [TOOL], "reasoning_effort": "none"},
            ["set reasoning_effort"],
        ),
        (
            "openai/gpt-6-luna",
            {"reasoning_effort": "minimal"},
            {"reasoning_effort": "low"},
            ["set reasoning_effort"],
        ),
        ("openai/gpt-5.1", {"temperature": 0}, {"temperature": 0}, None),
        (
            "openai/gpt-4o",
            {"reasoning_effort": "high", "max_tokens": 0, "top_p": 0.5},
            {"top_p": 0.5},
            ["dropped max_tokens", "dropped reasoning_effort"],
        ),
        (
            "anthropic/claude-haiku-4-5",
            {"api": "messages", "temperature": 1.5, "top_p": 0.5, "metadata": {"user_id": "u", "app": "faq"}},
            {"temperature": 1, "max_tokens": 16384, "metadata": {"user_id": "u"}},
            ["set max_tokens", "set metadata", "set temperature", "dropped top_p"],
        ),
        (
            "anthropic/claude-haiku-4-5",
            {"max_tokens": 4000, "thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}},
            {"max_tokens": 4000, "thinking": {"type": "enabled", "budget_tokens": 2000}, "output_config": {}},
            ["set thinking", "dropped output_config.effort"],
        ),
        (
            "anthropic/claude-haiku-4-5",
            {
                "max_tokens": 500,
                "thinking": {"type": "adaptive"},
                "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
            },
            {"max_tokens": 500, "context_management": {"edits": []}},
            ["dropped thinking", "set context_management.edits"],
        ),
        (
            "anthropic/claude-opus-5",
            {"max_tokens": 4000, "thinking": {"type": "enabled", "budget_tokens": 2000}},
            {"max_tokens": 4000, "thinking": {"type": "adaptive"}},
            ["set thinking"],
        ),
        ("anthropic/claude-opus-5", {"max_tokens": 0, "budget_usd": 1}, {"max_tokens": 0}, None),
        ("gemini/gemini-2.5-pro", {"seed": 1, "top_p": 0.5}, {"top_p": 0.5}, ["dropped seed"]),
        ("local/tiny", {"top_k": 5, "metadata": {"a": 1}}, {"top_k": 5, "metadata": {"a": 1}}, None),
    ],
)
def test_rejected_parameters_are_changed_and_logged(model, fields, expected_fields, expected_changes):
    decision = get_single_tier_router(model).route({"messages": [HI], **fields})
    assert decision["request"] == {"messages": [HI], "model": model, **expected_fields}
    assert decision["request_changes"] == expected_changes


def test_translating_proxy_keeps_reasoning_with_tools():
    router = get_single_tier_router("openai/gpt-6-luna", settings="translating_proxy = true")
    assert "reasoning_effort" not in router.route({"messages": [HI], "tools": [TOOL]})["request"]


def test_fallback_gets_the_parameters_that_the_first_model_rejected():
    router = get_single_tier_router("gemini/gemini-3.8-flash", "gemini/gemini-2.5-pro")
    body = {"contents": "Hi", "generation_config": {"temperature": 0.2, "topK": 5}, "budget_usd": 0.01}
    decision = router.route(body)
    limit = decision["output_limits"]["gemini/gemini-2.5-pro"]
    assert decision["request"]["generation_config"].keys() == {"max_output_tokens"}
    fallback_config = build_body(decision["request"], decision, "gemini/gemini-2.5-pro")["generation_config"]
    assert fallback_config == {"temperature": 0.2, "topK": 5, "max_output_tokens": limit}


def test_prompt_text_is_not_logged_as_an_original_parameter():
    router = get_single_tier_router("openai/gpt-6-luna", "openai/gpt-4o")
    decision = router.route({"prompt": "Hi", "prediction": {"type": "content", "content": "SECRET"}})
    assert decision["request_changes"] == ["dropped prediction"]
    assert "SECRET" not in str(decision)


@pytest.mark.parametrize(
    ("fields", "rejecting_model"),
    [
        ({"stop": ["\n"]}, "openai/gpt-6-luna"),
        ({"n": 2}, "gemini/gemini-3.8-flash"),
        ({"logprobs": True}, "openai/o3"),
        ({"tools": [TOOL], "reasoning_effort": "high"}, "openai/gpt-6-sol"),
        ({"tool_choice": {"type": "any"}}, "anthropic/claude-opus-5-6"),
        ({"messages": [HI, {"role": "assistant", "content": "{"}]}, "anthropic/claude-opus-5"),
    ],
)
def test_parameter_that_changes_the_meaning_excludes_a_model(fields, rejecting_model):
    decision = get_single_tier_router(rejecting_model, "local/tiny").route({"messages": [HI], **fields})
    assert (decision["model"], decision["fallbacks"]) == ("local/tiny", [])
    assert decision["request"] == {"messages": [HI], "model": "local/tiny", **fields}


SIGNED_CALL = {"id": "c__thought__c2ln", "extra_content": {"google": {"thought_signature": "c2ln"}}}
UNSIGNED_THINKING = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]}
GEMINI_HI = {"role": "user", "parts": [{"text": "Hi"}]}


@pytest.mark.parametrize(
    ("current_model", "model", "key", "steps", "expected_steps"),
    [
        ("zai/glm", "anthropic/claude-opus-5", "messages", [THINKING], []),
        ("bedrock/claude-sonnet-5", "anthropic/claude-opus-5", "messages", [THINKING], [THINKING]),
        (None, "anthropic/claude-opus-5", "messages", [THINKING, HI, UNSIGNED_THINKING], [THINKING, HI]),
        ("zai/glm", "zai/big", "messages", [UNSIGNED_THINKING], [UNSIGNED_THINKING]),
        (
            "deepseek/deepseek-v4",
            "openai/gpt-4o",
            "messages",
            [{"role": "assistant", "content": "Hello", "reasoning_content": "Hm."}],
            [{"role": "assistant", "content": "Hello"}],
        ),
        (
            None,
            "openai/gpt-4o",
            "messages",
            [
                {"role": "assistant", "tool_calls": [SIGNED_CALL]},
                {"role": "tool", "tool_call_id": SIGNED_CALL["id"]},
            ],
            [{"role": "assistant", "tool_calls": [{"id": "c"}]}, {"role": "tool", "tool_call_id": "c"}],
        ),
        ("openai/gpt-6-sol", "local/tiny", "input", [{"type": "reasoning", "encrypted_content": "c2ln"}], []),
        (
            "gemini/gemini-3.8-flash",
            "local/tiny",
            "contents",
            [
                {
                    "role": "model",
                    "parts": [{"text": "Hm.", "thought": True}, {"text": "A", "thoughtSignature": "s"}],
                }
            ],
            [{"role": "model", "parts": [{"text": "A"}]}],
        ),
    ],
)
def test_only_reasoning_that_the_model_cannot_read_is_removed(
    current_model, model, key, steps, expected_steps
):
    turn = GEMINI_HI if key == "contents" else HI
    body = {key: [turn, *steps, turn], "current_model": current_model, "max_tokens": 50}
    decision = get_single_tier_router(model).route(body)
    assert decision["request"][key] == [turn, *expected_steps, turn]
    assert ("removed reasoning" in (decision["request_changes"] or ())) == (steps != expected_steps)


def test_gemini_fallback_gets_a_placeholder_signature_for_the_calls_of_another_model():
    decision = get_single_tier_router("local/tiny", "gemini/gemini-3.8-flash").route(
        {"messages": [HI, *TOOL_LOOP]}
    )
    assert decision["request"]["messages"] == [HI, *TOOL_LOOP]
    call = build_body(decision["request"], decision, "gemini/gemini-3.8-flash")["messages"][1]["tool_calls"][
        0
    ]
    assert call["extra_content"] == {"google": {"thought_signature": "skip_thought_signature_validator"}}


def test_placeholder_signature_does_not_reach_a_fallback():
    router = get_single_tier_router("gemini/gemini-3.8-flash", "local/tiny")
    decision = router.route({"messages": [HI, *TOOL_LOOP], "current_model": "openai/retired"})
    assert decision["request_changes"] == ["set thought_signature"]
    assert build_body(decision["request"], decision, "local/tiny")["messages"] == [HI, *TOOL_LOOP]


@pytest.mark.parametrize(
    ("body", "expected_fields"),
    [
        ({"messages": [HI]}, {"max_tokens": 7}),
        ({"messages": [HI], "max_completion_tokens": 50}, {"max_completion_tokens": 7}),
        ({"messages": [HI], "model": "openai/gpt-6-luna"}, {"max_completion_tokens": 7}),
        ({"max_tokens": 50}, {"max_tokens": 7}),
        ({"input": "Hi"}, {"max_output_tokens": 7}),
        ({"contents": "Hi"}, {"generationConfig": {"maxOutputTokens": 7}}),
    ],
)
def test_limit_output_uses_the_name_of_the_api_and_the_model(body, expected_fields):
    limited = dict(body)
    limit_output(limited, 7)
    assert limited == body | expected_fields
