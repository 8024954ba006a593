"""A council's first two rounds, in which members answer and review, and the plan for its last."""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import dataclass
from random import Random

from router.events.decision import CouncilDecision
from router.events.outcome import CouncilOutcome
from router.features.tokens import get_token_estimator
from router.routes import Route
from streams.execution.answers import read_answers
from streams.execution.attempt_tracker import Target
from streams.execution.checks.built_in import is_refusal
from streams.execution.comparison import assign_labels, format_answer
from streams.execution.context import ExecutionContext
from streams.execution.council import prompts
from streams.execution.council.budget import CouncilBudget
from streams.execution.council.reviews import Review, parse_review, summarize_reviews
from streams.execution.fallbacks import FallbackPlan
from streams.providers.errors import ProviderError


@dataclass(slots=True, repr=False)
class _Draft:
    """A member's answer."""

    target: Target
    payload: bytes
    text: str
    is_refusal: bool


class ChairmanPlan:
    """The last round. If the chairman fails, the best-ranked members take its place in turn."""

    def __init__(
        self,
        context: ExecutionContext,
        budget: CouncilBudget,
        drafts: list[_Draft],
        summary: CouncilOutcome,
        protocol: str | None,
    ) -> None:
        self._context = context
        self._budget = budget
        self._outcome_fields = {"council": summary} if summary else {}
        ranks = summary.get("ranks") or {}
        self._drafts = sorted(drafts, key=lambda draft: ranks.get(draft.target.route.model, math.inf))
        texts = (draft.text for draft in self._drafts)
        self._prompt = prompts.build_synthesis_prompt(texts, protocol, is_ranked=bool(ranks))
        self._routes = _sort_chairman_first(context, [draft.target.route for draft in self._drafts])
        self._error_count = 0

    def find_target(self) -> Target | None:
        context = self._context
        if self._error_count > context.router.policy.max_fallbacks:
            return None
        for route in self._routes:
            limits = self._budget.plan_synthesis(route, _estimate_tokens(self._prompt))
            if limits and context.can_call(route.model):
                target = prompts.prepare_chairman(context.build_target(route, limits[route]), self._prompt)
                target.tier = context.decision["tier"]
                target.outcome_fields |= self._outcome_fields
                return target
        return None

    def record_error(self, route: Route, error_class: str, was_sent: bool) -> None:
        self._error_count += was_sent
        self._routes.remove(route)

    def escalate(self, route: Route) -> bool:
        return False

    def select_best_answer(self) -> tuple[Target, bytes]:
        """Return the best-ranked member's answer, for use if no chairman can write one."""
        draft = self._drafts[0]
        draft.target.tier = self._context.decision["tier"]
        draft.target.outcome_fields = {"council_role": "selection", **self._outcome_fields}
        return draft.target, draft.payload


async def run_deliberation(
    context: ExecutionContext, council: CouncilDecision, fallbacks: FallbackPlan
) -> ChairmanPlan | None:
    """Collect and rank the members' answers. Return None if one model of `fallbacks` must answer instead."""
    members = _list_members(context, council)
    if len(members) < 2 or context.has_side_effects():
        return None
    budget = CouncilBudget(context)
    limits = budget.plan_answers(members, members[0])
    targets = [prompts.prepare_member(context.build_target(*item)) for item in limits.items()]
    results = await _fetch_responses(context, targets)
    drafts = [
        _read_draft(target, result)
        for target, result in zip(targets, results, strict=True)
        if isinstance(result, bytes)
    ]
    # An empty answer or a refusal is dropped, unless there is no other kind.
    drafts = [draft for draft in drafts if draft.text and not draft.is_refusal] or drafts
    if not drafts:
        _record_errors(fallbacks, targets, results)
        return None
    summary = await _review_drafts(context, budget, drafts)
    return ChairmanPlan(context, budget, drafts, summary, council["recommended_protocol"])


def _list_members(context: ExecutionContext, council: CouncilDecision) -> list[Route]:
    models = filter(context.can_call, dict.fromkeys(council["recommended_models"]))
    return _sort_chairman_first(
        context, [route for model in models for route in context.list_routes(model)[:1]]
    )


def _sort_chairman_first(context: ExecutionContext, routes: Iterable[Route]) -> list[Route]:
    return sorted(routes, key=lambda route: route.model != context.decision["model"])


def _record_errors(
    fallbacks: FallbackPlan, targets: list[Target], results: list[bytes | ProviderError]
) -> None:
    """Exclude the members that failed from `fallbacks`, or every model after a caller's mistake."""
    for target, error in zip(targets, results, strict=True):
        assert isinstance(error, ProviderError)
        fallbacks.record_error(target.route, error.error_class, was_sent=False)
        if not error.can_fall_back:
            fallbacks.exclude_all_models()


def _read_draft(target: Target, payload: bytes) -> _Draft:
    answer = read_answers(target.api, payload)[0]
    return _Draft(target, payload, format_answer(answer), is_refusal(answer))


async def _review_drafts(
    context: ExecutionContext, budget: CouncilBudget, drafts: list[_Draft]
) -> CouncilOutcome:
    texts = {draft.target.route.model: draft.text for draft in drafts}
    chairman = context.decision["model"] or ""
    if len(set(texts.values())) == 1:  # there is nothing to rank
        return {"value_added": 0.0} if len(texts) > 1 and chairman in texts and texts[chairman] else {}
    routes = _sort_chairman_first(context, [draft.target.route for draft in drafts])
    prompt_tokens = _estimate_tokens(prompts.build_review_prompt(assign_labels(texts.values())))
    reviewers = [route for route in routes if context.can_call(route.model)]
    limits = budget.plan_reviews(reviewers, routes[0], prompt_tokens)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(_fetch_review(context, *item, texts)) for item in limits.items()]
    return summarize_reviews([review for task in tasks if (review := task.result())], chairman)


async def _fetch_review(
    context: ExecutionContext, route: Route, output_limit: int, texts: dict[str, str]
) -> Review | None:
    """Each reviewer sees its own order, so that a preference for a position favors no model."""
    random = Random(f"{context.decision['decision_id']} {route.model}")
    models_by_label = assign_labels(random.sample(sorted(texts), len(texts)))
    prompt = prompts.build_review_prompt({label: texts[model] for label, model in models_by_label.items()})
    target = prompts.prepare_reviewer(context.build_target(route, output_limit), prompt)
    result = await _fetch_response(context, target)
    if isinstance(result, ProviderError):
        return None
    return parse_review(route.model, read_answers(target.api, result)[0].text, models_by_label)


async def _fetch_responses(context: ExecutionContext, targets: list[Target]) -> list[bytes | ProviderError]:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(_fetch_response(context, target)) for target in targets]
    return [task.result() for task in tasks]


async def _fetch_response(context: ExecutionContext, target: Target) -> bytes | ProviderError:
    with context.start_attempt(target) as attempt:
        return await attempt.call.fetch_response()
    assert attempt.error
    return attempt.error


def _estimate_tokens(text: str) -> int:
    return get_token_estimator().estimate_tokens(text.encode())
