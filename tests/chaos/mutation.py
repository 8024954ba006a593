"""Mutate valid JSON documents into fuzz inputs for parsers and schemas."""

import copy
import json

# Raw JSON, because json.dumps cannot produce most of these.
EDGE_CASE_VALUES = [
    *b"null true 0 -1 -0.0 0.5 2147483648 9223372036854775808 NaN Infinity -Infinity".split(),
    *b'1e308 1e999 -1e999 1e-400 [] {} [null] [[]] {"":{}} "" "NaN" "inf" "\\u0000" "\\ud800"'.split(),
    *b'"\xff\xfe" "\xed\xa0\x80" "\\u001b[2J" "0001-01-01T00:00:00+23:59" "9999-12-31T23:59:59Z"'.split(),
    *b'"(a+)+$" "(" "a{9999999}" "\\\\" "\'--" "/max" "../.."'.split(),
    b"9" * 39,
    b"9" * 400,
    b"9" * 5000,
    b'"' + "é👍\\n".encode() * 5000 + b'"',
    *(b"[" * depth + b"]" * depth for depth in (30, 190, 100_000)),
    *(b'{"content":' * depth + b"1" + b"}" * depth for depth in (30, 190, 10_000)),
    b'[{"type":"tool_result","content":' * 90 + b'"deep"' + b"}]" * 90,
]


def mutate_document(document, rng):
    """Return `document` as JSON with up to 3 values deleted or replaced. 10% of calls also corrupt bytes."""
    document = copy.deepcopy(document)
    replacements = {}
    for index in range(rng.choice([0, 1, 1, 1, 2, 3])):
        container, key = _choose_element(document, rng)
        if rng.random() < 0.15:
            del container[key]
        else:
            placeholder = f"placeholder-{index}"
            container[key] = placeholder
            replacements[json.dumps(placeholder).encode()] = rng.choice(EDGE_CASE_VALUES)
    payload = json.dumps(document).encode()
    for encoded_placeholder, value in replacements.items():
        payload = payload.replace(encoded_placeholder, value)
    return _corrupt_bytes(payload, rng) if rng.random() < 0.1 else payload


def _choose_element(container, rng):
    """Return a random (container, key or index) pair at any depth."""
    key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
    child = container[key]
    if child and isinstance(child, dict | list) and rng.random() < 0.8:
        return _choose_element(child, rng)
    return container, key


def _corrupt_bytes(payload, rng):
    """At a random offset, insert up to 2 random bytes and delete 0, 1 or all of the following bytes."""
    offset = rng.randrange(len(payload))
    inserted_bytes = rng.randbytes(rng.randrange(3))
    deleted_count = rng.choice([0, 1, len(payload)])
    return payload[:offset] + inserted_bytes + payload[offset + deleted_count :]
