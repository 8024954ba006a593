"""The routing core: maps a request and a policy to a decision."""

from router.errors import BadEvent, BadPolicy, TurnoutError

# Lazy, so that commands that do not route start without Hyperscan and RE2.
lazy from router.router import Router

__all__ = ["BadEvent", "BadPolicy", "Router", "TurnoutError"]
