import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router import Router
from router.features.extractor import RequestFeatures
from router.policy.loading import revise
from tests.support.policies import THINKING, TOOL, TOOL_LOOP, get_four_tier_router, make_user_message

MODELS = ["a/tiny", "a/mid", "b/big", "b/top"]
FLOOR = 'signals.outage = { keywords = ["sev1"], floor = { tier = "complex" } }'


def draw_decisions(router, body, count, **logged):
    """Return `count` decisions for `body`, with distinct ids."""
    first = router.route({**body, "id": 0, "ts": 1})
    features = RequestFeatures(
        first["features"], first["matches"], first["constraints"], None, first["workload"], first["tenant"]
    )
    request = {"ts": first["ts"], "tenant": first["tenant"], **logged}
    return [router.decide_from_features(features, request | {"id": index}) for index in range(count)]


def assert_frequencies_match_propensities(decisions):
    counts = Counter((decision["tier"], decision["model"], decision["propensity"]) for decision in decisions)
    assert sum(propensity for *_, propensity in counts) == pytest.approx(1)
    for (*_, propensity), count in counts.items():
        tolerance = 4.5 * math.sqrt(propensity * (1 - propensity) / len(decisions))
        assert count / len(decisions) == pytest.approx(propensity, abs=tolerance + 1e-9)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    rate=st.sampled_from([0.3, 0.7, 1.0]),
    weights=st.dictionaries(st.sampled_from(MODELS), st.sampled_from([0, 0.5, 2, 5])),
    body=st.sampled_from(
        [
            {"prompt": "Hi"},
            {"prompt": "sev1"},
            {"prompt": "Hi", "budget_usd": 0.01},
            {"prompt": "Hi", "system": "abc " * 2000, "current_model": "b/mid", "cached_tokens": 2000},
            {
                "messages": [make_user_message("Hi"), THINKING, make_user_message("Hi")],
                "current_model": "b/top",
            },
        ]
    ),
)
def test_frequencies_match_propensities(rate, weights, body):
    policy = revise(get_four_tier_router(FLOOR).policy, exploration=rate, exploration_weights=weights)
    assert_frequencies_match_propensities(draw_decisions(Router(policy), body, 3000))


def test_council_frequencies_match_propensities():
    router = Router(revise(Router("council").policy, exploration=0.3))
    decisions = draw_decisions(router, {"prompt": "Hi"}, 2000)
    assert {decision["tier"] for decision in decisions} == {"single_model", "deliberate"}
    assert_frequencies_match_propensities(decisions)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [0, 0.6, 0.2, 0.2]),
        ({"workload": "chat"}, [0.125, 0.125, 0.125, 0.625]),
        ({"workload": "chat", "tenant": "acme"}, None),
    ],
)
def test_weights_are_selected_by_tenant_then_workload(fields, expected):
    router = get_four_tier_router("""
        exploration = 0.1
        exploration_weights = { "a/tiny" = 0, "a/mid" = 3, "removed/model" = 9 }
        workloads.chat.exploration_weights = { "b/top" = 5 }
        tenants.acme.exploration_weights = {}
    """)
    decision = router.route({"prompt": "Hi", **fields})
    assert (decision["eligible_models"], decision["eligible_weights"]) == (MODELS, expected)


def test_route_is_fixed_if_every_arm_has_weight_zero():
    router = get_four_tier_router('exploration = 1.0\nexploration_weights = { "b/big" = 0, "b/top" = 0 }')
    decision = router.route({"prompt": "Hi", "system": "abc " * 100_000})
    assert (decision["source"], decision["propensity"], decision["eligible_models"]) == ("score", 1, [])


@pytest.mark.parametrize("ts", [None, "vary"])
def test_reused_request_id_does_not_fix_the_draw(ts):
    router = get_four_tier_router("exploration = 0.5")
    decisions = [router.route({"prompt": "Hi", "id": 1, "ts": ts and index}) for index in range(1, 401)]
    assert 140 < sum(decision["source"] == "exploration" for decision in decisions) < 260


def test_session_shares_one_draw():
    router = get_four_tier_router("exploration = 0.5")
    models_by_session = [
        {decision["model"] for decision in draw_decisions(router, {"prompt": "Hi"}, 5, session_id=str(index))}
        for index in range(60)
    ]
    assert {len(models) for models in models_by_session} == {1}
    assert set.union(*models_by_session) == set(MODELS)


@pytest.mark.parametrize("parent", ["structural", "default"])
def test_tool_loop_without_current_model_keeps_one_route(parent):
    router = get_four_tier_router("exploration = 0.5", parent)
    routes = Counter()
    for index in range(40):
        turn = make_user_message(f"List the files of project {index}")
        decisions = [
            router.route({"messages": [turn, *TOOL_LOOP * step_count], "tools": [TOOL]})
            for step_count in (0, 1, 3, 12)
        ]
        [route] = {(decision["tier"], decision["model"], decision["propensity"]) for decision in decisions}
        routes[route] += 1
    assert len(routes) == 3


def test_draw_does_not_change_when_another_arm_becomes_ineligible():
    router = get_four_tier_router("exploration = 1.0")
    all_arms = draw_decisions(router, {"prompt": "Hi"}, 200)
    without_tiny = draw_decisions(router, {"prompt": "Hi", "max_tokens": 1500}, 200)
    changed = {
        before["model"]
        for before, after in zip(all_arms, without_tiny, strict=True)
        if before["tier"] != after["tier"]
    }
    assert changed == {"a/tiny"}


def test_exploration_can_be_disabled():
    router = Router(get_four_tier_router("exploration = 1.0").policy, explore=False)
    decisions = draw_decisions(router, {"prompt": "Hi"}, 20)
    assert {(decision["model"], decision["propensity"]) for decision in decisions} == {("a/tiny", 1)}


def test_features_version_1_repeats_the_draw_on_the_request_id():
    # Logged by the release with features version 1, for ids 0 to 23.
    logged_models = [0, 2, 3, 0, 0, 0, 0, 1, 0, 0, 2, 0, 0, 0, 3, 0, 1, 0, 3, 3, 1, 1, 1, 0]
    router = get_four_tier_router("exploration = 0.6")
    decision = router.route("Hi")
    features = RequestFeatures(decision["features"] | {"version": 1}, {}, {})
    replayed = [router.decide_from_features(features, decision | {"id": index}) for index in range(24)]
    assert [MODELS.index(decision["model"]) for decision in replayed] == logged_models
