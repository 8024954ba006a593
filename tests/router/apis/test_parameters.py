import pytest

from router.forwarding import build_body
from tests.support.policies import get_router, make_user_message

MESSAGES = [make_user_message("/max Hi")]


def build_default_body(request, model):
    decision = get_router("default").route(request)
    return build_body(decision["request"], decision, model)


@pytest.mark.parametrize(
    ("model", "budget", "expected"),
    [
        ("gemini-3.5-flash-lite", 0, {"thinkingLevel": "MINIMAL"}),
        ("gemini-4-carbon", 0, {"thinkingLevel": "LOW"}),
        ("gemini-4-carbon", 2000, {"thinkingBudget": 2000}),
        ("gemini-2.5-pro", 0, {"thinkingBudget": 128}),
        ("gemini-2.5-pro", -1, {"thinkingBudget": -1}),
        ("gemini-2.5-flash", 0, {"thinkingBudget": 0}),
        ("gemini-2.5-flash", 32_768, {"thinkingBudget": 24_576}),
        ("gemini-2.5-flash-lite", 128, {"thinkingBudget": 512}),
    ],
)
def test_thinking_budget_becomes_a_setting_that_the_model_accepts(model, budget, expected):
    request = {"contents": "Hi", "generationConfig": {"thinkingConfig": {"thinkingBudget": budget}}}
    assert build_default_body(request, f"gemini/{model}")["generationConfig"] == {"thinkingConfig": expected}


@pytest.mark.parametrize("model", ["gemini/gemini-3.8-flash", "openai/gpt-4o"])
def test_known_model_gets_one_output_limit(model):
    request = {"api": "chat", "messages": MESSAGES, "max_tokens": 50, "max_completion_tokens": 90}
    body = build_default_body(request, model)
    assert (body.get("max_tokens"), body["max_completion_tokens"]) == (None, 90)


def test_gemini_gets_no_unset_chat_parameters():
    request = {"api": "chat", "messages": MESSAGES, "stop": None, "logprobs": False, "stream": False}
    assert build_default_body(request, "gemini/gemini-3.8-flash").keys() == {"model", "messages", "stream"}


def test_included_logprobs_restrict_the_route():
    request = {"input": "Hi", "include": ["message.output_text.logprobs"], "reasoning": {"effort": "none"}}
    decision = get_router("default").route(request)
    assert decision["constraints"]["parameters"] == ["logprobs"]
    assert "openai/gpt-6.2-astra" not in decision["fallbacks"]


def test_inference_geo_excludes_models_that_reject_it():
    decision = get_router("default").route({"messages": MESSAGES, "inference_geo": "us"})
    assert decision["fallbacks"] == ["anthropic/claude-sonnet-5", "anthropic/claude-haiku-5-5"]


@pytest.mark.parametrize("text", ["", " \n"])
def test_history_with_a_blank_message_is_not_sent_as_messages(text):
    history = [make_user_message("Hi"), {"role": "assistant", "content": text}]
    decision = get_router("default").route({"messages": [*history, *MESSAGES]})
    assert (decision["api"], decision.get("fallback_apis")) == ("chat", None)
