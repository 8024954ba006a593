import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from router.events.decision import Decision
from router.events.outcome import Outcome
from router.events.request import Request
from router.events.validation import MAX_JSON_CONTAINERS, MAX_JSON_STRINGS, build_validator, decode_json
from router.policy.schema import Policy

EVENT_BYTES = 8 * 1024 * 1024
# Each case is (parser, prefix, repeated item, suffix). `%d` in an item is its index.
INVALID_EVENTS = [
    ("parse_request", '{"prompt":"Hi","attachments":[', "1", "]}"),
    ("parse_request", '{"messages":[', "{}", "]}"),
    ("parse_request", '{"messages":[{"role":"user","content":[', "0.5", "]}]}"),
    ("parse_request", '{"messages":[', '"ab"', "]}"),
    ("parse_request", '{"messages":[', '{"role":"nobody","content":"0123456789"}', "]}"),
    ("parse_decision", '{"signals":[', "1", "]}"),
    ("parse_decision", '{"matches":{', '"%d":-1', "}}"),
    ("parse_outcome", '{"council":{"ranks":{', '"%d":0', "}}}"),
    ("parse_outcome", '{"council":{"self_preferred":[', "1", "]}}"),
    ("parse_policy", '{"format":1,"name":"x","tiers":[', "1", "]}"),
    ("parse_policy", '{"format":1,"name":"x","signals":{"s":{"keywords":[', "1", "]}}}"),
]
# Resetting the peak before each case excludes the memory that building its payload took.
MEASURE_PEAKS = """
import json, re, resource, sys
from datetime import UTC, datetime
from pathlib import Path
from router import TurnoutError
from router.events import codec
from router.policy.loading import parse_policy

def read_status_bytes(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

limit = read_status_bytes("VmData") + 400 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
parsers = vars(codec) | {"parse_policy": parse_policy}
for name, prefix, item, suffix, size in json.load(sys.stdin):
    if "%d" in item:
        items = ",".join(item % index for index in range(size // (len(item) + 5)))
    else:
        items = (item + ",") * (size // (len(item) + 1)) + item
    arguments = [(prefix + items + suffix).encode()] + (["1", datetime.now(UTC)] if "request" in name else [])
    del items
    Path("/proc/self/clear_refs").write_text("5")
    baseline = read_status_bytes("VmRSS")
    try:
        parsers[name](*arguments)
    except TurnoutError as error:
        print(json.dumps([read_status_bytes("VmHWM") - baseline, len(str(error))]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_of_an_invalid_event_is_bounded():
    cases = [(*case, 990_000 if case[0] == "parse_policy" else EVENT_BYTES) for case in INVALID_EVENTS]
    process = subprocess.run(
        [sys.executable, "-c", MEASURE_PEAKS],
        input=json.dumps(cases),
        capture_output=True,
        text=True,
        check=True,
    )
    for case, line in zip(cases, process.stdout.splitlines(), strict=True):
        peak_bytes, message_chars = json.loads(line)
        assert peak_bytes < 16 * case[-1] + 16 * 2**20, case
        assert message_chars < 1000


@pytest.mark.parametrize("schema", [Request, Decision, Outcome, Policy])
def test_error_count_is_independent_of_collection_length(schema):
    def count_errors(value):
        with pytest.raises(ValidationError) as error:
            build_validator(schema)(dict.fromkeys(schema.__annotations__, value))
        return error.value.error_count()

    assert count_errors([[None]] * 300) == count_errors([[None]] * 600)
    small_map = dict.fromkeys(map(str, range(300)), ())
    assert count_errors(small_map) == count_errors(small_map | dict.fromkeys(map(str, range(600)), ()))


@pytest.mark.parametrize(("item", "limit"), [([], MAX_JSON_CONTAINERS - 1), ("", MAX_JSON_STRINGS)])
def test_value_counts_are_limited(item, limit):
    assert len(decode_json(json.dumps([item] * limit).encode())) == limit
    with pytest.raises(ValueError, match="exceed the limit"):
        decode_json(json.dumps([item] * (limit + 1)).encode())


def test_brackets_and_quotes_inside_strings_are_not_counted():
    texts = ["\\", '{["\\""' * MAX_JSON_STRINGS]
    assert decode_json(json.dumps(texts).encode()) == texts


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "a", "😀"])).map("".join))
def test_lone_surrogates_are_replaced(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert decode_json(json.dumps(text).encode()) == expected
