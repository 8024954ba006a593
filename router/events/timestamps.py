"""Parses timestamps in the formats that databases export. An ambiguous value is an error."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
lazy from zoneinfo import ZoneInfo

from pydantic_core import SchemaValidator, core_schema

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
TIMESTAMP_LIMIT = datetime(2200, 1, 1, tzinfo=UTC)  # exclusive

_MAX_CHARS = 80
_EXPECTED = (
    "expected ISO 8601 (2027-01-07 10:30:00+00), a compact date (20270107, 20270107103000), "
    "or an epoch in seconds, milliseconds, microseconds or nanoseconds"
)
_NUMBER = re.compile(r"[+-]?\d+(?:\.\d*)?(?:e[+-]?\d{1,2})?", re.ASCII | re.IGNORECASE)
_DATE_TIME = re.compile(
    r"""(?P<date>\d{4}[-/.]\d\d[-/.]\d\d|\d{8})
        (?:[T\ ]+(?P<time>\d\d:?\d\d(?::?\d\d(?:[.,]\d+)?)?))?
        \ *(?:UTC|GMT|Z)?(?P<offset>[+-]\d\d(?::?\d\d)?)?(?:\ UTC)?
        (?:\ (?P<zone>[A-Z]+(?:/[\w+-]+)+))?""",
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)
# The default text formats of SQL Server, and of Snowflake's SnowSQL (RFC 2822).
_MONTH_NAME_FORMATS = ("%b %d %Y %I:%M%p", "%b %d %Y %I:%M:%S:%f%p", "%a, %d %b %Y %H:%M:%S %z")
_COMPACT_DIGIT_COUNTS = (8, 12, 14, 17)  # a date, then minutes, seconds or milliseconds
_UNITS_PER_MICROSECOND_BY_DIGIT_COUNT = {16: 1, 19: 1000}
_MAX_MILLISECOND_DIGIT_COUNT = 13

# Reads RFC 3339, and epochs in seconds or milliseconds. Decision ids depend on how it rounds.
_parse_standard = SchemaValidator(core_schema.datetime_schema()).validate_python


def parse_timestamp(value: object) -> datetime:
    """Return `value`, a string, number or datetime, in UTC. A time without a zone is UTC.

    Raises `ValueError`, without the text of `value`, if it is invalid, ambiguous or outside 1970 to 2200.
    """
    if isinstance(value, str):
        timestamp = _parse_text(value.strip())
    elif isinstance(value, datetime):
        timestamp = value
    elif isinstance(value, int | float) and not isinstance(value, bool):
        timestamp = _parse_number(value)
    else:
        raise ValueError(f"{_EXPECTED}, got a value of type {type(value).__name__}")
    if timestamp.tzinfo is None:
        timestamp = timestamp.replace(tzinfo=UTC)
    if not EPOCH <= timestamp < TIMESTAMP_LIMIT:
        raise ValueError(f"expected a timestamp between 1970 and 2200, got year {timestamp.year}")
    return timestamp.astimezone(UTC)


def _parse_text(text: str) -> datetime:
    if text[4:5] == "-":
        try:
            timestamp: datetime = _parse_standard(text)
            return timestamp
        except ValueError:
            pass
    if len(text) > _MAX_CHARS:
        raise ValueError(f"{_EXPECTED}, got {len(text)} characters")
    if _NUMBER.fullmatch(text):
        if text.isdigit() and 4 <= len(text) < 8:  # a year, a month, or a spreadsheet's day number
            raise ValueError(f"{_EXPECTED}, got {text}, which is ambiguous")
        return _parse_number(text)
    if match := _DATE_TIME.fullmatch(text):
        return _parse_date_time(match)
    for date_format in _MONTH_NAME_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(text, date_format)  # noqa: DTZ007 - the caller sets UTC
    raise ValueError(f"{_EXPECTED}, got text in an unknown or ambiguous format")


def _parse_date_time(match: re.Match[str]) -> datetime:
    date = re.sub(r"\D", "", match["date"])
    time = (match["time"] or "0000").replace(":", "")
    timestamp = datetime.fromisoformat(f"{date}T{time}{match['offset'] or ''}")
    if timestamp.tzinfo or not match["zone"]:
        return timestamp
    try:
        timestamp = timestamp.replace(tzinfo=ZoneInfo(match["zone"]))
    except KeyError, OSError, ValueError:
        raise ValueError("expected a UTC offset or an IANA time zone, got an unknown zone") from None
    if timestamp.utcoffset() != timestamp.replace(fold=1).utcoffset():
        raise ValueError(f"expected a UTC offset, got {timestamp:%F %T}, which is ambiguous in its zone")
    return timestamp


def _parse_number(value: float | str) -> datetime:
    """Parse a compact date or an epoch. The digit count determines which, and the epoch's unit."""
    number = Decimal(str(value))
    if not number.is_finite() or not 0 <= number < 10**19:
        raise ValueError(f"expected a timestamp between 1970 and 2200, got {number:.3g}")
    digits = value if isinstance(value, str) and value.isdigit() else str(int(number))
    digit_count = len(digits)
    if digit_count in _COMPACT_DIGIT_COUNTS and (timestamp := _parse_compact(digits, number % 1)):
        return timestamp
    if units_per_microsecond := _UNITS_PER_MICROSECOND_BY_DIGIT_COUNT.get(digit_count):
        return EPOCH + timedelta(microseconds=int(number) // units_per_microsecond)
    if digit_count == 8 or digit_count > _MAX_MILLISECOND_DIGIT_COUNT:
        raise ValueError(f"{_EXPECTED}, got {digits}, which is invalid or ambiguous")
    epoch_time: datetime = _parse_standard(float(value) if "e" in str(value).lower() else value)
    return epoch_time


def _parse_compact(digits: str, fraction: Decimal) -> datetime | None:
    """Parse `YYYYMMDD[hhmm[ss[fff]]]`. Return None if it is not a valid time from 1970 to 2200."""
    if fraction and len(digits) != 14:
        return None
    microseconds = digits[14:] or f"{int(fraction * 1_000_000):06}"
    try:
        timestamp = datetime.fromisoformat(f"{digits[:8]}T{digits[8:14]:0<6}.{microseconds}Z")
    except ValueError:
        return None
    return timestamp if EPOCH <= timestamp < TIMESTAMP_LIMIT else None
