"""The built-in checks. A verdict is true or false, or None if the check does not apply or cannot decide."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from router.events.types import Api
from router.events.validation import decode_json
from streams.execution.answers import Answer, ToolCall, read_answers
from streams.execution.checks.expectations import Expectations, read_expectations
lazy from streams.execution.checks.schemas import compute_cpu_deadline, validate_instance

type Verdict = bool | None

# A longer answer that starts with a refusal usually goes on to help.
_MAX_REFUSAL_CHARS = 300
_REFUSAL = re.compile(
    r"(?:(?:(?:i['’]m|i am) (?:\w+ )?)?sorry|i apologi[sz]e|unfortunately)?[,.]? ?(?:but )?"
    r"i(?: can['’]t| cannot| won['’]t| will not|(?:['’]m| am) (?:unable|not able) to) "
    r"(?:help (?:you )?with|assist|comply|fulfill?|do that)\b",
    re.IGNORECASE,
)


def run_built_in_checks(
    names: Collection[str], api: Api, body: Mapping[str, Any], payload: bytes
) -> dict[str, Verdict]:
    """Return the verdict of each of `names`. With several answers, all must pass."""
    checker = _Checker(read_expectations(api, body))
    checks: dict[str, Callable[[Answer], Verdict]] = {
        "refusal": lambda answer: not is_refusal(answer),
        "empty": lambda answer: not is_empty(answer),
        "truncated": lambda answer: not answer.is_truncated,
        "json_schema": checker.check_json,
        "tool_calls": checker.check_tool_calls,
    }
    answers = read_answers(api, payload)
    return {name: combine_verdicts(map(checks[name], answers)) for name in names}


def combine_verdicts(verdicts: Iterable[Verdict]) -> Verdict:
    """Return False if any verdict is; otherwise True if there are verdicts and all are True."""
    distinct = set(verdicts)
    return False if False in distinct else (distinct == {True} or None)


def is_refusal(answer: Answer) -> bool:
    text = answer.text.strip()
    is_short_text = len(text) <= _MAX_REFUSAL_CHARS and not answer.tool_calls
    return answer.is_refusal or (is_short_text and _REFUSAL.match(text) is not None)


def is_empty(answer: Answer) -> bool:
    return not (answer.text.strip() or answer.tool_calls or answer.has_other_output)


class _Checker:
    """The checks that validate against a schema. They share one time limit."""

    def __init__(self, expectations: Expectations) -> None:
        self._expectations = expectations
        self._cpu_deadline: float | None = None

    def check_json(self, answer: Answer) -> Verdict:
        schema = self._expectations.output_schema
        is_tool_step = answer.tool_calls or (answer.has_other_output and not answer.text)
        return None if schema is None or is_tool_step else self._validate_text(answer.text, schema)

    def check_tool_calls(self, answer: Answer) -> Verdict:
        return combine_verdicts(map(self._check_tool_call, answer.tool_calls))

    def _check_tool_call(self, call: ToolCall) -> Verdict:
        if (schema := self._expectations.tool_schemas.get(call.name)) is None:
            return None if self._expectations.has_hidden_tools and call.name else False
        if call.is_freeform:
            return True
        if type(call.arguments) is str:
            return self._validate_text(call.arguments or "{}", schema)
        return self._validate_value({} if call.arguments is None else call.arguments, schema)

    def _validate_text(self, text: str, schema: Any) -> Verdict:
        try:
            value = decode_json(text.encode())
        except ValueError:
            return False
        return self._validate_value(value, schema)

    def _validate_value(self, value: Any, schema: Any) -> Verdict:
        self._cpu_deadline = self._cpu_deadline or compute_cpu_deadline()
        return validate_instance(value, schema, self._cpu_deadline)
