"""Decodes a small text-only request in one pass, in about a third of the time of the full validation."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from router.events.timestamps import parse_timestamp
from router.events.types import MAX_COUNT, MAX_NAME_CHARS

# A payload that is not plain is decoded twice, so larger ones are not tried.
_MAX_PAYLOAD_BYTES = 8192

_Label = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]


class _PlainMessage(Struct, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str


class _PlainRequest(Struct, forbid_unknown_fields=True):
    """A subset of `Request`: every value that it accepts must be valid there, and be left unchanged."""

    model: str | UnsetType = UNSET
    prompt: str | UnsetType = UNSET
    messages: list[_PlainMessage] | UnsetType = UNSET
    max_tokens: Annotated[int, Meta(ge=0, le=MAX_COUNT)] | UnsetType = UNSET
    temperature: int | float | UnsetType = UNSET
    stream: bool | UnsetType = UNSET
    id: _Label | Annotated[int, Meta(ge=0, le=2**63 - 1)] | UnsetType = UNSET
    ts: str | int | float | UnsetType = UNSET
    tenant: _Label | UnsetType = UNSET
    session_id: _Label | UnsetType = UNSET
    workload: _Label | UnsetType = UNSET


_decode_struct = msgspec.json.Decoder(_PlainRequest).decode


def decode_plain_request(payload: bytes) -> dict[str, Any] | None:
    """Return `payload` as validated against `Request`, or None if it needs the full validation."""
    if len(payload) > _MAX_PAYLOAD_BYTES:
        return None
    try:
        request: dict[str, Any] = msgspec.to_builtins(_decode_struct(payload))
        if "ts" in request:
            request["ts"] = parse_timestamp(request["ts"])
    except ValueError, msgspec.DecodeError:
        return None
    return request
