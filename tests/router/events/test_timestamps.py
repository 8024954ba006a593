from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from router.events.timestamps import EPOCH, parse_timestamp

MINUTE = datetime(2027, 1, 7, 10, 30, tzinfo=UTC)
SECONDS = int(MINUTE.timestamp())


@pytest.mark.parametrize(
    "value",
    [
        "2027-01-07T10:30:00Z",
        "2027-01-07 10:30:00+00",  # PostgreSQL
        "2027-01-07 05:30:00-05",
        "2027-01-07 16:00:00+05:30",
        "2027-01-07 10:30:00",  # MySQL
        "2027-01-07 10:30:00.000000 UTC",  # BigQuery
        "1.7993178E9",
        "2027-01-07 02:30:00.000 -0800",  # Snowflake
        "2027-01-07 10:30:00.000 Z",
        "Thu, 07 Jan 2027 02:30:00 -0800",
        "2027-01-07 11:30:00.0000000 +01:00",  # SQL Server
        "Jan  7 2027 10:30AM",
        "20270107 10:30:00",
        "2027-01-07 11:30:00.000 Europe/Oslo",  # Trino
        "2027-01-07 10:30:00 +0000 UTC",  # Go
        "2027/01/07 10:30",
        "20270107T103000Z",
        " 2027-01-07 10:30 ",
        *(convert(number) for convert in (int, str) for number in (202701071030, 20270107103000)),
        "20270107103000000",
        "20270107103000.000000",
        *(convert(SECONDS * 1000**power) for convert in (int, str, float) for power in range(3)),
        SECONDS * 10**9,
        str(SECONDS * 10**9),
        MINUTE.replace(tzinfo=None),
    ],
)
def test_export_formats_give_the_same_instant(value):
    timestamp = parse_timestamp(value)
    assert (timestamp, timestamp.tzinfo) == (MINUTE, UTC)


@pytest.mark.parametrize("value", ["20270107", 20270107, 20270107.0, "2027-01-07", "2027/01/07"])
def test_date_is_midnight(value):
    assert parse_timestamp(value) == datetime(2027, 1, 7, tzinfo=UTC)


@pytest.mark.parametrize(
    "value",
    [
        "03/04/2027",
        "03-04-2027",
        "07012027",
        20271307,
        "2027",
        "202701",
        "46394",
        "2027-01-07 10:30:00 CST",
        "2027-10-31 02:30:00 Europe/Oslo",
        "2027-01-07 10:30:00 Secret/Zone",
        "2027-02-30 10:30:00+00",
        639348210000000000,  # .NET ticks
        20271307103000,
        "0000-00-00 00:00:00",
        "0001-01-01 00:00:00+01",
        "9999-12-31 23:59:59-01",
        "1e99",
        -1,
        10**400,
        float("inf"),
        True,
        "",
        "9" * 10_000,
        [],
    ],
    ids=lambda value: repr(value)[:40],
)
def test_ambiguous_or_invalid_value_is_rejected(value):
    with pytest.raises(ValueError, match=r"expected|must be") as error:
        parse_timestamp(value)
    assert "Secret" not in str(error.value)


@given(st.integers(10**15, 7 * 10**15))
def test_microsecond_and_nanosecond_epochs_are_exact(microseconds):
    expected = EPOCH + timedelta(microseconds=microseconds)
    assert parse_timestamp(microseconds) == parse_timestamp(str(microseconds * 1000 + 999)) == expected


@given(st.floats(1e9, 7e9) | st.floats(1e12, 7e12) | st.integers(10**12, 7 * 10**12) | st.floats(0, 1e6))
def test_second_and_millisecond_epochs_round_as_pydantic_does(epoch):
    assert parse_timestamp(epoch) == TypeAdapter(datetime).validate_python(epoch)


@given(st.text("0123456789-+:.,/TZE UC", max_size=30) | st.text(max_size=10))
def test_arbitrary_text_is_parsed_or_raises_value_error(text):
    try:
        timestamp = parse_timestamp(text)
    except ValueError:
        return
    assert 1970 <= timestamp.year < 2200
