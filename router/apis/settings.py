"""Reads the top-level settings that Chat Completions, Responses and Messages have in common."""

import re
from collections.abc import Mapping
from typing import Any

from router.apis.conversation import Conversation
from router.apis.values import get_object, get_string, list_objects

_CLIENT_TOOL_TYPES = ("", "function", "custom", "namespace")
_ANTHROPIC_TOOL_TYPE = re.compile(r"\w+_20\d{6}|mcp_toolset|tool_search_tool_\w+")
_GEMINI_TOOL_KEY = re.compile(r"google_?[a-z_]+|url_?context|code_?execution|file_?search", re.IGNORECASE)
_STANDARD_SERVICE_TIERS = ("", "auto", "default", "standard", "standard_only", "unspecified")
_MAX_SERVICE_TIER_CHARS = 32


def find_tool_provider(tool: Mapping[str, Any]) -> str | None:
    """Return the provider that defines `tool`, or None if the client defines it."""
    tool_type = get_string(tool, "type")
    if tool_type in _CLIENT_TOOL_TYPES:
        # Gateways accept Gemini's tools, such as `{"googleSearch": {}}`, in a Chat Completions body.
        return "gemini" if not tool_type and any(map(_GEMINI_TOOL_KEY.fullmatch, tool)) else None
    if tool_type == "builtin_function":
        return "moonshot"
    return "anthropic" if _ANTHROPIC_TOOL_TYPE.fullmatch(tool_type) else "openai"


def read_tools(tools: Any, conversation: Conversation) -> None:
    definitions = list_objects(tools)
    conversation.add_tools(tools, [_get_tool_name(tool) for tool in definitions])
    for tool in definitions:
        if provider := find_tool_provider(tool):
            conversation.bind_provider(provider)
        if cache_control := tool.get("cache_control"):
            conversation.add_cache_breakpoint(cache_control)


def _get_tool_name(tool: dict[str, Any]) -> Any:
    tool_type = get_string(tool, "type")
    return tool.get("name") or get_object(tool, tool_type).get("name") or tool_type or None


def is_tool_forced(body: Mapping[str, Any]) -> bool:
    """Return whether `tool_choice` or `function_call` requires a tool call."""
    choice = body.get("tool_choice") or body.get("function_call")
    if type(choice) is dict:
        if choice.get("type") == "allowed_tools":
            return (get_object(choice, "allowed_tools") or choice).get("mode") == "required"
        choice = choice.get("type", "function")
    return choice not in (None, "auto", "none")


def read_output_format(output_format: Any, conversation: Conversation) -> None:
    if type(output_format) is dict and output_format.get("type") not in (None, "text"):
        conversation.require_capability("json")
        conversation.add_json(output_format)


def read_logprobs(effort: Any, conversation: Conversation) -> None:
    """Record a request for log probabilities at the reasoning effort `effort`."""
    conversation.require_parameter("logprobs")
    if effort != "none":
        conversation.require_parameter("logprobs_with_reasoning")


def read_modalities(modalities: Any, conversation: Conversation) -> None:
    names = {str(name).lower() for name in modalities} if type(modalities) is list else set()
    if "audio" in names:
        conversation.require_capability("audio_output")
    if "image" in names:
        conversation.require_capability("image_output")


def read_service_tier(service_tier: str, conversation: Conversation) -> None:
    name = service_tier[:_MAX_SERVICE_TIER_CHARS].lower().removeprefix("service_tier_")
    if name not in _STANDARD_SERVICE_TIERS:
        conversation.constraints["service_tier"] = name
