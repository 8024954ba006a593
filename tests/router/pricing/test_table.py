import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from router import BadPolicy, Router
from router.policy.loading import load_policy, revise
from router.pricing.cache import load_installed_snapshot, load_snapshot
from router.pricing.resolver import PriceResolver
from router.pricing.table import build_price_table, load_shared_prices, parse_price_table, parse_shared_prices

NOW = datetime(2027, 1, 7, tzinfo=UTC)
OPUS = "anthropic/claude-opus-5"
LOCAL_TABLE = '[models."acme/local"]\ninput_price = 1\noutput_price = 2\n'
OPUS_TABLE = '[models."claude-opus-5"]\ninput_price = 4\noutput_price = 20\n'


@pytest.fixture
def load_prices(tmp_path):
    def load_prices(text):
        (tmp_path / "prices.toml").write_text(text)
        return load_shared_prices(tmp_path / "prices.toml")

    return load_prices


def test_precedence_is_policy_then_shared_then_library(load_prices):
    table = build_price_table(load_prices(OPUS_TABLE))
    preset = load_policy("structural")
    policy = revise(preset, models={OPUS: {"input_price": 3}})
    for resolver, source, rates in [
        (PriceResolver(preset, build_price_table()), "library", (5e6, 25e6)),
        (PriceResolver(preset, table), "shared", (4e6, 20e6)),
        (PriceResolver(None, table), "shared", (4e6, 20e6)),
        (PriceResolver(policy, table), "policy", (3e6, 20e6)),
    ]:
        for name in (OPUS, "claude-opus-5-20260801", "claude-5-opus"):
            assert (resolver.find_source(name), resolver.find_prices(name).get_rates(NOW)[:2]) == (
                source,
                rates,
            )
        assert resolver.find_source("acme/absent") is None


def test_shared_price_applies_to_library_alias(load_prices):
    table = build_price_table(load_prices('[models."gemini/gemini-3.8-flash"]\ninput_price = 1'))
    assert table.find_prices("gemini-flash-latest").get_rates(NOW).input == 1_000_000


def test_shared_prices_supply_a_model_of_a_tier(load_prices):
    policy = revise(load_policy("structural"), tiers=[{"name": "a", "models": ["acme/local"]}], boundaries=[])
    table = build_price_table(load_prices(LOCAL_TABLE))
    decision = Router(policy, table).route({"prompt": "Hi", "max_tokens": 10})
    expected_cost = (decision["features"]["input_tokens"] + 20) / 1e6
    assert (decision["prices"], decision["estimated_cost"]) == (table.version, expected_cost)


def test_version_depends_on_content_but_not_order(load_prices):
    shared = load_prices(LOCAL_TABLE + OPUS_TABLE)
    assert parse_shared_prices(shared.to_json()) == shared
    assert load_prices(OPUS_TABLE + LOCAL_TABLE).version == shared.version != load_prices(OPUS_TABLE).version
    assert build_price_table(load_prices("[models]")).version == build_price_table().version
    assert build_price_table(shared).version != build_price_table().version


def test_serialized_table_is_independent_of_installed_library(load_prices):
    table = build_price_table(load_prices(LOCAL_TABLE))
    document = json.loads(table.to_json())
    assert len(table.to_json()) < 900_000  # fits in a Kafka record of the default maximum size
    assert parse_price_table(json.dumps(document, indent=1).encode()).version == table.version
    older_table = parse_price_table(table.to_json().replace(b"[5000000,25000000,", b"[7000000,25000000,"))
    assert older_table.version != table.version
    assert older_table.find_prices(OPUS).get_rates(NOW).input == 7_000_000


@pytest.mark.parametrize(
    ("payload", "expected_message"),
    [
        (b"", "price table"),
        (b'{"format":2,"shared":{},"library":1}', "upgrade Turnout"),
        (b'{"format":1,"shared":{},"library":{"source":"","providers":[1]}}', "providers"),
    ],
)
def test_invalid_table_is_rejected(payload, expected_message):
    with pytest.raises(BadPolicy, match=expected_message):
        parse_price_table(payload)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('[models."acme/x"]\ninput_price = 1', 'models."acme/x": expected `input_price` and `output_price`'),
        ('[models."acme/x"]\ninput_prize = 1', "did you mean `input_price`"),
        ('[models."acme/x"]\ninput_price = -1', "greater than or equal to 0"),
        ("[models", "not valid TOML"),
    ],
)
def test_invalid_price_file_is_rejected(load_prices, text, expected_message):
    with pytest.raises(BadPolicy, match=expected_message):
        load_prices(text)


def test_corrupt_or_unwritable_cache_is_rebuilt(tmp_path):
    expected = load_snapshot(tmp_path)
    (cache_path,) = tmp_path.iterdir()
    cache_path.write_bytes(cache_path.read_bytes().replace(b"[5000000,", b"[1000000,"))
    assert load_snapshot(tmp_path) == load_snapshot(cache_path / "not-a-directory") == expected
    assert expected == load_installed_snapshot()


def test_router_does_not_import_library_if_cached():
    load_installed_snapshot()
    code = "import sys, router; router.Router().route('Hi'); sys.exit('genai_prices' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
