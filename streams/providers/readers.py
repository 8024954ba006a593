"""Finds usage and errors in a response or an event stream, and leaves its bytes unchanged."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import msgspec

from router.apis.usage import convert_usage
from router.apis.values import list_objects
from router.events.codec import encode_json
from router.events.types import Api
from router.features.tokens import get_token_estimator
from streams.providers.errors import ProviderError, classify_response

_MAX_RETAINED_BYTES = 65_536
_EVENT_END = re.compile(rb"\n\r?\n")
_DATA_LINE = re.compile(rb"^data: ?([^\r\n]*)", re.MULTILINE)
# After its first output, a stream's events are decoded only if they match one of these. A literal prefix
# makes a search several times faster than one alternation. A false match only costs the decoding.
_MARKER_PATTERNS: dict[Api, tuple[bytes, ...]] = {
    "chat": (rb'usage": ?\{', rb'error": ?[{"]', rb'finish_reason": ?"', rb"\[DONE\]"),
    "responses": (rb'response\.(?:completed|incomplete|failed)"', rb'error"'),
    "messages": (rb'message_(?:start|delta|stop)"', rb'error"'),
    "gemini": (rb'usageMetadata"', rb'error"', rb'Reason"'),
}
_MARKERS = {api: [*map(re.compile, patterns)] for api, patterns in _MARKER_PATTERNS.items()}
_OUTPUT_KEYS = frozenset(
    {"content", "text", "delta", "refusal", "arguments", "partial_json", "args", "name"}
    | {"thinking", "reasoning", "reasoning_content"}
)
_RESPONSES_PREAMBLE_TYPES = ("response.created", "response.in_progress", "response.queued", "keepalive")


class _Response(msgspec.Struct):
    """The top level of a response in any API. The answer is not decoded."""

    usage: Any = None
    usage_metadata: Any = msgspec.field(default=None, name="usageMetadata")
    service_tier: Any = None
    error: Any = None
    choices: msgspec.Raw = msgspec.Raw()
    output: msgspec.Raw = msgspec.Raw()
    content: msgspec.Raw = msgspec.Raw()
    candidates: msgspec.Raw = msgspec.Raw()
    prompt_feedback: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="promptFeedback")


_decode_response = msgspec.json.Decoder(_Response).decode
_ANSWER_FIELDS: dict[Api, str] = {
    "chat": "choices",
    "responses": "output",
    "messages": "content",
    "gemini": "candidates",
}


def decode_json(payload: bytes) -> Any:
    """Return the decoded `payload`, or None if it is not JSON."""
    try:
        return msgspec.json.decode(payload)
    except ValueError, RecursionError:
        return None


class ResponseReader:
    """Reads one response or stream, and keeps the usage that it reported."""

    def __init__(self, api: Api, hide_usage: bool = False) -> None:
        self.has_output = False  # the stream is past its preamble
        self.is_complete = False  # the answer has ended; a chat stream may still report usage
        self.has_final_usage = False
        self.error: ProviderError | None = None
        self._api = api
        self._hide_usage = hide_usage
        self._usage: dict[str, Any] = {}
        self._service_tier: Any = None
        self._partial_event = bytearray()
        self._retained_events = bytearray()
        self._estimated_output_tokens = 0
        self._response = b""

    def get_reported_usage(self) -> dict[str, Any]:
        return convert_usage(self._api, self._usage, self._service_tier)

    def estimate_output_tokens(self) -> int:
        """Return the estimated token count of the output received. Hidden reasoning is not included."""
        if self._response:
            document = decode_json(self._response) or {}
            return _estimate_tokens([document.get(_ANSWER_FIELDS[self._api])])
        self._count_retained_events()
        return self._estimated_output_tokens

    def read_response(self, payload: bytes) -> None:
        """Read a whole 200 response. Sets `error` unless it is an answer."""
        try:
            response = _decode_response(payload)
        except ValueError, RecursionError:
            self.error = ProviderError("invalid_response", status=200)
            return
        self._response = payload
        self._service_tier = response.service_tier
        self._merge_usage(response.usage_metadata if self._api == "gemini" else response.usage, is_final=True)
        answer = getattr(response, _ANSWER_FIELDS[self._api])
        if response.error:
            self._set_error({"error": response.error}, payload)
        elif bytes(memoryview(answer)[:1]) != b"[" and not (
            self._api == "gemini" and response.prompt_feedback
        ):
            self.error = ProviderError("invalid_response", status=200)

    def read_chunk(self, chunk: bytes) -> bytes:
        """Return the events that `chunk` completes, up to any error event, which sets `error`."""
        events = self._read_events(self._extract_whole_events(chunk))
        # Decoded only for an estimate, or to bound the memory of a long stream.
        self._retained_events += events
        if len(self._retained_events) > _MAX_RETAINED_BYTES:
            self._count_retained_events()
        return events

    def read_end(self) -> bytes:
        """Return a final event that lacks its blank line. Sets `error` if the stream is incomplete."""
        remainder = bytes(self._partial_event)
        data = _get_event_data(remainder)
        events = self.read_chunk(b"\n\n") if data == b"[DONE]" or decode_json(data) else b""
        if type(document := decode_json(remainder)) is dict and document.get("error"):
            self._set_error(document, remainder)  # Gemini sends it without `data:`
        if not self.is_complete and not self.error:
            self.error = ProviderError("broken_stream", status=200)
        return events

    def _extract_whole_events(self, chunk: bytes) -> bytes:
        buffer = self._partial_event
        if not buffer and chunk.endswith((b"\n\n", b"\n\r\n")):
            return chunk
        start = max(0, len(buffer) - 2)
        buffer += chunk
        index = max(buffer.rfind(b"\n\n", start), buffer.rfind(b"\n\r\n", start))
        return b"" if index < 0 else buffer.take_bytes(buffer.index(b"\n", index + 1) + 1)

    def _read_events(self, events: bytes) -> bytes:
        offsets = [match.start() for marker in _MARKERS[self._api] for match in marker.finditer(events)]
        if self.has_output and not offsets:
            return events
        offsets.sort()
        parts = []
        start = 0
        for separator in _EVENT_END.finditer(events):
            end = separator.end()
            event = events[start:end]
            if not self.has_output or bisect_left(offsets, start) < bisect_left(offsets, end):
                event = self._read_event(event)
                if self.error:
                    break
            parts.append(event)
            start = end
        else:
            parts.append(events[start:])  # an odd number of blank lines
        return b"".join(parts)

    def _read_event(self, event: bytes) -> bytes:
        """Return what the caller receives of `event`."""
        data = _get_event_data(event)
        if data == b"[DONE]":
            self.is_complete = self.is_complete or (self._api == "chat" and self.has_output)
            return event
        document = decode_json(data or event)
        if type(document) is not dict:
            return event
        if type(response := document.get("response")) is dict:
            self._service_tier = response.get("service_tier")
            self._merge_usage(response.get("usage"), is_final=True)
        if document.get("error") or document.get("type") in ("error", "response.failed"):
            self._set_error(document, data or event)
            return b""
        if self._api == "chat":
            return self._read_chat_event(document, event)
        if self._api == "gemini":
            self._read_gemini_event(document)
        else:
            self._read_typed_event(document)
        return event

    def _read_chat_event(self, document: dict[str, Any], event: bytes) -> bytes:
        choices = list_objects(document.get("choices"))
        is_finished = any(choice.get("finish_reason") for choice in choices)
        has_output = is_finished or any(_has_delta_content(choice.get("delta")) for choice in choices)
        self.is_complete |= is_finished
        self.has_output |= has_output
        self._service_tier = document.get("service_tier") or self._service_tier
        if not document.get("usage"):
            return event
        self._merge_usage(document.pop("usage"), is_final=self.is_complete or not choices)
        if not self._hide_usage:
            return event
        # Some servers attach usage to chunks that the caller needs.
        return b"data: %b\n\n" % encode_json(document) if has_output or not self.has_output else b""

    def _read_gemini_event(self, document: dict[str, Any]) -> None:
        candidates = list_objects(document.get("candidates"))
        is_blocked = any(item.get("blockReason") for item in list_objects([document.get("promptFeedback")]))
        self.is_complete |= is_blocked or any(candidate.get("finishReason") for candidate in candidates)
        self.has_output |= is_blocked or bool(candidates)
        self._merge_usage(document.get("usageMetadata"), is_final=self.is_complete)

    def _read_typed_event(self, document: dict[str, Any]) -> None:
        """Read an event of Messages or Responses."""
        match document:
            case {"type": "message_start", "message": dict(message)}:
                self._merge_usage(message.get("usage"), is_final=False)
                return
            case {"type": "message_delta"}:
                self._merge_usage(document.get("usage"), is_final=True)
            case {"type": "message_stop" | "response.completed" | "response.incomplete"}:
                self.is_complete = True
        self.has_output |= document.get("type") not in ("ping", *_RESPONSES_PREAMBLE_TYPES)

    def _merge_usage(self, usage: Any, is_final: bool) -> None:
        """Counts are cumulative. A later event may have null or 0 for a count that it does not repeat."""
        if type(usage) is dict:
            self._usage |= {key: value for key, value in usage.items() if value}
            self.has_final_usage |= is_final

    def _set_error(self, document: dict[str, Any], payload: bytes) -> None:
        self.error = ProviderError(classify_response(None, document), status=200, body=payload)

    def _count_retained_events(self) -> None:
        documents = map(decode_json, _DATA_LINE.findall(self._retained_events.take_bytes()))
        outputs = [_get_stream_output(self._api, item) for item in documents if type(item) is dict]
        self._estimated_output_tokens += _estimate_tokens(outputs)


def _get_event_data(event: bytes) -> bytes:
    return b"\n".join(_DATA_LINE.findall(event))


def _has_delta_content(delta: Any) -> bool:
    return type(delta) is dict and any(value for key, value in delta.items() if key != "role")


def _get_stream_output(api: Api, event: dict[str, Any]) -> Any:
    """Return the new output in `event`. Responses and Messages repeat output in events without `delta`."""
    return event.get(_ANSWER_FIELDS[api]) if api in ("chat", "gemini") else {"delta": event.get("delta")}


def _estimate_tokens(outputs: list[Any]) -> int:
    text = "".join(_iter_output_texts(outputs))
    return get_token_estimator().estimate_tokens(text.encode()) if text else 0


def _iter_output_texts(outputs: list[Any]) -> Iterator[str]:
    stack: list[tuple[str, Any]] = [("", outputs)]
    while stack:
        key, value = stack.pop()
        if key in _OUTPUT_KEYS and type(value) is str:
            yield value
        elif key in ("args", "input"):  # a tool call's arguments, as an object
            yield encode_json(value).decode()
        elif type(value) is dict:
            stack += reversed(value.items())
        elif type(value) is list:
            stack += (("", item) for item in reversed(value))
