"""Runs the requests in cases/*.jsonl and compares each decision with the case's `expect` table.

`expect` maps a dotted path to a value or to operators. {"join": [text, [text, count]]} builds a long string.
"""

import json
from pathlib import Path

import pytest

from router.events.codec import encode_json
from tests.support.policies import get_router

OPERATORS = {
    "in": lambda actual, allowed: actual in allowed,
    "not": lambda actual, excluded: actual != excluded,
    "min": lambda actual, minimum: actual >= minimum - 1e-9,
    "max": lambda actual, maximum: actual <= maximum + 1e-9,
    "has": lambda actual, text: text in json.dumps(actual, ensure_ascii=False),
    "lacks": lambda actual, text: text not in json.dumps(actual, ensure_ascii=False),
}


def expand_join(table):
    if "join" not in table:
        return table
    return "".join(part[0] * part[1] if isinstance(part, list) else part for part in table["join"])


CASES = [
    json.loads(line, object_hook=expand_join)
    for path in sorted(Path(__file__).with_name("cases").glob("*.jsonl"))
    for line in path.read_bytes().splitlines()
]


def get_nested_value(value, path):
    for key in path.split("."):
        try:
            value = value[int(key) if isinstance(value, list) else key]
        except LookupError, TypeError:
            return None
    return value


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_decision_matches_expected_values(case):
    decision = json.loads(encode_json(get_router(case["policy"]).route(case["request"])))
    decision["signals"] = {signal["name"]: signal["contribution"] for signal in decision["signals"]}
    for path, expected in {"status": "routed", **case["expect"]}.items():
        actual = get_nested_value(decision, path)
        if isinstance(expected, dict) and expected and set(expected) <= set(OPERATORS):
            assert all(OPERATORS[name](actual, operand) for name, operand in expected.items()), (path, actual)
        elif isinstance(expected, float | dict):
            assert actual == pytest.approx(expected, abs=1e-3), path
        else:
            assert actual == expected, path
