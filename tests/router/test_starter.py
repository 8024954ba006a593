import json
import re

import pytest

from router import BadPolicy, Router
from router.policy.litellm import PriceFile
from router.policy.loading import list_preset_names, load_policy, revise
from router.starter import render_template

PRICES = {
    "sample_spec": {"max_input_tokens": "a description, where a number would be"},
    "tiny": {
        "litellm_provider": "acme",
        "input_cost_per_token": 1.1e-07,
        "output_cost_per_token": 4e-07,
        "cache_read_input_token_cost": 2.5e-08,
        "input_cost_per_token_above_16k_tokens": 2e-07,
        "output_cost_per_token_batches": 2e-07,
        "max_input_tokens": 32000,
        "supports_function_calling": True,
        "supports_vision": False,
    },
    "anthropic/claude-opus-5": {"input_cost_per_token": 0, "output_cost_per_token": 0, "max_input_tokens": 9},
    "openai/gpt-6-sol": {"input_cost_per_token": 2e-6, "output_cost_per_token": 1e-5, "max_input_tokens": 9},
    "acme/painter": {"output_cost_per_image": 0.04},
}


@pytest.fixture
def prices(tmp_path):
    (tmp_path / "prices.json").write_text(json.dumps(PRICES), encoding="utf-8-sig")
    return PriceFile(tmp_path / "prices.json")


@pytest.fixture
def load_toml(tmp_path):
    def load_toml(text):
        (tmp_path / "custom.toml").write_text(text)
        return load_policy(tmp_path / "custom.toml")

    return load_toml


@pytest.mark.parametrize("preset", list_preset_names())
def test_template_equals_preset_with_exploration_and_ceiling(preset, load_toml):
    requested_model = "ignore" if preset == "council" else "ceiling"
    assert load_toml(render_template(preset, {})) == revise(
        load_policy(preset), name="custom", exploration=0.05, requested_model=requested_model
    )


def test_template_freezes_no_listed_price(prices, load_toml):
    policy = load_toml(render_template("structural", {"simple": ["mistral/mistral-large-4"]}, prices))
    assert [name for name, model in policy.models.items() if model.has_prices] == ["anthropic/claude-opus-5"]
    assert Router(policy).route("Hi")["model"] == "mistral/mistral-large-4"


def test_commented_settings_are_valid_when_uncommented(load_toml):
    policy = load_toml(
        re.sub(
            r"^# (\w+ = |\[signals|\[models)", r"\1", render_template("structural", {}), flags=re.MULTILINE
        )
    )
    assert (policy.budget_usd, policy.prefixes, policy.max_tier) == (0.25, False, "complex")
    assert "legal" in [signal["name"] for signal in Router(policy).route("Who indemnifies?")["signals"]]


def test_price_file_overrides_catalog(prices, load_toml):
    policy = load_toml(render_template("structural", {"simple": ["acme/tiny"]}, prices))
    assert policy.tiers[0].models == ("acme/tiny",)
    assert policy.models["acme/tiny"].model_dump(exclude_none=True) == {
        "input_price": 0.11,
        "output_price": 0.4,
        "cached_input_price": 0.025,
        "price_rules": (
            {"input_tokens_over": 16000, "input_price": 0.2},
            {"service_tier": "batch", "output_price": 0.2},
        ),
        "context_window": 32000,
        "capabilities": ("tools",),
    }
    opus = policy.models["anthropic/claude-opus-5"]
    assert (opus.input_price, opus.context_window, opus.capabilities) == (0, 9, ())


@pytest.mark.parametrize(
    ("preset", "tier_models", "expected_message"),
    [
        ("structurl", {}, "did you mean `structural`"),
        ("structural", {"simpel": ["acme/tiny"]}, "did you mean `simple`"),
        ("structural", {"simple": ["other/tiny"]}, "`other/tiny` is not in the price file"),
        ("structural", {"simple": ["acme/painter"]}, "acme/painter: input_cost_per_token"),
        ("council", {"single_model": ["acme/tiny"]}, "lineups"),
    ],
)
def test_invalid_argument_is_named_in_error(preset, tier_models, expected_message, prices):
    with pytest.raises(BadPolicy, match=expected_message):
        render_template(preset, tier_models, prices)


def test_price_file_can_have_prices_as_text(tmp_path, prices):
    entry = {key: str(value) if "cost" in key else value for key, value in PRICES["tiny"].items()}
    (tmp_path / "text.json").write_text(json.dumps({"tiny": entry}))
    model = PriceFile(tmp_path / "text.json").find_model("acme/tiny")
    assert model.cached_input_price == 0.025
    assert model == prices.find_model("acme/tiny")
