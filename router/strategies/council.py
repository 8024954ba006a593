"""The council strategy: converts a rule result to the largest eligible council, or to a single model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from router.eligibility import EligibilityFilter, EligibleRoutes, RequestRequirements, Violation
from router.events.decision import Decision, QueryFeatures
from router.features.extractor import RequestFeatures
from router.features.prefixes import compile_prefix_pattern
from router.policy.council import Council, Lineup
from router.pricing.rates import PICODOLLARS_PER_USD, Usage
from router.routes import TYPICAL_OUTPUT_TOKENS, Route
from router.selection import Choice, assign_route
from router.strategies.council_rules import QueryClassifier, RuleEngine, RuleResult

# Peer ranks: 1 is best.
_MIN_EXCLUDED_PEER_RANK = 3.5
_MAX_FAVORITE_PEER_RANK = 1.3
_MIN_MEMBERS_AFTER_EXCLUSION = 3
_SELF_PREFERENCE_WARNING_RATE = 0.2
_ROUND_COUNT = 3  # answer, review, synthesize
_COST_VIOLATIONS = (Violation.BUDGET, Violation.CEILING)

_PREFIX_RESULT = RuleResult(True, 1.0, "prefix", "explicit", "The prefix `deliberate` selects a council")
_TOOL_LOOP_RESULT = RuleResult(
    False, 1.0, "tool_loop", "tool_loop", "A tool loop is in progress, so one model answers"
)


@dataclass(slots=True, eq=False)
class CouncilRoute(Route):
    """A council as a route: `model` and `prices` are the chairman's; `spec` has the smallest limits."""

    lineup: str = ""
    base_cost: int = 0  # picodollars; covers one standard answer of `TYPICAL_OUTPUT_TOKENS` to a short input
    member_routes: tuple[Route, ...] = ()
    members: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    favorite: str | None = None
    warnings: tuple[str, ...] = ()

    def compute_cost(self, usage: Usage, cached_tokens: float = 0) -> float:
        """Return the base cost, plus the cost of each member reading the input in each round."""
        output_factor = max(1, usage.output_tokens / TYPICAL_OUTPUT_TOKENS)
        if standard_rate := self._sum_output_rates(Usage(usage.ts, 0, 0)):
            output_factor *= self._sum_output_rates(usage) / standard_rate
        later_round = Usage(usage.ts, usage.input_tokens, 0, service_tier=usage.service_tier)
        input_cost = self._sum_member_costs(later_round) * _ROUND_COUNT
        if usage.cache_write_tokens:  # only the first round writes the cache
            first_round = replace(usage, output_tokens=0)
            input_cost += self._sum_member_costs(first_round) - self._sum_member_costs(later_round)
        return round(self.base_cost * output_factor + input_cost * PICODOLLARS_PER_USD) / PICODOLLARS_PER_USD

    def count_affordable_output(self, budget_usd: float, usage: Usage) -> float:
        remaining = round((budget_usd - self.compute_cost(usage)) * PICODOLLARS_PER_USD)
        output_rate = _ROUND_COUNT * self._sum_output_rates(usage)
        covered_tokens = max(TYPICAL_OUTPUT_TOKENS, usage.output_tokens)
        return covered_tokens + remaining // output_rate if output_rate else math.inf

    def _sum_member_costs(self, usage: Usage) -> float:
        return sum([route.compute_cost(usage) for route in self.member_routes])

    def _sum_output_rates(self, usage: Usage) -> int:
        conditions = (usage.ts, usage.input_tokens, usage.service_tier)
        return sum([route.get_rates(*conditions).output for route in self.member_routes])


@dataclass(slots=True)
class _CouncilChoice(Choice):
    query: QueryFeatures | None = None
    rule_result: RuleResult | None = None


class CouncilStrategy:
    def __init__(self, council: Council, eligibility: EligibilityFilter) -> None:
        self.prefix_pattern = compile_prefix_pattern(["deliberate"])
        self._council = council
        self._eligibility = eligibility
        self._classifier = QueryClassifier(council)
        self._rule_engine = RuleEngine(council)
        lineup_index = [lineup.name for lineup in council.lineups].index(council.lineup)
        self._lineups = council.lineups[lineup_index::-1]  # the configured lineup, then each smaller one
        self._lineup_models = _list_lineup_models(council, self._lineups[0])
        self._get_councils = lru_cache(maxsize=256)(self._build_councils)
        self._get_preferred_route = lru_cache(maxsize=256)(self._find_preferred_route)

    def estimate_difficulty(self, features: RequestFeatures) -> float:
        result = self._rule_engine.evaluate_query(self._classifier.classify_query(features), None)
        return 1.0 if result.deliberate else 0.0

    def find_min_rank(self, features: RequestFeatures) -> int:
        return 0

    def force_route(
        self, features: RequestFeatures, requirements: RequestRequirements, eligible: EligibleRoutes
    ) -> Choice:
        result = _PREFIX_RESULT
        if pin := features.constraints.get("pin"):
            result = RuleResult(pin == "deliberate", 1.0, "pin", "pin", f"Pinned to {pin}")
        query = self._classifier.classify_query(features)
        return self._select_route(result, query, features, requirements, eligible)

    def propose_route(
        self, features: RequestFeatures, requirements: RequestRequirements, eligible: EligibleRoutes
    ) -> Choice:
        query = self._classifier.classify_query(features)
        result = self._rule_engine.evaluate_query(query, requirements.budget_usd)
        choice = self._select_route(result, query, features, requirements, eligible)
        # Exploration can only replace a single model with a council, and never during a tool loop.
        if choice.route and not result.deliberate and choice.rule_result is result:
            council = self._find_largest_council(query["category"], requirements)
            choice.arms = (council,) if council else ()
        return choice

    def annotate_decision(
        self, decision: Decision, features: RequestFeatures, choice: Choice, served: Route | None
    ) -> None:
        if isinstance(choice, _CouncilChoice) and choice.query:
            query = choice.query
            result = choice.rule_result
        else:  # a model pin or a tool loop bypassed this strategy
            query = self._classifier.classify_query(features)
            result = None
        council = served if isinstance(served, CouncilRoute) else None
        served_models = [served.model] if served else []
        is_explored = choice.source == "exploration"
        decision["category"] = query["category"]
        decision["council"] = {
            "decision": "deliberate" if council else "single_model",
            "routing_source": result.routing_source if result and not is_explored else choice.source,
            "uncertain": is_explored or (result is not None and result.uncertain),
            "recommended_models": list(council.members) if council else served_models,
            "excluded_models": list(council.excluded) if council else [],
            "recommended_protocol": query["estimated_protocol"] if council else None,
            "chairman_favorite": council.favorite if council else None,
            "bias_warnings": list(council.warnings) if council else [],
            "learning_status": self._rule_engine.learning_status,
            "query_features": query,
        }
        if served and (councils := self._get_councils(query["category"], self._eligibility.unfiltered)):
            usage = self._eligibility.build_requirements(features, decision["ts"]).usage
            decision["top_tier_cost"] = councils[0].compute_cost(usage)

    def _select_route(
        self,
        result: RuleResult,
        query: QueryFeatures,
        features: RequestFeatures,
        requirements: RequestRequirements,
        eligible: EligibleRoutes,
    ) -> _CouncilChoice:
        if "tool_loop" in features.constraints and result.source != "pin":
            result = _TOOL_LOOP_RESULT
        choice = _CouncilChoice(
            None, result.source, result.reason, result.confidence, query=query, rule_result=result
        )
        category = query["category"]
        prefer_cheapest = result.prefer_cheapest
        if result.deliberate:
            violation = self._assign_council(choice, category, requirements)
            if choice.route:
                return choice
            prefer_cheapest = violation in _COST_VIOLATIONS
        preferred = self._get_preferred_route(category, result.preferred_model)
        self._assign_single_model(choice, preferred, prefer_cheapest, requirements, eligible)
        return choice

    def _assign_council(
        self, choice: Choice, category: str, requirements: RequestRequirements
    ) -> Violation | None:
        """Set `choice.route` to the largest eligible council, or to None if there is none.

        Returns the constraint that the configured lineup violates, if any.
        """
        councils = self._get_councils(category, self._eligibility.get_capable_routes(requirements))
        if not councils:
            violation = None
            cause = "has too few eligible members"
        elif (violation := self._eligibility.find_violation(councils[0], requirements)) is not None:
            cause = self._eligibility.describe_violation(councils[0], requirements)
        else:
            choice.route = councils[0]
            return None
        council = self._find_largest_council(category, requirements)
        choice.route = council
        target = f"the {council.lineup} lineup" if council else "one model"
        choice.reason += f"; downgraded to {target} because the {self._council.lineup} lineup {cause}"
        return violation

    def _find_largest_council(self, category: str, requirements: RequestRequirements) -> CouncilRoute | None:
        for council in self._get_councils(category, self._eligibility.get_capable_routes(requirements)):
            if self._eligibility.find_violation(council, requirements) is None:
                return council
        return None

    def _assign_single_model(
        self,
        choice: Choice,
        preferred: Route,
        prefer_cheapest: bool,
        requirements: RequestRequirements,
        eligible: EligibleRoutes,
    ) -> None:
        if not eligible.routes:
            assign_route(choice, 0, requirements, eligible, self._eligibility)  # records the refusal
            return
        if not prefer_cheapest:
            if preferred in eligible.routes:
                choice.route = preferred
                return
            cause = self._eligibility.describe_violation(preferred, requirements)
            choice.reason += f"; {preferred.model} {cause}"
            prefer_cheapest = self._eligibility.find_violation(preferred, requirements) in _COST_VIOLATIONS
        routes = [route for route in eligible.routes if route.model in self._lineup_models] or eligible.routes
        if prefer_cheapest:
            choice.route = min(routes, key=lambda route: route.compute_cost(requirements.usage))
        else:
            choice.route = routes[0]

    def _build_councils(self, category: str, capable: EligibleRoutes) -> list[CouncilRoute]:
        """Return a council for each lineup that has enough members in `capable`, largest first."""
        routes_by_model = {route.model: route for route in capable.routes}
        councils = (
            _build_council_route(self._council, lineup, category, routes_by_model) for lineup in self._lineups
        )
        return [council for council in councils if council]

    def _find_preferred_route(self, category: str, preferred_model: str | None) -> Route:
        """Return the route of `preferred_model`, else of the best-ranked model, else of `answered_by`."""
        council = self._council
        peer_ranks = _get_peer_ranks(council, category)
        ranked_models = (model for model in council.models if model in peer_ranks)
        best_model = min(ranked_models, key=peer_ranks.__getitem__, default=None)
        is_analyst_category = any(
            entry.name == category and entry.answered_by == "analyst" for entry in council.categories
        )
        default_model = council.analyst if is_analyst_category else council.strategist
        return self._eligibility.routes.get_routes(preferred_model or best_model or default_model)[0]


def _get_peer_ranks(council: Council, category: str) -> dict[str, float]:
    return {
        model: performance.category_ranks[category]
        for model, performance in council.model_performance.items()
        if category in performance.category_ranks
    }


def _list_lineup_models(council: Council, lineup: Lineup) -> list[str]:
    """Return the models that `lineup` and all smaller lineups add."""
    included_lineups = council.lineups[: council.lineups.index(lineup) + 1]
    return list(dict.fromkeys(model for included in included_lineups for model in included.adds))


def _build_council_route(
    council: Council, lineup: Lineup, category: str, capable_routes: Mapping[str, Route]
) -> CouncilRoute | None:
    """Build `lineup` from the models in `capable_routes`. Returns None with fewer than two members."""
    peer_ranks = _get_peer_ranks(council, category)
    lineup_models = _list_lineup_models(council, lineup)
    members = _select_members(council, lineup_models, peer_ranks, capable_routes)
    if len(members) < 2:
        return None
    best_model = min(members, key=lambda model: peer_ranks.get(model, math.inf))
    favorite = best_model if peer_ranks.get(best_model, math.inf) <= _MAX_FAVORITE_PEER_RANK else None
    chairman = favorite or (council.strategist if council.strategist in members else best_model)
    member_routes = tuple(capable_routes[model] for model in members)
    specs = [route.spec for route in member_routes]
    combined_spec = replace(
        capable_routes[chairman].spec,
        context_window=min(spec.context_window for spec in specs),
        max_input_tokens=min(filter(None, (spec.max_input_tokens for spec in specs)), default=None),
        max_output_tokens=min(filter(None, (spec.max_output_tokens for spec in specs)), default=None),
        token_factor=max(spec.token_factor for spec in specs),
    )
    return CouncilRoute(
        chairman,
        combined_spec,
        capable_routes[chairman].prices,
        rank=1,
        tier="deliberate",
        lineup=lineup.name,
        base_cost=round(lineup.base_cost * PICODOLLARS_PER_USD),
        member_routes=member_routes,
        members=tuple(members),
        excluded=tuple(model for model in lineup_models if model not in members),
        favorite=favorite,
        warnings=_build_bias_warnings(council, members),
    )


def _select_members(
    council: Council,
    lineup_models: list[str],
    peer_ranks: Mapping[str, float],
    capable_routes: Mapping[str, Route],
) -> list[str]:
    """Return `lineup_models`, with ineligible and low-ranked models replaced from larger lineups.

    Low-ranked models are added back if the council would otherwise be below its minimum size.
    """
    candidates = [model for model in council.members if model in capable_routes]
    candidates.sort(key=lambda model: peer_ranks.get(model, math.inf))
    qualified = [model for model in candidates if peer_ranks.get(model, 0) < _MIN_EXCLUDED_PEER_RANK]
    members = [model for model in lineup_models if model in qualified]
    substitutes = [model for model in qualified if model not in lineup_models]
    members += substitutes[: len(lineup_models) - len(members)]
    missing_count = max(0, min(_MIN_MEMBERS_AFTER_EXCLUSION, len(lineup_models)) - len(members))
    low_ranked = [model for model in candidates if model in lineup_models and model not in qualified]
    return members + low_ranked[:missing_count]


def _build_bias_warnings(council: Council, members: list[str]) -> tuple[str, ...]:
    performance = council.model_performance
    return tuple(
        f"{model} over-ranks its own answer {rate:.0%} of the time"
        for model in members
        if model in performance
        and (rate := performance[model].self_preference_rate) > _SELF_PREFERENCE_WARNING_RATE
    )
