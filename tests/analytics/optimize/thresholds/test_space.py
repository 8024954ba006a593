"""Boundaries that give tiers their shares, and the agreement of the search with the router."""

from itertools import combinations_with_replacement

import numpy as np
import pytest

from analytics.estimators.errors import InsufficientDataError
from analytics.optimize.thresholds.space import _maximize_curves
from router import Router
from tests.support.stores import fill_store
from tests.support.tuning import make_length_policy, make_requests, tune_store

POLICY = make_length_policy([0.1, 0.2, 0.3], 0)


@pytest.fixture(scope="module")
def unrated_store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    fill_store(directory, make_requests(1500), POLICY)
    return directory


@pytest.mark.parametrize(
    "shares",
    [{"t0": 0.4, "t1": 0.3, "t2": 0.2, "t3": 0.1}, {"t0": 1}, {"t3": 1}, {"t0": 0.5, "t1": 0, "t3": 0.5}],
)
def test_shares_are_met_without_outcomes_or_exploration(unrated_store, shares):
    result = tune_store(unrated_store, POLICY, share=shares)
    assert (result.status, result.proposed.quality) == ("changed", None)
    assert {tier: result.proposed.shares[tier] for tier in shares} == pytest.approx(shares, abs=0.01)
    assert tune_store(unrated_store, result.policy, share=shares).status == "unchanged"


def test_omitted_tiers_divide_the_remainder_as_they_do_today(unrated_store):
    shares = tune_store(unrated_store, POLICY, share={"t3": 0.1}).proposed.shares
    assert [shares[tier] for tier in ("t0", "t1", "t2")] == pytest.approx([0.3] * 3, abs=0.06)


def test_tied_scores_are_reported(tmp_path):
    fill_store(tmp_path, ["same"] * 50, POLICY)
    assert "Tied scores" in tune_store(tmp_path, POLICY, share={"t0": 0.5}).reason


def test_a_log_with_only_forced_routes_is_refused(tmp_path):
    fill_store(tmp_path, make_requests(20, pin="t1"), POLICY)
    with pytest.raises(InsufficientDataError, match="every request is forced"):
        tune_store(tmp_path, POLICY, share={"t0": 0.5})


def test_shares_and_cost_match_the_router_under_every_constraint(tmp_path):
    variants = [
        {},
        {"pin": "t2"},
        {"pin": "acme/untiered"},
        {"budget_usd": 0.005},
        {"n": 3, "max_tokens": 100},
        {"current_model": "acme/m2", "cached_tokens": 40, "max_tokens": 1},
        {"tenant": "fixed"},
    ]
    document = POLICY.to_dict()
    floor = {"feature": "chars", "steps": [[150, 1]], "weight": 0, "floor": {"tier": "t2", "at": 150}}
    policy = make_length_policy(
        [0.1, 0.2, 0.3],
        0,
        models=document["models"] | {"acme/untiered": document["models"]["acme/m3"]},
        signals=document["signals"] | {"long": floor},
        tenants={"fixed": {"boundaries": [0, 0, 0]}},
    )
    requests = [request | variants[request["id"] % len(variants)] for request in make_requests(1000)]
    fill_store(tmp_path, requests, policy)
    result = tune_store(tmp_path, policy, share={"t0": 0.4})
    decisions = list(map(Router(result.policy).route, requests))
    tiers = [decision["tier"] for decision in decisions]
    assert result.proposed.shares == pytest.approx(
        {tier: tiers.count(tier) / 1000 for tier in policy.tier_names}
    )
    assert result.proposed.cost_per_request == pytest.approx(
        np.mean([d["estimated_cost"] for d in decisions])
    )
    assert result.proposed.shares["t0"] == pytest.approx(0.4, abs=0.01)


def test_dynamic_programming_finds_the_best_ascending_cuts():
    curves = np.random.default_rng(0).normal(size=(20, 7, 4))
    for curve, cuts in zip(curves, _maximize_curves(curves), strict=True):
        candidates = list(combinations_with_replacement(range(6), 3))
        totals = [
            curve[np.arange(7), np.searchsorted(candidate, np.arange(7))].sum() for candidate in candidates
        ]
        assert tuple(cuts) == candidates[np.argmax(totals)]
