import time
from email.utils import formatdate

import pytest

from streams.providers.retries import compute_retry_delay, parse_retry_after


@pytest.mark.parametrize(
    ("headers", "body", "delay_s"),
    [
        ({"retry-after": "7"}, b"", 7),
        ({"retry-after": "7", "retry-after-ms": "250"}, b"", 0.25),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, b"", 0),
        ({}, b'{"error": {"details": [{"retryDelay": "1.5s"}]}}', 1.5),
        *(({"retry-after": value}, b"", None) for value in ("", "soon", "-1", "nan", "inf")),
    ],
)
def test_retry_after_formats(headers, body, delay_s):
    assert parse_retry_after(headers, body) == delay_s


def test_retry_after_date_in_the_future():
    headers = {"retry-after": formatdate(time.time() + 3600, usegmt=True)}
    assert parse_retry_after(headers, b"") == pytest.approx(3600, abs=100)


@pytest.mark.parametrize(
    ("retry_count", "retry_after_s", "low_s", "high_s"), [(0, None, 0, 0.5), (2, 3, 3, 5), (9, 3, 3, 10)]
)
def test_delay_is_jittered_between_its_bounds(retry_count, retry_after_s, low_s, high_s):
    delays = [compute_retry_delay(retry_count, retry_after_s, 10) for _ in range(200)]
    assert low_s <= min(delays) < (low_s + high_s) / 2 < max(delays) <= high_s
