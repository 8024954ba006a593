"""Prices a logged call, routes its prompt, and prices the same tokens on the policy's model."""

from copy import replace
from datetime import datetime
from enum import StrEnum, auto
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from analytics.audit.calls import MIN_UNIQUE_ID_CHARS, LoggedCall
from analytics.audit.messages_api import restore_api
from router.errors import BadEvent, TurnoutError
from router.events.codec import validate_event
from router.events.request import DEFAULT_TENANT, Request
from router.events.types import MAX_COUNT
from router.features.extractor import RequestFeatures
from router.pricing.rates import Usage
from router.router import Router
from router.routes import TYPICAL_OUTPUT_TOKENS, Route

_PLAIN_KEYS = frozenset({"messages", "temperature", "top_p", "max_tokens", "max_completion_tokens"})
_PLAIN_ROLES = ("system", "developer", "user", "assistant")


class Status(StrEnum):
    """What the projection does with a call. Only a `MOVED` call is priced on another model."""

    MOVED = auto()
    KEPT = auto()
    REFUSED = auto()
    NO_USAGE = auto()
    UNPRICED = auto()
    UNREADABLE_PROMPT = auto()
    NO_PROMPT = auto()
    NOT_GENERATION = auto()
    CACHE_HIT = auto()
    FAILED = auto()


class CallRecord(msgspec.Struct, gc=False):
    """A row of the audit's database. It has no prompt. A cost is None if it is unknown or does not apply."""

    identity: int | None  # equal for all rows that record one call
    call_id: str | None
    ts: float
    tenant: str | None
    tenant_name: str | None
    workload: str | None
    name: str | None
    session_id: str | None
    model: str | None
    alias: str | None
    input_tokens: float
    output_tokens: float
    cache_read_tokens: float
    logged_cost: float | None
    list_cost: float | None = None  # the tokens at the logged model's prices
    status: str = ""
    target_model: str | None = None
    moved_cost: float | None = None
    # For a moved call, what the cache would save on the target. For a kept call, what it saved.
    cache_discount: float = 0
    estimated_cost: float | None = None  # these two are from the prompt, if the log has no tokens
    estimated_target_cost: float | None = None
    is_testable: int = 0  # 1 if a trial can send the request again
    lacks_batch_rates: int = 0
    is_translated: int = 0  # 1 if the logged model cannot read the body without a translating proxy


class _LoggedModel(NamedTuple):
    name: str | None
    route: Route | None


class Projector:
    def __init__(self, router: Router) -> None:
        if router.policy.council:
            raise TurnoutError(
                f"--policy: expected a score or learned policy, got the council policy {router.policy.name}, "
                "whose cost depends on answers that no log has"
            )
        self._router = router
        self.resolve_model = lru_cache(maxsize=1024)(self._resolve_model)

    def project_call(self, call: LoggedCall, index: int) -> CallRecord:
        """`index` seeds the exploration draw of a call that has no id."""
        model, route = self.resolve_model(call.model)
        usage = call.usage
        record = CallRecord(
            _compute_identity(call),
            call.id,
            usage.ts.timestamp(),
            call.tenant,
            call.tenant_name,
            call.workload,
            call.name,
            call.session_id,
            model,
            call.alias,
            usage.input_tokens,
            usage.output_tokens,
            usage.cache_read_tokens,
            call.cost_usd,
        )
        # A tool can count the input of a call that the provider rejected, and so did not bill.
        is_billed = not call.is_cache_hit and (
            usage.output_tokens or (usage.input_tokens and not call.is_failed)
        )
        if route and is_billed:
            record.list_cost = route.prices.compute_cost(usage)
            record.lacks_batch_rates = int(call.cost_usd is None and _lacks_batch_rates(route, usage))
        if route and call.is_rebuilt:
            restore_api(call, route, self._router)
        features = self._extract_features(call, model) if call.body else None
        if features:
            record.workload = features.workload
        if call.is_failed or call.is_cache_hit:
            status = Status.FAILED if call.is_failed else Status.CACHE_HIT
        elif features:
            status = self._route_call(call, features, route, record, call.id or str(index))
        elif call.is_generation:
            status = Status.UNREADABLE_PROMPT if call.body or call.is_prompt_unreadable else Status.NO_PROMPT
        else:
            status = Status.NOT_GENERATION
        record.status = str(status)
        return record

    def _resolve_model(self, name: str | None) -> _LoggedModel:
        """A proxy prefixes the protocol that it used, as in `openai/acme/large`."""
        if name is None:
            return _LoggedModel(None, None)
        routes = self._router.routes
        route = routes.find_route(name)
        prefix, _, bare_name = name.partition("/")
        if route is None and bare_name and (prefix == "openai" or routes.get_routes(bare_name)):
            route = routes.find_route(bare_name)
        return _LoggedModel(route.model if route else name, route)

    def _extract_features(self, call: LoggedCall, model: str | None) -> RequestFeatures | None:
        try:
            return self._router.extract_features(build_request(call, model))
        except BadEvent:
            return None

    def _route_call(
        self, call: LoggedCall, features: RequestFeatures, route: Route | None, record: CallRecord, key: str
    ) -> Status:
        usage = call.usage
        if (target := self._select_target(call, features, key)) is None:
            return Status.REFUSED
        record.target_model = target.model
        if route:
            record.is_translated = int(
                not self._router.eligibility.get_api(route, features.constraints.get("api"))
            )
            is_bound = "provider" in features.constraints
            record.is_testable = int(not (call.is_truncated or record.is_translated or is_bound))
        if not usage.input_tokens:  # pricing only the output would overstate the saving
            if route and call.cost_usd is None and not usage.output_tokens:
                usage = _estimate_usage(features, usage)
                record.estimated_cost = route.prices.compute_cost(usage)
                record.estimated_target_cost = target.prices.compute_cost(usage)
            return Status.NO_USAGE
        if usage.cache_read_tokens or usage.cache_write_tokens:
            uncached_cost = target.prices.compute_cost(remove_caching(usage))
            record.cache_discount = max(0, uncached_cost - target.prices.compute_cost(usage))
        else:
            uncached_cost = target.prices.compute_cost(usage)
        if target.model == record.model:
            return Status.KEPT
        record.moved_cost = uncached_cost
        record.lacks_batch_rates |= _lacks_batch_rates(target, usage)
        return Status.MOVED

    def _select_target(self, call: LoggedCall, features: RequestFeatures, key: str) -> Route | None:
        """Route by the logged size if the log has only part of the prompt, or if that size does not fit."""
        input_tokens = int(call.usage.input_tokens)
        if not call.is_truncated:
            target = self._route_features(features, call.usage.ts, key)
            if not target or input_tokens <= (target.spec.max_input_tokens or target.spec.context_window):
                return target
        features.numeric["input_tokens"] = max(features.numeric["input_tokens"], input_tokens)
        return self._route_features(features, call.usage.ts, key)

    def _route_features(self, features: RequestFeatures, ts: datetime, key: str) -> Route | None:
        router = self._router
        if not router.policy.exploration:  # only a draw needs the whole decision
            return router.selector.select_route(features, ts)[0].route
        decision = router.decide_from_features(features, {"id": key, "ts": ts, "tenant": features.tenant})
        return router.routes.find_route(decision["model"]) if decision["model"] else None


def build_request(call: LoggedCall, model: str | None) -> Request:
    """Return the request that `call` would have been. Raises `BadEvent` if its body is invalid."""
    assert call.body
    body: Any = dict(call.body) if _is_plain(call.body) else validate_event(Request, call.body)
    if not (body.get("messages") or body.get("input") or body.get("contents") or body.get("prompt")):
        raise BadEvent("a request needs a prompt, got none")
    body["model"] = model
    body["tenant"] = call.tenant or DEFAULT_TENANT
    if call.workload:
        body["workload"] = call.workload
    request: Request = body
    return request


def remove_caching(usage: Usage) -> Usage:
    """Return `usage` as a model with no cached prefix is billed for it."""
    return Usage(
        usage.ts,
        usage.input_tokens,
        usage.output_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        service_tier=usage.service_tier,
    )


def _is_plain(body: dict[str, Any]) -> bool:
    """Return whether `body` is only text messages and basic parameters, which need no further validation."""
    messages = body.get("messages")
    if type(messages) is not list or not _PLAIN_KEYS.issuperset(body):
        return False
    for key in ("max_tokens", "max_completion_tokens"):
        if key in body and not (type(body[key]) is int and 0 <= body[key] <= MAX_COUNT):
            return False
    for message in messages:
        if type(message) is not dict or len(message) != 2:
            return False
        if message.get("role") not in _PLAIN_ROLES or type(message.get("content")) is not str:
            return False
    return True


def _compute_identity(call: LoggedCall) -> int | None:
    """Hash the id to 63 bits, with more of the call if the id alone may not be unique."""
    if call.id is None:
        return None
    usage = call.usage
    key = f"{call.id}\0{usage.output_tokens}"
    if len(call.id) < MIN_UNIQUE_ID_CHARS:
        key += f"\0{usage.input_tokens}\0{usage.ts.timestamp() // 60}"
    return xxh3_64_intdigest(key.encode(errors="replace")) >> 1


def _lacks_batch_rates(route: Route, usage: Usage) -> bool:
    return usage.service_tier == "batch" and "batch" not in route.prices.service_tiers


def _estimate_usage(features: RequestFeatures, usage: Usage) -> Usage:
    output_tokens = min(features.constraints.get("max_tokens", TYPICAL_OUTPUT_TOKENS), TYPICAL_OUTPUT_TOKENS)
    answer_count = features.constraints.get("answers", 1)
    return replace(
        usage, input_tokens=features.numeric["input_tokens"], output_tokens=answer_count * output_tokens
    )
