"""The vendor-neutral form of a request. Adapters write it, and feature extraction reads it."""

from bisect import insort
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

from msgspec import Struct

from router.errors import BadEvent
from router.events.codec import encode_json
from router.events.decision import Constraints
from router.events.types import Capability

type MediaKind = Literal["image", "audio", "video", "document"]
type CacheTtl = Literal["5m", "1h"]

_CAPABILITY_BY_MEDIA_KIND: dict[MediaKind, Capability] = {
    "image": "vision",
    "document": "vision",  # models read PDFs as page images
    "audio": "audio",
    "video": "video",
}


class Media(Struct):
    kind: MediaKind
    data: str = ""  # inline base64; empty for a URL or a file id
    detail: str | None = None


class Message(Struct):
    """A message other than a system message. The role `tool` means tool results and nothing else."""

    role: Literal["user", "assistant", "tool"]
    index: int  # in the body's list of messages
    texts: list[str]  # excludes reasoning and tool results
    text_end: int = 0  # the length of `Conversation.texts` after this message
    media_end: int = 0  # the length of `Conversation.media` after this message
    media_count: int = 0  # excludes media in tool results
    tool_call_count: int = 0
    has_tool_result: bool = False

    @property
    def text(self) -> str:
        """The text parts, joined by newlines. The offsets of a mode prefix refer to this string."""
        return "\n".join(self.texts)


class Conversation:
    """The messages of a request, all of its model input, and what it requires of a model."""

    # Class-level defaults, so that a plain request does not pay for them.
    media: Sequence[Media] = ()
    system_texts: Sequence[str] = ()
    tool_names: Sequence[str] = ()
    attachment_count = 0
    # For each TTL, the lengths of `texts` and `media` at its last cache breakpoint.
    cache_spans: Mapping[CacheTtl, tuple[int, int]] = MappingProxyType({})
    has_stored_response = False

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.texts: list[str] = []  # all text input, in prompt order: tools, system, messages
        self.constraints: Constraints = {}

    def find_latest_turn(self) -> Message | None:
        """Return the last user message that has text or media."""
        return next(
            (
                message
                for message in reversed(self.messages)
                if message.role == "user" and (message.texts or message.media_count)
            ),
            None,
        )

    def add_message(self, message: Message) -> None:
        """Append `message`, whose content is already in `texts` and `media`."""
        if message.has_tool_result or message.tool_call_count:
            self.require_capability("tools")
            if message.role == "user" and not message.media_count and not any(message.texts):
                message.role = "tool"
            if message.role == "tool":
                message.texts = []
                message.media_count = 0
        message.text_end = len(self.texts)
        message.media_end = len(self.media)
        self.messages.append(message)

    def add_prompt(self, prompt: str) -> None:
        """Append a user message that consists of `prompt`."""
        self.texts.append(prompt)
        self.messages.append(Message("user", 0, [prompt], len(self.texts)))

    def add_json(self, value: Any) -> None:
        """Count `value` as text input."""
        self.texts.append(value if type(value) is str else encode_json(value).decode())

    def add_system_texts(self, texts: list[str]) -> None:
        """Record `texts`, which are already in `self.texts`, as part of the system prompt."""
        self.system_texts = _extend_list(self.system_texts, texts)

    def add_media(self, media: Media) -> None:
        self.media = _extend_list(self.media, [media])
        self.require_capability(_CAPABILITY_BY_MEDIA_KIND[media.kind])

    def add_tools(self, tools: Any, names: list[Any]) -> None:
        self.require_capability("tools")
        self.add_json(tools)
        self.tool_names = _extend_list(self.tool_names, [name for name in names if type(name) is str])

    def add_cache_breakpoint(self, cache_control: Any) -> None:
        is_long = type(cache_control) is dict and cache_control.get("ttl") == "1h"
        ttl: CacheTtl = "1h" if is_long else "5m"
        self.cache_spans = {**self.cache_spans, ttl: (len(self.texts), len(self.media))}

    def add_reasoning(self, vendor: str, is_signed: bool) -> None:
        """Record a reasoning block in the format of `vendor`. The last signed block names the provider."""
        if is_signed:
            self.constraints["signed_thinking"] = True
            self.constraints["reasoning_provider"] = vendor
        else:
            self.constraints.setdefault("reasoning_provider", vendor)

    def require_capability(self, capability: Capability) -> None:
        needs = self.constraints.setdefault("needs", [])
        if capability not in needs:
            insort(needs, capability)

    def require_parameter(self, name: str) -> None:
        """Record a parameter that changes the meaning of the request. profiles.toml lists the names."""
        parameters = self.constraints.setdefault("parameters", [])
        if name not in parameters:
            insort(parameters, name)

    def bind_provider(self, provider: str) -> None:
        """Record that only `provider` can serve the request. Raises `BadEvent` if another one is bound."""
        bound = self.constraints.setdefault("provider", provider)
        if bound != provider:
            raise BadEvent(f"expected the tools and files of one provider, got {bound} and {provider}")

    def bind_stored_response(self, provider: str) -> None:
        """Record that the request continues a response stored in the format of `provider`."""
        self.has_stored_response = True
        self.bind_provider(provider)


def _extend_list[T](items: Sequence[T], additions: list[T]) -> list[T]:
    extended = items if type(items) is list else []
    extended += additions
    return extended
