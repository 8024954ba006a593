"""Makes a trial's calls: the answers through the executor, and their grades through the judge."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from router.events.attempt import AttemptOutcome
from router.router import Router
from streams.execution.answers import read_answers
from streams.execution.executor import Executor
from streams.judge.grading import Grader, Grading
from streams.trial.budget import Budget, CapReachedError
from streams.trial.journal import Entry, Journal
from streams.trial.planning import PlannedCall, PlannedRequest

CAP_REACHED = "cap_reached"
# The model rejects this request, and would in production too.
REJECTION_ERRORS = ("invalid_request", "context_length", "content_filter")
_MAX_CONCURRENT_REQUESTS = 8
_MAX_CONSECUTIVE_FAILED_GRADINGS = 5
# Every other call to the model would fail too.
_FATAL_ERRORS = (
    *("authentication", "quota", "not_found", "redirect", "circuit_open"),
    *("unknown_provider", "missing_key", "unsupported_api", "internal_error"),
)
# The call was cut short, so the provider may bill more than was seen.
_INCOMPLETE_ERRORS = ("timeout", "connection", "broken_stream", "invalid_response", "response_too_large")


class TrialRunner:
    def __init__(
        self, executor: Executor, grader: Grader, router: Router, journal: Journal, max_usd: float
    ) -> None:
        self.retired_models: set[str] = set()  # logged models that their provider does not have
        self.stop_reason: str | None = None  # `CAP_REACHED`, or a message for the user
        self.started_count = 0  # the length of the prefix of the requests that was attempted
        self.error_counts: Counter[tuple[str, str]] = Counter()  # by model and error class
        self._executor = executor
        self._grader = grader
        self._router = router
        self._journal = journal
        self._budget = Budget(journal, max_usd)
        self._failed_grading_count = 0
        self._logged_models: set[str] = set()

    def stop(self, reason: str) -> None:
        """Start no more requests. Those in progress finish, so that nothing that was paid for is lost."""
        if self.stop_reason in (None, CAP_REACHED):
            self.stop_reason = reason

    async def run_requests(
        self, requests: Sequence[PlannedRequest], advance: Callable[[float], None]
    ) -> None:
        """Run `requests` in order, until all are graded, or `stop_reason` or `retired_models` is set."""
        self._logged_models = {request.sample.model for request in requests}
        await self._check_retired_models(requests)
        active: dict[asyncio.Task[None], PlannedRequest] = {}
        async with asyncio.TaskGroup() as tasks:
            for request in requests:
                if request.calls and not self._journal.is_billed(request.grading_key):
                    while active and not self._can_start(request, list(active.values())):
                        done, _ = await asyncio.wait(active, return_when=asyncio.FIRST_COMPLETED)
                        active = {task: other for task, other in active.items() if task not in done}
                    if not self._can_start(request, []):
                        self.stop(CAP_REACHED)
                    if self.stop_reason or self.retired_models:
                        break
                    active[tasks.create_task(self._run_request(request))] = request
                self.started_count += 1
                advance(1)

    async def _check_retired_models(self, requests: Sequence[PlannedRequest]) -> None:
        """Repeat one call to each logged model that an earlier run did not find, before any other call."""
        calls_by_model = {
            call.model: call
            for request in requests
            for call in request.calls
            if (entry := self._journal.entries.get(call.key)) and entry.error == "not_found"
        }
        for model in self._logged_models.intersection(calls_by_model):
            try:
                await self._run_call(calls_by_model[model])
            except CapReachedError:
                self.retired_models.add(model)

    def _can_start(self, request: PlannedRequest, active: Sequence[PlannedRequest]) -> bool:
        """Answers without a grade are wasted, so a request starts only if all of its calls should fit."""
        keys = {call.key for call in request.calls}
        if len(active) >= _MAX_CONCURRENT_REQUESTS or any(
            call.key in keys for other in active for call in other.calls
        ):
            return False
        expected_usd = sum(compute_expected_cost(other, self._journal) for other in (request, *active))
        max_costs = [call.max_cost_usd for call in request.calls if not self._journal.is_billed(call.key)]
        return expected_usd + max([request.max_grading_cost_usd, *max_costs]) <= self._budget.remaining_usd

    async def _run_request(self, request: PlannedRequest) -> None:
        try:
            if responses := await self._fetch_responses(request):
                await self._grade_responses(request, responses)
        except CapReachedError:
            self.stop(CAP_REACHED)

    async def _fetch_responses(self, request: PlannedRequest) -> list[tuple[PlannedCall, str]]:
        """Return the calls that have an answer. Return none if a later run should try a call again."""
        responses = []
        for call in request.calls:
            entry = await self._run_call(call)
            if entry.response:
                responses.append((call, entry.response))
            elif not responses or not (entry.is_billed or entry.error in REJECTION_ERRORS):
                return []  # without the logged model's answer, there is nothing to compare with
        return responses

    async def _run_call(self, call: PlannedCall) -> Entry:
        return await self._budget.run_call_once(call.key, call.max_cost_usd, partial(self._send_call, call))

    async def _send_call(self, call: PlannedCall) -> Entry:
        outcomes: list[AttemptOutcome] = []
        result = await self._executor.execute_decision(
            call.decision, call.decision["request"], self._router, outcomes.append
        )
        entry = Entry(key=call.key, cost_usd=result.event["cost_usd"] or 0)
        if any(outcome.get("is_usage_estimated") for outcome in outcomes):
            entry.max_cost_usd = max(0, call.max_cost_usd - entry.cost_usd)
        if result.event["status"] == "ok":
            entry.response = result.payload.decode(errors="replace")
            entry.usage = {name: count for name, count in outcomes[-1].items() if name.endswith("_tokens")}
        else:
            entry.error = result.event["error"] or "internal_error"
            # The executor skips a model whose circuit is open.
            self._record_error(
                call.model, "circuit_open" if entry.error == "no_model_available" else entry.error
            )
        return entry

    async def _grade_responses(
        self, request: PlannedRequest, responses: list[tuple[PlannedCall, str]]
    ) -> None:
        answers = [read_answers(call.api, response.encode())[0] for call, response in responses]
        grading = self._grader.prepare_grading(
            request.calls[0].api, request.grading_body or {}, answers, request.workload
        )
        assert grading  # the planner checked that the request can be graded
        send = partial(
            self._send_grading, request.grading_key, grading, [call.model for call, _ in responses]
        )
        await self._budget.run_call_once(request.grading_key, grading.max_cost_usd, send)

    async def _send_grading(self, key: str, grading: Grading, models: list[str]) -> Entry:
        costs: list[float] = []
        grades = await grading.fetch_grades(costs.append)
        entry = Entry(key=key, cost_usd=sum(costs), error=grading.error_class)
        if grades is not None:
            self._failed_grading_count = 0
            entry.grades = dict(zip(models, grades, strict=True))
            return entry
        if costs and entry.error in _INCOMPLETE_ERRORS:
            entry.max_cost_usd = max(0, grading.max_cost_usd - entry.cost_usd)
        self._record_error(self._grader.model, entry.error or "")
        self._failed_grading_count += 1
        if self._failed_grading_count >= _MAX_CONSECUTIVE_FAILED_GRADINGS:
            self.stop(
                f"the judge {self._grader.model} gave no grade {_MAX_CONSECUTIVE_FAILED_GRADINGS} times "
                f"in a row ({entry.error}); choose another --judge"
            )
        return entry

    def _record_error(self, model: str, error_class: str) -> None:
        self.error_counts[model, error_class] += 1
        if error_class == "not_found" and model in self._logged_models and model != self._grader.model:
            self.retired_models.add(model)
        elif error_class in _FATAL_ERRORS:
            self.stop(f"calls to {model} fail ({error_class})")


def compute_expected_cost(request: PlannedRequest, journal: Journal) -> float:
    """Return the expected USD of the calls of `request` that have not been billed."""
    if journal.is_billed(request.grading_key):
        return 0
    unpaid_calls = (call for call in request.calls if not journal.is_billed(call.key))
    return request.expected_grading_cost_usd + sum(call.expected_cost_usd for call in unpaid_calls)
