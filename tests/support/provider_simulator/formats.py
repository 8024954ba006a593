"""The wire format of each API: a response, the events of a stream, and an error."""

import json
import uuid
from collections import Counter
from http import HTTPStatus
from typing import NamedTuple

import msgspec

_CREATED_AT = 1_800_000_000


class Stream(NamedTuple):
    preamble: list[bytes]
    deltas: list[bytes]  # one for each output token of the text
    ending: list[bytes]


def encode_event(data, name=None, separator=b"\n\n"):
    prefix = f"event: {name}\n".encode() if name else b""
    return prefix + b"data: " + msgspec.json.encode(data) + separator


class _Format:
    def __init__(self, call, reply, usage):
        self.call = call
        self.reply = reply
        self.counts = Counter({name: count for name, count in usage.items() if name != "service_tier"})
        self.service_tier = usage.get("service_tier")
        self.id = uuid.uuid4().hex

    def select_stop_reason(self, normal, tool_call, truncated, refusal):
        if self.reply.is_truncated:
            return truncated
        if self.reply.refusal:
            return refusal
        return tool_call if self.reply.tool_calls else normal

    def build_usage_field(self, key="usage"):
        return {} if self.reply.omit_usage else {key: self.build_usage()}

    def build_error(self, status):
        error_type = "server_error" if status >= 500 else "invalid_request_error"
        code = self.reply.error_code or {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
        error = {"message": self.reply.error_message, "type": error_type, "param": None, "code": code}
        return {"error": error}

    def build_error_event(self):
        return encode_event(self.build_error(500))


class ChatFormat(_Format):
    def build_usage(self):
        counts = self.counts
        return {
            "prompt_tokens": counts["input_tokens"],
            "completion_tokens": counts["output_tokens"],
            "total_tokens": counts["input_tokens"] + counts["output_tokens"],
            "prompt_tokens_details": {
                "cached_tokens": counts["cache_read_tokens"],
                "cache_write_tokens": counts["cache_write_tokens"],
            },
            "completion_tokens_details": {"reasoning_tokens": counts["reasoning_tokens"]},
        }

    def build_response(self):
        message = {"role": "assistant", "content": None, "refusal": None}
        if tool_calls := self._build_tool_calls():
            message["tool_calls"] = tool_calls
        else:
            message[self._text_key] = self.reply.text
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._finish_reason}
        return self._build_envelope("chat.completion", [choice]) | self.build_usage_field()

    def build_stream(self):
        has_usage = (self.call.body.get("stream_options") or {}).get("include_usage")
        envelope = self._build_envelope("chat.completion.chunk", []) | ({"usage": None} if has_usage else {})

        def encode_delta(delta, finish_reason=None):
            choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
            return encode_event(envelope | {"choices": [choice]})

        ending = [
            encode_delta({"tool_calls": [tool_call | {"index": index}]})
            for index, tool_call in enumerate(self._build_tool_calls())
        ]
        ending.append(encode_delta({}, self._finish_reason))
        if has_usage and not self.reply.omit_usage:
            ending.append(encode_event(envelope | self.build_usage_field()))
        return Stream(
            [encode_delta({"role": "assistant", "content": ""})],
            [encode_delta({self._text_key: text}) for text in self.reply.list_deltas()],
            [*ending, b"data: [DONE]\n\n"],
        )

    @property
    def _text_key(self):
        return "refusal" if self.reply.refusal else "content"

    @property
    def _finish_reason(self):
        return self.select_stop_reason("stop", "tool_calls", "length", "stop")

    def _build_envelope(self, object_name, choices):
        return {
            "id": f"chatcmpl-{self.id}",
            "object": object_name,
            "created": _CREATED_AT,
            "model": self.call.model,
            "service_tier": self.service_tier or "default",
            "choices": choices,
        }

    def _build_tool_calls(self):
        return [
            {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, name, arguments in self.reply.list_tool_calls()
        ]


class ResponsesFormat(_Format):
    _sequence_number = -1

    def build_usage(self):
        counts = self.counts
        return {
            "input_tokens": counts["input_tokens"],
            "input_tokens_details": {
                "cached_tokens": counts["cache_read_tokens"],
                "cache_write_tokens": counts["cache_write_tokens"],
            },
            "output_tokens": counts["output_tokens"],
            "output_tokens_details": {"reasoning_tokens": counts["reasoning_tokens"]},
            "total_tokens": counts["input_tokens"] + counts["output_tokens"],
        }

    def build_response(self):
        is_truncated = self.reply.is_truncated
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": _CREATED_AT,
            "model": self.call.model,
            "status": "incomplete" if is_truncated else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "output": self._build_output(),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "service_tier": self.service_tier or "default",
            **self.build_usage_field(),
        }

    def build_stream(self):
        response = self.build_response()
        initial = response | {"status": "in_progress", "output": [], "usage": None}
        preamble = [self._encode(name, response=initial) for name in ("created", "in_progress")]
        deltas = []
        ending = []
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                deltas, ending = self._build_message_events(item)
            else:
                ending += self._build_function_events(index, item)
            ending.append(self._encode("output_item.done", output_index=index, item=item))
        return Stream(preamble, deltas, [*ending, self._encode(response["status"], response=response)])

    def build_error_event(self):
        error = {"type": "error", "code": "server_error", "message": self.reply.error_message, "param": None}
        return encode_event(error | {"sequence_number": self._sequence_number + 1}, "error")

    def _encode(self, name, **fields):
        self._sequence_number += 1
        event = {"type": f"response.{name}", "sequence_number": self._sequence_number, **fields}
        return encode_event(event, event["type"])

    def _build_message_events(self, item):
        part = item["content"][0]
        text_key = "refusal" if self.reply.refusal else "text"
        position = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        fields = position if self.reply.refusal else position | {"logprobs": []}
        start = self._encode("output_item.added", output_index=0, item=item | {"content": []})
        start += self._encode("content_part.added", part=part | {text_key: ""}, **position)
        texts = self.reply.list_deltas() or [""]
        deltas = [self._encode(f"{part['type']}.delta", delta=text, **fields) for text in texts]
        return [start + deltas[0], *deltas[1:]], [
            self._encode(f"{part['type']}.done", **{text_key: self.reply.text}, **fields),
            self._encode("content_part.done", part=part, **position),
        ]

    def _build_function_events(self, index, item):
        position = {"item_id": item["id"], "output_index": index}
        return [
            self._encode("output_item.added", output_index=index, item=item | {"arguments": ""}),
            self._encode("function_call_arguments.delta", delta=item["arguments"], **position),
            self._encode("function_call_arguments.done", arguments=item["arguments"], **position),
        ]

    def _build_output(self):
        if self.reply.tool_calls:
            return [
                {"type": "function_call", "id": f"fc_{index}", "call_id": f"call_{index}", "name": name}
                | {"arguments": arguments, "status": "completed"}
                for index, name, arguments in self.reply.list_tool_calls()
            ]
        part = {"type": "output_text", "text": self.reply.text, "annotations": []}
        if self.reply.refusal:
            part = {"type": "refusal", "refusal": self.reply.text}
        message = {"type": "message", "id": f"msg_{self.id}", "role": "assistant", "status": "completed"}
        return [message | {"content": [part]}]


_ANTHROPIC_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class MessagesFormat(_Format):
    def build_usage(self):
        counts = self.counts
        write_count = counts["cache_write_tokens"]
        is_fast = self.service_tier == "fast"
        return {
            "input_tokens": counts["input_tokens"] - counts["cache_read_tokens"] - write_count,
            "cache_read_input_tokens": counts["cache_read_tokens"],
            "cache_creation_input_tokens": write_count,
            "cache_creation": {
                "ephemeral_5m_input_tokens": write_count - counts["cache_write_1h_tokens"],
                "ephemeral_1h_input_tokens": counts["cache_write_1h_tokens"],
            },
            "output_tokens": counts["output_tokens"],
            "output_tokens_details": {"thinking_tokens": counts["reasoning_tokens"]},
            "service_tier": "standard" if is_fast else self.service_tier or "standard",
            "speed": "fast" if is_fast else "standard",
        }

    def build_response(self):
        blocks = [
            {"type": "tool_use", "id": f"toolu_{index}", "name": name, "input": _parse_arguments(arguments)}
            for index, name, arguments in self.reply.list_tool_calls()
        ]
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.call.model,
            "content": blocks or [{"type": "text", "text": self.reply.text}],
            "stop_reason": self.select_stop_reason("end_turn", "tool_use", "max_tokens", "refusal"),
            "stop_sequence": None,
            **self.build_usage_field(),
        }

    def build_stream(self):
        message = self.build_response()
        initial = message | {"content": [], "stop_reason": None}
        final = {"delta": {"stop_reason": message["stop_reason"], "stop_sequence": None}}
        if usage := message.get("usage"):
            initial["usage"] = usage | {"output_tokens": 1, "output_tokens_details": None}
            final["usage"] = {key: usage[key] for key in ("output_tokens", "output_tokens_details")}
        deltas = []
        ending = []
        for index, block in enumerate(message["content"]):
            if block["type"] == "text":
                texts = self.reply.list_deltas() or [""]
                deltas = [self._encode_delta(index, type="text_delta", text=text) for text in texts]
                deltas[0] = self._encode_start(index, block | {"text": ""}) + deltas[0]
            else:
                arguments = self.reply.list_tool_calls()[index][2]
                ending.append(self._encode_start(index, block | {"input": {}}))
                ending.append(self._encode_delta(index, type="input_json_delta", partial_json=arguments))
            ending.append(self._encode("content_block_stop", index=index))
        ending += [self._encode("message_delta", **final), self._encode("message_stop")]
        return Stream([self._encode("message_start", message=initial), self._encode("ping")], deltas, ending)

    def build_error(self, status):
        error_type = self.reply.error_code or _ANTHROPIC_ERROR_TYPES.get(status, "api_error")
        return {"type": "error", "error": {"type": error_type, "message": self.reply.error_message}}

    def build_error_event(self):
        return encode_event(self.build_error(529), "error")

    def _encode(self, name, **fields):
        return encode_event({"type": name, **fields}, name)

    def _encode_start(self, index, block):
        return self._encode("content_block_start", index=index, content_block=block)

    def _encode_delta(self, index, **delta):
        return self._encode("content_block_delta", index=index, delta=delta)


_GEMINI_STATUSES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 429: "RESOURCE_EXHAUSTED"}


class GeminiFormat(_Format):
    def build_usage(self):
        counts = self.counts
        usage = {
            "promptTokenCount": counts["input_tokens"],
            "cachedContentTokenCount": counts["cache_read_tokens"],
            "candidatesTokenCount": counts["output_tokens"] - counts["reasoning_tokens"],
            "thoughtsTokenCount": counts["reasoning_tokens"],
            "totalTokenCount": counts["input_tokens"] + counts["output_tokens"],
            "serviceTier": self.service_tier,
        }
        return {key: value for key, value in usage.items() if value}

    def build_response(self, text=None):
        parts = [
            {"functionCall": {"name": name, "args": _parse_arguments(arguments)}}
            for _, name, arguments in self.reply.list_tool_calls()
        ]
        response = self._build_envelope(parts or [{"text": self.reply.text if text is None else text}])
        finish_reason = self.select_stop_reason("STOP", "STOP", "MAX_TOKENS", "SAFETY")
        response["candidates"][0]["finishReason"] = finish_reason
        return response | self.build_usage_field("usageMetadata")

    def build_stream(self):
        usage = {"usageMetadata": {"promptTokenCount": self.counts["input_tokens"]}}
        deltas = [
            self._encode(self._build_envelope([{"text": text}]) | ({} if self.reply.omit_usage else usage))
            for text in self.reply.list_deltas()
        ]
        return Stream([], deltas, [self._encode(self.build_response(text=""))])

    def build_error(self, status):
        name = _GEMINI_STATUSES.get(status) or (HTTPStatus(status).name if status < 500 else "UNAVAILABLE")
        return {"error": {"code": status, "message": self.reply.error_message, "status": name}}

    def build_error_event(self):
        return self._encode(self.build_error(503))

    def _encode(self, data):
        return encode_event(data, separator=b"\r\n\r\n")

    def _build_envelope(self, parts):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
        return {"candidates": [candidate], "modelVersion": self.call.model, "responseId": self.id}


def _parse_arguments(arguments):
    """Messages and Gemini have arguments as an object, so invalid JSON becomes an empty one."""
    try:
        return json.loads(arguments)
    except ValueError:
        return {}


FORMATS = {
    "chat": ChatFormat,
    "responses": ResponsesFormat,
    "messages": MessagesFormat,
    "gemini": GeminiFormat,
}
