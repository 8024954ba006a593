"""Selects the next model to call: the decision's, a fallback after an error, or a stronger one."""

from collections.abc import Sequence
from copy import replace
from typing import Protocol

from router.events.attempt import AttemptOutcome
from router.routes import Route
from streams.execution.attempt import CANCELED
from streams.execution.attempt_tracker import Target
from streams.execution.context import ExecutionContext

# These errors concern the account, so the provider's other models would fail too.
_ACCOUNT_ERRORS = ("authentication", "quota")


class Plan(Protocol):
    """A sequence of calls, each of which can produce the answer."""

    def find_target(self) -> Target | None:
        """Return the next call, or None if there is none."""

    def record_error(self, route: Route, error_class: str, was_sent: bool) -> None: ...

    def escalate(self, route: Route) -> bool:
        """Exclude all but the tiers above `route`. Return False, and change nothing, if none can serve."""


class FallbackPlan:
    """The decision's model and fallbacks, within `max_fallbacks`, `max_escalations` and the budget."""

    def __init__(self, context: ExecutionContext, previous_outcomes: Sequence[AttemptOutcome] = ()) -> None:
        self.is_over_budget = False  # a model was skipped because the rest of the budget does not cover it
        self._context = context
        decision = context.decision
        self._models = [decision["model"] or "", *decision["fallbacks"]]
        ranks = context.router.routes.ranks
        self._start_rank = ranks.get(decision["tier"] or "", len(ranks))
        self._min_rank = 0
        self._min_context_window = 0
        self._error_count = 0
        self._escalation_count = 0
        for outcome in previous_outcomes:
            self._restore_outcome(outcome)

    def find_target(self) -> Target | None:
        if self._error_count > self._context.router.policy.max_fallbacks:
            return None
        route = self._find_route(self._start_rank, self._min_rank)
        return self._context.build_target(route, self._compute_output_limit(route)) if route else None

    def record_error(self, route: Route, error_class: str, was_sent: bool) -> None:
        self._error_count += was_sent
        self._exclude_model(route.model)
        if error_class == "context_length":
            self._min_context_window = route.spec.context_window + 1
        elif error_class in _ACCOUNT_ERRORS and route.provider:
            self._models = [model for model in self._models if not model.startswith(f"{route.provider}/")]

    def exclude_all_models(self) -> None:
        self._models = []

    def escalate(self, route: Route) -> bool:
        checks = self._context.router.policy.checks
        # The provider has already stored the rejected answer or run its tools, which must not happen twice.
        if not checks or self._escalation_count >= checks.max_escalations or self._context.has_side_effects():
            return False
        models = self._models
        self._exclude_model(route.model)
        if self._find_route(route.rank + 1, route.rank + 1) is None:
            self._models = models
            return False
        self._escalation_count += 1
        self._start_rank = route.rank + 1
        self._min_rank = route.rank + 1
        return True

    def _exclude_model(self, model: str) -> None:
        self._models = [other for other in self._models if other != model]

    def _restore_outcome(self, outcome: AttemptOutcome) -> None:
        route = self._select_route(outcome.get("model") or "", self._start_rank)
        if route is None or outcome.get("council_role"):
            return
        if (error_class := outcome.get("error")) and error_class != CANCELED:
            self.record_error(route, error_class, was_sent=True)
        elif outcome.get("failed_check"):
            self.escalate(route)

    def _find_route(self, start_rank: int, min_rank: int) -> Route | None:
        """Return the first route that can be called, at most `max_fallbacks` tiers above `start_rank`.

        Skipped models do not count as fallbacks, so without this limit an outage would reach the top tier.
        """
        context = self._context
        for model in self._models:
            route = self._select_route(model, start_rank)
            if (
                route
                and route.rank >= min_rank
                and route.spec.context_window >= self._min_context_window
                and (route.rank <= start_rank or self._is_within_tier_limit(route, start_rank))
                and context.can_call(model)
                and self._is_affordable(route)
            ):
                return route
        return None

    def _select_route(self, model: str, start_rank: int) -> Route | None:
        """Return the route of `model` in the nearest tier from `start_rank` up, or else in its highest."""
        routes = self._context.list_routes(model)
        return next((route for route in routes if route.rank >= start_rank), routes[-1] if routes else None)

    def _is_within_tier_limit(self, route: Route, start_rank: int) -> bool:
        """Tiers without a fallback for this request are not counted."""
        routes = [self._select_route(model, start_rank) for model in self._context.decision["fallbacks"]]
        ranks = {other.rank for other in routes if other and start_rank < other.rank <= route.rank}
        return len(ranks) <= self._context.router.policy.max_fallbacks

    def _is_affordable(self, route: Route) -> bool:
        if (remaining_usd := self._get_unchecked_budget(route)) is None:
            return True
        is_affordable = route.compute_cost(self._context.requirements.usage) <= remaining_usd
        self.is_over_budget |= not is_affordable
        # The limit is not positive if the input, as billed, fills the model's context window.
        return is_affordable and (self._compute_output_limit(route) or 0) > 0

    def _compute_output_limit(self, route: Route) -> int | None:
        """Return the limit that the rest of the budget allows, or None to keep the decision's."""
        context = self._context
        if (remaining_usd := self._get_unchecked_budget(route)) is None:
            return None
        requirements = replace(context.requirements, budget_usd=remaining_usd)
        return requirements.compute_output_limit(route, context.decision["constraints"].get("max_tokens"))

    def _get_unchecked_budget(self, route: Route) -> float | None:
        """Return the rest of the budget, or None if there is no budget or the router's check still holds."""
        context = self._context
        if (remaining_usd := context.get_remaining_budget()) is None:
            return None
        return remaining_usd if context.tracker.spent_usd or not context.has_routed_prices(route) else None
