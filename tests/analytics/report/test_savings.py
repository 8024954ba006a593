"""Savings against the requested model, on a policy where `a/large` costs ten times as much as `a/small`."""

import json

import pytest
from pytest import approx

from analytics.report.findings import list_findings
from analytics.report.html import render_html
from analytics.report.text import print_report, serialize_report
from tests.support.reports import (
    LARGE_MODEL_COST,
    SMALL_MODEL_COST,
    build_store_report,
    make_length_router,
    make_scored_request,
)
from tests.support.stores import fill_store, query_store

SMALL = "a/small"
LARGE = "a/large"
SCORES = {SMALL: 0.1, LARGE: 0.9}
TOKENS = {"input_tokens": 10, "output_tokens": 2000}  # $0.002 on the small model, $0.02 on the large
TIMEOUT = {"error": "timeout", "cost_usd": 0.005}

# Name: (requested model, decided model, outcomes, expected actual saving in USD).
ACTUAL_SAVING_CASES = {
    "cheaper than requested": (LARGE, SMALL, [{"cost_usd": 0.001}], 0.009),
    "more expensive than requested": (SMALL, LARGE, [{"cost_usd": 0.01}], -0.009),
    "as requested": (SMALL, SMALL, [{"cost_usd": 0.001}], 0),
    "priced from tokens": (LARGE, SMALL, [TOKENS], 0.018),
    "loss priced from tokens": (SMALL, LARGE, [TOKENS], -0.018),
    "retry": (LARGE, SMALL, [TIMEOUT, {"attempt": 2, "cost_usd": 0.001}], 0.004),
    "fallback to the requested model": (LARGE, SMALL, [TIMEOUT, {"model": LARGE, "cost_usd": 0.03}], -0.005),
    "fallback above the requested model": (SMALL, SMALL, [TIMEOUT, {"model": LARGE, **TOKENS}], -0.023),
    "the same without tokens": (SMALL, SMALL, [TIMEOUT, {"model": LARGE, "cost_usd": 0.008}], -0.0122),
    "every attempt failed": (LARGE, SMALL, [TIMEOUT], -0.005),
    "answer of unknown cost": (
        LARGE,
        SMALL,
        [TIMEOUT, {"model": "nobody/knows", "attempt": 2, **TOKENS}],
        None,
    ),
    "shadow": (LARGE, SMALL, [{"cost_usd": 0.001}, {"model": LARGE, "shadow": True, "cost_usd": 1}], 0.009),
    "no cost": (LARGE, SMALL, [{"quality": 1}], None),
    "unknown price": ("nobody/knows", SMALL, [TOKENS], None),
    "no requested model": (None, SMALL, [TOKENS], 0.018),
    "auto": ("auto", SMALL, [{"cost_usd": 0.001}], 0.009),
}


def fill_with_routes(directory, routes, outcomes=None):
    """Store a decision for each (requested model, decided model)."""
    requests = [make_scored_request(SCORES[decided], model=requested) for requested, decided in routes]
    fill_store(directory, requests, make_length_router(), outcomes)


@pytest.fixture(scope="module")
def case_store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    requests = [
        make_scored_request(SCORES[decided], model=requested, tenant=name)
        for name, (requested, decided, _, _) in ACTUAL_SAVING_CASES.items()
    ]
    fill_store(
        directory, requests, make_length_router(), lambda decision: ACTUAL_SAVING_CASES[decision["tenant"]][2]
    )
    return directory


@pytest.mark.parametrize("view", ["report_savings", "report_tenants", "report_tenant_days"])
def test_actual_saving_of_each_route(case_store, view):
    savings = dict(query_store(case_store, f"SELECT tenant, actual_saving_usd FROM {view}"))
    assert savings == approx({name: case[-1] for name, case in ACTUAL_SAVING_CASES.items()})


def test_loss_is_shown_as_a_loss_in_every_output(tmp_path, capsys):
    fill_with_routes(tmp_path, [(SMALL, SMALL), (SMALL, LARGE)])
    report = build_store_report(tmp_path)
    document = json.loads(serialize_report(report))
    spend = document["spend"]["estimated"]
    assert (spend["baseline"], spend["baseline_cost"]) == ("requested", approx(2 * SMALL_MODEL_COST))
    assert spend["saving"] == approx(SMALL_MODEL_COST - LARGE_MODEL_COST)
    assert spend["top_tier_cost"] == approx(2 * LARGE_MODEL_COST)
    shares = [spend["saving_share"], document["summary"]["estimated_saving"]]
    shares += [document[name][0]["estimated_saving"] for name in ("tenants", "workloads", "timeline")]
    assert shares == approx([-4.5] * 5)
    assert document["findings"][0].startswith(
        "Routing lost money on the 2 decisions that named a model: estimated spend is $0.00880"
    )
    print_report(report, 20)
    assert "-450.0%" in capsys.readouterr().out
    html = render_html(report)
    assert "Estimated loss" in html
    assert "Spent above the baseline" in html


def test_top_tier_baseline_is_labeled(tmp_path, capsys):
    fill_with_routes(tmp_path, [(None, SMALL)])
    report = build_store_report(tmp_path)
    assert report.get_single_row("spend")["baseline"] == "top_tier"
    print_report(report, 20)
    for output in (capsys.readouterr().out, render_html(report)):
        assert "top tier (no model requested)" in output


def test_unpriced_requested_model_claims_nothing(tmp_path):
    fill_with_routes(tmp_path, [("nobody/knows", SMALL)], lambda _: TOKENS)
    report = build_store_report(tmp_path)
    for spend in report.metrics["spend"]:
        assert spend["cost"] > 0
        assert (spend["saving"], spend["saving_share"], spend["baseline"]) == (None, None, None)
    assert any("No saving is claimed" in finding for finding in list_findings(report))


def test_saving_against_the_top_tier_does_not_hide_a_loss_against_requested_models(tmp_path):
    fill_with_routes(tmp_path, [(None, SMALL), (None, SMALL), (SMALL, LARGE), ("nobody/knows", LARGE)])
    report = build_store_report(tmp_path)
    difference = LARGE_MODEL_COST - SMALL_MODEL_COST
    spend = report.get_single_row("spend")
    assert (spend["baseline"], spend["saving"]) == ("mixed", approx(difference))
    assert spend["saving_share"] == approx(difference / (2 * LARGE_MODEL_COST + SMALL_MODEL_COST))
    savings = {row["baseline"]: row["saving"] for row in report.metrics["baselines"]}
    assert savings == approx({"requested": -difference, "top_tier": 2 * difference, "unpriced": None})
    assert list_findings(report)[0].startswith("Routing lost money")
