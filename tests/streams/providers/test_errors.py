import pytest

from analytics.store.redaction import classify_error
from streams.providers.errors import ERROR_HANDLING, classify_response


def test_store_keeps_every_error_class():
    assert [classify_error(name) for name in ERROR_HANDLING] == list(ERROR_HANDLING)


@pytest.mark.parametrize(
    ("status", "error", "error_class"),
    [
        (429, {"code": "insufficient_quota"}, "quota"),
        (429, {"code": "rate_limit_exceeded", "message": "Request too large for m"}, "context_length"),
        (429, {"code": 429, "message": "You exceeded your current quota"}, "rate_limit"),
        (400, {"message": "Your credit balance is too low to access the API."}, "quota"),
        (400, {"message": "API key not valid. Please pass a valid API key."}, "authentication"),
        (400, {"message": "prompt is too long: 250000 tokens > 200000 maximum"}, "context_length"),
        (400, {"code": "context_length_exceeded"}, "context_length"),
        (400, {"code": "content_policy_violation"}, "content_filter"),
        (400, {"message": "Invalid value: 'your credit balance is too low'"}, "invalid_request"),
        (400, {"code": [], "type": {}, "message": 1}, "invalid_request"),
        (422, "Field required", "invalid_request"),
        (502, None, "server_error"),
        (204, None, "invalid_response"),
        (None, {"type": "overloaded_error"}, "overloaded"),
        (None, {"type": "invalid_request_error"}, "invalid_request"),
        (None, {"code": 429}, "rate_limit"),
        (None, {"code": "503"}, "overloaded"),
        (None, {"code": "unknown"}, "server_error"),
    ],
)
def test_classification(status, error, error_class):
    assert classify_response(status, {"error": error}) == error_class
    assert classify_response(status, [{"error": error}]) == error_class
