"""The interface of a policy space, which is all that differs between `tune` and `learn`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from analytics.estimators.arrays import BoolArray, FloatArray, IntArray
from router.policy.schema import Policy


@dataclass(frozen=True)
class Reference:
    """A single model or tier, serving every request that it can."""

    name: str
    arms: IntArray  # its routes
    choices: IntArray


class PolicySpace[Setting](Protocol):
    """A family of policies. A `Setting` identifies one of them."""

    explored_mask: BoolArray  # by request and arm: whether exploration can draw the arm
    has_current_setting: bool  # whether the current policy is in this space
    references: list[Reference]
    fixed_mask: BoolArray  # the requests that a table of their own governs, which a setting does not change

    def list_settings(self, *, per_workload: bool) -> list[Setting]:
        """Return the candidates, with similar ones adjacent. A tenant's table cannot be `per_workload`."""

    def match_shares(self, shares: FloatArray, current: IntArray) -> Setting:
        """Return the setting whose tier shares are nearest to `shares`. `current` holds today's arms."""

    def choose_arms(self, setting: Setting, rows: IntArray) -> IntArray:
        """Return the arm that serves each of `rows` under `setting`, before exploration."""

    def build_policy(
        self, policy: Policy, setting: Setting | None, tenant_settings: Mapping[str, Setting]
    ) -> Policy:
        """Return `policy` with `setting` and these overrides. None keeps the current setting."""
