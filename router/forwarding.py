"""Builds the request body that the executor sends to the model and to each fallback."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from router.apis.adapter import Adapter
from router.apis.chat import disable_tool_reasoning
from router.apis.editor import BodyEditor
from router.apis.inference import infer_api
from router.apis.message_list import rename_text_parts
from router.apis.output_limit import limit_thinking
from router.apis.parameters import adapt_parameters
from router.apis.profiles import get_profile
from router.apis.reading import ADAPTERS, read_conversation
from router.apis.reasoning import can_read_reasoning, is_provider_change
from router.events.decision import Decision
from router.events.request import ROUTING_FIELDS
from router.events.types import Api

# A body with only these keys and none of these constraints needs no edit, except to its output limit.
_NEUTRAL_KEYS = frozenset({"prompt", "messages", "model", "stream"})
_PLAIN_KEYS = _NEUTRAL_KEYS | {"max_tokens", "max_completion_tokens"}
_CONTENT_CONSTRAINTS = frozenset({"prefix_chars", "reasoning_provider", "parameters", "tool_loop"})
_SIGNATURE_CHANGE = "set thought_signature"


def forwarded(request: Mapping[str, Any], decision: Decision) -> dict[str, Any]:
    """Return a copy of `request` that the decision's model accepts, as in the decision's `request`.

    Executors call this to rebuild a body that was too large to include in the decision.
    """
    return attach_request(request, decision.copy(), forward=True)


def attach_request(request: Mapping[str, Any], decision: Decision, forward: bool) -> dict[str, Any]:
    """Set `request` (None unless `forward`), `request_changes` and `original_parameters` in `decision`.

    Return the forwarded body.
    """
    body = {key: value for key, value in request.items() if key not in ROUTING_FIELDS}
    model = decision["model"]
    body["model"] = model
    decision["request"] = body if forward else None
    if not model:
        return body
    if (  # fast path
        _NEUTRAL_KEYS.issuperset(body)
        and _CONTENT_CONSTRAINTS.isdisjoint(decision["constraints"])
        and "output_limits" not in decision
    ):
        if "messages" in body and decision.get("api") == "messages":
            body["max_tokens"] = get_profile(model).default_output_limit
            decision["request_changes"] = ["set max_tokens"]
            decision["original_parameters"] = {"max_tokens": None}
        return body
    editor = BodyEditor(body)
    _edit_content(editor, decision)
    _adapt_to_model(editor, decision, model)
    if editor.changes:
        decision["request_changes"] = editor.changes
    if editor.originals:
        decision["original_parameters"] = editor.originals
    return body


def get_api(decision: Decision, model: str) -> Api:
    """Return the API in which to call `model`, which is the decision's model or one of its fallbacks."""
    return (decision.get("fallback_apis") or {}).get(model) or decision.get("api") or "chat"


def build_body(body: Mapping[str, Any], decision: Decision, model: str) -> dict[str, Any]:
    """Return the body for `model`, which is the decision's model or one of its fallbacks.

    `body` is the decision's `request`, or the result of `forwarded`. A bare `prompt` becomes a message.
    """
    editor = BodyEditor({**body, "model": model})
    for path, value in (decision.get("original_parameters") or {}).items():
        editor.write_value(tuple(path.split(".")), value)
    adapter = ADAPTERS[get_api(decision, model)]
    if type(prompt := body.get("prompt")) is str:
        del editor.body["prompt"]
        if not body.get(adapter.content_key):
            editor.body[adapter.content_key] = [adapter.build_user_message(prompt)]
    if _SIGNATURE_CHANGE in (decision.get("request_changes") or ()):  # added for the decision's model only
        messages = adapter.list_messages(body)
        editor.body[adapter.content_key] = adapter.remove_reasoning(
            messages, lambda vendor, _: vendor != "gemini"
        )
    _adapt_to_model(editor, decision, model)
    return editor.body


def limit_output(body: dict[str, Any], limit: int) -> None:
    """Set the output limit of `body` to `limit`, in place, under the name that its API and model use."""
    editor = BodyEditor(body)
    api = infer_api(body) or "chat"
    ADAPTERS[api].set_output_limit(editor, get_profile(body.get("model") or ""), limit)
    limit_thinking(editor)


def _edit_content(editor: BodyEditor, decision: Decision) -> None:
    """Make the edits that are the same for every model."""
    body = editor.body
    constraints = decision["constraints"]
    if "prefix_chars" in constraints:
        _strip_prefix(body, decision)
    if "parts" in constraints.get("parameters", ()):
        renamed = list(map(rename_text_parts, body["messages"]))
        editor.replace_messages("messages", body["messages"], renamed, "renamed parts to content")


def _strip_prefix(body: dict[str, Any], decision: Decision) -> None:
    constraints = decision["constraints"]
    adapter = ADAPTERS[constraints.get("api", "chat")]
    start = constraints.get("prefix_start", 0)
    length = constraints["prefix_chars"]
    key = adapter.content_key if body.get(adapter.content_key) else "prompt"
    if type(text := body[key]) is str:
        body[key] = text[:start] + text[start + length :]
        return
    index = constraints.get("prefix_message")
    if index is None:
        turn = read_conversation({**body, "api": constraints.get("api")}).find_latest_turn()
        index = turn.index if turn else 0
    messages = list(adapter.list_messages(body))
    messages[index] = adapter.remove_text(messages[index], start, length)
    body[key] = messages


def _adapt_to_model(editor: BodyEditor, decision: Decision, model: str) -> None:
    api = get_api(decision, model)
    adapter = ADAPTERS[api]
    profile = get_profile(model)
    adapter.set_output_limit(editor, profile, (decision.get("output_limits") or {}).get(model))
    if not _PLAIN_KEYS.issuperset(editor.body):
        if api == "chat" and not decision.get("translating_proxy"):
            disable_tool_reasoning(editor, profile)
        adapter.adapt_body(editor, profile)
        adapt_parameters(editor, adapter, profile)
    if not _CONTENT_CONSTRAINTS.isdisjoint(decision["constraints"]):
        _adapt_reasoning(editor, adapter, decision, model)


def _adapt_reasoning(editor: BodyEditor, adapter: Adapter, decision: Decision, model: str) -> None:
    constraints = decision["constraints"]
    profile = get_profile(model)
    key = adapter.content_key
    if "reasoning_provider" in constraints:
        messages = adapter.list_messages(editor.body)
        readable = adapter.remove_reasoning(messages, partial(can_read_reasoning, profile, constraints))
        editor.replace_messages(key, messages, readable, "removed reasoning")
    if profile.requires_signatures and "tool_loop" in constraints and is_provider_change(profile, decision):
        messages = adapter.list_messages(editor.body)
        signed = adapter.add_placeholder_signatures(messages)
        editor.replace_messages(key, messages, signed, _SIGNATURE_CHANGE)
