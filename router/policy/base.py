"""The base class, types and validation helpers shared by all policy tables."""

from collections.abc import Collection
from difflib import get_close_matches
from itertools import chain
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, model_validator

from router.events.types import override_union_error

BoundedFloat = Annotated[float, Field(ge=-1000, le=1000)]
# With the table form, a child policy can add a named list; a plain list would replace the parent's.
Words = Annotated[
    tuple[str, ...] | dict[str, tuple[str, ...]],
    override_union_error("Input should be a list of strings, or a table of such lists"),
]


class WordList(NamedTuple):
    """Keywords and regular expressions whose distinct matches are counted under `name`."""

    name: str
    keywords: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()


class PolicyTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        """Replace pydantic's `extra="forbid"` error with one that suggests the closest key."""
        if isinstance(table, dict) and (unknown_keys := table.keys() - cls.model_fields.keys()):
            key = min(unknown_keys)
            raise ValueError(f"unknown key `{key}`; {format_suggestion(key, cls.model_fields)}")
        return table


def flatten_words(words: Words) -> tuple[str, ...]:
    return tuple(chain.from_iterable(words.values())) if isinstance(words, dict) else words


def format_suggestion(name: str, known_names: Collection[str]) -> str:
    """Return a hint for the unknown `name`: the closest of `known_names`, or all of them."""
    matches = get_close_matches(name, list(known_names), n=1)
    return f"did you mean `{matches[0]}`?" if matches else f"expected one of: {', '.join(known_names)}"


def require_known_name(location: str, kind: str, name: str, known_names: Collection[str]) -> None:
    """Raise `ValueError`, prefixed with `location`, if `name` is not in `known_names`."""
    if name not in known_names:
        raise ValueError(f"{location}: unknown {kind} `{name}`; {format_suggestion(name, known_names)}")
