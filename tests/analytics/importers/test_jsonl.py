"""The JSON Lines importer, through `turnout load`."""

import codecs
import gzip

import pytest

from analytics.importers import jsonl
from analytics.importers.jsonl import JsonlImporter
from analytics.store.writer import Store
from router import Router
from router.cli import load_price_table
from router.events.codec import encode_json
from tests.support.stores import make_decisions, make_outcome, query_store


def write_jsonl(path, events):
    path.write_bytes(b"".join(encode_json(event) + b"\n" for event in events))
    return path


def test_load_deduplicates_decisions_and_stores_their_preset(
    store_cli, store_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(jsonl, "_MAX_BATCH_ROWS", 4)
    path = write_jsonl(tmp_path / "decisions.jsonl", make_decisions(range(10)))
    assert store_cli("load", "decisions", path) == ("Added 10 decisions; skipped 0 duplicates.\n", "", 0)
    gzip_path = path.with_suffix(".gz")
    gzip_path.write_bytes(gzip.compress(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n\r\n")))
    assert store_cli("load", "decisions", gzip_path) == ("Added 0 decisions; skipped 10 duplicates.\n", "", 0)
    sql = "SELECT name, count(*), count(prompt) FROM decisions JOIN policies USING (policy) GROUP BY name"
    assert query_store(store_directory, sql) == [("structural", 10, 0)]


def test_load_warns_of_an_unknown_policy(store_cli, store_directory, tmp_path, monkeypatch):
    policy_path = tmp_path / "custom.toml"
    policy_path.write_text('extends = "structural"\nexploration = 0.1')
    decision = Router(policy_path).route("Hi")
    path = write_jsonl(tmp_path / "decisions.jsonl", [decision])
    monkeypatch.setenv("TURNOUT_STORE_PROMPTS", "true")
    assert decision["policy"] in store_cli("load", "decisions", path).stderr
    assert store_cli("load", "decisions", path, "--policy", policy_path).stderr == ""
    sql = "SELECT name, prompt FROM decisions JOIN policies USING (policy)"
    assert query_store(store_directory, sql) == [("custom", "Hi")]


def test_load_reports_an_invalid_line_and_stores_the_rest(store_cli, store_directory, tmp_path):
    first, last = make_decisions(range(2))
    path = write_jsonl(tmp_path / "decisions.jsonl", [first, {"prompt": "Hi"}, last])
    result = store_cli("load", "decisions", path)
    assert "line 2: decision_id" in result.stderr
    assert "1 of 3 lines" in result.exit_code
    assert query_store(store_directory, "SELECT count(*) FROM decisions") == [(2,)]


def test_load_of_a_missing_file_creates_no_store(store_cli, store_directory):
    assert "absent.jsonl: No such file" in store_cli("load", "decisions", "absent.jsonl").exit_code
    assert not store_directory.exists()


def test_load_of_an_empty_file_creates_an_empty_store(store_cli, store_directory, tmp_path):
    assert store_cli("load", "decisions", write_jsonl(tmp_path / "empty.jsonl", [])).exit_code == 0
    assert query_store(store_directory, "SELECT count(*) FROM decisions") == [(0,)]


def test_load_stores_the_shared_prices(store_cli, store_directory, tmp_path):
    model = Router("structural").route("Hi")["model"]
    prices_path = tmp_path / "prices.toml"
    prices_path.write_text(f'[models."{model}"]\ninput_price = 0.01\noutput_price = 0.02')
    decision = Router("structural", load_price_table(str(prices_path))).route("Hi")
    decisions_path = write_jsonl(tmp_path / "decisions.jsonl", [decision])
    outcomes_path = write_jsonl(tmp_path / "outcomes.jsonl", [make_outcome(decision, input_tokens=1000)])
    store_cli("load", "outcomes", outcomes_path)
    assert "--prices" in store_cli("load", "decisions", decisions_path).stderr
    assert store_cli("load", "decisions", decisions_path, "--prices", prices_path).stderr == ""
    assert query_store(store_directory, "SELECT cost_usd FROM routed") == [(0.00001,)]


@pytest.mark.parametrize(
    ("loads", "expected"),
    [
        pytest.param([("a", "x0 y0"), ("b", "x1"), ("a", "x0 y0")], "x1 y0", id="unchanged"),
        pytest.param([("a", "x0"), ("b", "x1"), ("a", "x0 y0 z0")], "x1 y0 z0", id="grown"),
        pytest.param([("a", "x0 y0"), ("b", "x1"), ("c", "z0 y0 x0")], "x1 y0 z0", id="sorted-copy"),
        pytest.param([("a", "x0 y0 z0"), ("b", "x1"), ("c", "x0")], "x0 y0 z0", id="new-correction"),
        pytest.param([("a", "x0 y0"), ("a", "x1 y0"), ("a", "x0 y0")], "x0 y0", id="edited-back"),
        pytest.param([("a", "x0 x1"), ("a", "x0 x1 x0")], "x0", id="appended-correction"),
    ],
)
def test_only_new_or_edited_ratings_override_a_correction(store, store_directory, tmp_path, loads, expected):
    """A rating is written as a one-letter decision id and a quality."""
    for index, (file_name, ratings) in enumerate(loads):
        rows = [{"decision_id": rating[0], "quality": int(rating[1])} for rating in ratings.split()]
        path = write_jsonl(tmp_path / file_name, rows)
        if index == 2:  # saved again by a spreadsheet, with a new column
            lines = [f"{row['decision_id']};{row['quality']},0;250" for row in rows]
            path.write_text("\r\n".join(["Decision ID;Quality;Latency (ms)", *lines]), "utf-8-sig")
        JsonlImporter(store, 1000, print).import_outcomes(str(path), store_prompts=False)
    sql = "SELECT string_agg(decision_id || quality::INT, ' ' ORDER BY decision_id) FROM outcomes"
    assert query_store(store_directory, sql) == [(expected,)]


def test_outcomes_are_loaded_during_a_backup(store_directory, tmp_path):
    store = Store(store_directory, lock_timeout_s=0.01)
    path = write_jsonl(tmp_path / "ratings.jsonl", [{"decision_id": "a", "quality": 0.5}])
    with store.layout.lock_for_backup():
        JsonlImporter(store, 1024, lambda _: None).import_outcomes(str(path), store_prompts=False)
    assert query_store(store_directory, "SELECT quality FROM outcomes") == [(0.5,)]
