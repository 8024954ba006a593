"""Wall-clock time and peak memory of `turnout learn` on simulated stores."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import BenchmarkContext, Result
from benchmarks.processes import TURNOUT_EXECUTABLE, get_durations, get_memory_peaks, measure_process
from benchmarks.scaling import get_simulated_store, write_simulated_policy

# The fraction of a simulated store's decisions that have a quality rating.
RATED_FRACTION = 0.89


def run_benchmark(context: BenchmarkContext) -> Iterator[Result]:
    outcome_count = context.scale_count(1_000_000)
    stores = [
        get_simulated_store(context.requests_path, round(count / RATED_FRACTION))
        for count in (outcome_count, outcome_count // 10)
    ]
    output_path = str(context.temp_directory / "learned.toml")
    command = (TURNOUT_EXECUTABLE, "learn", "--policy", write_simulated_policy(context), "--out", output_path)
    large, small = context.measure_interleaved(
        *(partial(measure_process, *command, "--store", store) for store in stores),
        round_count=min(context.round_count, 2),
    )
    name = f"`turnout learn`, {outcome_count:,} simulated outcomes"
    yield Result(name, get_durations(large), "a tenth of the outcomes", get_durations(small), limit=12)
    yield Result("Its peak memory", get_memory_peaks(large), limit=4000, unit="MB")
