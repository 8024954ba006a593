"""The price keys of a `[models."NAME"]` table, in a policy or in a shared price file."""

import math
from datetime import date, datetime, time
from typing import Annotated, Self

from pydantic import Field, model_validator

from router.events.types import Count
from router.policy.base import PolicyTable

_MAX_RULE_COUNT = 32
_MAX_CONDITION_COMBINATIONS = 512

Price = Annotated[float, Field(ge=0, le=1e5)]


class TokenPrices(PolicyTable):
    input_price: Price | None = Field(None, description="USD per million input tokens.")
    output_price: Price | None = Field(None, description="USD per million output tokens.")
    cached_input_price: Price | None = Field(None, description="USD per million tokens read from the cache.")
    cache_write_price: Price | None = Field(None, description="USD per million tokens written to the cache.")
    cache_write_1h_price: Price | None = Field(None, description="The same for a one-hour cache.")
    reasoning_price: Price | None = Field(None, description="USD per million reasoning tokens.")
    request_price: float | None = Field(None, ge=0, le=1000, description="USD per call.")


class PriceRule(TokenPrices):
    """Prices that apply if all of the rule's conditions are true."""

    start_date: date | None = Field(
        None, ge=date(1970, 1, 1), lt=date(2200, 1, 1), description="From this day on, in UTC."
    )
    utc_hours: tuple[time, time] | None = Field(
        None, description='Daily, as `["16:30", "00:30"]`; the end is excluded.'
    )
    input_tokens_over: Count | None = Field(None, description="For a whole request with more input tokens.")
    service_tier: str | None = Field(
        None, pattern="^[a-z0-9_-]{1,64}$", description="Such as `batch`, `flex` or `priority`."
    )

    def matches(self, ts: datetime, input_tokens: int, service_tier: str | None) -> bool:
        return (
            (self.start_date is None or ts.date() >= self.start_date)
            and (self.utc_hours is None or _is_between(ts.time(), *self.utc_hours))
            and (self.input_tokens_over is None or input_tokens > self.input_tokens_over)
            and self.service_tier in (None, service_tier)
        )

    @model_validator(mode="after")
    def _validate_rule(self) -> Self:
        keys = self.model_dump(exclude_none=True).keys()
        if not (keys & TokenPrices.model_fields.keys() and keys - TokenPrices.model_fields.keys()):
            raise ValueError(f"expected at least one condition and one price, got {list(keys)}")
        if self.service_tier in ("auto", "default", "standard"):
            raise ValueError(f"service_tier: expected a non-standard tier, got `{self.service_tier}`")
        hours = self.utc_hours
        if hours and (hours[0] == hours[1] or any(value.tzinfo or value.microsecond for value in hours)):
            raise ValueError(
                "utc_hours: expected two different times without an offset or a fraction, "
                f"got {hours[0]} and {hours[1]}"
            )
        return self


class ModelPriceTable(TokenPrices):
    price_rules: tuple[PriceRule, ...] = Field(
        (),
        max_length=_MAX_RULE_COUNT,
        description="Conditional prices; a later rule overrides an earlier one.",
    )

    @property
    def has_prices(self) -> bool:
        return bool(self.model_dump(include=set(ModelPriceTable.model_fields), exclude_defaults=True))

    @model_validator(mode="after")
    def _limit_conditions(self) -> Self:
        """Bound the grid of rates that is computed when a policy loads."""
        if not (rules := self.price_rules):
            return self
        axes = (
            {rule.start_date for rule in rules},
            {value for rule in rules for value in rule.utc_hours or ()},
            {rule.input_tokens_over for rule in rules},
            {rule.service_tier for rule in rules},
        )
        combination_count = math.prod(len({*axis, None}) for axis in axes)
        if combination_count > _MAX_CONDITION_COMBINATIONS:
            raise ValueError(
                f"price_rules: expected at most {_MAX_CONDITION_COMBINATIONS} combinations of conditions, "
                f"got {combination_count}"
            )
        return self


def _is_between(value: time, start: time, end: time) -> bool:
    return start <= value < end if start < end else value >= start or value < end
