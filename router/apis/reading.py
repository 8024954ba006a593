"""Reads a request of any API into a `Conversation`."""

from collections.abc import Mapping
from typing import Any

from router.apis.adapter import Adapter
from router.apis.chat import ChatAdapter
from router.apis.conversation import Conversation, Message
from router.apis.gemini import GeminiAdapter
from router.apis.inference import infer_api
from router.apis.media import build_media, find_media_kind
from router.apis.messages import MessagesAdapter
from router.apis.profiles import get_profile
from router.apis.responses import ResponsesAdapter
from router.events.request import ROUTING_FIELDS
from router.events.types import Api

ADAPTERS: dict[Api, Adapter] = {
    "chat": ChatAdapter(),
    "responses": ResponsesAdapter(),
    "messages": MessagesAdapter(),
    "gemini": GeminiAdapter(),
}

# A request with no other keys has no settings to read, apart from `max_tokens`.
_PLAIN_KEYS = ROUTING_FIELDS - {"api", "attachments"} | {
    *("prompt", "messages", "model", "metadata", "stream", "temperature", "top_p", "max_tokens")
}


def read_conversation(request: Mapping[str, Any]) -> Conversation:
    """Read a request returned by `parse_request`. Raises `BadEvent` if its content cannot be read."""
    if _PLAIN_KEYS.issuperset(request) and (conversation := _read_plain_request(request)):
        return conversation
    conversation = Conversation()
    api = infer_api(request)
    if api:
        conversation.constraints["api"] = api
    ADAPTERS[api or "chat"].read_body(request, conversation)
    if attachments := request.get("attachments"):
        _read_attachments(attachments, conversation)
    if current_model := request.get("current_model"):
        _read_current_model(current_model, conversation)
    return conversation


def _read_plain_request(request: Mapping[str, Any]) -> Conversation | None:
    """Read a bare prompt, or string messages that end with the user's, in one pass. Else return None.

    This is a fast path: the adapters give the same result.
    """
    items = request.get("messages") or ({"role": "user", "content": request["prompt"]},)
    max_tokens = request.get("max_tokens")
    if items[-1]["role"] != "user" or max_tokens == 0:
        return None
    conversation = Conversation()
    texts = conversation.texts
    for item in items:
        role = item["role"]
        text = item.get("content")
        if type(text) is not str or len(item) != 2 or not text or text.isspace():
            return None
        index = len(texts)
        texts.append(text)
        if role == "user" or role == "assistant":
            conversation.messages.append(Message(role, index, [text], index + 1))
        elif role == "system" or role == "developer":
            conversation.add_system_texts([text])
            conversation.constraints["api"] = "chat"
        else:
            return None
    if max_tokens:
        conversation.constraints["max_tokens"] = max_tokens
    return conversation


def _read_attachments(attachments: list[str], conversation: Conversation) -> None:
    conversation.attachment_count = len(attachments)
    for attachment in attachments:
        if kind := find_media_kind(attachment):
            conversation.add_media(build_media(kind, attachment))


def _read_current_model(current_model: str, conversation: Conversation) -> None:
    """Attribute reasoning and stored state to `current_model`: other providers use a vendor's formats too."""
    constraints = conversation.constraints
    profile = get_profile(current_model)
    if profile.provider is None:
        return
    if "reasoning_provider" in constraints:
        constraints["reasoning_provider"] = profile.provider
    if "provider" in constraints and (
        conversation.has_stored_response or constraints["provider"] == profile.vendor
    ):
        constraints["provider"] = profile.provider
