import csv
import io
import json

import pytest

from tests.support.stores import make_decisions, write_decisions


def test_json_output_preserves_types(store_cli, store):
    write_decisions(store, make_decisions([1], metadata={"a": [1]}))
    sql = "SELECT ts, metadata, 1.5 AS n, 'nan'::DOUBLE AS n, [true] AS l FROM decisions"
    assert json.loads(store_cli("sql", "--format", "json", sql).stdout) == [
        {"ts": "2026-01-01T00:00:01Z", "metadata": {"a": [1]}, "n": 1.5, "n_1": None, "l": [True]}
    ]
    assert json.loads(store_cli("sql", "--format", "json", "FROM outcomes").stdout) == []


def test_formulas_and_control_characters_are_escaped(store_cli, store):
    tenant = '=CMD("[b]x")\r,\n\x1b[2J'
    write_decisions(store, make_decisions([1], tenant=tenant))
    sql = 'SELECT tenant, -1 AS "=n", NULL AS missing FROM decisions'
    rows = csv.reader(io.StringIO(store_cli("sql", "--format", "csv", sql).stdout, newline=""))
    assert list(rows) == [["tenant", "'=n", "missing"], [f"'{tenant}", "-1", ""]]
    assert r'=CMD("[b]x")\r,\n\x1b[2J' in store_cli("sql", sql).stdout


@pytest.mark.parametrize("output_format", ["table", "json", "csv"])
def test_every_row_of_a_multi_page_result_is_printed(store_cli, store, output_format):
    result = store_cli("sql", "--format", output_format, "SELECT 'r' || range AS n FROM range(2100)")
    assert result.stdout.count("r") == 2100


def test_a_missing_store_is_an_error(store_cli, store_directory):
    assert f"no store at {store_directory}" in store_cli("sql", "FROM decisions").exit_code


def test_an_empty_store_prints_a_note(store_cli, store):
    assert "no decisions" in store_cli("sql", "FROM decisions").stderr


@pytest.mark.parametrize(
    ("sql", "expected_error"), [("SELECT teir FROM decisions", 'column "teir"'), (" ", "query is empty")]
)
def test_an_invalid_query_is_an_error(store_cli, store, sql, expected_error):
    assert expected_error in store_cli("sql", sql).exit_code
