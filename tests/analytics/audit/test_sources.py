"""Each tool's reader.

The fixtures were written by the real tools against the provider simulator, with stack traces removed:
LiteLLM 1.116's proxy (its spend-log rows were loaded into PostgreSQL and exported by psql),
opentelemetry-instrumentation-genai-* 1.3b0 and -openai-v2 2.4b0, and OpenLLMetry 0.64 and 0.47.
"""

import csv
import json
from pathlib import Path

import pytest
from pytest import approx

from analytics.audit.sources import langfuse
from tests.support.audit_logs import (
    audit_files,
    audit_rows,
    build_messages,
    build_spend_row,
    invoke_audit,
    write_jsonl,
)

FIXTURES = Path(__file__).with_name("fixtures")
BILLING_WORKLOAD = "auto-a72c5323fb23"
TOOL_WORKLOAD = "auto-ef0adc1c0ca1"


@pytest.mark.parametrize(
    ("names", "request_count", "simulator_bill_usd", "tenant"),
    [
        (["litellm_spend_logs.csv"], 10, 0.020389, "id-support"),
        (["litellm_standard_payloads.jsonl"], 10, 0.020389, "id-support"),
        (["litellm_spend_logs.csv", "litellm_standard_payloads.jsonl"], 10, 0.020389, "id-support"),
        (["genai_otlp.jsonl"], 6, 0.011989, "support"),
        (["genai_console.json"], 6, 0.011989, "support"),
        (["genai_console.json", "genai_otlp.jsonl"], 6, 0.011989, "support"),
        (["openllmetry_otlp.jsonl"], 6, 0.011989, "support"),
        (["openllmetry_0_47_console.json"], 5, 0.003814, "support"),
    ],
)
def test_real_log_gives_the_providers_bill(tmp_path, names, request_count, simulator_bill_usd, tenant):
    result = audit_files(tmp_path, *(FIXTURES / f"{name}.gz" for name in names))
    assert result["request_count"] == request_count
    assert result["logged_cost_usd"] == approx(simulator_bill_usd, abs=1e-6)
    assert [group["tenant"] for group in result["tenants"]] == [tenant]
    assert {BILLING_WORKLOAD, TOOL_WORKLOAD} <= {group["workload"] for group in result["workloads"]}
    assert result["statuses"]["failed"] == 1
    assert {"no_prompt", "unreadable_prompt"}.isdisjoint(result["statuses"])


def test_traced_anthropic_call_stays_in_the_messages_api(tmp_path):
    call = {"type": "tool_call", "id": "t1", "name": "get_order", "arguments": {"id": "7"}}
    attributes = {
        "gen_ai.request.model": "claude-sonnet-4-5",
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.system_instructions": [{"type": "text", "content": "You track orders."}],
        "gen_ai.tool.definitions": [{"type": "function", "name": "get_order"}],
        "gen_ai.input.messages": [
            {"role": "user", "parts": [{"type": "text", "content": "Find order 7"}]},
            {"role": "assistant", "parts": [call]},
            {"role": "user", "parts": [{"type": "tool_call_response", "id": "t1", "response": "shipped"}]},
        ],
    }
    result = audit_rows(
        tmp_path, [{"spanId": "a", "attributes": attributes}], policy='extends = "structural"'
    )
    assert result["moves"][0]["projected_model"].startswith("anthropic/")
    assert not any("translated" in note for note in result["notes"])


def test_spans_without_prompts_give_spend_and_no_saving(tmp_path):
    result = audit_files(tmp_path, FIXTURES / "openai_v2_console.json.gz")
    assert result["statuses"] == {"failed": 1, "no_prompt": 3}
    assert result["logged_cost_usd"] == result["projected_cost_usd"] == approx(0.00377)
    assert [group["model"] for group in result["models"]] == ["openai/gpt-5", "openai/gpt-5-mini"]


def test_agent_span_does_not_repeat_the_usage_of_its_calls(tmp_path):
    usage = {"gen_ai.request.model": "acme/large", "gen_ai.usage.input_tokens": 1000}
    spans = [
        {"span_id": name, "attributes": usage | {"gen_ai.operation.name": name}}
        for name in ("invoke_agent", "chat")
    ]
    result = audit_rows(tmp_path, [*spans, {"span_id": "3", "attributes": {"http.route": "/"}}])
    assert (result["request_count"], result["other_row_count"]) == (1, 2)
    assert result["logged_cost_usd"] == approx(0.01)


@pytest.mark.parametrize(
    "span",
    [
        {"attributes.gen_ai.request.model": "acme/large", "attributes.gen_ai.prompt": "Hello"},
        {
            "spanId": "a",
            "attributes": {"gen_ai.request.model": "acme/large"},
            "events": [
                {
                    "name": "gen_ai.content.prompt",
                    "attributes": {"gen_ai.prompt": json.dumps(build_messages())},
                }
            ],
        },
        {
            "spanId": "a",
            "attributes": {"gen_ai.request.model": "acme/large"},
            "events": [{"name": "gen_ai.user.message", "attributes": {"content": "Hello"}}],
        },
    ],
    ids=["flattened", "prompt event", "message event"],
)
def test_span_without_usage_is_estimated_outside_the_bill(tmp_path, span):
    result = audit_rows(tmp_path, [span])
    assert result["logged_cost_usd"] == result["projected_cost_usd"] == 0
    assert result["estimate"]["requested_cost_usd"] == approx(10 * result["estimate"]["projected_cost_usd"])


API_OBSERVATION = {
    "id": "o1",
    "traceId": "t1",
    "type": "GENERATION",
    "startTime": "2027-01-05T10:00:00.000Z",
    "model": "acme/large",
    "userId": "search",
    "input": build_messages(),
    "modelParameters": {"max_tokens": "Infinity", "temperature": "0.5"},
    "usageDetails": {"input": 400, "input_cached_tokens": 600, "output": 70, "output_reasoning_tokens": 30},
}
BLOB_OBSERVATION = {
    "id": "o1",
    "trace_id": "t1",
    "type": "GENERATION",
    "start_time": "2027-01-05 10:00:00.000000",
    "provided_model_name": "acme/large",
    "user_id": "search",
    "input": json.dumps({"messages": build_messages()}),
    "model_parameters": "",
    "usage_details": {"input": 400, "cache_read_input_tokens": 600, "output": 100, "total": 1100},
    "total_cost": 0.0066,
}
INCLUSIVE_USAGE = {"input": 1000, "input_cache_read": 600, "output": 100, "total": 1100}


@pytest.mark.parametrize(
    "rows",
    [
        [API_OBSERVATION, API_OBSERVATION | {"id": "o2", "type": "SPAN"}],
        [{"data": [API_OBSERVATION], "meta": {"page": 1}}],
        [{"id": "t1", "htmlPath": "/t1", "observations": [API_OBSERVATION]}],
        [BLOB_OBSERVATION],
        [API_OBSERVATION | {"usageDetails": INCLUSIVE_USAGE}],
    ],
    ids=["API", "page", "trace", "blob storage", "inclusive usage"],
)
def test_langfuse_forms_give_the_same_result(tmp_path, rows):
    result = audit_rows(tmp_path, rows)
    assert (result["request_count"], result["input_tokens"], result["output_tokens"]) == (1, 1000, 100)
    assert result["logged_cost_usd"] == approx(0.0066)
    assert result["projected_cost_usd"] == approx(0.0012)
    assert result["tenants"][0]["tenant"] == "search"
    assert result["first_ts"] == "2027-01-05T10:00:00Z"


def build_batch_input(custom_id, system):
    body = {"model": "gpt-4o", "messages": build_messages(system=system)}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def build_batch_output(custom_id, input_tokens):
    usage = {"prompt_tokens": input_tokens, "completion_tokens": 0}
    body = {"id": f"chatcmpl-{input_tokens}", "object": "chat.completion", "created": 1799000000}
    response = {"status_code": 200, "body": body | {"model": "gpt-4o-2024-08-06", "usage": usage}}
    return {"id": f"batch_req_{input_tokens}", "custom_id": custom_id, "response": response, "error": None}


def test_batch_files_are_joined_by_custom_id_at_the_batch_discount(tmp_path):
    failure = {"id": "batch_req_0", "custom_id": "c", "response": None, "error": {"code": "batch_expired"}}
    files = {
        "output_1": [build_batch_output("b", 2000), failure, build_batch_output("a", 1000)],
        "input_1": [build_batch_input(name, f"Task {name}") for name in "abc"],
        "input_2": [build_batch_input("a", "Task b")],
        "output_2": [build_batch_output("a", 4000)],
    }
    result = audit_files(tmp_path, *(write_jsonl(tmp_path / name, rows) for name, rows in files.items()))
    assert result["statuses"] == {"failed": 1, "moved": 3}
    assert result["logged_cost_usd"] == approx(7000 * 2.5e-6 / 2)
    assert [group["input_tokens"] for group in result["workloads"]] == [6000, 1000, 0]


def test_batch_token_counts_can_be_text(tmp_path):
    row = build_batch_output("a", "2000")
    row["response"]["body"]["usage"]["prompt_tokens_details"] = {"cached_tokens": "500"}
    result = audit_rows(tmp_path, [row])
    assert (result["input_tokens"], result["cache_read_tokens"]) == (2000, 500)


def test_invalid_batch_token_count_is_a_bad_row(tmp_path):
    path = write_jsonl(tmp_path / "log", [build_batch_output("a", 1), build_batch_output("b", "n/a")])
    assert "line 2: prompt_tokens: expected a number" in invoke_audit(tmp_path, path).stderr


@pytest.mark.parametrize("prefix", ["", "attributes."])
@pytest.mark.parametrize("convert_heading", [str, str.upper, lambda name: name.replace("_", " ").title()])
def test_span_table_is_read_in_any_letter_case(tmp_path, prefix, convert_heading):
    cells = {
        "gen_ai.operation.name": "Chat",
        "gen_ai.request.model": "acme/large",
        "gen_ai.usage.input_tokens": "1000",
        "gen_ai.prompt": "Hello",
        "tenant": "search",
    }
    path = tmp_path / "spans.csv"
    path.write_text(f"{','.join(convert_heading(prefix + key) for key in cells)}\n{','.join(cells.values())}")
    result = audit_files(tmp_path, path)
    assert (result["logged_cost_usd"], result["projected_cost_usd"]) == approx((0.01, 0.001))
    assert result["tenants"][0]["tenant"] == "search"


def test_batch_input_alone_has_no_bill(tmp_path):
    result = audit_rows(tmp_path, [build_batch_input("a", "Task")])
    assert (result["logged_cost_usd"], result["estimate"]["request_count"]) == (0, 1)
    assert result["first_ts"] is None


def test_redacted_litellm_prompt_is_not_routed(tmp_path):
    assert audit_rows(tmp_path, [build_spend_row(prompt="redacted-by-litellm")])["statuses"] == {
        "no_prompt": 1
    }


def test_field_options_select_the_tenant_and_the_workload(tmp_path):
    rows = [
        build_spend_row(index, end_user="ann", metadata='{"app": {"feature": "faq"}}') for index in range(2)
    ]
    result = audit_rows(
        tmp_path, rows, "--tenant-field", "end_user", "--workload-field", "metadata.app.feature"
    )
    assert [(group["tenant"], group["request_count"]) for group in result["tenants"]] == [("ann", 2)]
    assert [group["workload"] for group in result["workloads"]] == ["faq"]


def test_field_option_that_no_call_has_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "log.jsonl", [build_spend_row()])
    assert "`end_usr`" in str(invoke_audit(tmp_path, path, "--tenant-field", "end_usr").exception)


def build_span(index, input_tokens=1000):
    attributes = {"gen_ai.request.model": "acme/large", "gen_ai.usage.input_tokens": input_tokens}
    return {"spanId": f"{index:016}", "attributes": attributes | {"gen_ai.response.id": "chatcmpl-123"}}


def build_observation(index, input_tokens=1000):
    return API_OBSERVATION | {"id": f"o{index}", "usageDetails": {"input": input_tokens}}


@pytest.mark.parametrize(
    ("build_item", "wrap_items"),
    [
        (build_span, lambda items: {"resourceSpans": [{"scopeSpans": [{"spans": items}]}]}),
        (build_observation, lambda items: {"data": items}),
        (build_observation, lambda items: {"htmlPath": "/t1", "observations": items}),
    ],
    ids=["OTLP", "page", "trace"],
)
def test_invalid_call_does_not_hide_the_others_of_its_line(tmp_path, build_item, wrap_items):
    items = [build_item(0, -1), build_item(1), build_item(2, "many"), build_item(3)]
    path = write_jsonl(tmp_path / "log.jsonl", [wrap_items(items)])
    result = json.loads(invoke_audit(tmp_path, path, "--json").stdout)
    assert (result["request_count"], result["bad_row_count"]) == (2, 2)
    assert result["logged_cost_usd"] == approx(0.02)


def test_calls_that_share_a_response_id_are_not_merged(tmp_path):
    assert audit_rows(tmp_path, [build_span(0), build_span(1), build_span(1)])["request_count"] == 2
    outputs = [build_batch_output(custom_id, 1000) for custom_id in "abb"]
    assert audit_rows(tmp_path, outputs)["request_count"] == 2


def test_langfuse_body_keeps_every_turn_and_parameter():
    messages = [
        {"role": "user", "parts": [{"text": "Find order 7"}]},
        {"role": "tool", "tool_call_id": "t1", "content": {"status": "shipped"}},
    ]
    parameters = {"presence_penalty": "-0.5", "logprobs": "False"}
    call = langfuse.read_call(API_OBSERVATION | {"input": messages, "modelParameters": parameters}, None)
    assert [message["content"] for message in call.body["messages"]] == [
        "Find order 7",
        '{"status":"shipped"}',
    ]
    assert (call.body["presence_penalty"], call.body["logprobs"], call.is_truncated) == (-0.5, False, False)
    media = [{"role": "user", "parts": [{"text": "What is this?"}, {"inline_data": {}}]}]
    assert langfuse.read_call(API_OBSERVATION | {"input": media}, None).is_truncated


def test_langfuse_csv_of_json_cells_is_decoded(tmp_path):
    rows = [API_OBSERVATION, API_OBSERVATION | {"id": "o2", "type": "SPAN"}]
    with (tmp_path / "log.csv").open("w") as file:
        csv.writer(file).writerows([rows[0], *(map(json.dumps, row.values()) for row in rows)])
    assert audit_files(tmp_path, tmp_path / "log.csv") == audit_rows(tmp_path, rows)


def test_malformed_langfuse_parameters_leave_the_cost_in_the_bill(tmp_path):
    result = audit_rows(tmp_path, [BLOB_OBSERVATION | {"model_parameters": '{temperature":1}'}])
    assert (result["statuses"], result["logged_cost_usd"]) == ({"unreadable_prompt": 1}, 0.0066)


def test_python_literal_can_have_a_lone_surrogate(tmp_path):
    row = build_batch_input("a", "Task \ud800")
    assert audit_rows(tmp_path, [row | {"body": repr(row["body"])}])["estimate"]["request_count"] == 1
