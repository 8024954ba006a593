from typing import Annotated, NotRequired, TypedDict
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, Field

from analytics.store.decoder import DecisionDecoder, build_stored_decision_type, get_decision_decoder
from router import Router
from router.errors import BadEvent
from router.events.codec import encode_json, parse_event
from tests.support.mutation import encode_mutated_event
from tests.support.stores import make_decisions

STORED_DECISION_TYPE = build_stored_decision_type(store_prompts=False)


@settings(max_examples=500)
@given(st.data())
def test_decoder_agrees_with_pydantic(data):
    [decision] = make_decisions([1], prompt="Why? How?", budget_usd=1, metadata={"a": 1})
    del decision["request"]
    payload = encode_mutated_event(decision, data)
    decoder = get_decision_decoder(store_prompts=False)
    try:
        expected = parse_event(STORED_DECISION_TYPE, payload)
    except BadEvent:
        with pytest.raises(BadEvent):
            decoder.decode_payload(payload)
    else:
        actual = decoder.decode_payload(payload)
        assert encode_json(sorted(actual.items())) == encode_json(sorted(expected.items()))


@pytest.mark.parametrize("preset", ["default", "dimensions", "council"])
def test_pydantic_validates_only_id_and_ts_of_a_valid_decision(preset, monkeypatch):
    """Any other field that msgspec cannot enforce would slow down the recorder."""
    decoder = get_decision_decoder(store_prompts=True)
    monkeypatch.setattr("analytics.store.decoder.parse_event", Mock(side_effect=AssertionError))
    origin = {"topic": "requests", "partition": 0, "offset": 7}
    decoder.decode_payload(encode_json(Router(preset).route("Why?") | {"origin": origin}))
    assert [name for name, _ in decoder._field_validators] == ["id", "ts"]


def test_rules_that_msgspec_cannot_express_are_enforced():
    class Event(TypedDict):
        name: Annotated[str, AfterValidator(str.upper)]
        codes: NotRequired[list[Annotated[str, Field(pattern="^[a-z]+$")]]]

    decoder = DecisionDecoder(Event)
    assert decoder.decode_payload(b'{"name": "a"}') == {"name": "A"}
    with pytest.raises(BadEvent, match=r"codes\.1"):
        decoder.decode_payload(b'{"name": "a", "codes": ["x", "1"]}')
