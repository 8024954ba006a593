"""Wall-clock time and peak memory of `turnout report` and `turnout replay` on simulated stores."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import BenchmarkContext, Result
from benchmarks.processes import (
    TURNOUT_EXECUTABLE,
    ProcessUsage,
    get_durations,
    get_memory_peaks,
    measure_process,
)
from benchmarks.scaling import DEFAULT_ROW_COUNT, compare_with_scan, get_simulated_store

# The report also reads `signals`, `eligible_tiers` and `canary`. Omitting them makes the target stricter.
SCAN_COLUMNS = """ts tenant policy status tier model category source score estimated_cost top_tier_cost
    served_model served_as_decided attempts failed quality cost_usd workload requested_model requested_cost
    served_attempt served_cost_usd requested_cost_usd top_tier_cost_usd input_tokens output_tokens"""


def run_benchmark(context: BenchmarkContext) -> Iterator[Result]:
    html_path = str(context.temp_directory / "report.html")
    yield from compare_with_scan(context, SCAN_COLUMNS, "report", "--html", html_path)

    row_count = context.scale_count(DEFAULT_ROW_COUNT) // 10
    large, small = context.measure_interleaved(
        partial(_measure_replay, context, row_count),
        partial(_measure_replay, context, row_count // 10),
        round_count=min(context.round_count, 2),
    )
    name = f"`turnout replay`, {row_count:,} simulated decisions"
    baseline_name = "a tenth of the decisions"
    yield Result(name, get_durations(large), baseline_name, get_durations(small), limit=10)
    yield Result(
        "Its peak memory",
        get_memory_peaks(large),
        baseline_name,
        get_memory_peaks(small),
        limit=1.5,
        unit="MB",
    )


def _measure_replay(context: BenchmarkContext, row_count: int) -> ProcessUsage:
    store = get_simulated_store(context.requests_path, row_count)
    return measure_process(TURNOUT_EXECUTABLE, "replay", "--store", store, "--policy", "default")
