"""Turns samples into ratings, within each tenant's budget."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import structlog

from router.events.attempt import AttemptOutcome
from router.events.sample import Sample
from router.router import Router
from streams.judge.budget import DailyBudget, SpendState
from streams.judge.grading import Grader, Grading
from streams.judge.publisher import Publisher
from streams.judge.samples import read_sample_answer
from streams.metrics import Metrics
from streams.providers.client import ProviderClient
from streams.providers.errors import ERROR_HANDLING
from streams.state.spend import Purpose

MAX_CONCURRENT_GRADES = 32
MAX_OUTAGE_S = 3600
MAX_SAMPLE_FAILURES = 10
_CAPACITY_ERRORS = ("rate_limit", "overloaded", "circuit_open")  # no sample causes these
_OUTAGE_ERRORS = {"circuit_open", *(name for name, handling in ERROR_HANDLING.items() if handling.is_outage)}
_NORMAL_RESULTS = ("graded", "duplicate", "ineligible", "over_budget")

log = structlog.get_logger()


@dataclass
class _SampleFailures:
    count: int = 0
    outage_start_time: float | None = None  # of the outage in which the last one was counted


class JudgeService:
    """`list_routers` returns a tenant's live routers, the stable one first.

    Only they name the judge, so that a change of policy also applies to the samples that are waiting.
    `client` must not be the one that serves, whose slots and circuits it would use.
    """

    def __init__(
        self,
        client: ProviderClient,
        state: SpendState,
        publisher: Publisher,
        metrics: Metrics,
        list_routers: Callable[[str], Sequence[Router]],
    ) -> None:
        self._client = client
        self._state = state
        self._publisher = publisher
        self._metrics = metrics
        self._list_routers = list_routers
        self._budget = DailyBudget(state, Purpose.JUDGE, MAX_CONCURRENT_GRADES)
        self._active_ids: set[str] = set()
        self._outage_start_times: dict[str, float] = {}  # by judge model; monotonic seconds
        self._failures_by_id: dict[str, _SampleFailures] = {}
        self._logged_errors: set[str] = set()

    async def grade_sample(self, sample: Sample, router: Router | None = None) -> bool:
        """Return True once the ratings of `sample` are published, or it is certain that there will be none.

        After False, nothing is billed, and the caller tries again later. `router` replaces the live router.
        """
        decision_id = sample["decision_id"]
        if decision_id in self._active_ids:
            return False
        result: str | None = "duplicate"
        if not self._state.is_graded(decision_id):
            self._active_ids.add(decision_id)
            try:
                result = await self._try_grading(sample, router or self._find_live_router(sample))
            except TimeoutError:
                self._log_error("cannot read the outcomes topic")
                return False
            finally:
                self._active_ids.remove(decision_id)
        if result is None:
            return False
        self._failures_by_id.pop(decision_id, None)
        self._metrics.grades[result] += 1
        if result not in _NORMAL_RESULTS:
            self._log_error(result)
        return True

    def _find_live_router(self, sample: Sample) -> Router:
        routers = self._list_routers(sample["tenant"])
        return next((router for router in routers if router.policy.version == sample["policy"]), routers[0])

    async def _try_grading(self, sample: Sample, router: Router) -> str | None:
        """Return the `result` label of `turnout_grades_total`, or None for a retry.

        Raises `TimeoutError`, without a call, if the spend so far is unknown.
        """
        if (judge := router.policy.judge) is None:
            return "no_judge"
        grader = Grader(judge, router, self._client)
        answers = [read_sample_answer(answer) for answer in sample["answers"]]
        grading = grader.prepare_grading(sample["api"], sample["request"], answers, sample["workload"])
        if grading is None:
            return "ineligible"
        admission = self._budget.admit_call(
            sample["tenant"], judge.daily_usd, grading.expected_cost_usd, router
        )
        async with admission as is_admitted:
            if self._state.is_graded(sample["decision_id"]):  # the state has just caught up
                return "duplicate"
            if not is_admitted:
                return "over_budget"
            if self._state.is_disabled(grader.model):
                return "disabled"
            is_billed = await self._publish_ratings(sample, grading, grader.rater)
        error_class = grading.error_class
        if error_class not in _OUTAGE_ERRORS:
            if is_billed:
                self._outage_start_times.pop(grader.model, None)
        elif not is_billed and self._can_retry(sample["decision_id"], grader.model, error_class):
            self._log_error(error_class)
            return None
        return error_class or "graded"

    def _can_retry(self, decision_id: str, model: str, error_class: str) -> bool:
        """Record a failure, and return whether the sample waits for `model` to answer again.

        Waiting samples delay all others. So after `MAX_OUTAGE_S` none waits, and neither does one that
        has failed in `MAX_SAMPLE_FAILURES` outages, between which the judge answered other samples.
        """
        now = time.monotonic()
        start_time = self._outage_start_times.setdefault(model, now)
        failures = self._failures_by_id.setdefault(decision_id, _SampleFailures())
        if error_class not in _CAPACITY_ERRORS and failures.outage_start_time != start_time:
            failures.outage_start_time = start_time
            failures.count += 1
        return now - start_time < MAX_OUTAGE_S and failures.count < MAX_SAMPLE_FAILURES

    async def _publish_ratings(self, sample: Sample, grading: Grading, rater: str) -> bool:
        """Call the judge, and return whether the call was billed."""
        costs_usd: list[float] = []
        qualities = None
        try:
            qualities = await grading.fetch_grades(costs_usd.append, sample["tenant"])
        finally:
            if costs_usd:
                outcomes = _build_outcomes(sample, rater, qualities, costs_usd[0])
                self._state.add_outcome(outcomes[0])
                await self._publisher.publish_outcomes(outcomes)
        return bool(costs_usd)

    def _log_error(self, cause: str) -> None:
        """Log each cause once. The metric counts them all."""
        if cause not in self._logged_errors:
            self._logged_errors.add(cause)
            log.warning("grading_failed", cause=cause)


def _build_outcomes(
    sample: Sample, rater: str, qualities: Sequence[float] | None, cost_usd: float
) -> list[AttemptOutcome]:
    """Return a rating of each answer, the first with the call's cost; without `qualities`, only the cost."""
    common: AttemptOutcome = {
        "decision_id": sample["decision_id"],
        "rater": rater,
        "sample_rate": sample["sample_rate"],
        "tenant": sample["tenant"],
        "ts": datetime.now(UTC),
    }
    outcomes: list[AttemptOutcome] = [
        {
            **common,
            "model": answer["model"],
            "attempt": answer["attempt"],
            "shadow": answer["shadow"],
            "quality": quality,
        }
        for answer, quality in zip(sample["answers"], qualities or (), strict=False)
    ] or [common]
    outcomes[0]["rating_cost_usd"] = cost_usd
    outcomes[0]["rating_call_id"] = uuid.uuid4().hex
    return outcomes
