"""What the steps of one decision's execution share: its body, budget, deadline and attempts."""

import time
from collections.abc import Callable, Mapping
from copy import replace
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any

from router.eligibility import RequestRequirements
from router.events.decision import Decision
from router.features.extractor import RequestFeatures
from router.forwarding import build_body, get_api
from router.router import Router
from router.routes import Route
from streams.execution.attempt import Attempt
from streams.execution.attempt_tracker import AttemptTracker, Target
from streams.providers.client import ProviderClient

# A proxy can accept these in any API, in which case the router binds the request to no provider.
SIDE_EFFECT_KEYS = ("conversation", "thread", "mcp_servers", "container")


@dataclass(repr=False)
class ExecutionContext:
    decision: Decision
    body: Mapping[str, Any]
    router: Router
    tracker: AttemptTracker
    client: ProviderClient
    is_disabled: Callable[[str], bool] | None
    headers: Mapping[str, str] | None
    is_over_limit: Callable[[Decision, Router], bool] | None = None

    @cached_property
    def _routed_requirements(self) -> RequestRequirements:
        decision = self.decision
        features = RequestFeatures(decision["features"], decision["matches"], decision["constraints"])
        # A provider bills at today's rates, whatever the request's `ts`.
        return self.router.eligibility.build_requirements(features, datetime.now(UTC))

    @property
    def requirements(self) -> RequestRequirements:
        """The router's estimate of the request, with the input raised to what an attempt was billed for."""
        requirements = self._routed_requirements
        billed_counts = [
            token_count / route.token_factor
            for model, token_count in self.tracker.input_tokens_by_model.items()
            for route in self.list_routes(model)[:1]
        ]
        input_tokens = max([requirements.usage.input_tokens, *billed_counts])
        return replace(requirements, usage=replace(requirements.usage, input_tokens=input_tokens))

    def get_remaining_budget(self) -> float | None:
        """Return the USD that the attempts so far have left, or None if there is no budget."""
        budget_usd = self._routed_requirements.budget_usd
        return None if budget_usd is None else budget_usd - self.tracker.spent_usd

    def has_routed_prices(self, route: Route) -> bool:
        """Return whether `route` costs now what it did at the request's `ts`, which the router used."""
        usage = self._routed_requirements.usage
        get_rates = partial(route.get_rates, input_tokens=usage.input_tokens, service_tier=usage.service_tier)
        return get_rates(self.decision["ts"]) == get_rates(usage.ts)

    def get_remaining_time(self) -> float | None:
        """Return the seconds until the deadline, or None if there is none."""
        deadline = self.decision.get("deadline")
        return deadline.timestamp() - time.time() if deadline else None

    def is_past_deadline(self) -> bool:
        remaining_s = self.get_remaining_time()
        return remaining_s is not None and remaining_s <= 0

    def has_side_effects(self) -> bool:
        """Return whether a call can change state at the provider: a stored conversation, or its own tools."""
        constraints = self.decision["constraints"]
        has_provider_tools = "provider" in constraints and "tools" in constraints.get("needs", ())
        return has_provider_tools or any(self.body.get(key) for key in SIDE_EFFECT_KEYS)

    def can_call(self, model: str) -> bool:
        """Return whether `model` is enabled and its circuit is closed."""
        return not (self.is_disabled and self.is_disabled(model)) and self.client.is_available(model)

    def list_routes(self, model: str) -> list[Route]:
        """Return the routes of `model`, lowest tier first; none if it has no price."""
        routes = self.router.routes
        return routes.get_routes(model) or list(filter(None, [routes.find_route(model)]))

    def build_target(self, route: Route, output_limit: int | None = None) -> Target:
        """Return the call of `route`. `output_limit` replaces that of the decision and of the request."""
        decision = self.decision
        if output_limit is not None:
            decision = decision.copy()
            decision["output_limits"] = {route.model: output_limit}
        body = build_body(self.body, decision, route.model)
        return Target(route, get_api(decision, route.model), body, route.tier)

    def build_caller_body(self, target: Target) -> dict[str, Any]:
        """Return the caller's request for `target`, without a council's drafts and instructions."""
        is_council_call = "council_role" in target.outcome_fields
        return self.build_target(target.route).body if is_council_call else target.body

    def start_attempt(self, target: Target) -> Attempt:
        call = self.client.create_call(
            target.route.model,
            target.api,
            target.body,
            tenant=self.decision["tenant"],
            timeout_s=self.get_remaining_time(),
            headers=self.headers,
        )
        call.find_admission_error = partial(self._find_admission_error, target.route.model)
        return Attempt(target, call, self.tracker)

    def _find_admission_error(self, model: str) -> str | None:
        """Return the error class if a limit was reached, or `model` disabled, since the decision."""
        if self.is_over_limit and self.is_over_limit(self.decision, self.router):
            return "spend_limit"
        return "model_disabled" if self.is_disabled and self.is_disabled(model) else None
