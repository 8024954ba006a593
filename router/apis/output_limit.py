"""The output limit of a Chat Completions or Messages body, and the thinking budget within it."""

from router.apis.editor import BodyEditor
from router.apis.values import get_object

MIN_THINKING_TOKENS = 1024
ANSWER_TOKENS = 800  # the part of `max_tokens` that a thinking budget leaves for the answer
_OUTPUT_LIMIT_KEYS = ("max_tokens", "max_completion_tokens")


def set_max_tokens(editor: BodyEditor, required_key: str | None, limit: int | None) -> None:
    """Move the output limit to `required_key`, if the model has one, and set it unless `limit` is None."""
    body = editor.body
    for key in _OUTPUT_LIMIT_KEYS:
        if key in body and not body[key]:  # clients send 0 for no limit
            editor.drop_value((key,))
    keys = [key for key in _OUTPUT_LIMIT_KEYS if key in body]
    if required_key and keys:
        if len(keys) > 1:  # `max_completion_tokens` takes precedence
            editor.drop_value((keys[0],))
        if keys[-1] != required_key:
            editor.rename_key(keys[-1], required_key)
        keys = [required_key]
    if limit is not None:
        body.update(dict.fromkeys(keys or [required_key or "max_tokens"], limit))


def limit_thinking(editor: BodyEditor) -> None:
    """Enforce Anthropic's rule that 1024 <= `thinking.budget_tokens` < `max_tokens`."""
    thinking = get_object(editor.body, "thinking")
    budget = thinking.get("budget_tokens")
    limit = editor.body.get("max_completion_tokens") or editor.body.get("max_tokens")
    if limit is not None and type(budget) is int and budget >= limit:
        available = limit - ANSWER_TOKENS
        reduced = thinking | {"budget_tokens": available}
        editor.set_value(("thinking",), reduced if available >= MIN_THINKING_TOKENS else {"type": "disabled"})
