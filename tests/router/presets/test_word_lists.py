import pytest

from router.features.matcher import get_matcher
from tests.support.policies import get_router


@pytest.mark.parametrize("preset", ["default", "dimensions"])
def test_each_keyword_matches_exactly_once(preset):
    word_lists = tuple(
        word_list._replace(patterns=()) for word_list in get_router(preset).policy.build_word_lists()
    )
    count_matches = get_matcher(word_lists).count_matches
    mismatches = [
        (word_list.name, keyword)
        for word_list in word_lists
        for keyword in word_list.keywords
        if count_matches(keyword.removesuffix("*")).get(word_list.name) != 1
    ]
    assert mismatches == []


def test_child_policy_adds_a_language_and_keeps_inherited_ones():
    router = get_router('extends = "default"\nsignals.reasoning.keywords.fi = ["todista*"]')
    for prompt in ("Todistakaa väite", "Prove the claim"):
        assert router.route(prompt)["matches"]["reasoning"] == 1


def test_child_policy_can_replace_default_tiers():
    router = get_router(
        'extends = "default"\nboundaries = [0.2]\ntiers = ['
        '{ name = "low", models = ["openai/gpt-6-luna"] }, { name = "high", models = ["openai/gpt-6-sol"] }]'
    )
    assert [router.route(prompt)["tier"] for prompt in ("Hi", "Prove this lemma")] == ["low", "high"]
