"""OpenTelemetry GenAI spans: from OTLP, from the console exporter, or as the rows of a table."""

from datetime import datetime
from typing import Any

from analytics.audit.calls import LoggedCall, build_usage, select_body, select_call_id
from analytics.audit.sources.base import WORKLOAD_KEY, Source
from analytics.audit.sources.otlp import decode_attributes
from analytics.audit.sources.span_messages import (
    collect_indexed,
    convert_instructions,
    convert_messages,
    convert_tools,
)
from analytics.audit.values import (
    Row,
    decode_nested,
    get_first,
    read_cost,
    read_count,
    read_name,
    read_object,
    read_timestamp,
)
from router.apis.values import list_objects
from router.pricing.rates import Usage

# LiteLLM writes its own call types.
_GENERATION_OPERATIONS = frozenset(
    {None, "chat", "text_completion", "generate_content", "completion", "acompletion", "responses"}
    | {"aresponses", "anthropic_messages"}
)
# An agent's span repeats the model and the total usage of the calls inside it.
_WRAPPER_OPERATIONS = frozenset(
    {"invoke_agent", "create_agent", "invoke_workflow", "execute_tool", "retrieval", "agent_step", "plan"}
)
# The Vercel AI SDK also repeats the usage of `ai.generateText.doGenerate` on its parent.
_WRAPPER_SPAN_NAMES = ("ai.generateText", "ai.streamText", "ai.generateObject", "ai.streamObject")
_PROVIDERS = {
    **dict.fromkeys(("azure.ai.openai", "az.ai.openai", "azure"), "azure"),
    **dict.fromkeys(("aws.bedrock", "aws", "bedrock"), "bedrock"),
    **dict.fromkeys(("gcp.vertex_ai", "vertex_ai"), "vertex_ai"),
    **{name: name for name in ("groq", "openrouter", "deepseek")},
}
_ERROR_CODES = (2, "2", "ERROR", "Error", "STATUS_CODE_ERROR")
_MODEL_KEYS = ("gen_ai.response.model", "gen_ai.request.model")
_OPERATION_KEYS = ("gen_ai.operation.name", "llm.request.type")
_PROVIDER_KEYS = ("gen_ai.provider.name", "gen_ai.system")
_SESSION_KEYS = ("gen_ai.conversation.id", "session.id")
_PROMPT_KEYS = ("gen_ai.input.messages", "gen_ai.prompt")
_TENANT_KEYS = ("tenant", "tenant.id", "tenant_id", "team.id", "team_id", "metadata.user_api_key_team_id")
_NAME_KEYS = ("gen_ai.prompt.name", "gen_ai.agent.name", "traceloop.workflow.name")
_TIME_COLUMNS = (
    "startTimeUnixNano",
    "start_time_unix_nano",
    "start_time",
    "Timestamp",
    "startTime",
    "timestamp",
)
_PARAMETERS = ("max_tokens", "temperature", "top_p", "seed")
_PARAMETER_KEYS = {f"gen_ai.request.{name}": name for name in _PARAMETERS} | {
    "gen_ai.request.choice.count": "n"
}
_TOKEN_KEYS = [
    tuple(f"gen_ai.usage.{name}" for name in names.split())
    for names in (
        "input_tokens prompt_tokens",
        "output_tokens completion_tokens",
        "cache_read.input_tokens cache_read_input_tokens input_tokens.cached cached_tokens",
        "cache_write.input_tokens cache_creation.input_tokens cache_creation_input_tokens",
        "reasoning.output_tokens reasoning_tokens",
    )
]
_COST_KEYS = ("gen_ai.usage.cost", "gen_ai.cost.total_cost", "operation.cost")
_SERVICE_TIER_KEYS = (
    "openai.response.service_tier",
    "gen_ai.openai.response.service_tier",
    "anthropic.response.service_tier",
)
_NUMBER_COLUMNS = (*(key for keys in _TOKEN_KEYS for key in keys), *_COST_KEYS)
# A table has a column for each attribute, with or without the prefix `attributes.`.
_ATTRIBUTE_COLUMNS = (
    *(*_MODEL_KEYS, *_OPERATION_KEYS, *_PROVIDER_KEYS, *_SESSION_KEYS, *_PROMPT_KEYS, *_TENANT_KEYS),
    *(*_NAME_KEYS, *_PARAMETER_KEYS, *_SERVICE_TIER_KEYS, *_NUMBER_COLUMNS, WORKLOAD_KEY, "error.type"),
    *("gen_ai.response.id", "gen_ai.system_instructions", "gen_ai.tool.definitions", "gen_ai.output.type"),
)
_COLUMNS = (
    *("attributes", "SpanAttributes", "ResourceAttributes", "resource", "context", "spanId", "traceId"),
    *("name", "status", "StatusCode", "events", "startTimeUnixNano", "start_time", "Timestamp"),
    *("resourceSpans", "service.name", "resource.attributes.service.name", "context.span_id"),
    *(prefix + name for name in _ATTRIBUTE_COLUMNS for prefix in ("", "attributes.")),
)


def read_call(span: Row, default_ts: datetime) -> LoggedCall | None:
    """Also replaces the span's attributes by a dict, for `--tenant-field` and `--workload-field`."""
    attributes = _read_attributes(span)
    span["attributes"] = attributes
    model = read_name(attributes, *_MODEL_KEYS)
    operation = (read_name(attributes, *_OPERATION_KEYS) or "").lower() or None
    usage = _read_usage(attributes, read_timestamp(span, default_ts, *_TIME_COLUMNS))
    if not (model or (operation and usage.input_tokens)) or operation in _WRAPPER_OPERATIONS:
        return None
    if span.get("name") in _WRAPPER_SPAN_NAMES:
        return None
    # The OpenAI SDK calls many providers, so only a provider with prices of its own is kept.
    provider = _PROVIDERS.get((read_name(attributes, *_PROVIDER_KEYS) or "").lower())
    resource = _read_resource(span)
    call = LoggedCall(
        select_call_id(read_name(attributes, "gen_ai.response.id"), _read_span_id(span)),
        f"{provider}/{model}" if model and provider and not model.startswith(f"{provider}/") else model,
        usage,
        read_cost(attributes, *_COST_KEYS) or None,
        alias=read_name(attributes, "gen_ai.request.model"),
        tenant=read_name(attributes, *_TENANT_KEYS) or read_name(resource, *_TENANT_KEYS, "service.name"),
        workload=read_name(attributes, WORKLOAD_KEY),
        name=read_name(attributes, *_NAME_KEYS),
        session_id=read_name(attributes, *_SESSION_KEYS),
        is_rebuilt=True,
        is_generation=operation in _GENERATION_OPERATIONS,
        is_failed=bool(attributes.get("error.type")) or _read_status(span) in _ERROR_CODES,
    )
    if call.is_generation:
        _read_body(call, attributes, list_objects(decode_nested(span.get("events"))))
    return call


def _read_attributes(span: Row) -> Row:
    if (attributes := get_first(span, "attributes", "SpanAttributes")) is not None:
        return decode_attributes(attributes)
    return {key.removeprefix("attributes."): value for key, value in span.items() if value is not None}


def _read_resource(span: Row) -> Row:
    resource = read_object(span, "resource", "ResourceAttributes")
    if "attributes" in resource:
        span["resource"] = resource = decode_attributes(resource["attributes"])
    return resource or {
        "service.name": get_first(span, "service.name", "resource.attributes.service.name", "ServiceName")
    }


def _read_span_id(span: Row) -> str | None:
    span_id = read_name(span, "spanId", "span_id", "SpanId", "context.span_id")
    span_id = span_id or read_name(read_object(span, "context"), "span_id")
    return span_id and span_id.removeprefix("0x")


def _read_status(span: Row) -> Any:
    status = decode_nested(get_first(span, "status", "StatusCode", "status_code", "status.status_code"))
    return get_first(status, "code", "status_code") if type(status) is dict else status


def _read_usage(attributes: Row, ts: datetime) -> Usage:
    counts = [read_count(attributes, *keys) for keys in _TOKEN_KEYS]
    input_tokens, output_tokens, read_tokens, write_tokens, reasoning_tokens = counts
    write_1h_tokens = read_count(attributes, "anthropic.usage.cache_creation.ephemeral_1h_input_tokens")
    service_tier = read_name(attributes, *_SERVICE_TIER_KEYS)
    return build_usage(
        ts,
        input_tokens,
        output_tokens,
        read_tokens,
        write_tokens,
        write_1h_tokens,
        reasoning_tokens,
        service_tier,
    )


def _read_body(call: LoggedCall, attributes: Row, events: list[Row]) -> None:
    """Older conventions record the prompt in the span's events, and not in its attributes."""
    event_messages = []
    for event in events:
        fields = decode_attributes(event.get("attributes"))
        attributes = fields | attributes
        if (name := event.get("name")) in (
            "gen_ai.system.message",
            "gen_ai.user.message",
            "gen_ai.assistant.message",
        ):
            content = read_object(fields, "gen_ai.event.content").get("content") or fields.get("content")
            event_messages.append({"role": name.split(".")[1], "content": content})
    value = get_first(attributes, *_PROMPT_KEYS)
    tools = attributes.get("gen_ai.tool.definitions")
    if value is None:
        value = collect_indexed(attributes, "gen_ai.prompt.") or event_messages
        tools = tools or collect_indexed(attributes, "llm.request.functions.")
    messages, is_complete = convert_messages(value)
    if not any(message.get("content") for message in messages):
        return
    fields = {
        name: _convert_parameter(attributes[key])
        for key, name in _PARAMETER_KEYS.items()
        if key in attributes
    }
    fields["messages"] = convert_instructions(attributes.get("gen_ai.system_instructions")) + messages
    fields["tools"] = convert_tools(tools) or None
    if attributes.get("gen_ai.output.type") == "json":
        fields["response_format"] = {"type": "json_object"}
    call.body = select_body(fields)
    call.is_truncated = not is_complete


def _convert_parameter(value: Any) -> Any:
    """Return a number for its text, as CSV and ClickHouse store it; None if it is not one."""
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        return None
    return int(number) if number.is_integer() else number


SOURCE = Source(read_call, _COLUMNS, _NUMBER_COLUMNS)
