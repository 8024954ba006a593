"""Runs a policy's checks on one response, and derives the outcome's `failed_check` and `quality`."""

import asyncio
from typing import Any

import msgspec

from router.events.outcome import CHECK_RATER
from router.policy.checks import Checks
from streams.execution.answers import read_answers
from streams.execution.attempt_tracker import Target
from streams.execution.checks.built_in import Verdict, run_built_in_checks
from streams.execution.context import ExecutionContext
from streams.execution.http_checks import HttpChecker

_SCHEMA_CAPABILITIES = frozenset({"json", "tools"})
_COPIED_FIELDS = ("decision_id", "id", "tenant", "session_id", "workload", "metadata")


async def run_checks(
    checks: Checks, context: ExecutionContext, target: Target, payload: bytes, http_checker: HttpChecker
) -> dict[str, Any]:
    """Return the fields to add to the outcome of `target`."""
    constraints = context.decision["constraints"]
    if constraints.get("max_tokens") == 0:  # the request only fills the prompt cache
        return {}
    arguments = (checks.built_in_names, target.api, target.body, payload)
    if _SCHEMA_CAPABILITIES.isdisjoint(constraints.get("needs", ())):
        verdicts = run_built_in_checks(*arguments)
    else:  # validation can use its whole time limit, which must not stall other calls
        verdicts = await asyncio.to_thread(run_built_in_checks, *arguments)
    # A check that rates quality sees every answer, so that its sample is unbiased.
    has_failed = False in verdicts.values()
    if names := [name for name in checks.http if name in checks.task_success or not has_failed]:
        document = _build_document(context, target, payload)
        timeout_s = context.get_remaining_time()
        results = await asyncio.gather(*(http_checker.run_check(name, document, timeout_s) for name in names))
        verdicts |= zip(names, results, strict=True)
    quality = _compute_quality(checks, verdicts)
    fields = {
        "failed_check": next((name for name, verdict in verdicts.items() if verdict is False), None),
        "quality": quality,
        "rater": None if quality is None else CHECK_RATER,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _compute_quality(checks: Checks, verdicts: dict[str, Verdict]) -> float | None:
    """Return None if an HTTP check gave no verdict: the other checks could then rate only failures."""
    if any(verdicts[name] is None for name in checks.task_success if name in checks.http):
        return None
    rated = [verdicts[name] for name in checks.task_success if verdicts[name] is not None]
    return float(all(rated)) if rated else None


def _build_document(context: ExecutionContext, target: Target, payload: bytes) -> dict[str, Any]:
    return {name: context.decision.get(name) for name in _COPIED_FIELDS} | {
        "model": target.route.model,
        "api": target.api,
        "request": context.build_caller_body(target),
        "response": msgspec.Raw(payload),
        "text": read_answers(target.api, payload)[0].text,
    }
