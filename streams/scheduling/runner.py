"""Runs one decision from Kafka: finds its router and its body, and applies the spend limits."""

from dataclasses import dataclass

import structlog
from aiokafka.errors import KafkaError

from router.events.attempt import AttemptOutcome
from router.events.decision import Decision
from streams.execution.attempt import INTERNAL_ERROR
from streams.execution.attempt_tracker import AttemptTracker
from streams.execution.executor import Executor, fail_decision
from streams.execution.result import Result
from streams.logs import format_error_location
from streams.metrics import Metrics
from streams.policies.archive import RouterArchive
from streams.scheduling.publisher import ResultPublisher
from streams.scheduling.requests import RequestLoader
from streams.state.service import SharedState

log = structlog.get_logger()


@dataclass(repr=False, eq=False)
class DecisionRunner:
    executor: Executor
    routers: RouterArchive
    requests: RequestLoader
    state: SharedState
    publisher: ResultPublisher
    metrics: Metrics

    async def run_decision(self, decision: Decision, previous_outcomes: list[AttemptOutcome]) -> Result:
        if decision["status"] == "refused":
            return fail_decision(decision, "refused", self._report_outcome)
        try:
            result = await self._execute_decision(decision, previous_outcomes)
        except KafkaError:  # a missing grant
            raise
        except Exception as error:  # a worker that exited would fail on the same record at every restart
            log.error(
                "execution_failed", decision_id=decision["decision_id"], error=format_error_location(error)
            )
            result = INTERNAL_ERROR
        if isinstance(result, str):
            return AttemptTracker(decision, self._report_outcome, previous_outcomes).build_failure(result)
        return result

    async def _execute_decision(
        self, decision: Decision, previous_outcomes: list[AttemptOutcome]
    ) -> Result | str:
        """Return the result, or the error class if no call can be made."""
        router = await self.routers.find_router(decision["policy"], decision.get("prices"))
        if router is None:
            return "unknown_policy"
        async with self.requests.open_body(decision) as body:
            if body is None:
                return "request_lost"
            # The router saw the spend before this decision's backlog was executed.
            admitted = await self.state.admit_decision(decision, router)
            if admitted is None:
                return "spend_limit"
            return await self.executor.execute_decision(
                admitted, body, router, self._report_outcome, previous_outcomes=previous_outcomes
            )

    def _report_outcome(self, outcome: AttemptOutcome) -> None:
        self.state.add_outcome(outcome)
        self.publisher.add_outcome(outcome)
        self.metrics.attempts[outcome.get("model"), outcome.get("error")] += 1
