"""The adapter for Anthropic Messages."""

from collections.abc import Mapping
from typing import Any, ClassVar

from router.apis.conversation import Conversation
from router.apis.editor import BodyEditor, Path
from router.apis.inference import CHAT_KEYS, CHAT_SAMPLING_KEYS
from router.apis.message_list import MessageListAdapter
from router.apis.output_limit import ANSWER_TOKENS, MIN_THINKING_TOKENS, limit_thinking, set_max_tokens
from router.apis.profiles import Profile
from router.apis.settings import is_tool_forced, read_service_tier
from router.apis.values import get_object, get_string, list_objects

_ADAPTIVE_THINKING_TOKENS = 8192  # replaces adaptive thinking on a model that requires a budget


class MessagesAdapter(MessageListAdapter):
    parameter_paths: ClassVar[Mapping[str, Path]] = {"effort": ("output_config", "effort")}

    def read_body(self, body: Mapping[str, Any], conversation: Conversation) -> None:
        super().read_body(body, conversation)
        if body.get("max_tokens") == 0:  # fills the prompt cache and generates nothing
            conversation.constraints.setdefault("max_tokens", 0)
        if body.get("mcp_servers") or body.get("container"):
            conversation.bind_provider("anthropic")
        if body.get("thread"):
            conversation.bind_stored_response("anthropic")
        if any(message["role"] == "system" for message in body.get("messages") or ()):
            conversation.require_parameter("system_messages")
        if body.get("inference_geo"):  # a data residency requirement, so it is never dropped
            conversation.require_parameter("inference_geo")
        read_service_tier(get_string(body, "speed"), conversation)

    def set_output_limit(self, editor: BodyEditor, profile: Profile, limit: int | None) -> None:
        body = editor.body
        if body.get("max_tokens") != 0 or body.get("max_completion_tokens"):
            set_max_tokens(editor, "max_tokens", limit)
        else:
            body.pop("max_completion_tokens", None)
        if "max_tokens" not in body and "messages" in body:  # required, unlike in Chat Completions
            thinking_tokens = get_object(body, "thinking").get("budget_tokens") or 0
            default_limit = max(profile.default_output_limit, thinking_tokens + ANSWER_TOKENS)
            editor.set_value(("max_tokens",), default_limit)

    def adapt_body(self, editor: BodyEditor, profile: Profile) -> None:
        body = editor.body
        if "thinking" in body:
            _adapt_thinking(editor, profile)
        if profile.vendor == "anthropic":
            _drop_chat_parameters(editor)


def _adapt_thinking(editor: BodyEditor, profile: Profile) -> None:
    """Replace a `thinking.type` that the model rejects with the nearest one that it accepts."""
    thinking = get_object(editor.body, "thinking")
    thinking_type = thinking.get("type")
    accepted = profile.thinking_types
    if accepted is not None and thinking_type not in accepted:
        options = {key: value for key, value in thinking.items() if key not in ("type", "budget_tokens")}
        budget = min((editor.body.get("max_tokens") or 0) // 2, _ADAPTIVE_THINKING_TOKENS)
        can_enable = (
            "enabled" in accepted and budget >= MIN_THINKING_TOKENS and not is_tool_forced(editor.body)
        )
        if thinking_type == "enabled" and "adaptive" in accepted:
            editor.set_value(("thinking",), {"type": "adaptive", **options})
        elif thinking_type == "adaptive" and can_enable:
            editor.set_value(("thinking",), {"type": "enabled", "budget_tokens": budget, **options})
        else:
            editor.drop_value(("thinking",))
    limit_thinking(editor)
    if get_object(editor.body, "thinking").get("type") in (None, "disabled") and thinking_type != "disabled":
        _drop_thinking_edits(editor)


def _drop_thinking_edits(editor: BodyEditor) -> None:
    """Remove the `clear_thinking` context edits, which Anthropic rejects without thinking."""
    path = ("context_management", "edits")
    if edits := list_objects(editor.get_value(path)):
        editor.set_value(path, [edit for edit in edits if "clear_thinking" not in get_string(edit, "type")])


def _drop_chat_parameters(editor: BodyEditor) -> None:
    """Remove what Chat Completions tolerates and Messages rejects: nulls, defaults and free-form metadata."""
    body = editor.body
    for key, value in list(body.items()):
        if value is None or key in CHAT_SAMPLING_KEYS or (key in CHAT_KEYS and value in CHAT_KEYS[key]):
            editor.drop_value((key,))
    if (metadata := body.get("metadata")) is not None:
        if user_id := get_string(metadata, "user_id"):
            editor.set_value(("metadata",), {"user_id": user_id})
        else:
            editor.drop_value(("metadata",))
