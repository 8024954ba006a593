"""Numbers a decision's attempts, reports their outcomes and totals their cost."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, cast

from router.events.attempt import AttemptOutcome
from router.events.decision import Decision
from router.events.response import Response
from router.events.types import Api
from router.pricing.rates import PICODOLLARS_PER_USD
from router.routes import Route
from streams.execution.result import Result, build_response
from streams.providers.errors import ProviderError

type ReportOutcome = Callable[[AttemptOutcome], None]


@dataclass(slots=True, repr=False)
class Target:
    """The arguments of one call."""

    route: Route
    api: Api
    body: dict[str, Any]
    tier: str | None
    outcome_fields: dict[str, Any] = field(default_factory=dict)
    attempt_number: int = 0  # set when its outcome is reported


class AttemptTracker:
    def __init__(
        self,
        decision: Decision,
        report_outcome: ReportOutcome,
        previous_outcomes: Sequence[AttemptOutcome] = (),
    ) -> None:
        self.input_tokens_by_model: dict[str, int] = {}  # of the caller's own request, as billed
        self._decision = decision
        self._report_outcome = report_outcome
        self._picodollars = 0
        self._attempt_number = 0
        self._has_reported_error = False
        self._last_failure: tuple[Target, ProviderError] | None = None
        for outcome in {outcome.get("attempt") or 1: outcome for outcome in previous_outcomes}.values():
            self._add_outcome(outcome)

    @property
    def spent_usd(self) -> float:
        return self._picodollars / PICODOLLARS_PER_USD

    def record_outcome(self, model: str, fields: Mapping[str, Any]) -> int:
        """Report an attempt, and return its number. Attempts are numbered in the order in which they end."""
        decision = self._decision
        outcome = cast(
            AttemptOutcome,
            {
                "decision_id": decision["decision_id"],
                "model": model,
                "attempt": self._attempt_number + 1,
                "cost_usd": 0.0,
                **fields,
                "tenant": decision["tenant"],
                "session_id": decision["session_id"],
                "ts": datetime.now(UTC),
            },
        )
        self._add_outcome(outcome)
        self._has_reported_error |= "error" in fields
        self._report_outcome(outcome)
        return self._attempt_number

    def record_failure(self, target: Target, error: ProviderError) -> None:
        """Keep `error` for the response, unless it only says that a model was skipped after a failure."""
        if error.was_sent or not error.can_fall_back or self._last_failure is None:
            self._last_failure = (target, error)

    def build_answer(self, target: Target, payload: bytes, failed_check: str | None = None) -> Result:
        event = self._build_event(target)
        event["status"] = "ok"
        event["failed_check"] = failed_check
        return Result(event, payload)

    def build_failure(self, default_error: str, *, use_last_error: bool = True) -> Result:
        """Return the last provider error, or else `default_error`.

        If no attempt has failed, an outcome without a call is reported, so that the store shows the failure.
        """
        target, error = self._last_failure if use_last_error and self._last_failure else (None, None)
        error_class = error.error_class if error else default_error
        if not self._has_reported_error and (model := self._decision["model"]):
            self.record_outcome(model, {"error": error_class})
        event = self._build_event(target)
        event["error"] = error_class
        return Result(event, error.body if error else b"", error)

    def _add_outcome(self, outcome: AttemptOutcome) -> None:
        self._attempt_number = max(self._attempt_number, outcome.get("attempt") or 1)
        self._picodollars += round((outcome.get("cost_usd") or 0) * PICODOLLARS_PER_USD)
        if outcome.get("council_role") in (None, "member") and (model := outcome.get("model")):
            self.input_tokens_by_model[model] = outcome.get("input_tokens") or 0

    def _build_event(self, target: Target | None) -> Response:
        event = build_response(self._decision)
        event["cost_usd"] = self.spent_usd
        event["attempts"] = self._attempt_number
        if target:
            event["provider"] = target.route.provider
            event["model"] = target.route.model
            event["tier"] = target.tier
            event["api"] = target.api
        return event
