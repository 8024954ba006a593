"""`turnout report`, as a subprocess."""

import json

import pytest

from analytics.store.report_views.queries import METRIC_QUERIES
from analytics.store.writer import Store
from streams.demo.sandbox import reset_demo_store
from tests.support.reports import make_length_router, make_scored_request, run_turnout
from tests.support.stores import fill_store

# Contains Rich markup and an ANSI escape sequence.
MARKUP_TENANT = "[bold red]x[/] \x1b[2J"


@pytest.fixture(scope="module")
def store_directory(tmp_path_factory):
    """40 hourly decisions of 31 tenants."""
    directory = tmp_path_factory.mktemp("store")
    requests = [
        make_scored_request(index / 40, index, tenant=MARKUP_TENANT if index < 10 else f"t{index}")
        for index in range(40)
    ]
    fill_store(directory, requests, make_length_router(), lambda _: {"quality": 0.5, "cost_usd": 0.01})
    return directory


def test_report_truncates_tables_and_escapes_tenant_names(store_directory):
    result = run_turnout("report", "--store", store_directory, "--top", 5)
    assert (result.returncode, result.stderr) == (0, "")
    assert "[bold red]x[/] \\x1b[2J" in result.stdout
    assert "\x1b" not in result.stdout
    assert "Showing 5 of 31 rows; --top shows more." in result.stdout


def test_report_writes_json_and_html_in_one_run(store_directory, tmp_path):
    html_path = tmp_path / "report.html"
    result = run_turnout(
        "report", "--store", store_directory, "--json", "--html", html_path, "--until", "2026-03-03"
    )
    document = json.loads(result.stdout)
    assert document.keys() >= METRIC_QUERIES.keys()
    assert document["summary"]["decisions"] == 24
    assert document["tenants"][0]["tenant"] == MARKUP_TENANT
    assert document["spend"]["actual"]["cost"] == pytest.approx(0.24)
    assert "for 24 of 24 decisions" in html_path.read_text(encoding="utf-8")


def test_report_writes_html_to_stdout(store_directory):
    result = run_turnout("report", "--store", store_directory, "--html", "-")
    assert result.stdout.lower().startswith("<!doctype html>")


def test_report_rejects_json_and_html_both_on_stdout(store_directory):
    result = run_turnout("report", "--store", store_directory, "--html", "-", "--json")
    assert (result.returncode, result.stdout) == (1, "")
    assert "--json and --html -" in result.stderr


def test_report_labels_a_demo_store_as_simulated(tmp_path):
    demo_store = tmp_path / "store"
    html_path = tmp_path / "report.html"
    with reset_demo_store(demo_store):
        fill_store(demo_store, [make_scored_request(0.1)], make_length_router())
    result = run_turnout("report", "--store", demo_store, "--html", html_path)
    assert "outcomes are simulated" in result.stderr
    assert "outcomes are simulated" in html_path.read_text(encoding="utf-8")


def test_report_on_an_empty_store_fails_and_suggests_the_demo(tmp_path):
    Store(tmp_path)
    result = run_turnout("report", "--store", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "no decisions yet" in result.stderr
    assert "turnout demo" in result.stderr
