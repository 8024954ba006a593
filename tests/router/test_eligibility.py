import pytest

from router.eligibility import Violation
from router.events.timestamps import EPOCH
from router.features.extractor import RequestFeatures
from tests.support.policies import get_router

POLICY = """
extends = "structural"
boundaries = [0.5]
max_tier = "low"
requested_model = "ceiling"
tiers = [{ name = "low", models = ["a/small", "a/dense", "anthropic/claude-opus-5"] }, { name = "high", models = ["b/top"] }]
[models]
"a/small" = { input_price = 1, output_price = 2, context_window = 2000, max_input_tokens = 1100, max_output_tokens = 1000, apis = ["chat"] }
"a/dense" = { input_price = 1, output_price = 1, context_window = 2000, token_factor = 2 }
"b/top" = { input_price = 9, output_price = 9, context_window = 2000 }
"""  # noqa: E501


def build_requirements(router, input_tokens=100, **constraints):
    features = RequestFeatures({"input_tokens": input_tokens}, {}, constraints)
    return router.eligibility.build_requirements(features, EPOCH)


@pytest.mark.parametrize(
    ("model", "constraints", "expected", "expected_text"),
    [
        ("a/small", {"input_tokens": 1000, "max_tokens": 900}, None, "eligible"),
        ("b/top", {}, Violation.MAX_TIER, "low"),
        ("a/small", {"api": "gemini"}, Violation.API, "gemini"),
        ("a/dense", {"api": "gemini"}, None, "eligible"),
        ("a/small", {"provider": "anthropic"}, Violation.PROVIDER, "anthropic"),
        ("a/small", {"needs": ["vision"]}, Violation.CAPABILITY, "vision"),
        ("anthropic/claude-opus-5", {"parameters": ["n"]}, Violation.PARAMETER, "accept n"),
        ("a/small", {"input_tokens": 1001, "max_tokens": 1}, Violation.INPUT_LIMIT, "1102"),
        ("a/small", {"input_tokens": 1000, "max_tokens": 901}, Violation.CONTEXT_WINDOW, "2001"),
        ("a/dense", {"input_tokens": 600}, Violation.CONTEXT_WINDOW, "2120"),
        ("a/small", {"max_tokens": 1001}, Violation.OUTPUT_LIMIT, "1001"),
        ("a/small", {"budget_usd": 0.001}, Violation.BUDGET, "$0.001"),
        ("a/small", {"requested_model": "dense"}, Violation.CEILING, "a/dense"),
        ("a/small", {"needs": ["json"], "budget_usd": 0}, Violation.CAPABILITY, "json"),
    ],
)
def test_first_violation_is_returned_and_described(model, constraints, expected, expected_text):
    router = get_router(POLICY)
    requirements = build_requirements(router, **constraints)
    [route] = router.routes.get_routes(model)
    assert router.eligibility.find_violation(route, requirements) is expected
    assert expected_text in router.eligibility.describe_violation(route, requirements)
    assert (route in router.eligibility.get_eligible_routes(requirements).routes) == (expected is None)


def test_translating_proxy_lifts_the_api_constraint_but_not_the_provider_binding():
    router = get_router(f"translating_proxy = true\n{POLICY}")
    [route] = router.routes.get_routes("a/small")
    find_violation = router.eligibility.find_violation
    assert find_violation(route, build_requirements(router, api="gemini")) is None
    assert find_violation(route, build_requirements(router, provider="gemini")) is Violation.PROVIDER


@pytest.mark.parametrize(
    ("constraints", "output_tokens", "reasoning_tokens", "max_output_tokens"),
    [
        ({}, 800, 0, 800),
        ({"max_tokens": 0}, 0, 0, 0),
        ({"max_tokens": 100, "answers": 3}, 300, 0, 100),
        ({"max_tokens": 9000, "thinking_tokens": 2000}, 2800, 2000, 9000),
        ({"max_tokens": 2100, "thinking_tokens": 2000}, 2100, 2000, 2100),
        ({"thinking_tokens": 2000, "answers": 2}, 5600, 4000, 2800),
    ],
)
def test_estimated_output_includes_answers_and_thinking(
    constraints, output_tokens, reasoning_tokens, max_output_tokens
):
    requirements = build_requirements(get_router(POLICY), **constraints)
    usage = requirements.usage
    assert (usage.output_tokens, usage.reasoning_tokens) == (output_tokens, reasoning_tokens)
    assert requirements.max_output_tokens == max_output_tokens


def test_turn_usage_excludes_the_tool_loop():
    requirements = build_requirements(get_router(POLICY), 900, loop_tokens=700, cache_write_tokens=900)
    assert (requirements.usage.input_tokens, requirements.usage.cache_write_tokens) == (900, 900)
    assert (requirements.turn_usage.input_tokens, requirements.turn_usage.cache_write_tokens) == (200, 200)


@pytest.mark.parametrize("settings", ["", "budget_usd = 0.002"])
def test_fast_paths_agree_with_the_check_of_each_route(settings):
    eligibility = get_router(f"{settings}\n{POLICY}".replace("max_input_tokens = 1100,", "")).eligibility
    for input_tokens in range(1200):
        features = RequestFeatures({"input_tokens": input_tokens}, {}, {})
        requirements, eligible = eligibility.filter_routes(features, EPOCH)
        assert requirements == eligibility.build_requirements(features, EPOCH)
        routes = eligibility.unfiltered.routes
        assert eligible.routes == [
            route for route in routes if not eligibility.find_violation(route, requirements)
        ]
