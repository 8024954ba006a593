"""One call to a model, which reports its outcome however it ends."""

from datetime import UTC, datetime
from types import TracebackType
from typing import Self

from router.pricing.rates import Usage
from streams.execution.attempt_tracker import AttemptTracker, Target
from streams.providers.call import ProviderCall
from streams.providers.errors import ProviderError

CANCELED = "canceled"
INTERNAL_ERROR = "internal_error"


class Attempt:
    """A context manager that stores a `ProviderError` in `error` instead of raising it."""

    def __init__(self, target: Target, call: ProviderCall, tracker: AttemptTracker) -> None:
        self.target = target
        self.call = call
        self.error: ProviderError | None = None
        self._tracker = tracker
        self._price_time = datetime.now(UTC)  # a provider bills at today's rates, whatever the request's `ts`

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _type: type[BaseException] | None, exception: BaseException | None, _: TracebackType | None
    ) -> bool:
        if isinstance(exception, ProviderError):
            self.fail(exception)
            return True
        if exception is None:
            self.finish()
        else:
            self.finish(INTERNAL_ERROR if isinstance(exception, Exception) else CANCELED)
        return False

    def fail(self, error: ProviderError) -> None:
        """End the attempt with `error`. A request that was never sent has no outcome."""
        self.error = error
        self._tracker.record_failure(self.target, error)
        if error.was_sent:
            self.finish(error.error_class)
        else:
            self.call.close()

    def finish(self, error_class: str | None = None) -> None:
        """Close the call and report its outcome."""
        call = self.call
        call.close()
        fields = {"latency_ms": round(call.latency_ms, 3), **self.target.outcome_fields}
        if usage := call.get_usage():
            fields |= usage
            fields["cost_usd"] = self.target.route.prices.compute_cost(Usage(self._price_time, **usage))
            if call.is_usage_estimated:
                fields["is_usage_estimated"] = True
        if error_class:
            fields["error"] = error_class
        self.target.attempt_number = self._tracker.record_outcome(self.target.route.model, fields)
