"""The benchmark interface: each `bench_NAME` module defines `run_benchmark(context)`, yielding `Result`s."""

import gzip
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, Literal

type Unit = Literal["s", "MB", "B"]


@dataclass(frozen=True)
class BenchmarkContext:
    requests_path: Path  # JSON Lines, plain or gzip
    temp_directory: Path  # empty, and private to this benchmark
    round_count: int = 5
    scale: float = 1.0  # multiplies event and row counts

    @cached_property
    def requests(self) -> list[dict[str, Any]]:
        return read_requests(self.requests_path)

    def scale_count(self, default_count: int) -> int:
        return max(1, round(default_count * self.scale))

    def measure_interleaved[T](
        self, *measurements: Callable[[], T], round_count: int | None = None
    ) -> list[list[T]]:
        """Return one list of samples per measurement. Interleaving spreads background load over all."""
        rounds = [[measure() for measure in measurements] for _ in range(round_count or self.round_count)]
        return [list(samples) for samples in zip(*rounds, strict=True)]


@dataclass(frozen=True)
class Result:
    """One sample per round, where lower is better, with an optional baseline and an optional target."""

    name: str
    samples: Sequence[float]
    baseline_name: str = ""
    baseline_samples: Sequence[float] = ()
    min_speedup: float | None = None  # target: a lower bound on baseline / sample
    limit: float | None = None  # target: an upper bound on sample / baseline, or on sample if no baseline
    unit: Unit = "s"

    @property
    def is_speedup(self) -> bool:
        """Whether `ratios` are baseline / sample. This follows the target or, without one, the medians."""
        if self.min_speedup:
            return True
        return self.limit is None and median(self.samples) < median(self.baseline_samples or [0])

    @property
    def ratios(self) -> list[float]:
        """One ratio per round; empty without a baseline."""
        pairs = zip(self.samples, self.baseline_samples, strict=False)
        return [baseline / sample if self.is_speedup else sample / baseline for sample, baseline in pairs]

    @property
    def is_target_met(self) -> bool:
        value = median(self.ratios or self.samples)
        if self.min_speedup:
            return value >= self.min_speedup
        return self.limit is None or value <= self.limit


def read_requests(path: Path) -> list[dict[str, Any]]:
    content = path.read_bytes()
    lines = (gzip.decompress(content) if path.suffix == ".gz" else content).splitlines()
    return [json.loads(line) for line in lines if line.strip()]
