"""Validates a value against a caller's JSON Schema, in bounded time and without I/O."""

import time
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import attrs
import re2
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

MAX_VALIDATION_CPU_S = 0.25

_cpu_deadline: ContextVar[float] = ContextVar("cpu_deadline")


class _UndecidableError(Exception):
    """Validation would exceed its time limit, or needs a keyword whose time cannot be bounded."""


def compute_cpu_deadline() -> float:
    """Return the `time.thread_time` at which the validations of one response must end."""
    return time.thread_time() + MAX_VALIDATION_CPU_S


def validate_instance(instance: Any, schema: Any, cpu_deadline: float) -> bool | None:
    """Return whether `instance` is valid, or None if `schema` is invalid, remote or too slow."""
    _cpu_deadline.set(cpu_deadline)
    try:
        _check_deadline()
        base_class = validators.validator_for(schema, default=Draft202012Validator)
        # An explicit registry has no `retrieve` function, so a remote `$ref` raises.
        return bool(_build_validator_class(base_class)(schema, registry=Registry()).is_valid(instance))
    except Exception:  # an invalid schema can raise any type
        return None


@cache
def _build_validator_class(base_class: Any) -> Any:
    """Replace the keywords that use `re` or take quadratic time, and check the deadline in each subschema."""

    def validate_additional(validator: Any, allowed: Any, instance: Any, schema: Any) -> Any:
        if type(instance) is dict and (patterns := schema.get("patternProperties")):
            matched = [
                name for name in instance if any(_search_pattern(pattern, name) for pattern in patterns)
            ]
            schema = {"properties": schema.get("properties", {}) | dict.fromkeys(matched, True)}
        return base_class.VALIDATORS["additionalProperties"](validator, allowed, instance, schema)

    validator_class: Any = validators.extend(  # type: ignore[no-untyped-call]
        base_class,
        {
            "pattern": _validate_pattern,
            "patternProperties": _validate_pattern_properties,
            "additionalProperties": validate_additional,
            "uniqueItems": _validate_unique_items,
            "unevaluatedItems": _reject_keyword,
            "unevaluatedProperties": _reject_keyword,
        },
    )
    for name, validate_keyword in validator_class.VALIDATORS.items():
        validator_class.VALIDATORS[name] = _add_deadline(validate_keyword)
    validator_class.evolve = _evolve_validator
    return validator_class


def _add_deadline(validate_keyword: Any) -> Any:
    """Check the deadline for each error too: a `false` subschema has no keyword, yet formats the instance."""

    def validate_with_deadline(*arguments: Any) -> Iterator[ValidationError]:
        _check_deadline()
        for error in validate_keyword(*arguments) or ():
            _check_deadline()
            yield error

    return validate_with_deadline


def _evolve_validator(validator: Any, **changes: Any) -> Any:
    """Keep the class. jsonschema's own method switches to a stock one for a subschema with `$schema`."""
    _check_deadline()
    return attrs.evolve(validator, **changes)


def _check_deadline() -> None:
    if time.thread_time() > _cpu_deadline.get():
        raise _UndecidableError


@lru_cache(maxsize=128)
def _compile_pattern(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = 2**20
    return re2.compile(pattern, options)


def _search_pattern(pattern: str, text: str) -> bool:
    _check_deadline()
    return _compile_pattern(pattern).search(text) is not None


def _validate_pattern(_validator: Any, pattern: str, instance: Any, _: Any) -> Iterator[ValidationError]:
    if type(instance) is str and not _search_pattern(pattern, instance):
        yield ValidationError("pattern")


def _validate_pattern_properties(validator: Any, schemas: Any, instance: Any, _: Any) -> Iterator[Any]:
    if type(instance) is dict:
        for pattern, schema in schemas.items():
            for name, value in instance.items():
                if _search_pattern(pattern, name):
                    yield from validator.descend(value, schema)


def _validate_unique_items(_validator: Any, is_unique: Any, instance: Any, _: Any) -> Iterator[Any]:
    if is_unique and type(instance) is list and len(set(map(_freeze_value, instance))) < len(instance):
        yield ValidationError("uniqueItems")


def _freeze_value(value: Any) -> Any:
    """Return a hashable value with JSON's equality: 1 equals 1.0, but not true."""
    if type(value) is dict:
        return frozenset((key, _freeze_value(item)) for key, item in value.items())
    if type(value) is list:
        return tuple(map(_freeze_value, value))
    if type(value) in (int, float):  # as text, because integers can be chosen to collide in a set
        return b"%a" % (int(value) if value % 1 == 0 else value)
    return value


def _reject_keyword(*_: Any) -> None:
    raise _UndecidableError
