"""The adapter for OpenAI Responses."""

from collections.abc import Mapping
from typing import Any, ClassVar

from router.apis.adapter import Adapter, ReasoningFilter, is_string_map
from router.apis.conversation import Conversation, Media, Message
from router.apis.editor import BodyEditor, Path
from router.apis.parts import read_content, read_nested_content
from router.apis.profiles import Profile
from router.apis.settings import (
    is_tool_forced,
    read_logprobs,
    read_output_format,
    read_service_tier,
    read_tools,
)
from router.apis.values import build_content_error, get_object, get_string
from router.errors import BadEvent

_CLIENT_CALL_TYPES = ("function_call", "custom_tool_call")
_CLIENT_OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output")
_ENCRYPTED_REASONING = "reasoning.encrypted_content"
_OUTPUT_LOGPROBS = "message.output_text.logprobs"


class ResponsesAdapter(Adapter):
    content_key = "input"
    parameter_paths: ClassVar[Mapping[str, Path]] = {
        "output_limit": ("max_output_tokens",),
        "effort": ("reasoning", "effort"),
        "verbosity": ("text", "verbosity"),
    }

    def read_body(self, body: Mapping[str, Any], conversation: Conversation) -> None:
        if tools := body.get("tools"):
            read_tools(tools, conversation)
        read_output_format(get_object(body, "text").get("format"), conversation)
        if instructions := body.get("instructions"):
            conversation.add_system_texts(read_nested_content(instructions, conversation))
        _read_input(body, conversation)
        if body.get("previous_response_id") or body.get("conversation"):
            conversation.bind_stored_response("openai")
        if max_tokens := body.get("max_output_tokens"):
            conversation.constraints["max_tokens"] = max_tokens
        if is_tool_forced(body):
            conversation.require_parameter("forced_tool")
        include = body.get("include")
        if body.get("top_logprobs") or (type(include) is list and _OUTPUT_LOGPROBS in include):
            read_logprobs(get_object(body, "reasoning").get("effort"), conversation)
        read_service_tier(get_string(body, "service_tier"), conversation)

    def remove_reasoning(self, messages: list[Any], is_readable: ReasoningFilter) -> list[Any]:
        return [
            item
            for item in messages
            if item.get("type") != "reasoning" or is_readable("openai", _is_signed_reasoning(item))
        ]

    def adapt_body(self, editor: BodyEditor, profile: Profile) -> None:
        if profile.vendor != "openai":
            return
        if not is_string_map(editor.body.get("metadata") or {}):
            editor.drop_value(("metadata",))
        if profile.efforts == ():  # not a reasoning model
            editor.drop_value(("reasoning",))
            if type(include := editor.body.get("include")) is list:
                editor.set_value(("include",), [name for name in include if name != _ENCRYPTED_REASONING])


def _read_input(body: Mapping[str, Any], conversation: Conversation) -> None:
    items = body.get("input")
    prompt = body.get("prompt")
    if type(prompt) is dict:  # a template that OpenAI stores
        if type(prompt.get("id")) is not str:
            raise BadEvent("prompt: expected a string, or a stored prompt with an `id`")
        conversation.bind_provider("openai")
        read_nested_content(prompt.get("variables"), conversation)
    elif items is None:
        items = prompt
    if type(items) is str:
        conversation.add_prompt(items)
    elif type(items) is list:
        for index, item in enumerate(items):
            if type(item) is not dict:
                raise build_content_error(f"input.{index}", "an object", item)
            _read_item(item, index, conversation)
    elif items is not None:
        raise build_content_error("input", "a string or an array of items", items)


def _read_item(item: dict[str, Any], index: int, conversation: Conversation) -> None:
    item_type = get_string(item, "type")
    if item_type == "message" or (not item_type and "role" in item):
        _read_message(item, index, conversation)
    elif item_type.endswith("_output") or item_type == "mcp_approval_response":
        if item_type not in _CLIENT_OUTPUT_TYPES:
            conversation.bind_provider("openai")
        output = item.get("output", item.get("result"))
        read_nested_content([output] if type(output) is dict else output, conversation)
        conversation.add_message(Message("tool", index, [], has_tool_result=True))
    elif item_type == "reasoning":
        conversation.add_reasoning("openai", _is_signed_reasoning(item))
        read_nested_content(item.get("content") or item.get("summary"), conversation)
    elif item_type.endswith("_call"):
        _read_tool_call(item, item_type, index, conversation)
    elif item_type == "additional_tools":
        read_tools(item.get("tools"), conversation)
    elif item_type == "item_reference" or (not item_type and item.keys() <= {"id", "type"} and "id" in item):
        conversation.bind_stored_response("openai")
    elif item_type.startswith(("compaction", "mcp_", "program")) or (item_type and conversation.messages):
        conversation.bind_provider("openai")
        conversation.add_json(item)
    else:
        raise BadEvent(f"input.{index}: expected a message with `role`, or an item of a known `type`")


def _read_message(item: dict[str, Any], index: int, conversation: Conversation) -> None:
    role = item.get("role")
    if role not in ("user", "assistant", "system", "developer"):
        raise BadEvent(f"input.{index}.role: expected user, assistant, system or developer")
    if role == "assistant":
        message = _pop_assistant_message(index, conversation)
    else:
        message = Message("user" if role == "user" else "tool", index, [])
    read_content(item.get("content"), message, conversation, f"input.{index}.content")
    if message.role == "tool":
        conversation.add_system_texts(message.texts)
    else:
        conversation.add_message(message)


def _read_tool_call(item: dict[str, Any], item_type: str, index: int, conversation: Conversation) -> None:
    if item_type in _CLIENT_CALL_TYPES:
        conversation.add_json(item.get("arguments", item.get("input")))
    else:
        conversation.bind_provider("openai")
        if item_type == "image_generation_call":
            conversation.add_media(Media("image", get_string(item, "result")))
        else:
            conversation.add_json(item)
    message = _pop_assistant_message(index, conversation)
    message.tool_call_count += 1
    conversation.add_message(message)


def _pop_assistant_message(index: int, conversation: Conversation) -> Message:
    """Return the assistant message that the item at `index` extends: consecutive items are one message."""
    if conversation.messages and conversation.messages[-1].role == "assistant":
        return conversation.messages.pop()
    return Message("assistant", index, [])


def _is_signed_reasoning(item: Mapping[str, Any]) -> bool:
    # An item with only an id refers to reasoning that the provider stores.
    return bool(item.get("encrypted_content") or (item.get("id") and not item.get("content")))
