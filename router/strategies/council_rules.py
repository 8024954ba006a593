"""Classifies a query, and decides whether to deliberate: by the mode, a learned rule, or the table."""

from functools import lru_cache
from typing import NamedTuple

from router.events.decision import QueryFeatures
from router.features.extractor import RequestFeatures
from router.policy.council import (
    MAX_COUNTED_QUESTIONS,
    OTHER,
    Action,
    Category,
    Council,
    Memory,
    Row,
    Rule,
    parse_condition,
)

MIN_DELIBERATIONS = 20  # required before learned rules replace the table
_MIN_RULE_CONFIDENCE = 0.5
_MAX_UNCERTAIN_CONFIDENCE = 0.8


class RuleResult(NamedTuple):
    """Whether a request goes to a council, and which rule determined that."""

    deliberate: bool
    confidence: float
    source: str
    routing_source: str
    reason: str
    uncertain: bool = False
    preferred_model: str | None = None
    prefer_cheapest: bool = False  # true if a `budget_under` row matched


_RESULT_BY_MODE = {
    "always_deliberate": RuleResult(True, 1.0, "mode", "mode", "The mode is always_deliberate"),
    "always_shortcut": RuleResult(False, 1.0, "mode", "mode", "The mode is always_shortcut"),
}
_NO_MATCH_RESULT = RuleResult(
    deliberate=True,
    confidence=0.5,
    source="no_rule",
    routing_source="exploration",
    reason="No confident rule matches, so a council is selected to collect outcomes",
    uncertain=True,
)


class QueryClassifier:
    """Derives a query's category, protocol and complexity signals from its word list matches."""

    def __init__(self, council: Council) -> None:
        self._categories = council.categories
        self._default_category = next(
            (category for category in council.categories if category.name == OTHER), Category(name=OTHER)
        )
        self._find_category = lru_cache(maxsize=4096)(self._find_category_uncached)

    def classify_query(self, features: RequestFeatures) -> QueryFeatures:
        matches = features.matches
        keywords = sorted([name for name in matches if name[0] != "@"])
        has_joined_questions = "@joined_questions" in matches
        is_compound = has_joined_questions or "@comparison" in matches
        category, protocol = self._find_category(tuple(keywords), is_compound)
        question_count = matches.get("@questions", 0)
        if question_count == MAX_COUNTED_QUESTIONS:
            question_count = max(question_count, features.numeric["questions"])
        if has_joined_questions:
            question_count = max(question_count + 1, 2)
        return {
            "length": features.numeric["chars"],
            "category": category,
            "keywords": keywords,
            "estimated_protocol": protocol,
            "complexity_signals": {
                "sub_question_count": question_count,
                "has_conditional": "@conditional" in matches,
                "has_context_reference": "@context_reference" in matches,
                "has_compound_conjunction": is_compound,
            },
        }

    def _find_category_uncached(self, keywords: tuple[str, ...], is_compound: bool) -> tuple[str, str]:
        """Return the name of the category with the most `keywords`, and the protocol to use."""
        keyword_set = set(keywords)
        matched = [category for category in self._categories if not keyword_set.isdisjoint(category.keywords)]
        best = max(
            matched,
            key=lambda category: len(keyword_set.intersection(category.keywords)),
            default=self._default_category,
        )
        has_mixed_protocols = is_compound and len({category.protocol for category in matched}) > 1
        return best.name, "voting" if has_mixed_protocols else best.protocol


class RuleEngine:
    """Evaluates the mode, then the learned rules by descending confidence, then the table rows in order."""

    def __init__(self, council: Council) -> None:
        heuristic_source, self.learning_status = _get_learning_state(council.memory)
        has_active_rules = heuristic_source is None
        self._mode_result = _RESULT_BY_MODE.get(council.mode)
        self._rows = [
            (row, _build_row_result(row_number, row, heuristic_source or "heuristic"))
            for row_number, row in enumerate(council.table, 1)
            if row.always or not has_active_rules
        ]
        rules = sorted(council.rules, key=lambda rule: -rule.confidence) if has_active_rules else []
        self._rules = [
            (parse_condition(rule.condition), _build_rule_result(rule))
            for rule in rules
            if rule.confidence >= _MIN_RULE_CONFIDENCE
        ]

    def evaluate_query(self, query: QueryFeatures, budget_usd: float | None) -> RuleResult:
        if self._mode_result:
            return self._mode_result
        categories = {query["category"]}
        keywords = set(query["keywords"])
        for condition, result in self._rules:
            if condition.categories <= categories and condition.keywords <= keywords:
                return result
        for row, result in self._rows:
            if _is_row_match(row, query, keywords, budget_usd):
                return result
        return _NO_MATCH_RESULT


def _is_row_match(row: Row, query: QueryFeatures, keywords: set[str], budget_usd: float | None) -> bool:
    signals = query["complexity_signals"]
    return (
        (not row.categories or query["category"] in row.categories)
        and (not row.keywords or not keywords.isdisjoint(row.keywords))
        and (row.budget_under is None or (budget_usd is not None and budget_usd < row.budget_under))
        and (row.chars_under is None or query["length"] < row.chars_under)
        and (row.chars_over is None or query["length"] > row.chars_over)
        and signals["sub_question_count"] >= row.questions_from
        and row.compound in (None, signals["has_compound_conjunction"])
        and keywords.isdisjoint(row.without_keywords)
    )


def _get_learning_state(memory: Memory | None) -> tuple[str | None, str]:
    """Return the table's `routing_source` (None if learned rules are active) and the `learning_status`."""
    if memory is None:
        return "heuristic_no_memory", f"No memory yet: 0/{MIN_DELIBERATIONS} deliberations"
    count = memory.deliberations
    if count < MIN_DELIBERATIONS:
        return "heuristic_learning", f"Learning: {count}/{MIN_DELIBERATIONS} deliberations"
    if not memory.rules:
        return "heuristic_no_rules", f"{count} deliberations but no rules: run `turnout learn`"
    noun = "rule" if len(memory.rules) == 1 else "rules"
    suffix = f", rebuilt {memory.rebuilt}" if memory.rebuilt else ""
    return None, f"{count} deliberations, {len(memory.rules)} {noun}{suffix}"


def _build_row_result(row_number: int, row: Row, routing_source: str) -> RuleResult:
    return RuleResult(
        deliberate=row.action == "deliberate",
        confidence=row.confidence,
        source="table",
        routing_source=routing_source,
        reason=f"Row {row_number} ({row.reason}) selects {_describe_action(row.action)}",
        prefer_cheapest=bool(row.budget_under),
    )


def _build_rule_result(rule: Rule) -> RuleResult:
    statistics = f"{rule.sample_count} samples"
    if rule.value_score is not None:
        statistics = f"value {rule.value_score:.2f} over {statistics}"
    return RuleResult(
        deliberate=rule.action == "deliberate",
        confidence=rule.confidence,
        source="rule",
        routing_source="learned",
        reason=f"The rule `{rule.condition}` ({statistics}) selects {_describe_action(rule.action)}",
        uncertain=rule.confidence <= _MAX_UNCERTAIN_CONFIDENCE,
        preferred_model=rule.preferred_model,
    )


def _describe_action(action: Action) -> str:
    return "a council" if action == "deliberate" else "one model"
