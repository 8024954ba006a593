"""A circuit breaker for each model of one provider."""

import time
from collections.abc import Callable

import structlog


class CircuitBreaker:
    """Opens after `failure_count` consecutive failures, then admits one probe every `cooldown_s`."""

    def __init__(
        self, failure_count: int, cooldown_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_failure_count = failure_count
        self._cooldown_s = cooldown_s
        self._clock = clock
        self._failure_counts: dict[str, int] = {}
        self._probe_times: dict[str, float] = {}  # has a key for each open circuit

    def is_open(self, model: str) -> bool:
        return model in self._probe_times

    def is_available(self, model: str) -> bool:
        """Return whether the circuit is closed or a probe is due."""
        return model not in self._probe_times or self._clock() >= self._probe_times[model]

    def list_open_circuits(self) -> list[str]:
        return list(self._probe_times)

    def start_probe(self, model: str) -> None:
        """Postpone the next probe. A probe that is canceled therefore needs no cleanup."""
        self._probe_times[model] = self._clock() + self._cooldown_s

    def record_success(self, model: str) -> None:
        self._failure_counts.pop(model, None)
        if self._probe_times.pop(model, None) is not None:
            structlog.get_logger().info("circuit closed", model=model)

    def record_failure(self, model: str, error_class: str) -> None:
        self._failure_counts[model] = self._failure_counts.get(model, 0) + 1
        if self._failure_counts[model] == self._max_failure_count:
            self._probe_times[model] = self._clock() + self._cooldown_s
            structlog.get_logger().warning("circuit opened", model=model, error=error_class)
