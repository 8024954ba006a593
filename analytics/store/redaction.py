"""Reduces `error` and `metadata`, which can quote a prompt, to values that are safe to store without one."""

import re
from typing import Any

_EXCEPTION_NAME = r"(?:[a-z_]{1,20}\.){0,3}(?:[A-Z][A-Za-z]{0,40})?(?:Error|Exception|Timeout)"
_ERROR_LABEL = re.compile(
    rf"[a-z]{{1,16}}(?:_[a-z]{{1,16}}){{0,3}}|{_EXCEPTION_NAME}|(?:HTTP )?[45][0-9]{{2}}"
)
_LEADING_EXCEPTION_NAME = re.compile(rf"({_EXCEPTION_NAME})[:(]")
_GENERIC_EXCEPTION_NAMES = ("Error", "Exception")  # these do not identify a cause
_HTTP_STATUS = re.compile(r"(?:^|\b(?:http|status|code|error)\W{1,3})([45][0-9]{2})\b", re.IGNORECASE)
# Providers state the cause before they quote any input, so the earliest match decides.
_ERROR_CAUSES = {
    "rate_limit": r"rate.?limit|too many requests|resource.exhausted",
    "quota": r"quota|credit balance|billing",
    "timeout": r"time.?out|timed out|deadline.exceeded",
    "overloaded": r"overload|unavailable",
    "context_length": r"context.(?:length|window)|too long|too many tokens",
    "content_filter": r"content.(?:filter|policy|management)|safety|moderation",
    "authentication": r"authenticat|unauthori[sz]ed|api.key|permission|forbidden",
    "connection": r"connect",
    "canceled": r"cancel",
}
_ERROR_CAUSE = re.compile(
    "|".join(f"(?P<{name}>{pattern})" for name, pattern in _ERROR_CAUSES.items()), re.IGNORECASE
)
_MAX_CLASSIFIED_CHARS = 300

_IDENTIFIER = re.compile(r"[A-Za-z0-9_.:/@#=|+-]{0,128}")
_SENTENCE_PUNCTUATION = re.compile(r"""[?!;"\n\r\t%¿؟。？！，、；]|\.$""")
_UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")  # Thai to Myanmar, Khmer, CJK
_PROMPT_KEY = re.compile(
    r"prompt|quer(?:y|ies)|question|message|(?<!con)text|content|input|output|answer|response|completion"
    r"|instruction",
    re.IGNORECASE,
)
_MAX_LABEL_CHARS = 64
_MAX_LABEL_WORDS = 4
_MAX_UNSPACED_CHARS = 8
_MAX_LIST_ITEMS = 16
_MAX_DEPTH = 8


def classify_error(error: str) -> str:
    """Return `error` if it is a label such as `timeout`, `ValueError` or `HTTP 500`, or else such a label."""
    if _ERROR_LABEL.fullmatch(error):
        return error
    head = error[:_MAX_CLASSIFIED_CHARS].strip()
    exception_name = match[1] if (match := _LEADING_EXCEPTION_NAME.match(head)) else None
    if exception_name and exception_name not in _GENERIC_EXCEPTION_NAMES:
        return exception_name
    if match := _ERROR_CAUSE.search(head):
        return str(match.lastgroup)
    if match := _HTTP_STATUS.search(head):
        return f"HTTP {match[1]}"
    return exception_name or "other"


def redact_metadata(value: Any, *, is_prompt_key: bool = False, depth: int = 0) -> Any:
    """Return `value` with null for each string that is not a label, and without the keys that are not."""
    if type(value) is str:
        return value if _is_label(value, is_prompt_key) else None
    if type(value) not in (dict, list):
        return value
    if depth == _MAX_DEPTH or (type(value) is list and len(value) > _MAX_LIST_ITEMS):
        return None  # a long list can be a tokenized prompt
    if type(value) is list:
        return [redact_metadata(item, is_prompt_key=is_prompt_key, depth=depth + 1) for item in value]
    return {
        key: redact_metadata(
            item, is_prompt_key=is_prompt_key or bool(_PROMPT_KEY.search(key)), depth=depth + 1
        )
        for key, item in value.items()
        if _is_label(key, is_prompt_key)
    }


def _is_label(text: str, is_prompt_key: bool) -> bool:
    """Accept an identifier, such as an id or a version, or else a few words that are not a sentence."""
    if _IDENTIFIER.fullmatch(text):
        return True
    return (
        not is_prompt_key
        and len(text) <= _MAX_LABEL_CHARS
        and len(text.split()) <= _MAX_LABEL_WORDS
        and len(_UNSPACED_SCRIPT.findall(text)) <= _MAX_UNSPACED_CHARS
        and not _SENTENCE_PUNCTUATION.search(text)
    )
