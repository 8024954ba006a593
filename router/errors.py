"""User-facing exceptions. Their messages name the cause and never include prompt text."""

import re
from collections.abc import Collection, Sequence
from itertools import islice, pairwise
from typing import Self

lazy from pydantic import ValidationError

# Event fields whose keys are user-supplied text, which must not reach a log.
EVENT_MAP_FIELDS = ("ranks", "matches", "predictions", "output_limits", "fallback_apis")
_MAX_REPORTED_ERRORS = 3
_MAX_SEGMENT_CHARS = 80
_MAX_REPORTED_KEYS = 20
_FIELD_NAME = r"[\w.()-]{1,40}(?: [\w.()-]{1,20}){0,2}"  # as a JSON key or a column header


class TurnoutError(Exception):
    """An error that the user can fix. Commands print its message without a traceback."""


class BadEvent(TurnoutError, ValueError):
    """A single event is invalid. Processing can continue with the next event."""

    @classmethod
    def from_validation_error(cls, error: ValidationError) -> Self:
        return cls(format_validation_error(error, map_fields=EVENT_MAP_FIELDS))


class BadPolicy(TurnoutError, ValueError):
    """A policy cannot be loaded or compiled."""


def format_validation_error(error: ValidationError, map_fields: Sequence[str] = ()) -> str:
    """Format the first three errors as `field: cause`, without the input values.

    The keys of any field named in `map_fields` are masked as `*`.
    """
    details = error.errors(include_input=False, include_url=False)
    messages = dict.fromkeys(
        _format_field_error(detail["loc"], detail["msg"], map_fields)
        for detail in details[:_MAX_REPORTED_ERRORS]
    )
    omitted_count = len(details) - _MAX_REPORTED_ERRORS
    suffix = f" (and {omitted_count} more)" if omitted_count > 0 else ""
    return "; ".join(messages) + suffix


def format_keys(keys: Collection[str]) -> str:
    """Format an event's top-level keys. A key that is not like a field name is masked as `*`."""
    names = [key if re.fullmatch(_FIELD_NAME, key) else "*" for key in islice(keys, _MAX_REPORTED_KEYS)]
    omitted_count = len(keys) - len(names)
    return ", ".join(names) + (f" (and {omitted_count} more)" if omitted_count else "")


def _format_field_error(location: Sequence[int | str], message: str, map_fields: Sequence[str]) -> str:
    segments = (
        "*" if parent in map_fields else str(segment)[:_MAX_SEGMENT_CHARS]
        for parent, segment in pairwise(("", *location))
    )
    field = ".".join(segment for segment in segments if not segment.startswith("<"))
    cause = message.removeprefix("Value error, ")
    return f"{field}: {cause}" if field else cause
