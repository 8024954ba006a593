import base64
import subprocess
import sys

import pytest
from hypothesis import given

from router import Router
from router.errors import BadPolicy
from router.events.codec import encode_json, parse_decision
from router.policy.loading import load_policy, parse_policy, revise, save_policy
from tests.support.learning import (
    LARGE,
    OTHER,
    SMALL,
    THREE_MODEL_TIERS,
    build_rule_policy,
    generate_labeled_rows,
    learn_from_labels,
)
from tests.support.policies import THINKING, TOOL, make_user_message, request_strategy

TRAINING_ROWS = generate_labeled_rows(600, "words")
HELD_OUT_ROWS = generate_labeled_rows(20, "words", 1)
HARD_PROMPT = next(row["prompt"] for row in HELD_OUT_ROWS if row["hard"])
EASY_PROMPT = next(row["prompt"] for row in HELD_OUT_ROWS if not row["hard"])


@pytest.fixture(scope="module")
def policy():
    """A learned policy with three models, of which `OTHER` has no outcomes."""
    return learn_from_labels(
        TRAINING_ROWS, build_rule_policy(tiers=THREE_MODEL_TIERS, exploration=0), keep_quality=0.95
    ).policy


@pytest.fixture(scope="module")
def router(policy):
    return Router(policy)


def revise_learned(policy, **changes):
    return revise(policy, learned=policy.to_dict()["learned"] | changes)


def get_contributions(decision):
    return {signal["name"]: signal["contribution"] for signal in decision["signals"]}


def test_decision_includes_predictions_and_attribution(router):
    hard = router.route(HARD_PROMPT)
    easy = router.route(EASY_PROMPT)
    assert (hard["model"], hard["tier"], hard["source"], easy["model"]) == (
        LARGE,
        "complex",
        "learned",
        SMALL,
    )
    assert set(hard["predictions"]) == {SMALL, LARGE}
    assert hard["score"] == pytest.approx(hard["predictions"][LARGE] - hard["predictions"][SMALL])
    assert get_contributions(hard)["wording"] > 0.1
    assert get_contributions(easy)["wording"] < -0.1


@given(request_strategy)
def test_decision_is_valid_and_signals_sum_to_score(router, body):
    decision = router.route(body)
    parse_decision(encode_json(decision))
    if decision["source"] == "learned":
        assert sum(signal["contribution"] for signal in decision["signals"]) == pytest.approx(
            decision["score"], abs=1e-9
        )
        assert all(0 <= quality <= 1 for quality in decision["predictions"].values())
        assert 0.5 <= decision["confidence"] <= 1


@pytest.mark.parametrize(
    ("body", "model", "source"),
    [
        ({"prompt": f"/max {EASY_PROMPT}"}, LARGE, "prefix"),
        ({"prompt": f"/cheap {HARD_PROMPT}"}, SMALL, "prefix"),
        ({"prompt": HARD_PROMPT, "pin": "simple"}, SMALL, "pin"),
        ({"prompt": HARD_PROMPT, "pin": OTHER}, OTHER, "pin"),
        ({"prompt": EASY_PROMPT, "attachments": ["a.png"]}, LARGE, "gate"),
        ({"prompt": EASY_PROMPT, "tools": [TOOL]}, LARGE, "learned"),
        ({"prompt": HARD_PROMPT, "budget_usd": 0.005}, SMALL, "learned"),
        ({"prompt": EASY_PROMPT, "system": HARD_PROMPT * 50}, SMALL, "learned"),
        (
            {
                "messages": [
                    make_user_message(HARD_PROMPT),
                    {"role": "assistant", "content": "Well."},
                    make_user_message("go ahead"),
                ]
            },
            LARGE,
            "learned",
        ),
        ({"prompt": HARD_PROMPT, "budget_usd": 0}, None, "score"),
    ],
)
def test_overrides_follow_ups_and_eligibility_apply(router, body, model, source):
    decision = router.route(body)
    assert (decision["model"], decision["source"]) == (model, source)


def test_unlearned_model_is_selected_only_if_no_learned_model_is_eligible(router):
    assert OTHER not in {router.route(row["prompt"])["model"] for row in TRAINING_ROWS}
    audio = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}
    decision = router.route(
        {
            "messages": [
                make_user_message([audio]),
                {"role": "assistant", "content": "Heard."},
                make_user_message(EASY_PROMPT),
            ]
        }
    )
    assert (decision["model"], decision["predictions"]) == (OTHER, None)


def test_exploration_frequencies_match_propensities(policy):
    router = Router(revise(policy, exploration=0.3))
    decisions = [router.route({"id": request_id, "prompt": HARD_PROMPT}) for request_id in range(2000)]
    for model, expected in ((LARGE, 0.8), (SMALL, 0.1), (OTHER, 0.1)):
        propensities = [decision["propensity"] for decision in decisions if decision["model"] == model]
        assert propensities == pytest.approx([expected] * len(propensities))
        assert len(propensities) / len(decisions) == pytest.approx(expected, abs=0.03)


def test_cost_weight_and_prices_are_editable(policy):
    assert Router(revise_learned(policy, cost_weight=1e6)).route(HARD_PROMPT)["model"] == SMALL
    models = policy.to_dict()["models"]
    models[LARGE] |= {"input_price": 3000, "output_price": 15000}
    assert Router(revise(policy, models=models)).route(HARD_PROMPT)["model"] == SMALL


def test_learned_model_can_be_removed_from_tiers(policy):
    router = Router(revise(policy, tiers=[{"name": "only", "models": [SMALL]}], boundaries=[]))
    assert router.route(HARD_PROMPT)["model"] == SMALL


@pytest.mark.parametrize("name", ["p.toml", "p.json"])
def test_saved_policy_round_trips_and_contains_no_prompt_text(policy, tmp_path, name):
    save_policy(policy, tmp_path / name)
    assert load_policy(tmp_path / name).version == parse_policy(policy.to_json()).version == policy.version
    saved = (tmp_path / name).read_bytes() + base64.b64decode(policy.learned.wording.data)
    assert b"quasar" not in saved and b"between" not in saved


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"models": [SMALL, LARGE, OTHER]}, "weights: expected shape"),
        ({"models": [SMALL, SMALL]}, "models: expected unique"),
        ({"cost_weight": -1}, "cost_weight"),
        ({"input_shares": [1]}, "input_shares: expected 2 .* got 1"),
        (
            {"wording": {"bits": 8, "scales": [1, 1], "data": "AAAAAAAA"}},
            r"wording: .*\(2, 2\), got \(3, 2\)",
        ),
        ({"wording": {"bits": 8, "scales": [1, 1], "data": "not base64!"}}, "learned.wording"),
        (
            {"inputs": {"features": ["chars", "wrods"], "densities": ["lines", "digits"]}},
            "did you mean `words`",
        ),
    ],
)
def test_invalid_learned_table_is_rejected(policy, changes, expected_message):
    with pytest.raises(BadPolicy, match=expected_message):
        revise_learned(policy, **changes)


def test_routing_imports_no_training_library(policy, tmp_path):
    save_policy(policy, tmp_path / "p.json")
    program = "import sys, router; router.Router(sys.argv[1]).route('Hi'); print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "p.json"], capture_output=True, text=True
    )
    modules = set(result.stdout.split())
    assert "numpy" in modules and modules.isdisjoint({"scipy", "sklearn", "analytics", "duckdb", "pyarrow"})


def test_floor_binds_the_choice_the_fallbacks_and_exploration(policy):
    floor = {"keywords": ["contract"], "weight": 0, "floor": {"tier": "complex", "at": 1}}
    router = Router(revise(policy, signals={"risk": floor}, exploration=0.5))
    decisions = [router.route(f"{EASY_PROMPT} contract") for _ in range(40)]
    assert {(decision["model"], *decision["fallbacks"]) for decision in decisions} == {(LARGE,)}
    assert router.route(EASY_PROMPT)["proposed_model"] == SMALL


def test_signed_reasoning_binds_the_choice_to_its_provider(policy):
    table = policy.to_dict()
    renamed = parse_policy(encode_json(table).replace(LARGE.encode(), b"anthropic/large"))
    messages = [make_user_message("Hello."), THINKING, make_user_message(EASY_PROMPT)]
    router = Router(renamed)
    assert router.route(EASY_PROMPT)["model"] == SMALL
    assert (
        router.route({"messages": messages, "current_model": "anthropic/large"})["model"] == "anthropic/large"
    )


def test_every_answer_is_priced():
    rows = generate_labeled_rows(200, get_cost=lambda model, _: 0.01 if model == LARGE else 0.001)
    learned_policy = learn_from_labels(rows, build_rule_policy(exploration=0), use_text=False).policy
    router = Router(revise_learned(learned_policy, cost_weight=20))
    prompt = next(row["prompt"] for row in rows if row["hard"])
    assert [router.route({"prompt": prompt, "n": count})["model"] for count in (1, 16)] == [LARGE, SMALL]


def test_tenant_terms_override_those_of_the_workload(policy):
    segments = {
        "workloads": {"batch": {"cost_weight": 1e9, "offsets": [0.05, -0.05]}},
        "tenants": {"vip": {"cost_weight": 0}},
    }
    router = Router(revise_learned(policy, **segments))
    plain, batch, vip = (
        router.route({"prompt": HARD_PROMPT} | fields)
        for fields in ({}, {"workload": "batch"}, {"workload": "batch", "tenant": "vip"})
    )
    assert (plain["model"], batch["model"], vip["model"]) == (LARGE, SMALL, LARGE)
    assert batch["predictions"][SMALL] == pytest.approx(plain["predictions"][SMALL] + 0.05, abs=1e-5)
    with pytest.raises(BadPolicy, match=r"offsets of `batch`: expected 2 .*got 1"):
        revise_learned(policy, workloads={"batch": {"offsets": [1]}})
