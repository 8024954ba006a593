"""How long to wait before a retry."""

import math
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
lazy from email.utils import parsedate_to_datetime

_INITIAL_BACKOFF_S = 0.5
_GEMINI_RETRY_DELAY = re.compile(rb'"retryDelay"\s*:\s*"([0-9.]{1,20})s"')


def compute_retry_delay(retry_count: int, retry_after_s: float | None, max_delay_s: float) -> float | None:
    """Return `retry_after_s` plus a jittered backoff, or None if `retry_after_s` exceeds `max_delay_s`."""
    min_delay_s = retry_after_s or 0
    if min_delay_s > max_delay_s:
        return None
    backoff_s = min(_INITIAL_BACKOFF_S * 2**retry_count, max_delay_s - min_delay_s)
    return min_delay_s + random.uniform(0, backoff_s)


def parse_retry_after(headers: Mapping[str, str], body: bytes) -> float | None:
    """Return the delay in seconds that an error response asks for. `headers` is case-insensitive."""
    if (milliseconds := _parse_number(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    if value := headers.get("retry-after"):
        with suppress(ValueError, OverflowError):
            return max(0, parsedate_to_datetime(value).timestamp() - time.time())
        return _parse_number(value)
    match = _GEMINI_RETRY_DELAY.search(body)
    return _parse_number(match[1].decode()) if match else None


def _parse_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None
