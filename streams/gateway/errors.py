"""Errors for callers, in the format of each API."""

import math
from typing import Any

from router.events.codec import encode_json
from router.events.decision import Decision
from router.events.types import Api
from router.policy.limits import UNKNOWN_SPEND
from streams.execution.result import Result
from streams.providers.errors import ProviderError
from streams.providers.readers import decode_json

# The other classes are faults of the provider or of its configuration, and have status 502.
_STATUS_BY_ERROR_CLASS = {
    **dict.fromkeys(("invalid_request", "content_filter", "context_length", "budget_exceeded"), 400),
    "not_found": 404,
    "rate_limit": 429,
    "spend_limit": 429,
    "internal_error": 500,
    **dict.fromkeys(("overloaded", "circuit_open", "no_model_available", "model_disabled"), 503),
    **dict.fromkeys(("timeout", "deadline_exceeded"), 504),
}
_PERMANENT_ERROR_CLASSES = frozenset(
    {"authentication", "quota", "redirect", "unknown_provider", "missing_key", "unsupported_api"}
    | {"deadline_exceeded", "spend_limit"}
)
# A caller could mistake these classes for a fault of its own key.
_HINT_BY_ERROR_CLASS = {
    "authentication": "; the provider rejected its API key in the gateway's environment",
    "quota": "; the gateway's account at the provider has no credit",
}
_OPENAI_TYPE_BY_STATUS = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPE_BY_STATUS = _OPENAI_TYPE_BY_STATUS | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}


class ApiError(Exception):
    """An error response. `message` can quote the request, so it is not part of the exception's text."""

    def __init__(
        self, status: int, code: str, message: str, headers: dict[str, str] | None = None, param: Any = None
    ) -> None:
        super().__init__(status)
        self.status = status
        self.code = code
        self.message = message
        self.headers = headers or {}
        self.param = param

    def encode_body(self, api: Api) -> bytes:
        return encode_json(self._build_document(api))

    def encode_event(self, api: Api, sequence_number: int) -> bytes:
        """Return the server-sent event that ends a stream. `sequence_number` applies to `responses`."""
        document = self._build_document(api)
        if api == "responses":
            # The API defines the flat fields, but its SDK raises only for an `error` object.
            document |= document["error"] | {"type": "error", "sequence_number": sequence_number}
        return b"%bdata: %b\n\n" % (b"" if api == "chat" else b"event: error\n", encode_json(document))

    def _build_document(self, api: Api) -> dict[str, Any]:
        is_anthropic = api == "messages"
        error_type = (_ANTHROPIC_TYPE_BY_STATUS if is_anthropic else _OPENAI_TYPE_BY_STATUS).get(self.status)
        if error_type is None:
            server_type = "api_error" if is_anthropic else "server_error"
            error_type = "invalid_request_error" if self.status < 500 else server_type
        error = {"type": error_type, "message": self.message}
        if is_anthropic:
            return {"type": "error", "error": error}
        return {"error": error | {"param": self.param, "code": self.code}}


def convert_refusal(decision: Decision) -> ApiError:
    constraints = decision["constraints"]
    headers = {"x-turnout-decision-id": decision["decision_id"]}
    if decision["source"] != "limit" or constraints.get("on_limit") != "refuse":
        return ApiError(400, "request_refused", decision["reasoning"], headers)
    if constraints["spend_limit"] == UNKNOWN_SPEND:
        return ApiError(503, "spend_unknown", decision["reasoning"], headers)
    return ApiError(429, "spend_limit", decision["reasoning"], headers | {"x-should-retry": "false"})


def convert_result(result: Result) -> ApiError:
    """Return the error for a `result` that failed."""
    event = result.event
    error = convert_failure(event["error"] or "internal_error", event["model"], result.error)
    if event["cost_usd"] or event["error"] in _PERMANENT_ERROR_CLASSES:
        error.headers["x-should-retry"] = "false"  # the SDKs would repeat it twice, and pay each time
    return error


def convert_failure(error_class: str, model: str | None, cause: ProviderError | None) -> ApiError:
    """Return the error for a failed call.

    Only an error about the request has the provider's message: others can name the operator's account.
    """
    status = _STATUS_BY_ERROR_CLASS.get(error_class, 502)
    hint = _HINT_BY_ERROR_CLASS.get(error_class, "")
    error = ApiError(status, error_class, f"the call to {model} failed: {error_class}{hint}")
    if cause and cause.retry_after_s is not None:
        error.headers["retry-after"] = str(math.ceil(cause.retry_after_s))
    if cause and status in (400, 404):
        match decode_json(cause.body):
            case {"error": {"message": str(message)} as details}:
                error.message = message
                error.param = details.get("param")
                if type(details.get("code")) is str:
                    error.code = details["code"]
    return error
