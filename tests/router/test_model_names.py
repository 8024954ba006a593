import pytest

from router.model_names import ModelResolver, compute_model_key, get_provider_key

KNOWN_NAMES = [
    "anthropic/claude-sonnet-5",
    "anthropic/claude-haiku-4-5-20251001",
    "gemini/gemini-3.8-flash",
    "openai/gpt-4o",
    "openai/gpt-4o-2024-05-13",
    "openrouter/meta-llama/llama-4",
    "a/mid",
    "b/mid",
    "b/Big-4-5",
    "local",
]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, name) for name in KNOWN_NAMES),
        ("claude-sonnet-5", "anthropic/claude-sonnet-5"),
        (" Claude-5.0-Sonnet-latest ", "anthropic/claude-sonnet-5"),
        ("claude-sonnet-5@20260630", "anthropic/claude-sonnet-5"),
        ("us.anthropic.claude-sonnet-5-20260630-v1:0", "anthropic/claude-sonnet-5"),
        ("claude-haiku-4.5", "anthropic/claude-haiku-4-5-20251001"),
        ("google/gemini-3.8-flash-001", "gemini/gemini-3.8-flash"),
        ("models/gemini-3.8-flash", "gemini/gemini-3.8-flash"),
        ("gpt-4o-2024-08-06", "openai/gpt-4o"),
        ("gpt-4o-20240513", "openai/gpt-4o-2024-05-13"),
        ("meta-llama/llama-4", "openrouter/meta-llama/llama-4"),
        ("big-4-5-20251001", "b/Big-4-5"),
        ("ollama/local:latest", "local"),
        ("mid", None),
        ("c/mid", None),
        ("azure/gpt-4o", None),
        ("gpt-4o-mini", None),
        ("claude-sonnet-5-5", None),
        ("claude-haiku-4-5-20260101", None),
        ("", None),
    ],
)
def test_name_resolves_to_one_known_name_or_none(name, expected):
    assert ModelResolver(KNOWN_NAMES).resolve(name) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Anthropic/claude-3-5-sonnet-20241022", ("anthropic", "claude-sonnet-3-5")),
        ("claude-sonnet-4-0", (None, "claude-sonnet-4")),
        ("gemini/gemini-3.8-flash", ("google", "gemini-3-8-flash")),
        ("acme/chat-4096", ("acme", "chat-4096")),
        ("llama3:8b", (None, "llama3:8b")),
    ],
)
def test_keys_are_canonical(name, expected):
    assert (get_provider_key(name), compute_model_key(name)) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("anthropic:claude-sonnet-5", "anthropic/claude-sonnet-5"),
        ("google-gla:gemini-3.8-flash", "gemini/gemini-3.8-flash"),
        ("projects/p/locations/us/publishers/google/models/gemini-3.8-flash", "gemini/gemini-3.8-flash"),
        ("azure:gpt-4o", None),
    ],
)
def test_colon_prefixes_and_resource_names_resolve(name, expected):
    assert ModelResolver(KNOWN_NAMES).resolve(name) == expected
