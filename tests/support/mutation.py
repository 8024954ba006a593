"""Hypothesis-driven mutation of JSON events."""

import json

from hypothesis import strategies as st

from router.events.codec import encode_json

_JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from([10**30, "x" * 300]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=4,
)


def encode_mutated_event(event, data):
    """Return `event` as JSON, with one value at any depth replaced by a draw from Hypothesis's `data`."""
    return json.dumps(_mutate_value(json.loads(encode_json(event)), data)).encode()


def _mutate_value(value, data):
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 9)):
        key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value[key] = _mutate_value(value[key], data)
        return value
    return data.draw(_JSON_VALUES)
