"""The state that the roles of one process share."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self

import structlog

from router import Router
from router.events.codec import encode_json
from router.events.decision import Constraints, Decision
from router.features.extractor import RequestFeatures
from router.model_names import is_model_listed
from router.policy.limits import UNKNOWN_SPEND, Limits
from router.routes import Route
from streams.logs import format_error_location
from streams.metrics import MAX_SERIES, Metrics
from streams.policies.watcher import PolicyWatcher
from streams.settings import Settings
from streams.state.aggregator import Aggregator, Claim, compute_decision_key
from streams.state.inputs import StateInputs
from streams.state.limits import check_limits, iter_session_usage, iter_usage, list_limits
from streams.state.outcomes import decode_outcome
from streams.state.sessions import compute_session_key
from streams.state.spend import Purpose
from streams.state.summary import get_limits_by_tenant, list_usage
from streams.state.synchronizer import Synchronizer

MAX_AGE_S = 5  # half of the ten seconds of spend by which a limit may be overshot
_START_TIMEOUT_S = 10
_STALE_TIMEOUT_S = 30
_METRICS_INTERVAL_S = 1
_METRICS_MAX_LOAD = 0.02  # with many tenants, the interval grows to keep this share of the event loop's time
# What the router derives from the selected route. The other fields describe the request and its body.
_ROUTE_FIELDS = (
    *("tier", "provider", "model", "api", "options", "fallbacks", "fallback_apis"),
    *("output_limits", "council", "constraints"),
)

log = structlog.get_logger()


class SharedState:
    """An async context manager. `get_watcher` returns the started policy watcher."""

    def __init__(
        self, settings: Settings, metrics: Metrics, get_watcher: Callable[[], PolicyWatcher]
    ) -> None:
        self._metrics = metrics
        self._get_watcher = get_watcher
        self._aggregator = Aggregator(settings.state_capacity, self._find_route)
        self._synchronizer = Synchronizer(settings, self._aggregator)
        self._start_time = time.monotonic()
        self._wait_start_time = -math.inf
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        """Return once the state is current. Unless a policy has limits, wait at most `_START_TIMEOUT_S`."""
        self._tasks = [asyncio.create_task(self._synchronize()), asyncio.create_task(self._update_metrics())]
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if self.has_limits() else _START_TIMEOUT_S):
                    await self._wait_for_state()
        except BaseException:
            await self.__aexit__()
            raise
        self._start_time = time.monotonic()
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    @property
    def is_current(self) -> bool:
        """Whether every outcome that was published more than `MAX_AGE_S` ago is counted."""
        return time.monotonic() - self._synchronizer.counted_until <= MAX_AGE_S

    def has_limits(self) -> bool:
        return any(get_limits_by_tenant(self._get_watcher().table).values())

    async def wait_until_current(self) -> bool:
        """Return False if the state is not authorized, or after `_STALE_TIMEOUT_S`.

        The timeout starts at the first call since the state fell behind, so that a broker outage does not
        use it up, and a lasting fault does not delay every batch.
        """
        if not self.is_current:
            if self._wait_start_time <= self._synchronizer.counted_until + MAX_AGE_S:
                self._wait_start_time = time.monotonic()
            deadline = self._wait_start_time + _STALE_TIMEOUT_S
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._wait_for_state()
        return self.is_current

    async def wait_until_caught_up(self) -> None:
        """Wait, without a timeout, until all that is published now is counted."""
        now = time.monotonic()
        while self._synchronizer.counted_until < now:
            await self._synchronizer.wait_for_change()

    def create_inputs(self, *, is_current: bool = True) -> StateInputs:
        """Pass False for `is_current` if other processes cannot see this one's spend."""
        return StateInputs(self._aggregator.tables, self._get_watcher(), is_current and self.is_current)

    def add_claims(self, claims: list[Claim]) -> None:
        self._synchronizer.add_claims(claims)

    def add_outcome(self, outcome: Mapping[str, Any]) -> None:
        """Count an outcome that this process is about to publish."""
        if part := decode_outcome(encode_json(outcome)):  # as the reader will, so that both agree
            self._aggregator.apply_part(part, time.time())

    def is_disabled(self, model: str) -> bool:
        names = self._get_watcher().disabled_models
        return bool(names) and is_model_listed(model, names)

    def is_graded(self, decision_id: str) -> bool:
        """Return whether a judge's call for this decision is among the last `state_capacity`."""
        return compute_decision_key(decision_id) in self._aggregator.tables.graded_decisions

    def get_daily_spend(self, tenant: str, purpose: Purpose | None = None) -> float:
        return self._aggregator.tables.spend.get_daily_spend(tenant, time.time(), purpose)

    def get_monthly_spend(self, tenant: str, purpose: Purpose | None = None) -> float:
        return self._aggregator.tables.spend.get_monthly_spend(tenant, time.time(), purpose)

    def find_reached_limit(self, tenant: str, router: Router | None = None) -> str | None:
        """Return the key of a daily or monthly limit that is reached, `UNKNOWN_SPEND`, or None."""
        return self._check_limits(self._list_limits(tenant, router), tenant, None).get("spend_limit")

    async def admit_decision(self, decision: Decision, router: Router) -> Decision | None:
        """Return the decision to execute now, or None if a limit was reached since it was routed.

        With `on_limit = "cheapest"`, the result can be a copy on another model. `router` made `decision`.
        """
        limits = self._list_limits(decision["tenant"], router)
        if not limits or decision["status"] == "refused":
            return decision
        find_constraints = partial(self._check_limits, limits, decision["tenant"], decision["session_id"])
        if (constraints := find_constraints()).get("spend_limit") == UNKNOWN_SPEND:
            await self._wait_for_state()
            constraints = find_constraints()
        if not constraints:
            return decision
        if constraints["on_limit"] == "cheapest" and "spend_limit" in decision["constraints"]:
            return decision
        self._metrics.limited_requests[constraints["spend_limit"]] += 1
        if names := self._get_watcher().disabled_models:
            constraints["disabled_models"] = list(names)
        return _reroute_decision(decision, router, constraints)

    def is_over_limit(self, decision: Decision, router: Router) -> bool:
        """Return whether a limit that refuses is known to be reached. `router` made `decision`."""
        if not (limits := self._list_limits(decision["tenant"], router)):
            return False
        constraints = self._check_limits(limits, decision["tenant"], decision["session_id"])
        return constraints.get("on_limit") == "refuse" and constraints["spend_limit"] != UNKNOWN_SPEND

    def _list_limits(self, tenant: str, router: Router | None) -> list[Limits]:
        """Return the live limits. The routing worker's `--policy`, in `router`, replaces this process's."""
        table = self._get_watcher().table
        routers = table.list_routers(tenant)
        if router and all(live.policy.version != router.policy.version for live in routers):
            routers = [router if live is table.local_router else live for live in routers]
        return list_limits(routers)

    def _find_route(self, tenant: str, model: str) -> Route | None:
        routes = (
            router.routes.find_route(model) for router in self._get_watcher().table.list_routers(tenant)
        )
        return next(filter(None, routes), None)

    def _check_limits(self, limits: list[Limits], tenant: str, session_id: str | None) -> Constraints:
        tables = self._aggregator.tables
        usages = list(iter_usage(tables.spend, tenant, limits, time.time()))
        if session_id:
            session = tables.sessions.get(compute_session_key(tenant, session_id))
            usages += iter_session_usage(session, tenant, limits)
        return check_limits(usages, self.is_current)

    async def _wait_for_state(self) -> None:
        while not self.is_current and not self._synchronizer.access_error:
            await self._synchronizer.wait_for_change()

    async def _synchronize(self) -> None:
        while True:
            try:
                await self._synchronizer.run_forever()
            except Exception as error:
                log.error("the state failed; retrying", error=format_error_location(error))
                await asyncio.sleep(MAX_AGE_S)

    async def _update_metrics(self) -> None:
        metrics = self._metrics
        while True:
            start_time = time.monotonic()
            watcher = self._get_watcher()
            self._aggregator.evict_entries()  # `add_outcome` adds entries while the reader is disconnected
            usages = list_usage(
                self._aggregator.tables.spend, get_limits_by_tenant(watcher.table), MAX_SERIES
            )
            metrics.spend = {(usage.tenant, usage.limit): usage.spend_usd for usage in usages}
            metrics.spend_limits = {(usage.tenant, usage.limit): usage.limit_usd for usage in usages}
            metrics.state_age_s = time.monotonic() - max(self._synchronizer.counted_until, self._start_time)
            metrics.unpriced_outcomes = self._aggregator.unpriced_count
            metrics.disabled_models = dict.fromkeys(watcher.disabled_models, 1)
            await asyncio.sleep(max(_METRICS_INTERVAL_S, (time.monotonic() - start_time) / _METRICS_MAX_LOAD))


def _reroute_decision(decision: Decision, router: Router, constraints: Constraints) -> Decision | None:
    """Route `decision` again, at the prices that its call will be billed at."""
    features = RequestFeatures(
        decision["features"], decision["matches"], decision["constraints"] | constraints
    )
    rerouted: Mapping[str, Any] = router.decide_from_features(features, {**decision, "ts": datetime.now(UTC)})
    if rerouted["status"] == "refused":
        return None
    return {**decision, **{name: rerouted.get(name) for name in _ROUTE_FIELDS}}  # type: ignore[return-value]
