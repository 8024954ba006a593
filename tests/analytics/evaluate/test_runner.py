import json

import pytest

from analytics.evaluate.runner import EvaluationRun
from router import Router
from router.errors import TurnoutError
from router.pricing.table import build_price_table, parse_shared_prices
from tests.support.learning import (
    LARGE,
    OTHER,
    SMALL,
    build_rule_policy,
    generate_labeled_rows,
    learn_from_labels,
    route_rows,
)
from tests.support.policies import TOOL, get_router

ROWS = generate_labeled_rows(300, seed=1, models=(SMALL, OTHER, LARGE))


def test_default_strong_model_has_the_higher_quality_regardless_of_price():
    rows = generate_labeled_rows(200, get_quality=lambda model, is_hard: 0.9 if model == SMALL else 0.4)
    assert EvaluationRun(rows, {"rules": build_rule_policy()}, None, None).pair_names == [LARGE, SMALL]


def test_default_pair_is_the_first_model_and_the_best_other_model():
    tiers = [{"name": "simple", "models": [SMALL, LARGE]}, {"name": "complex", "models": [OTHER]}]
    policy = learn_from_labels(ROWS, build_rule_policy(tiers=tiers), use_text=False).policy
    assert EvaluationRun(ROWS, {"learned": policy}, None, None).pair_names == [SMALL, LARGE]
    [decision] = route_rows(policy, ROWS[:1])
    assert decision["score"] == pytest.approx(decision["predictions"][LARGE] - decision["predictions"][SMALL])


@pytest.mark.parametrize(
    ("weak", "strong", "error_pattern"),
    [("acme/smal", None, f"`acme/smal`.*`{SMALL}`"), (LARGE, LARGE, f"--weak and --strong.*{LARGE}")],
)
def test_invalid_model_pair_is_rejected(weak, strong, error_pattern):
    with pytest.raises(TurnoutError, match=error_pattern):
        EvaluationRun(ROWS, {"rules": build_rule_policy()}, weak, strong)


def build_row(**fields):
    return {"outcomes": [{"model": SMALL, "quality": 0.0}, {"model": LARGE, "quality": 1.0}], **fields}


def list_chosen_models(rows, policy):
    run = EvaluationRun(rows, {"policy": policy}, SMALL, LARGE)
    return [run.models[column] for column in run.routing_results["policy"].choices]


def test_whole_request_and_workload_decide_the_route_without_exploration():
    policy = build_rule_policy(boundaries=[0.99], exploration=1, workloads={"legal": {"boundaries": [-0.99]}})
    rows = [
        build_row(prompt="Hi"),
        build_row(prompt="Hi", request={"prompt": "Hi", "tools": [TOOL]}),
        build_row(prompt="Hi", workload="legal"),
    ]
    assert list_chosen_models(rows * 10, policy) == [SMALL, LARGE, LARGE] * 10


def test_missing_cost_is_estimated_from_the_whole_request():
    messages = [{"role": "system", "content": "Be brief. " * 1000}, {"role": "user", "content": "Hi"}]
    body = {"messages": messages, "max_tokens": 10}
    policy = build_rule_policy()
    run = EvaluationRun([build_row(request=body)], {"policy": policy}, SMALL, LARGE)
    assert run.prompts == ["Hi"]
    assert run.cost[0].tolist() == [
        Router(policy).route(body | {"pin": model})["estimated_cost"] for model in (SMALL, LARGE)
    ]


def test_shared_prices_apply_to_missing_costs():
    policy = get_router("default").policy
    weak, strong = (policy.tiers[rank].models[0] for rank in (0, -1))
    shared = {"models": {strong: {"input_price": 0, "output_price": 1000}}}
    prices = build_price_table(parse_shared_prices(json.dumps(shared).encode()))
    row = {"prompt": "Hi", "outcomes": [{"model": weak, "quality": 0}, {"model": strong, "quality": 1}]}
    run = EvaluationRun([row], {"policy": policy}, weak, strong, prices)
    assert run.cost[0, 1] == pytest.approx(800 * 1000 / 1e6)
