import pytest

from tests.support.policies import TOOL_LOOP, get_router, make_user_message

COMPARISON_PROMPT = "Compare two queues for our billing"


def route_request(prompt=COMPARISON_PROMPT, settings="", **fields):
    return get_router(f'extends = "council"\n{settings}').route({"prompt": prompt, **fields})


@pytest.mark.parametrize(
    ("prompt", "questions", "compound"),
    [
        ("Really??? I doubt it.", 1, False),
        ("Open example.org/a?b=c now", 0, False),
        ("Who? What? When? Where? Why? How? Which?", 7, False),
        ("Is it safe, or should we wait?", 2, True),
        ("Explain what a mutex is and how it works", 2, True),
        ("Tabs vs. spaces", 0, True),
        ("And how is the weather?", 1, False),
        ("Write a script that parses and does the checks", 0, False),
        ("何ですか？なぜですか？", 2, False),
    ],
)
def test_sub_questions_and_compound_queries_are_detected(prompt, questions, compound):
    signals = route_request(prompt)["council"]["query_features"]["complexity_signals"]
    assert (signals["sub_question_count"], signals["has_compound_conjunction"]) == (questions, compound)


def test_member_without_required_capability_is_replaced():
    council = route_request(attachments=["plan.png"])["council"]
    assert council["excluded_models"] == ["x-ai/grok-3"]
    assert len(council["recommended_models"]) == 3


def test_single_eligible_member_falls_back_to_single_model():
    decision = route_request(attachments=["call.mp3"])
    assert (decision["tier"], decision["model"]) == ("single_model", "google/gemini-2.0-flash")


def test_best_ranked_member_is_chairman_if_strategist_is_excluded():
    ranks = {"anthropic/claude-sonnet-4": 3.9, "x-ai/grok-3": 1.9, "openai/gpt-4o": 2.5}
    memory = "\n".join(
        f'council.memory.model_performance."{model}".category_ranks.architecture_decision = {rank}'
        for model, rank in ranks.items()
    )
    assert route_request(settings=memory)["model"] == "x-ai/grok-3"


def test_rule_keyword_is_case_insensitive_and_needs_no_category():
    rule = """{ condition = "'Helm' in keywords", action = "single_model", confidence = 0.9 }"""
    decision = route_request(
        "Tell me about helm charts", f"council.memory = {{ deliberations = 20, rules = [{rule}] }}"
    )
    assert (decision["tier"], decision["council"]["routing_source"]) == ("single_model", "learned")
    assert "'Helm' in keywords" in decision["reasoning"]


@pytest.mark.parametrize("prompt", [COMPARISON_PROMPT, "/deliberate Hi"])
def test_tool_loop_selects_single_model(prompt):
    assert route_request(messages=[make_user_message(prompt), *TOOL_LOOP])["tier"] == "single_model"


def test_pin_and_max_tier_override_the_table():
    pinned = route_request("Hi", pin="deliberate")
    assert (pinned["tier"], pinned["source"], pinned["estimated_cost"] > 0.09) == ("deliberate", "pin", True)
    assert route_request(pin="x-ai/grok-3")["council"]["recommended_models"] == ["x-ai/grok-3"]
    assert route_request(settings='max_tier = "single_model"')["tier"] == "single_model"


def test_score_prefixes_are_not_stripped():
    assert route_request("/max Hi")["request"]["prompt"] == "/max Hi"


def test_exploration_selects_council_only_within_budget():
    explored = route_request("Hi", "exploration = 1.0")
    assert (explored["tier"], explored["council"]["routing_source"]) == ("deliberate", "exploration")
    over_budget = route_request("Hi", "exploration = 1.0", budget_usd=0.035)
    assert (over_budget["tier"], over_budget["propensity"]) == ("single_model", 1)


TWO_MEMBERS = """
budget_usd = 100
[council]
lineup = "small"
analyst = "acme/a"
strategist = "acme/b"
lineups = [{ name = "small", adds = ["acme/a", "acme/b"], base_cost = 0.04 }]
[models."acme/a"]
input_price = 1
output_price = 4
context_window = 100_000
[models."acme/b"]
input_price = 2
output_price = 4
context_window = 100_000
price_rules = [
    { start_date = 2030-01-01, input_price = 5 },
    { input_tokens_over = 1000, input_price = 4, output_price = 6 },
    { service_tier = "priority", input_price = 4, output_price = 8 },
]
"""


@pytest.mark.parametrize(
    ("fields", "base_cost", "total_input_price"),
    [
        ({}, 0.04, 3),
        ({"n": 3}, 0.12, 3),
        ({"ts": "2030-01-01T00:00:00Z"}, 0.04, 6),
        ({"prompt": COMPARISON_PROMPT + " the" * 2000}, 0.05, 5),
        ({"service_tier": "priority"}, 0.06, 5),
    ],
)
def test_council_cost_follows_member_rates(fields, base_cost, total_input_price):
    decision = route_request(settings=TWO_MEMBERS, **{"ts": "2027-01-07T00:00:00Z", **fields})
    expected = base_cost + 3 * decision["features"]["input_tokens"] * total_input_price / 1e6
    assert decision["tier"] == "deliberate"
    assert decision["estimated_cost"] == decision["top_tier_cost"] == pytest.approx(expected)


def test_ceiling_replaces_council_with_cheapest_model():
    decision = route_request(settings='requested_model = "ceiling"', model="gpt-4o")
    assert (decision["tier"], decision["model"]) == ("single_model", "google/gemini-2.0-flash")
