import pytest

from analytics.optimize.council import job
from analytics.optimize.council.memory import compute_confidence
from analytics.optimize.council.output import print_council_result
from analytics.scope import Scope
from analytics.store.reader import connect
from router import Router
from router.errors import TurnoutError
from router.policy.loading import load_policy, save_policy
from tests.support.stores import fill_store

GPT, CLAUDE, GEMINI, GROK = load_policy("council").council.members[:4]
ARCHITECTURE_PROMPT = "Sketch the architecture of a billing service"
MIGRATION_PROMPT = "Plan the migration of a billing service"
BLOG_PROMPT = "Draft a blog about billing services for accountants"


def log_deliberations(directory, prompt, count, tenant="default", **council_outcome):
    requests = [{"prompt": prompt, "tenant": tenant}] * count
    outcome = {"council": council_outcome} if council_outcome else None
    fill_store(directory, requests, "council", lambda _: outcome)


def rebuild_memory(directory, tenant=None):
    with connect(directory) as db:
        return job.rebuild_council_memory(db, load_policy("council"), Scope(tenant))


def test_confidence_is_the_posterior_probability_and_is_symmetric():
    assert compute_confidence(8, 8 * 0.78) == pytest.approx(0.91, abs=0.005)
    assert compute_confidence(8, 8 * 0.22) == pytest.approx(compute_confidence(8, 8 * 0.78))


def test_learned_rules_change_routing_and_cost(tmp_path, capsys):
    log_deliberations(tmp_path, ARCHITECTURE_PROMPT, 8, value_added=0.78)
    ranks = {GEMINI: 1, GPT: 2, CLAUDE: 3, GROK: 4}
    log_deliberations(tmp_path, BLOG_PROMPT, 12, value_added=0.1, ranks=ranks)
    result = rebuild_memory(tmp_path)
    rules_by_condition = {rule.condition: rule for rule in result.memory.rules}
    rule = rules_by_condition["category == 'architecture_decision'"]
    assert (rule.action, rule.sample_count, rule.value_score) == ("deliberate", 8, 0.78)

    save_policy(result.policy, tmp_path / "learned.toml")
    decision = Router(tmp_path / "learned.toml").route(BLOG_PROMPT)
    assert (decision["tier"], decision["model"]) == ("single_model", GEMINI)
    assert decision["council"]["routing_source"] == "learned"

    assert (result.current.deliberations, result.proposed.deliberations) == (20, 8)
    saving_per_request = Router("council").route(BLOG_PROMPT)["estimated_cost"] - decision["estimated_cost"]
    assert result.current.cost - result.proposed.cost == pytest.approx(12 * saving_per_request)
    print_council_result(result)
    assert "deliberations from 20 to 8" in capsys.readouterr().out


@pytest.mark.parametrize(("count", "value_added"), [(2, 0.9), (3, 0.6), (3, 0.4), (9, 0.5)])
def test_too_few_samples_or_a_mean_between_the_thresholds_gives_no_rule(tmp_path, count, value_added):
    log_deliberations(tmp_path, BLOG_PROMPT, count, value_added=value_added)
    memory = rebuild_memory(tmp_path).memory
    assert (memory.deliberations, memory.rules) == (count, ())


def test_a_keyword_gets_a_rule_only_if_its_action_differs_from_its_category(tmp_path):
    log_deliberations(tmp_path, ARCHITECTURE_PROMPT, 17, value_added=0.9)
    log_deliberations(tmp_path, MIGRATION_PROMPT, 3, value_added=0.1)
    assert {rule.condition: rule.action for rule in rebuild_memory(tmp_path).memory.rules} == {
        "category == 'architecture_decision'": "deliberate",
        "category == 'architecture_decision' and 'migration' in keywords": "single_model",
    }


def test_ranks_are_rescaled_before_they_are_averaged(tmp_path):
    log_deliberations(tmp_path, BLOG_PROMPT, 2, ranks={GPT: 1, CLAUDE: 2})
    log_deliberations(tmp_path, BLOG_PROMPT, 2, ranks={GPT: 3, CLAUDE: 2, GEMINI: 1, GROK: 4})
    model_performance = rebuild_memory(tmp_path).memory.model_performance
    assert {model: performance.category_ranks for model, performance in model_performance.items()} == {
        GPT: {"creative_writing": 2.0},
        CLAUDE: {"creative_writing": 3.0},
    }


def test_self_preference_rate_counts_only_councils_that_included_the_model(tmp_path):
    log_deliberations(tmp_path, BLOG_PROMPT, 1, ranks={GPT: 1, GROK: 2}, self_preferred=[GROK])
    log_deliberations(tmp_path, BLOG_PROMPT, 3, ranks={GPT: 1, GROK: 2})
    log_deliberations(tmp_path, BLOG_PROMPT, 6, ranks={GPT: 1, CLAUDE: 2})
    model_performance = rebuild_memory(tmp_path).memory.model_performance
    assert model_performance[GROK].self_preference_rate == 0.25
    assert model_performance[GPT].self_preference_rate == 0


def test_a_model_missing_from_the_policy_is_never_preferred(tmp_path):
    log_deliberations(tmp_path, BLOG_PROMPT, 3, value_added=0.1, ranks={"removed/model": 1, GPT: 2})
    assert rebuild_memory(tmp_path).memory.rules[0].preferred_model == GPT


def test_only_the_tenants_deliberations_with_an_outcome_are_counted(tmp_path):
    log_deliberations(tmp_path, BLOG_PROMPT, 4, "acme", value_added=0.9)
    log_deliberations(tmp_path, BLOG_PROMPT, 5, "acme")
    log_deliberations(tmp_path, BLOG_PROMPT, 6, "other", value_added=0.1)
    memory = rebuild_memory(tmp_path, "acme").memory
    assert (memory.deliberations, memory.rules[0].action) == (4, "deliberate")


def test_cost_is_estimated_on_the_most_recent_decisions(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "MAX_REPLAYED_DECISIONS", 4)
    log_deliberations(tmp_path, BLOG_PROMPT, 9, value_added=0.9)
    result = rebuild_memory(tmp_path)
    assert (result.memory.deliberations, result.current.decisions) == (9, 4)


def test_missing_outcomes_raise_an_error_that_names_the_fields_to_report(tmp_path):
    log_deliberations(tmp_path, BLOG_PROMPT, 3)
    with pytest.raises(TurnoutError, match="value_added"):
        rebuild_memory(tmp_path)
