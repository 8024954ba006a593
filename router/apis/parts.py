"""Reads typed content parts: those of Chat Completions, Responses, Messages and OpenTelemetry.

Their `type` values do not conflict, and gateways mix them, so one reader serves all of them.
"""

from collections.abc import Mapping
from typing import Any

from router.apis.conversation import Conversation, Media, MediaKind, Message
from router.apis.media import build_media, find_media_kind
from router.apis.values import build_content_error, get_object, get_string
from router.errors import BadEvent

THINKING_TYPES = ("thinking", "redacted_thinking")
TEXT_TYPES = ("text", "input_text", "output_text")

_MEDIA_KIND_BY_TYPE: dict[str, MediaKind] = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("document", "file", "input_file", "blob", "uri"), "document"),
}
_URI_KEYS = ("url", "uri", "image_url", "audio_url", "video_url", "file_url", "file_data", "file_id")
_FILE_TYPE_KEYS = ("mime_type", "media_type", "mediaType", "format", "modality", "filename")
_GEMINI_FILE_PREFIXES = ("https://generativelanguage.googleapis.com/", "gs://", "files/")
_ANTHROPIC_STATE_TYPES = ("server_tool_use", "mcp_tool_use", "container_upload", "compaction")


def find_text_key(part: Mapping[str, Any]) -> str | None:
    """Return the key that holds the text of a text part; None for any other part."""
    part_type = part.get("type")
    if type(part.get("text")) is str:
        return None if part_type == "reasoning" else "text"
    return "content" if part_type == "text" and type(part.get("content")) is str else None


def is_signed_thinking(block: Mapping[str, Any]) -> bool:
    return bool(block.get("signature") or block.get("data"))


def is_gemini_file(uri: str) -> bool:
    return uri.startswith(_GEMINI_FILE_PREFIXES)


def read_content(content: Any, message: Message, conversation: Conversation, location: str) -> None:
    """Read a string or an array of parts into `message`. Raises `BadEvent` if it cannot be read.

    A part of an unknown type counts as text input, but a user message must have a known part.
    """
    if type(content) is str:
        message.texts.append(content)
        conversation.texts.append(content)
        return
    if content is None and message.role != "user":
        return
    if type(content) is not list:
        raise build_content_error(location, "a string or an array of parts", content)
    has_known_part = False
    for index, part in enumerate(content):
        if type(part) is not dict:
            raise build_content_error(f"{location}.{index}", "an object", part)
        if _read_part(part, message, conversation):
            has_known_part = True
        elif message.role == "user" and part.get("type") in (None, *TEXT_TYPES):
            raise build_content_error(f"{location}.{index}.text", "a string", part.get("text"))
    if not has_known_part and message.role == "user":
        raise BadEvent(f"{location}: expected a text, media or tool result part, got none")


def read_nested_content(content: Any, conversation: Conversation) -> list[str]:
    """Count any JSON value that is not a message's own text, such as a tool result. Return its texts."""
    if type(content) is str:
        conversation.texts.append(content)
        return [content]
    nested = Message("tool", 0, [])
    if type(content) is list and all(type(part) is dict for part in content):
        for part in content:
            _read_part(part, nested, conversation)
    elif content:
        conversation.add_json(content)
    return nested.texts


def _read_part(part: dict[str, Any], message: Message, conversation: Conversation) -> bool:
    """Read `part` into `message` and `conversation`, and return whether its type is known."""
    part_type = get_string(part, "type")
    is_known = True
    if text_key := find_text_key(part):
        message.texts.append(part[text_key])
        conversation.texts.append(part[text_key])
    elif part_type == "tool_use" or part_type == "tool_call":
        message.tool_call_count += 1
        conversation.add_json(part.get("input", part.get("arguments")))
    elif part_type == "tool_result" or part_type == "tool_call_response":
        message.has_tool_result = True
        read_nested_content(part.get("content", part.get("response", part.get("result"))), conversation)
    elif part_type in THINKING_TYPES:
        conversation.add_reasoning("anthropic", is_signed_thinking(part))
        read_nested_content(part.get("thinking"), conversation)
    elif part_type in _MEDIA_KIND_BY_TYPE:
        message.media_count += 1
        _read_media(part, part_type, conversation)
    elif part_type in _ANTHROPIC_STATE_TYPES:
        message.tool_call_count += part_type.endswith("tool_use")
        conversation.bind_provider("anthropic")
        conversation.add_json(part)
    else:
        is_known = part_type == "search_result"
        conversation.add_json(part)
    if cache_control := part.get("cache_control") or part.get("prompt_cache_breakpoint"):
        conversation.add_cache_breakpoint(cache_control)
    return is_known


def _read_media(part: dict[str, Any], part_type: str, conversation: Conversation) -> None:
    source = get_object(part, "source")
    if source.get("type") in ("text", "content"):  # a plain-text document
        read_nested_content(source.get("data") or source.get("content"), conversation)
        return
    # Messages nests the fields under `source`, Chat Completions under the part's type, and Responses not.
    fields = source or get_object(part, part_type) or part
    uri = next(filter(None, (get_string(fields, key) for key in _URI_KEYS)), "")
    if is_gemini_file(uri):
        conversation.bind_provider("gemini")
    elif uri and uri == fields.get("file_id") and "://" not in uri:
        conversation.bind_provider("anthropic" if source else "openai")
    file_types = (*(get_string(fields, key) for key in _FILE_TYPE_KEYS), uri)
    kind = _MEDIA_KIND_BY_TYPE[part_type]
    if kind == "document":
        kind = next(filter(None, map(find_media_kind, file_types)), kind)
    detail = get_string(fields, "detail") or None
    data = get_string(fields, "data") or get_string(fields, "file_data") or get_string(fields, "content")
    is_bare_base64 = data and not data.startswith("data:")
    conversation.add_media(
        Media(kind, data, detail) if is_bare_base64 else build_media(kind, data or uri, detail)
    )
