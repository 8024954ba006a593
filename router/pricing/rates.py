"""Token usage, rates and the cost formula. Rates are integer picodollars, so that costs compare exactly."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from itertools import pairwise, product
from typing import Any, NamedTuple, Self

import msgspec

from router.events.timestamps import EPOCH, TIMESTAMP_LIMIT

PICODOLLARS_PER_USD = 1e12
STANDARD_TIER = "standard"
_SECONDS_PER_DAY = 86_400
_MAX_TOKEN_COUNT = 2**62


@dataclass(slots=True)
class Usage:
    """The billable quantities of one call."""

    ts: datetime  # in UTC
    input_tokens: float
    output_tokens: float  # the total of all answers
    cache_read_tokens: float = 0  # part of `input_tokens`
    cache_write_tokens: float = 0  # part of `input_tokens`
    cache_write_1h_tokens: float = 0  # part of `cache_write_tokens`
    reasoning_tokens: float = 0  # part of `output_tokens`
    service_tier: str | None = None


class Rates(NamedTuple):
    """Picodollars per token, except for `request`, which is per call."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    reasoning: int
    request: int

    def scale(self, input_factor: float, output_factor: float, request_factor: float) -> Rates:
        return Rates(
            round(self.input * input_factor),
            round(self.output * output_factor),
            round(self.cache_read * input_factor),
            round(self.cache_write * input_factor),
            round(self.cache_write_1h * input_factor),
            round(self.reasoning * output_factor),
            round(self.request * request_factor),
        )


class RateRow(NamedTuple):
    """A model's rates under one set of conditions. Time ranges exclude their end; token ranges include it."""

    service_tier: str
    other_service_tiers: list[str]  # on a standard row: the service tiers that have their own rows
    start_ts: datetime
    end_ts: datetime
    start_second: int  # of the UTC day
    end_second: int
    min_input_tokens: int
    max_input_tokens: int
    input_rate: int
    output_rate: int
    cache_read_rate: int
    cache_write_rate: int
    cache_write_1h_rate: int
    reasoning_rate: int
    request_rate: int


def compute_picodollars(rates: Any, usage: Any) -> Any:
    """Return the cost of `usage` (like `Usage`) at `rates` (like `Rates`).

    Use only `+`, `-` and `*` here: the fields can also be NumPy arrays or SQL expressions.
    """
    return (
        (usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens) * rates.input
        + usage.cache_read_tokens * rates.cache_read
        + (usage.cache_write_tokens - usage.cache_write_1h_tokens) * rates.cache_write
        + usage.cache_write_1h_tokens * rates.cache_write_1h
        + (usage.output_tokens - usage.reasoning_tokens) * rates.output
        + usage.reasoning_tokens * rates.reasoning
        + rates.request
    )


def get_day_second(value: datetime | time) -> int:
    return value.hour * 3600 + value.minute * 60 + value.second


class ModelPrices(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """All rates of one model: a row-major grid over service tier, date, time of day and input size.

    Each axis lists the points at which rates can change, so it has one more cell than it has elements.
    """

    service_tiers: list[str]
    start_times: list[datetime]  # UTC midnights
    day_seconds: list[int]
    token_thresholds: list[int]  # a higher rate applies to a whole request that exceeds the threshold
    rates: list[Rates]

    def __post_init__(self) -> None:
        cell_count = 1
        for axis in (self.service_tiers, self.start_times, self.day_seconds, self.token_thresholds):
            cell_count *= len(axis) + 1
        if len(self.rates) != cell_count:
            raise ValueError(f"rates: expected {cell_count} elements, got {len(self.rates)}")

    @classmethod
    def build(
        cls,
        compute_rates: Callable[[datetime, int, str | None], Rates],
        service_tiers: Iterable[str] = (),
        start_times: Iterable[datetime] = (),
        day_seconds: Iterable[int] = (),
        token_thresholds: Iterable[int] = (),
    ) -> Self:
        """Evaluate `compute_rates(ts, input_tokens, service_tier)` once in each cell of the grid."""
        tiers = sorted(set(service_tiers))
        times = sorted({start for start in start_times if start > EPOCH})
        seconds = sorted(set(day_seconds) - {0})
        thresholds = sorted(set(token_thresholds))
        cells = product([None, *tiers], [EPOCH, *times], [0, *seconds], [-1, *thresholds])
        rates = [
            compute_rates(start + timedelta(seconds=second), threshold + 1, tier)
            for tier, start, second, threshold in cells
        ]
        return cls(tiers, times, seconds, thresholds, rates)

    def get_rates(self, ts: datetime, input_tokens: float = 0, service_tier: str | None = None) -> Rates:
        """Return the rates at `ts`, in UTC. A `service_tier` without its own rates has the standard ones."""
        index = 0
        if service_tier and service_tier in self.service_tiers:
            index = self.service_tiers.index(service_tier) + 1
        if times := self.start_times:
            index = index * (len(times) + 1) + bisect_right(times, ts)
        if seconds := self.day_seconds:
            index = index * (len(seconds) + 1) + bisect_right(seconds, get_day_second(ts))
        if thresholds := self.token_thresholds:
            index = index * (len(thresholds) + 1) + bisect_left(thresholds, input_tokens)
        return self.rates[index]

    def compute_cost(self, usage: Usage) -> float:
        """Return the cost in USD of `usage`, whose tokens are counted by the model's own tokenizer."""
        rates = self.get_rates(usage.ts, usage.input_tokens, usage.service_tier)
        picodollars: float = compute_picodollars(rates, usage)
        return picodollars / PICODOLLARS_PER_USD

    def scale(self, factor: float) -> Self:
        if factor == 1:
            return self
        scaled_rates = [rates.scale(factor, factor, factor) for rates in self.rates]
        return msgspec.structs.replace(self, rates=scaled_rates)

    def get_latest_range(self) -> tuple[datetime, int]:
        """Return the first time and the highest input size for which the standard rates never change."""
        start = TIMESTAMP_LIMIT if self.day_seconds else max(self.start_times, default=EPOCH)
        return start, min(self.token_thresholds, default=_MAX_TOKEN_COUNT)

    def list_standard_rates(self) -> list[Rates]:
        return self.rates[: len(self.rates) // (len(self.service_tiers) + 1)]

    def list_rows(self) -> list[RateRow]:
        """Return the grid as rows. Exactly one row matches any usage."""
        cells = product(
            [(STANDARD_TIER, self.service_tiers), *((tier, []) for tier in self.service_tiers)],
            pairwise([EPOCH, *self.start_times, TIMESTAMP_LIMIT]),
            pairwise([0, *self.day_seconds, _SECONDS_PER_DAY]),
            pairwise([-1, *self.token_thresholds, _MAX_TOKEN_COUNT]),
        )
        return [
            RateRow(*tier, *period, *seconds, tokens[0] + 1, tokens[1], *rates)
            for (tier, period, seconds, tokens), rates in zip(cells, self.rates, strict=True)
        ]


def convert_price(usd_per_million_tokens: float) -> int:
    """Return the price in picodollars per token."""
    return round(usd_per_million_tokens * 1e6)


def build_rates(known_rates: dict[str, int]) -> Rates:
    """Complete `known_rates`, which is keyed by field: a missing rate is that of the enclosing token type."""
    input_rate = known_rates.get("input", 0)
    output_rate = known_rates.get("output", 0)
    cache_write_rate = known_rates.get("cache_write", input_rate)
    defaults = Rates(input_rate, output_rate, input_rate, cache_write_rate, cache_write_rate, output_rate, 0)
    return defaults._replace(**known_rates)
