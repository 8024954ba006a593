import pytest

from tests.support.policies import get_four_tier_router, get_router


def get_signals(policy, prompt):
    decision = get_router(f'extends = "structural"\n{policy}').route(prompt)
    return {signal["name"]: (signal["contribution"], signal["raw_value"]) for signal in decision["signals"]}


@pytest.mark.parametrize(("chars", "expected"), [(9, None), (10, 0.1), (15, 0.15), (20, 0.2), (70, 0.2)])
def test_smooth_steps_interpolate_and_saturate(chars, expected):
    policy = "[signals.size]\nfeature = 'chars'\nsteps = [[10, 0.5], [20, 1]]\nsmooth = true\nweight = 0.2"
    assert get_signals(policy, "a" * chars).get("size") == (None if expected is None else (expected, chars))


def test_zero_weight_disables_signal():
    assert get_signals("[signals.short_message]\nweight = 0", "Hi") == {}


def test_unless_suppresses_signal_only_when_listed_signal_fires():
    policy = "[signals.polite]\nkeywords = ['please']\nweight = -0.2\nunless = ['code_block']"
    assert "polite" in get_signals(policy, "Please")
    assert "polite" not in get_signals(policy, "Please ```a```")


def test_floor_raises_tier_without_changing_score():
    router = get_four_tier_router(
        "signals.legal = { keywords = ['sue', 'court'], floor = { tier = 'complex', at = 2 } }"
    )
    assert router.route("Sue them")["tier"] == "simple"
    decision = router.route("Sue in court")
    assert (decision["tier"], decision["source"], decision["score"]) == ("complex", "floor", -0.1)


def test_gate_disables_exploration():
    decision = get_four_tier_router("exploration = 1.0").route({"prompt": "Hi", "attachments": ["a.png"]})
    assert (decision["model"], decision["source"], decision["propensity"]) == ("b/top", "gate", 1)


def test_strongest_signal_sets_category():
    router = get_four_tier_router(
        "signals.law = { keywords = ['sue'], weight = 0.3, category = 'law' }\n"
        "signals.food = { keywords = ['cake'], weight = 0.1, category = 'food' }"
    )
    assert [router.route(text)["category"] for text in ("cake, sue", "cake", "Hi")] == [
        "law",
        "food",
        "other",
    ]


@pytest.mark.parametrize(
    ("word", "tier"), [("cheap", "a"), ("balanced", "b"), ("advanced", "b"), ("think", "b")]
)
def test_prefix_rank_is_clamped_to_top_tier(word, tier):
    tiers = ", ".join(f"{{ name = '{name}', models = ['openai/gpt-6-luna'] }}" for name in "ab")
    assert get_router(f"boundaries = [0.5]\ntiers = [{tiers}]").route(f"/{word} Hi")["tier"] == tier
