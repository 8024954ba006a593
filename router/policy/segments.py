"""The `[workloads."NAME"]` and `[tenants."NAME"]` tables, which override settings for part of the traffic."""

from collections.abc import Iterator, Mapping, Sized
from itertools import pairwise
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field

from router.events.types import Name
from router.policy.base import PolicyTable

ExplorationWeights = dict[Name, Annotated[float, Field(ge=0, le=1e9)]]


class Segment(PolicyTable):
    boundaries: tuple[float, ...] | None = Field(None, description="Replaces the policy's `boundaries`.")
    exploration_weights: ExplorationWeights | None = Field(
        None, description="Replaces the policy's `exploration_weights`."
    )


class SegmentedPolicy(Protocol):
    """The fields of `Policy` that this module reads. `Policy` imports it, so it cannot be imported here."""

    @property
    def tiers(self) -> Sized: ...
    @property
    def boundaries(self) -> tuple[float, ...]: ...
    @property
    def workloads(self) -> Mapping[str, Segment]: ...
    @property
    def tenants(self) -> Mapping[str, Segment]: ...


class SegmentTable:
    """Looks up one setting: the tenant's value, else the workload's, else the policy's."""

    def __init__(
        self, policy: SegmentedPolicy, setting: Literal["boundaries", "exploration_weights"]
    ) -> None:
        self._default = getattr(policy, setting)
        self._by_tenant = _collect_values(policy.tenants, setting)
        self._by_workload = _collect_values(policy.workloads, setting)
        self.has_overrides = bool(self._by_tenant or self._by_workload)

    def get_value(self, tenant: str | None, workload: str | None) -> Any:
        if tenant in self._by_tenant:
            return self._by_tenant[tenant]
        return self._by_workload.get(workload, self._default)


def validate_segments(policy: SegmentedPolicy) -> None:
    """Raise `ValueError` for invalid `boundaries` at any level of `policy`."""
    tier_count = len(policy.tiers)
    for prefix, segment in _iter_segments(policy):
        if segment.boundaries is not None:
            _validate_boundaries(f"{prefix}boundaries", segment.boundaries, tier_count)


def _collect_values(segments: Mapping[str, Segment], setting: str) -> dict[str | None, Any]:
    values = ((name, getattr(segment, setting)) for name, segment in segments.items())
    return {name: value for name, value in values if value is not None}


def _iter_segments(policy: SegmentedPolicy) -> Iterator[tuple[str, SegmentedPolicy | Segment]]:
    """Yield each table that can have `boundaries`, with its location as a key prefix."""
    yield "", policy
    for key, segments in (("workloads", policy.workloads), ("tenants", policy.tenants)):
        for name, segment in segments.items():
            yield f"{key}.{name}.", segment


def _validate_boundaries(location: str, boundaries: tuple[float, ...], tier_count: int) -> None:
    if len(boundaries) != tier_count - 1:
        raise ValueError(
            f"{location}: expected {tier_count - 1} for {tier_count} tiers, got {len(boundaries)}"
        )
    # Equal boundaries are valid: the tier between them serves only fallbacks, pins and exploration.
    if any(lower > upper for lower, upper in pairwise(boundaries)):
        raise ValueError(f"{location}: expected ascending order, got {list(boundaries)}")
