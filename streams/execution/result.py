"""The result of executing a decision."""

from dataclasses import dataclass

import msgspec

from router.events.codec import encode_json
from router.events.decision import Decision
from router.events.response import Response
from streams.providers.errors import ProviderError


@dataclass(slots=True, repr=False)  # a repr would contain the answer
class Result:
    event: Response  # its `response` is None: `payload` is not decoded
    payload: bytes = b""  # the provider's JSON: the answer, or the body of `error`
    error: ProviderError | None = None

    def encode_event(self) -> bytes:
        """Return `event` as JSON, with `payload` as its `response`."""
        is_object = self.payload.lstrip().startswith(b"{")
        return encode_json({**self.event, "response": msgspec.Raw(self.payload) if is_object else None})


def build_response(decision: Decision) -> Response:
    """Return the response to `decision` before any attempt. For a refused decision it is final."""
    is_refused = decision["status"] == "refused"
    return {
        "decision_id": decision["decision_id"],
        "id": decision["id"],
        "tenant": decision["tenant"],
        "session_id": decision["session_id"],
        "status": "refused" if is_refused else "failed",
        "provider": decision["provider"],
        "model": decision["model"],
        "tier": decision["tier"],
        "api": decision.get("api"),
        "cost_usd": 0.0,
        "attempts": 0,
        "error": decision["reasoning"] if is_refused else None,
        "failed_check": None,
        "response": None,
    }
