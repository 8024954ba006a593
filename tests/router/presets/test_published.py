"""The `intent` and `dimensions` presets, on prompts other than their published examples."""

import pytest

from tests.support.policies import get_router


def get_contributions(preset, prompt):
    return {signal["name"]: signal["contribution"] for signal in get_router(preset).route(prompt)["signals"]}


@pytest.mark.parametrize(
    ("prompt", "signals"),
    [
        ("Rename this epic", {"write_intent", "single_project"}),
        ("Close the onboarding ticket", {"write_intent", "single_project"}),
        ("Who created it?", set()),
        ("Are we close to launch?", set()),
        ("Compare velocity across our active projects", {"reasoning", "cross_project"}),
        ("Copy this task to every project", {"cross_project"}),
        ("How many bugs are open?", {"simple_read"}),
        ("List overdue work", {"simple_read"}),
        ("Why does the SQL time out?", {"reasoning", "code"}),
        ("1. invite Sam\n2. invite Jo", {"multi_step"}),
        ("Is release 1.2 out, or 2.1?", set()),
        ("Any news on ticket PAY-42?", {"single_project"}),
    ],
)
def test_intent_fires_expected_signals(prompt, signals):
    assert get_contributions("intent", prompt).keys() == signals


def test_intent_tool_heavy_tier_adds_option_and_cost_to_primary_model():
    primary = get_router("intent").route({"prompt": "Hi", "pin": "primary"})
    heavy = get_router("intent").route({"prompt": "Hi", "pin": "tool_heavy"})
    assert heavy["model"] == primary["model"]
    assert (primary["options"], heavy["options"]) == ({}, {"tool_heavy": True})
    assert heavy["estimated_cost"] > primary["estimated_cost"]


@pytest.mark.parametrize(
    ("prompt", "dimension", "contribution"),
    [
        ("Name a dog", "token_count", -0.04),
        ("word " * 32, "token_count", None),
        ("word " * 32 + "s", "token_count", 0.04),
        ("Rename the function", "code_presence", 0.06),
        ("この関数のコード", "code_presence", 0.12),
        ("The database is slow", "technical_terms", None),
        ("Оптимизируй алгоритм", "technical_terms", 0.09),
        ("优化分布式数据库的架构", "technical_terms", 0.18),
        ("Ein Gedicht und ein Märchen", "creative_markers", 0.035),
        ("Что такое кварк?", "simple_indicators", -0.08),
        ("Zuerst waschen, dann trocknen", "multi_step_patterns", 0.05),
        ("まず洗って、次に乾かす", "multi_step_patterns", 0.05),
        ("Who? Why? When?", "question_complexity", None),
        ("Build and deploy it", "imperative_verbs", 0.015),
        ("At least two, at most four, within budget", "constraint_count", 0.014),
        ("As a markdown table", "output_format", 0.021),
        ("See the attached note", "reference_complexity", 0.006),
        ("Never salt it", "negation_complexity", None),
        ("Never salt it, and avoid butter", "negation_complexity", 0.006),
        ("Quantum photonics", "domain_specificity", 0.032),
        ("Edit, run and verify", "agentic_task", 0.006),
    ],
)
def test_dimensions_contribution_follows_match_count(prompt, dimension, contribution):
    assert get_contributions("dimensions", prompt).get(dimension) == contribution


@pytest.mark.parametrize(
    ("prompt", "tier"),
    [
        ("Derive it step by step", "reasoning"),
        ("この定理を証明して", "reasoning"),
        ("Beweise das Schritt für Schritt", "reasoning"),
        ("Give me a schema for orders", "medium"),
        ("Put it in a table", "simple"),
    ],
)
def test_dimensions_floor_sets_minimum_tier(prompt, tier):
    assert get_router("dimensions").route(prompt)["tier"] == tier
