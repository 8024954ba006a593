"""The entry point that the execute role and the gateway share."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from copy import replace
from functools import partial
from typing import Any, Protocol

import structlog

from router.events.attempt import AttemptOutcome
from router.events.decision import Decision
from router.policy.schema import Policy
from router.router import Router
from streams.execution.answers import Answer, read_answers
from streams.execution.attempt import INTERNAL_ERROR, Attempt
from streams.execution.attempt_tracker import AttemptTracker, ReportOutcome, Target
from streams.execution.checks.runner import run_checks
from streams.execution.context import ExecutionContext
from streams.execution.council.deliberation import ChairmanPlan, run_deliberation
from streams.execution.fallbacks import FallbackPlan, Plan
from streams.execution.http_checks import CheckEndpoint, HttpChecker
from streams.execution.result import Result, build_response
from streams.execution.stream import AnswerStream
from streams.logs import format_error_location
from streams.providers.client import ProviderClient

_log = structlog.get_logger()


class AnswerSampler(Protocol):
    """Receives a sample of the answers served. Its methods neither block nor raise."""

    def is_selected(self, decision: Decision, policy: Policy) -> bool: ...

    def add_answer(self, context: ExecutionContext, target: Target, answer: Answer) -> None: ...


class Executor:
    """Executes decisions concurrently. Its methods raise nothing but `CancelledError`.

    `router` must have the policy and the prices of the decision. `report_outcome` is called as each
    attempt ends, including by cancellation.
    """

    def __init__(
        self,
        client: ProviderClient,
        check_endpoints: Mapping[str, CheckEndpoint] | None = None,
        is_disabled: Callable[[str], bool] | None = None,
        sampler: AnswerSampler | None = None,
        is_over_limit: Callable[[Decision, Router], bool] | None = None,
    ) -> None:
        self._http_checker = HttpChecker(check_endpoints or {})
        self._sampler = sampler
        self._create_context = partial(
            ExecutionContext, client=client, is_disabled=is_disabled, is_over_limit=is_over_limit
        )

    def validate_policy(self, policy: Policy) -> None:
        """Raise `TurnoutError` if `policy` names an HTTP check that has no endpoint."""
        self._http_checker.require_endpoints(policy.checks.http if policy.checks else ())

    async def close(self) -> None:
        """Close the connections of HTTP checks. The provider client stays open."""
        await self._http_checker.close()

    async def execute_decision(
        self,
        decision: Decision,
        body: Mapping[str, Any] | None,
        router: Router,
        report_outcome: ReportOutcome,
        headers: Mapping[str, str] | None = None,
        previous_outcomes: Sequence[AttemptOutcome] = (),
    ) -> Result:
        """Return the answer to `body`. `previous_outcomes` are those of an interrupted execution."""
        if decision["status"] == "refused" or body is None:
            return fail_decision(decision, "request_lost", report_outcome)
        # Shadows and ratings share the decision's id and attempt numbers, but are not attempts to serve it.
        previous_outcomes = [
            outcome for outcome in previous_outcomes if "cost_usd" in outcome and not outcome.get("shadow")
        ]
        tracker = AttemptTracker(decision, report_outcome, previous_outcomes)
        context = self._create_context(decision, body, router, tracker, headers=headers)
        try:
            fallbacks = FallbackPlan(context, previous_outcomes)
            plan = await _select_plan(context, fallbacks)
            return await self._fetch_answer(context, plan) or _build_failure(context, fallbacks)
        except Exception as error:
            return _build_internal_failure(context, error)

    @asynccontextmanager
    async def open_stream(
        self,
        decision: Decision,
        body: Mapping[str, Any] | None,
        router: Router,
        report_outcome: ReportOutcome,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[AnswerStream]:
        """Wait for the first output, falling back until then. Streamed answers are not checked."""
        if decision["status"] == "refused" or body is None:
            yield AnswerStream(fail_decision(decision, "request_lost", report_outcome))
            return
        tracker = AttemptTracker(decision, report_outcome)
        context = self._create_context(decision, body, router, tracker, headers=headers)
        try:
            fallbacks = FallbackPlan(context)
            plan = await _select_plan(context, fallbacks)
            stream = await _start_stream(context, plan) or AnswerStream(_build_failure(context, fallbacks))
            if self._sampler and self._sampler.is_selected(decision, router.policy):
                stream.collect_answer(partial(_add_sample, self._sampler, context))
        except Exception as error:
            stream = AnswerStream(_build_internal_failure(context, error))
        try:
            yield stream
        finally:
            stream.close()

    async def _fetch_answer(self, context: ExecutionContext, plan: Plan) -> Result | None:
        """Return the first answer that passes the checks, or else the last one received, if any."""
        answer: tuple[Target, bytes] | None = None
        while target := _find_target(context, plan):
            with context.start_attempt(target) as attempt:
                payload = await attempt.call.fetch_response()
                await self._check_answer(context, target, payload)
                answer = (target, payload)
            if attempt.error:
                if not _can_continue(plan, attempt):
                    break
            elif "failed_check" not in target.outcome_fields or not plan.escalate(target.route):
                break
        if answer is None and isinstance(plan, ChairmanPlan):
            answer = plan.select_best_answer()
            target, payload = answer
            await self._check_answer(context, target, payload)
            target.attempt_number = context.tracker.record_outcome(target.route.model, target.outcome_fields)
        if answer is None:
            return None
        target, payload = answer
        if self._sampler and self._sampler.is_selected(context.decision, context.router.policy):
            _add_sample(self._sampler, context, target, read_answers(target.api, payload)[0])
        return context.tracker.build_answer(target, payload, target.outcome_fields.get("failed_check"))

    async def _check_answer(self, context: ExecutionContext, target: Target, payload: bytes) -> None:
        if checks := context.router.policy.checks:
            target.outcome_fields |= await run_checks(checks, context, target, payload, self._http_checker)


def fail_decision(decision: Decision, error_class: str, report_outcome: ReportOutcome) -> Result:
    """Fail `decision` without a call. A refused decision keeps its own response, and has no outcome."""
    if decision["status"] == "refused":
        return Result(build_response(decision))
    return AttemptTracker(decision, report_outcome).build_failure(error_class)


def _add_sample(sampler: AnswerSampler, context: ExecutionContext, target: Target, answer: Answer) -> None:
    sampler.add_answer(context, replace(target, body=context.build_caller_body(target)), answer)


async def _select_plan(context: ExecutionContext, fallbacks: FallbackPlan) -> Plan:
    council = context.decision.get("council")
    if council and council["decision"] == "deliberate" and not context.is_past_deadline():
        return await run_deliberation(context, council, fallbacks) or fallbacks
    return fallbacks


async def _start_stream(context: ExecutionContext, plan: Plan) -> AnswerStream | None:
    while target := _find_target(context, plan):
        with ExitStack() as stack:
            attempt = stack.enter_context(context.start_attempt(target))
            await attempt.call.open_stream()
            stack.pop_all()  # the stream now ends the attempt
            return AnswerStream(context.tracker.build_answer(target, b""), attempt)
        if not _can_continue(plan, attempt):
            break
    return None


def _find_target(context: ExecutionContext, plan: Plan) -> Target | None:
    return None if context.is_past_deadline() else plan.find_target()


def _can_continue(plan: Plan, attempt: Attempt) -> bool:
    """Record the error of `attempt` in `plan`, and return whether another model might succeed."""
    assert attempt.error
    plan.record_error(attempt.target.route, attempt.error.error_class, attempt.error.was_sent)
    return attempt.error.can_fall_back


def _build_failure(context: ExecutionContext, fallbacks: FallbackPlan) -> Result:
    if context.is_past_deadline():
        return context.tracker.build_failure("deadline_exceeded", use_last_error=False)
    return context.tracker.build_failure(
        "budget_exceeded" if fallbacks.is_over_budget else "no_model_available"
    )


def _build_internal_failure(context: ExecutionContext, error: Exception) -> Result:
    decision_id = context.decision["decision_id"]
    _log.error("execution_failed", decision_id=decision_id, error=format_error_location(error))
    return context.tracker.build_failure(INTERNAL_ERROR, use_last_error=False)
