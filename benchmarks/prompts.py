"""Builds prompts and conversations of a given size from the requests in `--prompts`."""

import random
from itertools import cycle
from typing import Any

from benchmarks.harness import BenchmarkContext

type Message = dict[str, Any]


def list_user_texts(context: BenchmarkContext) -> list[str]:
    """Return the distinct, non-empty texts of user messages, shuffled with a fixed seed."""
    messages = (
        message
        for request in context.requests
        for message in request.get("messages") or [{"role": "user", "content": request["prompt"]}]
    )
    contents = (message.get("content") for message in messages if message["role"] == "user")
    texts = list(dict.fromkeys(content for content in contents if isinstance(content, str)))
    random.Random(0).shuffle(texts)
    return [text for text in texts if text]


def build_prompts(context: BenchmarkContext, size_bytes: int, count: int) -> list[str]:
    """Return `count` prompts truncated to `size_bytes`. Texts are concatenated if too few are as long."""
    texts = [text.encode() for text in list_user_texts(context)]
    prompts = [text for text in texts if len(text) >= size_bytes][:count]
    text_cycle = cycle(texts)
    while len(prompts) < count:
        concatenated = bytearray()
        while len(concatenated) < size_bytes:
            concatenated += next(text_cycle) + b"\n\n"
        prompts.append(bytes(concatenated))
    return [prompt[:size_bytes].decode(errors="ignore") for prompt in prompts]


def build_agent_conversations(
    context: BenchmarkContext, count: int, message_count: int = 50
) -> list[list[Message]]:
    """Return `count` conversations of real texts: a system prompt, then repeated tool-call exchanges."""
    text_cycle = cycle(list_user_texts(context))

    def build_exchange() -> list[Message]:
        call = {"id": "c1", "type": "function", "function": {"name": "search", "arguments": '{"q": "x"}'}}
        return [
            {"role": "user", "content": next(text_cycle)},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": next(text_cycle)},
            {"role": "assistant", "content": next(text_cycle)},
        ]

    def build_history() -> list[Message]:
        messages = [message for _ in range(message_count // 4 + 1) for message in build_exchange()]
        return messages[: message_count - 1]

    histories = [build_history() for _ in range(count)]
    return [[{"role": "system", "content": next(text_cycle)}, *history] for history in histories]
