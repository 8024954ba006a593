"""The `[council]` table, and the condition syntax of its learned rules."""

import re
from datetime import date
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from router.events.types import Count, Dollars, Name, Proportion
from router.policy.base import PolicyTable, WordList, Words, flatten_words, require_known_name

Action = Literal["single_model", "deliberate"]
Keywords = tuple[Annotated[Name, AfterValidator(str.casefold)], ...]

OTHER = "other"  # the category of a question that matches no category keyword
MAX_COUNTED_QUESTIONS = 5
# `matches` counts distinct patterns, so pattern n matches a text that has at least n questions.
_QUESTION_PATTERNS = tuple(
    "(?s)" + r"\?[^?\w].*" * preceding_count + r"\?(?:[^?\w]|$)"
    for preceding_count in range(MAX_COUNTED_QUESTIONS)
)
_UNCONDITIONAL_ROW_KEYS = frozenset({"action", "confidence", "reason", "always"})

_QUOTED_STRING = r"""(?:'([^']+)'|"([^"]+)")"""
_CLAUSE = re.compile(
    rf"\s*(?:category\s*==\s*{_QUOTED_STRING}|{_QUOTED_STRING}\s*in\s+keywords\b)\s*(and\b|$)"
)


class Condition(NamedTuple):
    """A parsed rule condition. It matches a query that has all of these categories and keywords."""

    categories: frozenset[str]
    keywords: frozenset[str]


def parse_condition(text: str) -> Condition:
    """Parse a rule condition, or raise `ValueError`. `text` is never evaluated as code."""
    categories = set()
    keywords = set()
    offset = 0
    while clause := _CLAUSE.match(text, offset):
        if category := clause[1] or clause[2]:
            categories.add(category)
        else:
            keywords.add((clause[3] or clause[4]).casefold())
        if not clause[5]:
            return Condition(frozenset(categories), frozenset(keywords))
        offset = clause.end()
    raise ValueError(
        f"condition: expected `category == 'x'` or `'word' in keywords`, joined by `and`, got `{text}`"
    )


def format_condition(category: str | None = None, keyword: str | None = None) -> str:
    """Return condition text in the syntax of `parse_condition`."""
    clauses = []
    if category:
        clauses.append(f"category == {_quote_string(category)}")
    if keyword:
        clauses.append(f"{_quote_string(keyword)} in keywords")
    return " and ".join(clauses)


def _quote_string(text: str) -> str:
    return f'"{text}"' if "'" in text else f"'{text}'"


class Category(PolicyTable):
    name: Name
    keywords: Keywords = ()
    protocol: Name = "voting"
    answered_by: Literal["analyst", "strategist"] = "strategist"


class Lineup(PolicyTable):
    name: Name
    adds: tuple[Name, ...] = Field(min_length=1, description="Members added to those of the previous lineup.")
    base_cost: Dollars


class Row(PolicyTable):
    """One row of the decision table. It matches if all of its conditions are true."""

    action: Action
    confidence: Proportion
    reason: str
    always: bool = Field(False, description="Also applies when learned rules exist but none matches.")
    budget_under: Dollars | None = None
    chars_under: Count | None = None
    chars_over: Count | None = None
    questions_from: Count = 0
    compound: bool | None = None
    categories: tuple[str, ...] = ()
    keywords: Keywords = Field((), description="At least one must be present.")
    without_keywords: Keywords = ()


class Cues(PolicyTable):
    conditional: Words = ()
    context_reference: Words = ()
    comparison: Words = ()
    joined_questions: Words = Field((), description="Regular expressions.")


class Rule(PolicyTable):
    condition: str = Field(max_length=1000)
    action: Action
    confidence: Proportion
    sample_count: Count = 0
    value_score: Proportion | None = None
    preferred_model: Name | None = None

    @model_validator(mode="after")
    def _validate_condition(self) -> Self:
        parse_condition(self.condition)
        return self


class Performance(PolicyTable):
    category_ranks: dict[str, Annotated[float, Field(ge=1)]] = Field({}, description="From 1 (best) to 4.")
    self_preference_rate: Proportion = 0


class Memory(PolicyTable):
    deliberations: Count = 0
    rebuilt: date | None = None
    rules: tuple[Rule, ...] = ()
    model_performance: dict[Name, Performance] = Field({}, description="Ranks and bias by model.")


class Council(PolicyTable):
    mode: Literal["learned", "always_deliberate", "always_shortcut"] = "learned"
    lineup: str = "medium"
    analyst: Name
    strategist: Name = Field(description="Also the chairman, unless a member's category rank is 1.3 or less.")
    lineups: tuple[Lineup, ...] = Field(min_length=1, description="Ordered from smallest to largest.")
    categories: tuple[Category, ...] = Field(description="In a tie, the earlier category is selected.")
    cues: Cues = Field(default_factory=Cues)
    table: tuple[Row, ...] = Field(min_length=1, description="The first matching row applies.")
    memory: Memory | None = None

    @property
    def rules(self) -> tuple[Rule, ...]:
        return self.memory.rules if self.memory else ()

    @property
    def model_performance(self) -> dict[str, Performance]:
        return self.memory.model_performance if self.memory else {}

    @property
    def members(self) -> list[str]:
        """The members of the largest lineup, in order."""
        return list(dict.fromkeys(model for lineup in self.lineups for model in lineup.adds))

    @property
    def models(self) -> tuple[str, ...]:
        """All models that can serve a single-model decision."""
        preferred_models = [rule.preferred_model for rule in self.rules if rule.preferred_model]
        return tuple(dict.fromkeys([*self.members, self.analyst, self.strategist, *preferred_models]))

    def build_word_lists(self) -> tuple[WordList, ...]:
        """Return one list per keyword, named after it, and one per cue, named with an `@` prefix."""
        keywords = {keyword for category in self.categories for keyword in category.keywords}
        keywords.update(*(row.keywords + row.without_keywords for row in self.table))
        keywords.update(*(parse_condition(rule.condition).keywords for rule in self.rules))
        return (
            *(WordList(keyword, (keyword,)) for keyword in sorted(keywords)),
            WordList("@conditional", flatten_words(self.cues.conditional)),
            WordList("@context_reference", flatten_words(self.cues.context_reference)),
            WordList("@comparison", flatten_words(self.cues.comparison)),
            WordList("@joined_questions", patterns=flatten_words(self.cues.joined_questions)),
            WordList("@questions", patterns=_QUESTION_PATTERNS),
        )

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        require_known_name("lineup", "lineup", self.lineup, [lineup.name for lineup in self.lineups])
        category_names = dict.fromkeys([*(category.name for category in self.categories), OTHER])
        for row_number, row in enumerate(self.table, 1):
            for category in row.categories:
                require_known_name(f"row {row_number}", "category", category, category_names)
        for rule in self.rules:
            for category in parse_condition(rule.condition).categories:
                require_known_name(f"rule `{rule.condition}`", "category", category, category_names)
        return self

    @model_validator(mode="after")
    def _validate_default_row(self) -> Self:
        """Require an unconditional last row, so that every request matches a row."""
        if conditions := self.table[-1].model_dump(exclude_defaults=True).keys() - _UNCONDITIONAL_ROW_KEYS:
            names = ", ".join(sorted(conditions))
            raise ValueError(f"table: expected no condition in the last row, got {names}")
        return self
