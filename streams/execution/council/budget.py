"""Divides a decision's budget among a council's three rounds.

The calls of a round run concurrently, so each is priced at its output limit, and later rounds are reserved.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from copy import replace

from router.routes import Route
from streams.execution.context import ExecutionContext

_MIN_ANSWER_TOKENS = 400
_MIN_REVIEW_TOKENS = 256
_MAX_REVIEW_TOKENS = 4096  # mostly for reasoning
_INSTRUCTION_TOKENS = 250
_DELIMITER_TOKENS = 30  # for each answer


class CouncilBudget:
    """Each method returns output limits that the rest of the budget covers. None means no change."""

    def __init__(self, context: ExecutionContext) -> None:
        self._context = context
        self._requested_limit = context.decision["constraints"].get("max_tokens")
        self._min_answer_limit = min(_MIN_ANSWER_TOKENS, self._requested_limit or _MIN_ANSWER_TOKENS)
        self._answer_limit = 0

    def plan_answers(self, members: Sequence[Route], chairman: Route) -> dict[Route, int | None]:
        """Return the limit of each member that the budget covers. The most expensive are dropped first."""
        if self._context.get_remaining_budget() is None:
            return dict.fromkeys(members)
        members = self._sort_by_cost(members, first=chairman)

        def compute_total(limit: int) -> float:
            prompt_tokens = _INSTRUCTION_TOKENS + len(members) * (limit + _DELIMITER_TOKENS)
            return self._compute_chairman_cost(chairman, prompt_tokens, limit) + sum(
                self._compute_cost(route, 0, limit)
                + self._compute_cost(route, prompt_tokens, _MIN_REVIEW_TOKENS)
                for route in members
            )

        while len(members) > 1:
            max_limit = max(self._get_max_answer_limit(route, 0) for route in members)
            self._answer_limit = self._find_limit(compute_total, max_limit)
            if self._answer_limit >= self._min_answer_limit:
                return {
                    route: min(self._answer_limit, self._get_max_answer_limit(route, 0)) for route in members
                }
            members.pop()
        return {}

    def plan_reviews(
        self, reviewers: Sequence[Route], chairman: Route, prompt_tokens: int
    ) -> dict[Route, int]:
        """Return the limit of each reviewer that the budget covers, after the chairman's share."""
        reviewers = self._sort_by_cost(reviewers)
        reserved_usd = self._compute_chairman_cost(chairman, prompt_tokens, self._answer_limit)

        def compute_total(limit: int) -> float:
            return reserved_usd + sum(self._compute_cost(route, prompt_tokens, limit) for route in reviewers)

        while (
            reviewers and (limit := self._find_limit(compute_total, _MAX_REVIEW_TOKENS)) < _MIN_REVIEW_TOKENS
        ):
            reviewers.pop()
        limits = {route: min(limit, self._get_model_limit(route, prompt_tokens)) for route in reviewers}
        return {route: own_limit for route, own_limit in limits.items() if own_limit > 0}

    def plan_synthesis(self, chairman: Route, prompt_tokens: int) -> dict[Route, int | None]:
        """Return the limit of `chairman`, or nothing if the budget does not cover it."""
        if self._context.get_remaining_budget() is None:
            return {chairman: None}
        limit = self._find_limit(
            lambda limit: self._compute_chairman_cost(chairman, prompt_tokens, limit),
            self._get_max_answer_limit(chairman, prompt_tokens),
        )
        return {chairman: limit} if limit >= self._min_answer_limit else {}

    def _find_limit(self, compute_total: Callable[[int], float], max_limit: int) -> int:
        """Return the highest limit up to `max_limit` whose total the budget covers, or 0."""
        remaining_usd = self._context.get_remaining_budget()
        if remaining_usd is None:
            return max_limit
        return bisect_right(range(1, max_limit + 1), remaining_usd, key=compute_total)

    def _sort_by_cost(self, routes: Sequence[Route], first: Route | None = None) -> list[Route]:
        usage = self._context.requirements.usage
        return sorted(routes, key=lambda route: (route is not first, route.compute_cost(usage)))

    def _compute_chairman_cost(self, route: Route, prompt_tokens: int, limit: int) -> float:
        return self._compute_cost(route, prompt_tokens, limit * self._context.requirements.answer_count)

    def _compute_cost(self, route: Route, prompt_tokens: int, output_tokens: int) -> float:
        requirements = self._context.requirements
        input_tokens = requirements.count_input_tokens(1) + prompt_tokens
        usage = requirements.usage
        return route.compute_cost(
            replace(usage, input_tokens=input_tokens, output_tokens=output_tokens, reasoning_tokens=0)
        )

    def _get_max_answer_limit(self, route: Route, prompt_tokens: int) -> int:
        model_limit = self._get_model_limit(route, prompt_tokens)
        return min(model_limit, self._requested_limit or model_limit)

    def _get_model_limit(self, route: Route, prompt_tokens: int) -> int:
        input_tokens = self._context.requirements.count_input_tokens(route.token_factor)
        available = route.spec.context_window - input_tokens - math.ceil(prompt_tokens * route.token_factor)
        return min(available, route.spec.max_output_tokens or available)
