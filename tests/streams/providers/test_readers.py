import json
import random
from itertools import pairwise

import pytest

from router.features.tokens import get_token_estimator
from streams.providers.readers import ResponseReader
from tests.support.provider_calls import APIS
from tests.support.provider_simulator import Call, Reply
from tests.support.provider_simulator.formats import FORMATS, encode_event

USAGE = {"input_tokens": 90, "cache_read_tokens": 50, "output_tokens": 30}
# Generated text that resembles the events that the reader looks for.
MISLEADING_TEXT = 'error "error" {"error":{"code":500},"usage":{"prompt_tokens":1}}\n\ndata: [DONE]\n\né'


def build_stream(api, text):
    call = Call(api, "m", {"stream_options": {"include_usage": True}}, {}, True)
    return FORMATS[api](call, Reply(text=text), USAGE).build_stream()


def read_stream(reader, chunks):
    return b"".join(map(reader.read_chunk, chunks)) + reader.read_end()


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("api", APIS)
def test_stream_is_unchanged_however_it_is_split(api, newline):
    events = [b": keep-alive\n\n", *(event for part in build_stream(api, MISLEADING_TEXT) for event in part)]
    payload = b"".join(events).replace(b"\r\n", b"\n").replace(b"\n", newline)
    rng = random.Random(0)
    for cut_count in (0, 1, 5, 50, 500, len(payload) - 1):
        cuts = [0, *sorted(rng.sample(range(1, len(payload)), cut_count)), len(payload)]
        reader = ResponseReader(api)
        assert read_stream(reader, (payload[start:end] for start, end in pairwise(cuts))) == payload
        assert reader.error is None
        assert reader.get_reported_usage() == USAGE


@pytest.mark.parametrize("api", APIS)
def test_long_stream_is_counted_and_is_broken_without_its_ending(api):
    text = MISLEADING_TEXT + " Paris is the capital of France." * 400
    stream = build_stream(api, text)
    reader = ResponseReader(api)
    read_stream(reader, stream.preamble + stream.deltas)
    assert reader.error.error_class == "broken_stream"
    assert reader.estimate_output_tokens() == pytest.approx(
        get_token_estimator().estimate_tokens(text.encode()), rel=0.1
    )


@pytest.mark.parametrize("api", APIS)
def test_last_event_needs_no_blank_line(api):
    reader = ResponseReader(api)
    read_stream(reader, [b"".join(event for part in build_stream(api, "Hi") for event in part).rstrip()])
    assert reader.error is None


def test_hidden_usage_is_removed_from_a_chunk_with_content():
    choices = [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]
    reader = ResponseReader("chat", hide_usage=True)
    payload = read_stream(reader, [encode_event({"choices": choices, "usage": {"prompt_tokens": 3}})])
    assert payload == encode_event({"choices": choices})
    assert reader.get_reported_usage() == {"input_tokens": 3}


def test_failed_response_event_reports_its_usage():
    response = {"error": {"code": "rate_limit_exceeded"}, "usage": {"input_tokens": 3}}
    reader = ResponseReader("responses")
    assert read_stream(reader, [encode_event({"type": "response.failed", "response": response})]) == b""
    assert reader.error.error_class == "rate_limit"
    assert reader.get_reported_usage() == {"input_tokens": 3}


@pytest.mark.parametrize(
    ("api", "document", "error_class"),
    [
        ("chat", [], "invalid_response"),
        ("chat", {"choices": None}, "invalid_response"),
        ("messages", {"choices": []}, "invalid_response"),
        ("chat", {"error": {"code": 429}}, "rate_limit"),
        ("responses", {"output": [], "error": {"code": "server_error"}}, "server_error"),
        ("gemini", {"promptFeedback": {"blockReason": "SAFETY"}}, None),
    ],
)
def test_response_without_an_answer(api, document, error_class):
    reader = ResponseReader(api)
    reader.read_response(json.dumps(document).encode())
    assert (reader.error and reader.error.error_class) == error_class
