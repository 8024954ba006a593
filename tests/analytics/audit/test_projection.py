"""The dollar figures. A row costs $0.012 on acme/large, and $0.0012 on acme/small."""

from itertools import permutations

import pytest
from pytest import approx

from tests.support.audit_logs import (
    LONG_PROMPT,
    POLICY,
    audit_rows,
    build_messages,
    build_spend_row,
    invoke_audit,
    write_jsonl,
)


@pytest.mark.parametrize(
    ("fields", "status", "logged_usd", "projected_usd"),
    [
        ({}, "moved", 0.012, 0.0012),
        ({"prompt": LONG_PROMPT, "spend": 0.009}, "kept", 0.009, 0.009),
        ({"cached_tokens": 900}, "moved", 0.0039, 0.0012),
        ({"prompt": LONG_PROMPT, "cached_tokens": 900}, "kept", 0.0039, 0.0039),
        ({"prompt": LONG_PROMPT, "model": "acme/small", "spend": 0.0012}, "moved", 0.0012, 0.012),
        ({"prompt": None}, "no_prompt", 0.012, 0.012),
        ({"spend": None}, "moved", 0.012, 0.0012),
        ({"model": "other/unknown"}, "moved", 0.012, 0.0012),
        ({"model": "other/unknown", "spend": 0}, "unpriced", 0, 0),
        ({"prompt": LONG_PROMPT, "custom_llm_provider": "openai"}, "kept", 0.012, 0.012),
        ({"prompt_tokens": 0, "completion_tokens": 0}, "no_usage", 0.012, 0.012),
        ({"prompt_tokens": None}, "no_usage", 0.012, 0.012),
        ({"prompt_tokens": 200_000, "spend": 2.002}, "kept", 2.002, 2.002),
        ({"cache_hit": "True", "spend": 0}, "cache_hit", 0, 0),
        ({"status": "failure", "spend": 0}, "failed", 0, 0),
        ({"proxy_server_request": '{"messages": [{"ro'}, "unreadable_prompt", 0.012, 0.012),
        ({"call_type": "aembedding"}, "not_generation", 0.012, 0.012),
        ({"proxy_server_request": {"messages": [{"role": 7}]}}, "unreadable_prompt", 0.012, 0.012),
    ],
)
def test_call_is_projected_by_its_status(tmp_path, fields, status, logged_usd, projected_usd):
    result = audit_rows(tmp_path, [build_spend_row(**fields)])
    assert result["statuses"] == {status: 1}
    assert (result["logged_cost_usd"], result["projected_cost_usd"]) == approx((logged_usd, projected_usd))


def test_refusal_is_not_a_saving(tmp_path):
    result = audit_rows(tmp_path, [build_spend_row()], policy="budget_usd = 1e-9\n" + POLICY)
    assert (result["statuses"], result["saving_usd"]) == ({"refused": 1}, 0)


def test_kept_turn_loses_the_cache_that_a_moved_turn_wrote(tmp_path):
    turns = [("Hello", 0), (LONG_PROMPT, 900), (LONG_PROMPT, 900)]
    rows = [
        build_spend_row(index, prompt, cached_tokens=cached_tokens, session_id="s")
        for index, (prompt, cached_tokens) in enumerate(turns)
    ]
    result = audit_rows(tmp_path, rows[::-1])
    assert result["projected_cost_usd"] == approx(0.0012 + 0.012 + 0.0039)
    assert result["lost_cache_discount_usd"] == approx(0.0081)


def test_loss_is_shown_as_a_loss(tmp_path):
    row = build_spend_row(prompt=LONG_PROMPT, model="acme/small", spend=0.0012)
    assert audit_rows(tmp_path, [row])["saving_usd"] == approx(-0.0108)
    text = invoke_audit(tmp_path, tmp_path / "log.jsonl").stdout
    assert "a loss of $0.0108" in text and "saving of" not in text
    assert "Quality was not measured" in text and "Explain" not in text


def test_rows_of_one_call_are_merged_in_any_order(tmp_path):
    spend_row = build_spend_row(prompt=None, spend=0.011)
    attributes = {
        "gen_ai.response.id": spend_row["request_id"],
        "gen_ai.request.model": "acme/large",
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.output_tokens": 100,
        "gen_ai.input.messages": build_messages(),
    }
    for rows in permutations([spend_row, {"spanId": "a", "attributes": attributes}]):
        result = audit_rows(tmp_path, rows)
        assert (result["request_count"], result["duplicate_count"]) == (1, 1)
        assert (result["logged_cost_usd"], result["projected_cost_usd"]) == approx((0.011, 0.0012))
        assert result["tenants"][0]["tenant"] == "search"


def test_calls_that_share_a_short_id_stay_apart(tmp_path):
    rows = [build_spend_row(index, request_id="chatcmpl-7") for index in (0, 120)]
    assert audit_rows(tmp_path, rows)["request_count"] == 2


def test_groups_sum_to_the_totals(tmp_path):
    rows = [
        build_spend_row(index, LONG_PROMPT[: 40 * (index % 8)], "abc"[index % 3], team_id=f"t{index % 5}")
        for index in range(120)
    ]
    result = audit_rows(tmp_path, rows)
    assert [len(result[name]) for name in ("workloads", "tenants", "models")] == [4, 5, 1]
    for name in ("workloads", "tenants", "models"):
        for key in ("request_count", "logged_cost_usd", "projected_cost_usd"):
            assert sum(group[key] for group in result[name]) == approx(result[key])


def test_names_from_the_log_stay_text(tmp_path):
    path = write_jsonl(tmp_path / "log.jsonl", [build_spend_row(team_id="<script>\x1b[2J</script>")])
    assert "\x1b" not in invoke_audit(tmp_path, path).stdout
    page = invoke_audit(tmp_path, path, "--html", "-").stdout
    assert "<script>" not in page and "&lt;script&gt;" in page and "Not measured" in page


def test_missing_html_directory_is_refused_before_the_logs_are_read(tmp_path):
    result = invoke_audit(tmp_path, tmp_path / "absent.jsonl", "--html", tmp_path / "absent" / "audit.html")
    assert "--html: directory" in str(result.exception)
