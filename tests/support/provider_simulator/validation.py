"""Rejects the requests that a vendor would reject."""

from tests.support.provider_simulator.records import API_KEY
lazy from tests.support.sdks import assert_valid_body


def load_validator():
    """Import the SDKs, which takes seconds, so that no request waits for it."""
    return assert_valid_body


def is_authenticated(call):
    if call.api == "gemini":
        return call.headers.get("x-goog-api-key") == API_KEY
    if call.api == "messages" and "x-api-key" in call.headers:
        return call.headers["x-api-key"] == API_KEY
    return call.headers.get("authorization") == f"Bearer {API_KEY}"


def find_request_error(call):
    """Return why `call` is invalid, or None."""
    body = call.body
    if not call.headers.get("content-type", "").startswith("application/json"):
        return "content-type: expected application/json"
    if call.api == "messages" and "anthropic-version" not in call.headers:
        return "anthropic-version: header is required"
    if call.api == "gemini":
        if unknown_keys := body.keys() & {"stream", "config"}:
            return f"Invalid JSON payload received. Unknown name {min(unknown_keys)}"
    elif not call.model:
        return "model: required"
    if "stream_options" in body and not call.is_stream:
        return "stream_options: only allowed when stream is true"
    if body.get("messages") == []:
        return "messages: expected at least one message"
    try:
        assert_valid_body(call.api, {key: value for key, value in body.items() if key != "stream"})
    except (AssertionError, ValueError, LookupError, TypeError) as error:
        return str(error) or "invalid body"
    return None
