"""Test policies, request builders and Hypothesis strategies for the router."""

import tempfile
from functools import cache
from pathlib import Path

from hypothesis import strategies as st

from router import Router

FOUR_TIERS = """
tiers = [
    { name = "simple", models = ["a/tiny"] },
    { name = "moderate", models = ["a/mid", "b/mid"] },
    { name = "complex", models = ["b/big"], cost_factor = 1.5 },
    { name = "reasoning", models = ["b/top"] },
]
[models]
"a/tiny" = { input_price = 1, output_price = 2, context_window = 2000, max_output_tokens = 1000 }
"a/mid" = { input_price = 2, output_price = 6, context_window = 4000, capabilities = ["tools", "json"] }
"b/mid" = { input_price = 3, output_price = 7, cached_input_price = 0.3, context_window = 90000, capabilities = ["tools"] }
"b/big" = { input_price = 3, output_price = 15, cached_input_price = 0.3, context_window = 200000, capabilities = ["tools", "json", "vision"] }
"b/top" = { input_price = 15, output_price = 75, context_window = 200000, max_output_tokens = 4000, capabilities = ["tools", "json", "vision"] }
"""  # noqa: E501

TOOL = {"type": "function", "function": {"name": "run", "parameters": {}}}
TOOL_LOOP = [
    {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": {"name": "run"}}]},
    {"role": "tool", "tool_call_id": "c", "content": "ok"},
]
THINKING = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}]}


@cache
def get_router(policy):
    """Return a cached router for `policy`, a preset name or TOML text."""
    if "=" not in policy:
        return Router(policy)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "policy.toml")
        path.write_text(policy, encoding="utf-8")
        return Router(path)


def get_four_tier_router(settings="", parent="structural"):
    return get_router(f'extends = "{parent}"\n{settings}\n{FOUR_TIERS}')


def make_user_message(content):
    return {"role": "user", "content": content}


_WORDS = (
    "prove theorem compare what is first then code JSON why? ``` /max hello 请证明 ошибка x=2 go ahead".split(
        " "
    )
)
text_strategy = st.builds(
    lambda words, repeat: " ".join(words * repeat),
    st.lists(st.sampled_from(_WORDS) | st.text(max_size=8), max_size=12),
    st.sampled_from([1, 1, 1, 10, 400]),
)
request_strategy = st.fixed_dictionaries(
    {
        "id": st.integers(0, 10**6),
        "ts": st.just("2026-01-01T00:00:00Z"),
        "messages": st.builds(
            lambda before, text, after: [*before, make_user_message(text), *after],
            st.sampled_from([[], [make_user_message("Compare two proofs."), THINKING]]),
            text_strategy,
            st.sampled_from([[], [], TOOL_LOOP]),
        ),
    },
    optional={
        "tools": st.just([TOOL]),
        "response_format": st.just({"type": "json_object"}),
        "attachments": st.sampled_from([["a.png"], ["a.txt"], ["a.mp3"]]),
        "max_tokens": st.integers(1, 20_000),
        "budget_usd": st.floats(0, 0.3),
        "pin": st.sampled_from([None, None, None, "complex", "a/mid", "deliberate", "openai/gpt-4o"]),
        "current_model": st.sampled_from(["a/tiny", "b/mid", "b/top", "openai/gpt-4o", "unknown"]),
        "cached_tokens": st.integers(0, 100_000),
    },
)
