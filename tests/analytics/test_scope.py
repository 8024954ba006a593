import re
from datetime import UTC, datetime, timedelta

import pytest

from analytics.scope import Scope, parse_retention
from analytics.store.errors import StoreError
from analytics.store.reader import connect, require_decisions
from analytics.store.writer import Store
from router.errors import TurnoutError
from tests.support.stores import START_TIME, make_decisions, write_decisions


@pytest.mark.parametrize(
    "text",
    [
        "2026-01-01",
        "2026-01-01 00:00",
        "2026-01-01T02:00:00+02:00",
        "20260101",
        "2026-01-01 00:00:00 UTC",
        "1767225600",
    ],
)
def test_timestamp_defaults_to_utc(text):
    assert Scope.parse(since=text).since == START_TIME


def test_age_is_relative_to_the_current_time():
    before_parse = datetime.now(UTC)
    scope = Scope.parse(since="7d", until="1.5h")
    assert before_parse <= scope.since + timedelta(days=7) <= datetime.now(UTC)
    assert scope.until - scope.since == timedelta(days=7, minutes=-90)


@pytest.mark.parametrize("text", ["yesterday", "7", "-1d", "1M", "01/02/2026", ""])
def test_malformed_timestamp_or_duration_is_rejected(text):
    with pytest.raises(TurnoutError, match=f"--since.*{re.escape(repr(text))}"):
        Scope.parse(since=text)
    with pytest.raises(TurnoutError, match=f"{re.escape(repr(text))}.*duration"):
        parse_retention(text)


@pytest.mark.parametrize(
    ("text", "reason"), [("0d", "zero"), ("0s", "zero"), ("0.0h", "zero"), ("00 y", "zero"), ("6m", "months")]
)
def test_ambiguous_retention_is_rejected(text, reason):
    with pytest.raises(TurnoutError, match=f"{re.escape(repr(text))}.*{reason}"):
        parse_retention(text)


def test_empty_time_range_is_rejected():
    with pytest.raises(TurnoutError, match=r"--since 1d.*--until 7d"):
        Scope.parse(since="1d", until="7d")


def test_where_binds_the_tenant_and_selects_a_half_open_range(tmp_path):
    tenant = "x' OR '1'='1"
    write_decisions(Store(tmp_path), make_decisions(range(5), tenant=tenant) + make_decisions(range(5)))
    scope = Scope.parse(tenant, "2026-01-01T00:00:01", "2026-01-01T00:00:03")
    with connect(tmp_path) as connection:
        sql = f"SELECT id FROM decisions WHERE {scope.where} ORDER BY id"
        assert connection.execute(sql, scope.parameters).fetchall() == [("1",), ("2",)]
        with pytest.raises(StoreError, match=r"of tenant 'unknown'.*2026-01-01"):
            require_decisions(connection, Scope("unknown"))
