"""The error that datasets and optimizers raise when an estimate is not possible."""

from router.errors import TurnoutError


class InsufficientDataError(TurnoutError):
    """The logged or labeled data cannot support a policy change. The message says what to collect."""
