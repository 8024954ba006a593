"""JSON encoding, decoding and validation of events."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

import msgspec
from pydantic import ValidationError
from xxhash import xxh3_128_hexdigest

from router.errors import BadEvent
from router.events.decision import Decision
from router.events.outcome import Outcome, check_outcome
from router.events.plain_request import decode_plain_request
from router.events.request import DEFAULT_TENANT, MAX_METADATA_BYTES, Request, require_content
from router.events.validation import build_validator, decode_json

MAX_EVENT_BYTES = 16 * 1024 * 1024
# The key under which `parse_request` tells apart requests that have an `id` but no `ts`.
FINGERPRINT_KEY = "_fingerprint"

encode_json: Callable[[Any], bytes] = msgspec.json.Encoder().encode


def parse_request(payload: bytes, position: str, received: datetime) -> Request:
    """Validate `payload` and return a request with `id`, `ts` and `tenant` set, or raise `BadEvent`.

    A missing `ts` defaults to `received`. Unless the request has both `id` and `ts`, its identity includes
    `position` and `payload`. So the arguments must have the same values on redelivery.
    """
    request: dict[str, Any] = decode_plain_request(payload) or parse_event(Request, payload)
    if not request.get("messages"):
        require_content(request)
    if (metadata := request.get("metadata")) and (size := len(encode_json(metadata))) > MAX_METADATA_BYTES:
        raise BadEvent(f"metadata: size {size} bytes exceeds the limit of {MAX_METADATA_BYTES} bytes")
    request.pop(FINGERPRINT_KEY, None)
    if request.get("id") in (None, ""):
        request["id"] = xxh3_128_hexdigest(position.encode() + b"\0" + payload)
    elif not request.get("ts"):
        request[FINGERPRINT_KEY] = f"#{xxh3_128_hexdigest(payload)}{position}"
    request["ts"] = request.get("ts") or received
    request["tenant"] = request.get("tenant") or DEFAULT_TENANT
    return request  # type: ignore[return-value]


def parse_decision(payload: bytes) -> Decision:
    """Validate `payload` as a decision, or raise `BadEvent`."""
    decision: Decision = parse_event(Decision, payload)
    return decision


def parse_outcome(payload: bytes) -> Outcome:
    """Validate `payload` as an outcome, or raise `BadEvent`."""
    return validate_outcome(decode_event(payload))


def validate_outcome(fields: dict[str, Any]) -> Outcome:
    """Validate a decoded outcome, or raise `BadEvent`. Numbers and booleans can be strings, as in CSV."""
    outcome: Outcome = validate_event(Outcome, fields)
    check_outcome(outcome, fields.keys())
    return outcome


def parse_event(schema: Any, payload: bytes) -> Any:
    """Decode `payload` as one JSON object and validate it against `schema`, or raise `BadEvent`."""
    return validate_event(schema, decode_event(payload))


def decode_event(payload: bytes) -> dict[str, Any]:
    """Decode `payload` as one JSON object, or raise `BadEvent`."""
    try:
        value = decode_json(payload)
    except ValueError as error:
        raise BadEvent(f"not valid JSON: {error}") from None
    if type(value) is not dict:
        actual = "an array; write one event per line or record" if type(value) is list else "a scalar"
        raise BadEvent(f"expected a JSON object, got {actual}")
    return value


def validate_event(schema: Any, fields: dict[str, Any]) -> Any:
    """Validate a decoded event against `schema`, or raise `BadEvent`."""
    try:
        return build_validator(schema)(fields)
    except ValidationError as error:
        raise BadEvent.from_validation_error(error) from None
