"""The tenant, workload and time range that select a job's decisions, and the parsing of durations."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from router.errors import TurnoutError
from router.events.timestamps import parse_timestamp

_DURATION_PATTERN = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdwy])")
_SMALL_NUMBER_PATTERN = re.compile(r"\d{1,7}(?:\.\d*)?")  # too short for a compact date
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400, "y": 365 * 86_400}
_MAX_DURATION = timedelta(days=1000 * 365)
# An expression on `decisions` or `routed`, equal for the decisions of one session or tool loop.
SESSION_KEY_SQL = "hash(tenant, coalesce(session_id, constraints.turn_hash, decision_id))"

_SQL_CONDITIONS = {
    "tenant": "tenant = $tenant",
    "workload": "workload = $workload",
    "since": "ts >= $since",
    "until": "ts < $until",
    "excluded_tenants": "tenant NOT IN (SELECT unnest($excluded_tenants))",
}


@dataclass(frozen=True)
class Scope:
    """Selects the decisions of `tenant` and `workload` with `since <= ts < until`. None does not filter."""

    tenant: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    workload: str | None = None
    excluded_tenants: tuple[str, ...] | None = None

    @classmethod
    def parse(
        cls,
        tenant: str | None = None,
        since: str | None = None,
        until: str | None = None,
        workload: str | None = None,
    ) -> Self:
        """Parse `since` and `until`, each a timestamp (UTC by default) or an age such as "7d"."""
        now = datetime.now(UTC)
        scope = cls(
            tenant, _parse_bound("--since", since, now), _parse_bound("--until", until, now), workload
        )
        if scope.since and scope.until and scope.since >= scope.until:
            raise TurnoutError(f"--since {since} must be earlier than --until {until}")
        return scope

    @property
    def where(self) -> str:
        """A SQL condition on the `decisions` or `routed` view. Execute it with `parameters`."""
        return " AND ".join(_SQL_CONDITIONS[name] for name in self.parameters) or "true"

    @property
    def parameters(self) -> dict[str, Any]:
        """The values of the named parameters in `where`."""
        return {name: value for name in _SQL_CONDITIONS if (value := getattr(self, name)) is not None}

    def __str__(self) -> str:
        parts = [
            f"of tenant {self.tenant!r}" if self.tenant is not None else "",
            f"in workload {self.workload!r}" if self.workload is not None else "",
            f"since {self.since:%Y-%m-%d %H:%M:%S} UTC" if self.since else "",
            f"before {self.until:%Y-%m-%d %H:%M:%S} UTC" if self.until else "",
        ]
        return " ".join(filter(None, parts))


def parse_retention(text: str) -> timedelta:
    """Parse a retention period. Zero and the unit "m" are rejected as ambiguous: deletion is irreversible."""
    if (retention := _parse_duration(text)) is None:
        raise TurnoutError(f"invalid retention {text!r}: expected a duration such as 90s, 12h, 7d, 2w or 1y")
    if not retention:
        raise TurnoutError(
            f"retention {text!r} is zero, which could mean keep nothing or keep everything; "
            "use 1s, or leave it unset"
        )
    if text.strip().endswith("m"):
        raise TurnoutError(
            f"retention {text!r} could mean minutes or months; expected the unit s, h, d, w or y"
        )
    return retention


def _parse_duration(text: str) -> timedelta | None:
    """Return the duration, capped at `_MAX_DURATION`, or None if `text` is not a duration."""
    if not (match := _DURATION_PATTERN.fullmatch(text.strip())):
        return None
    seconds = float(match[1]) * _SECONDS_PER_UNIT[match[2]]
    return timedelta(seconds=min(seconds, _MAX_DURATION.total_seconds()))


def _parse_bound(option_name: str, text: str | None, now: datetime) -> datetime | None:
    if text is None:
        return None
    if (age := _parse_duration(text)) is not None:
        return now - age
    if not _SMALL_NUMBER_PATTERN.fullmatch(text.strip()):  # an age without its unit is not an epoch
        with suppress(ValueError):
            return parse_timestamp(text)
    raise TurnoutError(
        f"{option_name}: expected an unambiguous timestamp from 1970 to 2200, such as 2026-03-01T12:00, "
        f"or an age with a unit, such as 7d or 12h, got {text!r}"
    )
