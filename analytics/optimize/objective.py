"""The objective of `turnout tune` and `turnout learn`: tier shares, a quality target or a cost limit."""

import math
from dataclasses import dataclass

from router.errors import TurnoutError
from router.policy.base import format_suggestion

DEFAULT_KEEP_QUALITY = 0.98
_SHARE_SUM_TOLERANCE = 0.011  # accepts three shares of 0.33


@dataclass(frozen=True)
class Objective:
    """Fields are named after their flags, and at most one is set. The default is `DEFAULT_KEEP_QUALITY`."""

    share: dict[str, float] | None = None
    keep_quality: float | None = None
    max_cost: float | None = None

    def __post_init__(self) -> None:
        values = {"--share": self.share, "--keep-quality": self.keep_quality, "--max-cost": self.max_cost}
        flags = [flag for flag, value in values.items() if value is not None]
        if len(flags) > 1:
            raise TurnoutError(
                f"expected only one of --share, --keep-quality and --max-cost, got {' and '.join(flags)}"
            )
        if self.keep_quality is not None and not 0 < self.keep_quality <= 1:
            raise TurnoutError(
                "--keep-quality must be greater than 0 and at most 1, such as 0.98, "
                f"got {self.keep_quality:g}"
            )
        if self.max_cost is not None and not 0 < self.max_cost < math.inf:
            raise TurnoutError(
                f"--max-cost must be finite and greater than 0, in USD per request, got {self.max_cost:g}"
            )

    @property
    def quality_ratio(self) -> float:
        """The quality target, as a fraction of the quality of the best single tier or model."""
        return self.keep_quality or DEFAULT_KEEP_QUALITY


def parse_shares(text: str) -> dict[str, float]:
    """Parse the value of --share, such as `simple=0.8,complex=20%`."""
    shares: dict[str, float] = {}
    for entry in text.strip(", ").split(","):
        tier_name, _, value = (token.strip() for token in entry.rpartition("="))
        try:
            share = float(value[:-1]) / 100 if value.endswith("%") else float(value)
        except ValueError:
            share = math.nan
        if not tier_name or not 0 <= share <= 1:
            raise TurnoutError(f"--share: expected TIER=SHARE with a share from 0 to 1, got {entry!r}")
        if tier_name in shares:
            raise TurnoutError(f"--share: duplicate tier {tier_name!r}; expected each tier at most once")
        shares[tier_name] = share
    return shares


def validate_shares(shares: dict[str, float], tier_names: list[str]) -> None:
    """Raise TurnoutError if `shares` has an unknown tier, or cannot be completed to a sum of 1."""
    for tier_name in shares:
        if tier_name not in tier_names:
            suggestion = format_suggestion(tier_name, tier_names)
            raise TurnoutError(f"--share: unknown tier {tier_name!r}; {suggestion}")
    total = sum(shares.values())
    has_every_tier = len(shares) == len(tier_names)
    if total > 1 + _SHARE_SUM_TOLERANCE or (has_every_tier and total < 1 - _SHARE_SUM_TOLERANCE):
        raise TurnoutError(f"--share: the shares sum to {total:g}, expected 1")


def complete_shares(shares: dict[str, float], current_shares: dict[str, float]) -> dict[str, float]:
    """Divide the remainder among the tiers that `shares` omits, in proportion to `current_shares`."""
    omitted = {tier: share + 1e-9 for tier, share in current_shares.items() if tier not in shares}
    remainder = max(1 - sum(shares.values()), 0)
    completed = shares | {
        tier: remainder * weight / sum(omitted.values()) for tier, weight in omitted.items()
    }
    return {tier: completed[tier] / sum(completed.values()) for tier in current_shares}
