"""JSON decoding and schema validation in memory proportional to the input, valid or not."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, from_json

# Decoded, `{},` grows from 3 bytes to about 70, and `"ab",` from 5 to about 50.
MAX_JSON_CONTAINERS = 250_000
MAX_JSON_STRINGS = 1_000_000
_MAX_UNCOUNTED_BYTES = 2 * MAX_JSON_CONTAINERS  # a valid payload of this size cannot exceed either limit

_COLLECTION_SCHEMA_TYPES = ("list", "tuple", "set", "frozenset", "dict")
_JSON_STRING = re.compile(rb'"[^"]*+"')
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)"
)


def decode_json(payload: bytes) -> Any:
    """Decode `payload`, or raise `ValueError`. An escaped lone surrogate becomes U+FFFD."""
    if len(payload) > _MAX_UNCOUNTED_BYTES:
        check_value_counts(payload)
    try:
        return from_json(payload, allow_inf_nan=False, cache_strings="keys")
    except ValueError:
        if not _LONE_SURROGATE.search(payload):
            raise
    # Clients that truncate UTF-16 text send these. Escaped backslashes are rewritten first, so that
    # every remaining backslash starts an escape.
    repaired = _LONE_SURROGATE.sub(rb"\\ufffd", payload.replace(rb"\\", rb"\u005c"))
    return from_json(repaired, allow_inf_nan=False, cache_strings="keys")


def check_value_counts(payload: bytes) -> None:
    """Raise `ValueError` if the JSON text `payload` has too many strings, or arrays and objects."""
    if _count_containers(payload) <= MAX_JSON_CONTAINERS and payload.count(b'"') <= 2 * MAX_JSON_STRINGS:
        return  # both counts are upper bounds, because they include the contents of strings
    unescaped = payload.replace(rb"\\", b"").replace(rb"\"", b"")
    if (string_count := unescaped.count(b'"') // 2) > MAX_JSON_STRINGS:
        raise ValueError(f"{string_count} strings exceed the limit of {MAX_JSON_STRINGS}")
    container_count = _count_containers(unescaped) - sum(
        _count_containers(match[0]) for match in _JSON_STRING.finditer(unescaped)
    )
    if container_count > MAX_JSON_CONTAINERS:
        raise ValueError(f"{container_count} arrays and objects exceed the limit of {MAX_JSON_CONTAINERS}")


@cache
def build_validator(schema: Any) -> Callable[[Any], Any]:
    """Return a function that validates a decoded value against the type `schema`.

    It raises pydantic's `ValidationError`, but stops at the first invalid item of each list or map:
    by default pydantic keeps an error of several hundred bytes for every item.
    """
    adapter: TypeAdapter[Any] = TypeAdapter(schema)
    adapter.rebuild()
    # A model's prebuilt validator would be used in place of its rewritten schema.
    return SchemaValidator(_enable_fail_fast(adapter.core_schema), _use_prebuilt=False).validate_python


def _count_containers(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def _enable_fail_fast(node: Any) -> Any:
    """Return a copy of the core schema `node` with `fail_fast` set on every collection."""
    if type(node) in (list, tuple):
        return type(node)(map(_enable_fail_fast, node))
    if type(node) is not dict:
        return node
    copied = {key: _enable_fail_fast(value) for key, value in node.items()}
    if node.get("type") == "default" and "default" in node:
        copied["default"] = node["default"]  # a value, not a schema
    elif node.get("type") in _COLLECTION_SCHEMA_TYPES:
        copied["fail_fast"] = True
    return copied
