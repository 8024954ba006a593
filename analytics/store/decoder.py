"""Decodes and validates a decision for storage. Every rule comes from the annotations of `Decision`.

pydantic takes twice as long as msgspec to decode a decision, and decoding is a recorder's largest cost. So
msgspec enforces the types and bounds that it supports, and pydantic validates each remaining field. A
payload that fails is validated again by pydantic alone, which decides the result and reports the error.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache
from types import NoneType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    TypedDict,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import msgspec
from annotated_types import Ge, Gt, Le, Lt, MaxLen, MinLen
from pydantic.fields import FieldInfo

from analytics.store.schema import UNSTORED_DECISION_FIELDS
from router.events.codec import parse_event
from router.events.decision import Decision, Features
from router.events.validation import build_validator, check_value_counts

type Row = dict[str, Any]

_PRIMITIVE_TYPES = (str, int, float, bool, NoneType, Any)
_BOUND_TYPES = (Ge, Gt, Le, Lt, MinLen, MaxLen)  # their attributes are named like those of msgspec.Meta
# msgspec rejects wider bounds. A narrower bound only sends more payloads to pydantic.
_MAX_BOUND = 2**63 - 1
_MAX_UNCOUNTED_BYTES = 512 * 1024
_create_typed_dict: Any = TypedDict  # mypy allows the functional syntax only with literal fields


class _UnsupportedAnnotationError(TypeError):
    """msgspec cannot enforce the annotation."""


class DecisionDecoder:
    """Decodes JSON with the same result as pydantic's validation of the TypedDict `decision_type`."""

    def __init__(self, decision_type: Any) -> None:
        self._decision_type = decision_type
        self._field_validators: list[tuple[str, Callable[[Any], Any]]] = []
        msgspec_fields = {}
        for name, hint in get_type_hints(decision_type, include_extras=True).items():
            try:
                msgspec_fields[name] = _to_msgspec_type(hint)
            except _UnsupportedAnnotationError:
                is_optional = get_origin(hint) is NotRequired
                msgspec_fields[name] = NotRequired[Any] if is_optional else Any
                validate_field = build_validator(get_args(hint)[0] if is_optional else hint)
                self._field_validators.append((name, validate_field))
        self._decode_json = msgspec.json.Decoder(_replace_fields(decision_type, msgspec_fields)).decode

    def decode_payload(self, payload: bytes) -> Row:
        """Raise `BadEvent` if `payload` is invalid."""
        try:
            if len(payload) > _MAX_UNCOUNTED_BYTES:
                check_value_counts(payload)
            row: Row = self._decode_json(payload)
            for name, validate_field in self._field_validators:
                if name in row:
                    row[name] = validate_field(row[name])
        except ValueError, msgspec.MsgspecError, RecursionError:
            row = parse_event(self._decision_type, payload)
        return row


@cache
def get_decision_decoder(store_prompts: bool) -> DecisionDecoder:
    return DecisionDecoder(build_stored_decision_type(store_prompts))


def build_stored_decision_type(store_prompts: bool) -> Any:
    """Return `Decision` with its nullable fields optional, and also `features`' fields, for older routers.

    Unless `store_prompts` is set the type has no `request`, so the parser skips that value.
    """
    fields = get_type_hints(Decision, include_extras=True)
    for name, hint in get_type_hints(Decision).items():
        if name in Decision.__required_keys__ and NoneType in get_args(hint):
            fields[name] = NotRequired[fields[name]]
    feature_fields = get_type_hints(Features, include_extras=True)
    fields["features"] = _create_typed_dict("Features", feature_fields, total=False)
    for name in UNSTORED_DECISION_FIELDS if store_prompts else (*UNSTORED_DECISION_FIELDS, "request"):
        fields.pop(name, None)
    return _replace_fields(Decision, fields)


def _replace_fields(typed_dict: Any, fields: dict[str, Any]) -> Any:
    return _create_typed_dict(typed_dict.__name__, fields, total=typed_dict.__total__)


def _to_msgspec_type(hint: Any) -> Any:
    """Return `hint` with pydantic's bounds as `msgspec.Meta`, or raise `_UnsupportedAnnotationError`."""
    origin = get_origin(hint)
    arguments = get_args(hint)
    if hint in _PRIMITIVE_TYPES or origin is Literal:
        return hint
    if origin is Annotated:
        inner_type = _to_msgspec_type(arguments[0])
        bounds = dict(_extract_bounds(arguments[1:]))
        return Annotated[inner_type, msgspec.Meta(**bounds)] if bounds else inner_type
    if origin is NotRequired:
        return origin[_to_msgspec_type(arguments[0])]
    if origin in (Union, list, dict):
        return origin[tuple(map(_to_msgspec_type, arguments))]
    if is_typeddict(hint) and not hasattr(hint, "__pydantic_config__"):
        fields = get_type_hints(hint, include_extras=True)
        return _replace_fields(hint, {name: _to_msgspec_type(field) for name, field in fields.items()})
    raise _UnsupportedAnnotationError(hint)


def _extract_bounds(metadata: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    for item in metadata:
        if isinstance(item, FieldInfo):
            yield from _extract_bounds(tuple(item.metadata))
        elif isinstance(item, _BOUND_TYPES):
            for name, value in asdict(item).items():
                yield name, max(-_MAX_BOUND, min(value, _MAX_BOUND))
        elif getattr(item, "__dict__", None) != {"allow_inf_nan": False}:  # msgspec never decodes these
            raise _UnsupportedAnnotationError(item)
