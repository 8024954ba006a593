"""Reads the output schema and the tools that a request body declares, in any API."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic.alias_generators import to_camel, to_snake

from router.apis.editor import BodyEditor
from router.apis.reading import ADAPTERS
from router.apis.values import get_object, get_string, list_objects
from router.events.types import Api

_ANY_OBJECT = {"type": "object"}
_SCHEMA_KEYS = ("parameters", "input_schema")
_TOOL_LOADING_TYPES = ("tool_search", "additional_tools")
# Gemini's REST API writes these 64-bit integers as strings.
_COUNT_KEYWORDS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")


@dataclass(slots=True, repr=False)
class Expectations:
    output_schema: Any = None  # None unless the body requests JSON
    tool_schemas: dict[str, Any] = field(default_factory=dict)
    has_hidden_tools: bool = False  # the provider stores or loads tools that the body does not list


def read_expectations(api: Api, body: Mapping[str, Any]) -> Expectations:
    if api == "gemini":
        return _read_gemini_expectations(body)
    tools = [*list_objects(body.get("tools")), *list_objects(body.get("functions"))]
    tools += [nested for tool in tools for nested in list_objects(tool.get("tools"))]  # namespaces
    definitions = [get_object(tool, get_string(tool, "type")) or tool for tool in tools]
    item_types = (get_string(item, "type") for item in [*tools, *list_objects(body.get("input"))])
    return Expectations(
        _find_output_schema(body),
        {
            name: next((definition[key] for key in _SCHEMA_KEYS if definition.get(key)), _ANY_OBJECT)
            for definition in definitions
            if (name := get_string(definition, "name"))
        },
        type(body.get("prompt")) is dict
        or bool(body.get("thread"))
        or any(item_type.startswith(_TOOL_LOADING_TYPES) for item_type in item_types),
    )


def _find_output_schema(body: Mapping[str, Any]) -> Any:
    output_format = (
        get_object(body, "response_format")
        or get_object(get_object(body, "text"), "format")
        or get_object(get_object(body, "output_config"), "format")
        or get_object(body, "output_format")
    )
    match output_format.get("type"):
        case "json_object":
            return _ANY_OBJECT
        case "json_schema":
            return (get_object(output_format, "json_schema") or output_format).get("schema") or {}
    return None


def _read_gemini_expectations(body: Mapping[str, Any]) -> Expectations:
    config_path = ADAPTERS["gemini"].get_path(body, "response_schema")[:1]
    config = BodyEditor(dict(body)).get_value(config_path) or {}
    settings = {**get_object(body, "config"), **body}
    output_schema = _find_gemini_schema(config, "response_json_schema", "response_schema")
    mime_type = _get_field(config, "response_mime_type")
    if mime_type == "application/json":
        output_schema = output_schema or {}
    elif mime_type:  # `text/x.enum` returns a bare value
        output_schema = None
    return Expectations(
        output_schema,
        {
            name: _find_gemini_schema(function, "parameters_json_schema", "parameters") or _ANY_OBJECT
            for tool in list_objects(settings.get("tools"))
            for function in list_objects(_get_field(tool, "function_declarations"))
            if (name := get_string(function, "name"))
        },
        bool(_get_field(settings, "cached_content")),
    )


def _get_field(container: Mapping[str, Any], name: str) -> Any:
    return container.get(name) or container.get(to_camel(name))


def _find_gemini_schema(container: Mapping[str, Any], json_schema_key: str, openapi_key: str) -> Any:
    return _get_field(container, json_schema_key) or _convert_openapi(_get_field(container, openapi_key))


def _convert_openapi(schema: Any) -> Any:
    """Convert Gemini's subset of OpenAPI to JSON Schema."""
    if type(schema) is not dict:
        return schema
    converted = {to_camel(to_snake(key)): value for key, value in schema.items() if value is not None}
    if type_name := get_string(converted, "type").lower():
        converted["type"] = type_name
        if type_name != "string":  # an enum lists strings, even for numbers
            converted.pop("enum", None)
    for keyword in _COUNT_KEYWORDS:
        if get_string(converted, keyword).isdecimal():
            converted[keyword] = float(converted[keyword])
    if properties := get_object(converted, "properties"):
        converted["properties"] = {name: _convert_openapi(value) for name, value in properties.items()}
    if "items" in converted:
        converted["items"] = _convert_openapi(converted["items"])
    if "anyOf" in converted:
        converted["anyOf"] = [_convert_openapi(option) for option in list_objects(converted["anyOf"])]
    return {"anyOf": [{"type": "null"}, converted]} if converted.pop("nullable", False) else converted
