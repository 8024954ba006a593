"""Replay after a change of prices, of the price library, or of the logged features."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from analytics.replay.rows import replayed
from analytics.replay.summary import replay
from analytics.scope import Scope
from analytics.store.reader import connect, load_stored_policies
from router import Router
from router.policy.loading import load_policy, revise
from router.pricing.table import PriceTable, SharedPrices, build_price_table
from tests.analytics.replay.test_replay import omit_body_fields
from tests.support.reports import run_turnout
from tests.support.stores import fill_store

POLICY = revise(load_policy("default"), exploration=0.3, requested_model="ceiling")
CHEAPEST_MODEL = POLICY.tiers[0].models[0]
RELEASED_STORE = Path(__file__).parents[1] / "store" / "format-1"


def make_table(output_price):
    models = {CHEAPEST_MODEL: {"output_price": output_price}}
    return build_price_table(SharedPrices.model_validate({"models": models}))


def make_older_library_table():
    """Return the table of a library release in which every rate was a third of today's."""
    library = build_price_table().library
    older_library = msgspec.json.decode(msgspec.json.encode(library), type=type(library))
    for provider in older_library.providers:
        for model in provider.models:
            model.prices.rates[:] = model.prices.scale(1 / 3).rates
    return PriceTable(older_library, SharedPrices())


def make_requests(batch):
    bodies = [
        {"prompt": "Hi", "budget_usd": 0.003},
        {"prompt": "Prove that there are infinitely many primes, step by step.", "model": "claude-haiku-4-5"},
        {"prompt": "Hi", "session_id": "s", "workload": "chat", "tenant": "acme"},
        {"input": "Hi", "max_output_tokens": 100, "service_tier": "flex"},
        {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]},
        {"messages": [{"role": "user", "content": "Hi"}], "system": "Be brief.", "max_tokens": 64},
    ]
    return [
        body | {"id": f"{batch}-{index}", "ts": 1_790_000_000 + index}
        for index, body in enumerate(bodies * 8)
    ]


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """A store with the same period under three price tables, and its decisions by id."""
    directory = tmp_path_factory.mktemp("store")
    decisions = []
    for batch, table in enumerate([make_older_library_table(), make_table(0.2), make_table(90)]):
        decisions += fill_store(directory, make_requests(batch), Router(POLICY, table))
    return directory, {decision["id"]: decision for decision in decisions}


def test_decisions_are_reproduced_without_prompts_at_the_prices_that_they_logged(logged):
    directory, decisions = logged
    with connect(directory) as db:
        results = list(replayed(db, POLICY, Scope()))
    assert len(results) == len(decisions)
    for _, decision, gaps in results:
        assert gaps == ()
        assert omit_body_fields(decision) == omit_body_fields(decisions[decision["id"]])


def test_given_prices_and_workload_tables_replay_like_direct_routing(logged):
    directory, _ = logged
    policy = revise(POLICY, workloads={"chat": {"boundaries": [-0.9, -0.8, 0.9]}})
    router = Router(policy, make_table(0.2))
    expected = [router.route(request) for batch in range(3) for request in make_requests(batch)]
    with connect(directory) as db:
        result = replay(db, policy, Scope(), prices=make_table(0.2))
        assert replay(db, policy, Scope(workload="chat")).total.decisions == 24
    assert result.exact.moved > 0
    assert result.exact.replayed_cost == pytest.approx(sum(item["estimated_cost"] or 0 for item in expected))
    assert result.repriced == {make_table(0.2).version: 96}


def test_command_reports_repriced_decisions(logged, tmp_path):
    policy_file = tmp_path / "policy.json"
    policy_file.write_bytes(POLICY.to_json())
    arguments = ("replay", "--store", logged[0], "--policy", policy_file, "--prices", "library")
    assert "144 were replayed at prices@" in run_turnout(*arguments).stdout
    summary = json.loads(run_turnout(*arguments, "--json").stdout)
    assert summary["repriced"] == [{"prices": build_price_table().version, "decisions": 144}]


def test_released_decisions_replay_at_their_policy_prices_and_lack_the_new_inputs(tmp_path):
    directory = shutil.copytree(RELEASED_STORE, tmp_path / "store")
    run_turnout("store", "compact", "--store", directory)
    with connect(directory) as db:
        for (version,) in db.execute("SELECT DISTINCT policy FROM decisions").fetchall():
            rows = [
                item
                for item in replayed(db, load_stored_policies(db, [version])[version], Scope())
                if item[0]["policy"] == version
            ]
            assert rows
            for row, decision, gaps in rows:
                assert (decision["model"], gaps) == (row["model"], ())
                assert decision["estimated_cost"] == pytest.approx(row["estimated_cost"])
        result = replay(db, POLICY, Scope())
    assert result.exact.decisions == 0
    assert result.repriced == {build_price_table().version: result.total.decisions}
    assert sum("did not log" in gap.reason for gap in result.gaps) == 2
