"""Wall-clock time of `turnout explain`, and wall-clock time and peak memory of `turnout route`."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice

from benchmarks.harness import BenchmarkContext, Result
from benchmarks.processes import TURNOUT_EXECUTABLE, get_durations, get_memory_peaks, measure_process
from benchmarks.prompts import list_user_texts
from router.events.codec import encode_json

_API_LOOP_SCRIPT = """
import json, sys
from router import Router
router = Router("default")
for line in open(sys.argv[1], "rb"):
    router.route(json.loads(line))
"""


def run_benchmark(context: BenchmarkContext) -> Iterator[Result]:
    yield _benchmark_explain(context)
    yield from _benchmark_route(context)


def _benchmark_explain(context: BenchmarkContext) -> Result:
    explain, baseline = context.measure_interleaved(
        partial(measure_process, TURNOUT_EXECUTABLE, "explain", "Why is the sky blue?"),
        partial(measure_process, sys.executable, "-c", "import pydantic.main"),
        round_count=3 * context.round_count,
    )
    name = "`turnout explain`, whole process"
    return Result(name, get_durations(explain), "`import pydantic.main`", get_durations(baseline), limit=5)


def _benchmark_route(context: BenchmarkContext) -> Iterator[Result]:
    line_count = context.scale_count(1_000_000)
    small_path = _write_requests(context, line_count // 10)
    large_path = _write_requests(context, line_count)
    large, api_loop = context.measure_interleaved(
        partial(measure_process, TURNOUT_EXECUTABLE, "route", large_path),
        partial(measure_process, sys.executable, "-c", _API_LOOP_SCRIPT, large_path),
        round_count=2,
    )
    name = f"`turnout route`, {line_count:,} lines"
    yield Result(name, get_durations(large), "the Python API in a loop", get_durations(api_loop), limit=1.3)
    small_peaks = get_memory_peaks([measure_process(TURNOUT_EXECUTABLE, "route", small_path) for _ in large])
    yield Result(
        "Its peak memory", get_memory_peaks(large), "a tenth of the lines", small_peaks, limit=1.2, unit="MB"
    )


def _write_requests(context: BenchmarkContext, count: int) -> str:
    path = context.temp_directory / f"{count}.jsonl"
    with path.open("wb") as file:
        for index, text in enumerate(islice(cycle(list_user_texts(context)), count)):
            file.write(encode_json({"id": index, "messages": [{"role": "user", "content": text}]}) + b"\n")
    return str(path)
