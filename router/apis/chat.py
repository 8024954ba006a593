"""The adapter for OpenAI Chat Completions."""

from collections.abc import Mapping
from typing import Any, ClassVar

from router.apis.adapter import PLACEHOLDER_SIGNATURE, is_string_map
from router.apis.conversation import Conversation
from router.apis.editor import BodyEditor, Path
from router.apis.message_list import MessageListAdapter, has_gemini_signature
from router.apis.output_limit import limit_thinking, set_max_tokens
from router.apis.profiles import Profile
from router.apis.settings import read_logprobs, read_modalities
from router.apis.values import get_object, list_objects


class ChatAdapter(MessageListAdapter):
    parameter_paths: ClassVar[Mapping[str, Path]] = {"effort": ("reasoning_effort",)}

    def read_body(self, body: Mapping[str, Any], conversation: Conversation) -> None:
        super().read_body(body, conversation)
        effort = body.get("reasoning_effort")
        if has_function_tools(body):
            conversation.require_parameter("chat_tools")
            if effort not in (None, "none"):
                conversation.require_parameter("chat_tools_with_reasoning")
        if body.get("logprobs"):
            read_logprobs(effort, conversation)
        if body.get("web_search_options") is not None:
            conversation.bind_provider("openai")
            conversation.require_parameter("web_search_options")
        read_modalities(body.get("modalities"), conversation)

    def add_placeholder_signatures(self, messages: list[Any]) -> list[Any]:
        return [_add_placeholder_signature(message) for message in messages]

    def set_output_limit(self, editor: BodyEditor, profile: Profile, limit: int | None) -> None:
        key = profile.output_limit_key
        # Vendors reject a body with both names. An unknown model keeps both, as it may read only one.
        if key is None and profile.vendor and editor.body.get("max_completion_tokens"):
            key = "max_completion_tokens"
        set_max_tokens(editor, key, limit)

    def adapt_body(self, editor: BodyEditor, profile: Profile) -> None:
        body = editor.body
        limit_thinking(editor)  # gateways accept Anthropic's `thinking` here
        for key in profile.dropped_in_chat:
            if key in body:
                editor.drop_value((key,))
        if profile.vendor == "gemini":
            _drop_unset_parameters(editor)
        metadata = body.get("metadata")
        if (
            metadata is not None
            and profile.vendor == "openai"
            and not (body.get("store") and is_string_map(metadata))
        ):
            editor.drop_value(("metadata",))


def _drop_unset_parameters(editor: BodyEditor) -> None:
    """Remove nulls and disabled log probabilities, which OpenAI ignores and Gemini's endpoint rejects."""
    for key, value in list(editor.body.items()):
        if value is None or (key in ("logprobs", "top_logprobs") and not value):
            editor.drop_value((key,))


def has_function_tools(body: Mapping[str, Any]) -> bool:
    return bool(body.get("functions")) or any("function" in tool for tool in list_objects(body.get("tools")))


def disable_tool_reasoning(editor: BodyEditor, profile: Profile) -> None:
    """Set `reasoning_effort` to `none` for a model that rejects function tools at its default effort."""
    is_rejected = "chat_tools_with_reasoning" in profile.unsupported and profile.default_effort != "none"
    if is_rejected and editor.body.get("reasoning_effort") is None and has_function_tools(editor.body):
        editor.set_value(("reasoning_effort",), "none")


def _add_placeholder_signature(message: dict[str, Any]) -> dict[str, Any]:
    calls = list_objects(message.get("tool_calls"))
    if not calls or has_gemini_signature(calls[0]):
        return message
    signature = {"google": {"thought_signature": PLACEHOLDER_SIGNATURE}}
    signed_call = calls[0] | {"extra_content": get_object(calls[0], "extra_content") | signature}
    return message | {"tool_calls": [signed_call, *calls[1:]]}
