"""python -m benchmarks --prompts FILE [NAME ...]: run benchmarks and print a Markdown table of results."""

import pkgutil
import tempfile
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

import benchmarks
from benchmarks.harness import BenchmarkContext, Result, Unit

_MODULE_PREFIX = "bench_"


def main(
    prompts: Annotated[Path, typer.Option(exists=True, help="Real requests, as JSON Lines.")],
    names: Annotated[list[str] | None, typer.Argument(help="Benchmarks to run; all by default.")] = None,
    rounds: int = 5,
    scale: Annotated[float, typer.Option(help="Multiplies event and row counts.")] = 1.0,
) -> None:
    known_names = [
        module.name.removeprefix(_MODULE_PREFIX)
        for module in pkgutil.iter_modules(benchmarks.__path__)
        if module.name.startswith(_MODULE_PREFIX)
    ]
    if unknown_names := set(names or ()) - set(known_names):
        raise typer.BadParameter(
            f"unknown benchmark {', '.join(unknown_names)}; expected one of {', '.join(known_names)}"
        )
    print("| Path | Median | Against | Median | Ratio (range) | Target |\n|---|---|---|---|---|---|")
    for name in names or known_names:
        module = import_module(f"benchmarks.{_MODULE_PREFIX}{name}")
        with tempfile.TemporaryDirectory() as temp_directory:
            context = BenchmarkContext(prompts.resolve(), Path(temp_directory), rounds, scale)
            for result in module.run_benchmark(context):
                print(f"| {' | '.join(_format_cells(result))} |", flush=True)


def _format_cells(result: Result) -> list[str]:
    if result.ratios:
        baseline_median = _format_value(median(result.baseline_samples), result.unit)
        comparison = [result.baseline_name, baseline_median, _format_ratio(result)]
    else:
        comparison = ["", "", _format_sample_range(result)]
    sample_median = _format_value(median(result.samples), result.unit)
    return [result.name, sample_median, *comparison, _format_target(result)]


def _format_sample_range(result: Result) -> str:
    if len(result.samples) == 1:
        return ""
    minimum = _format_value(min(result.samples), result.unit)
    maximum = _format_value(max(result.samples), result.unit)
    return f"({minimum}–{maximum})"


def _format_ratio(result: Result) -> str:
    ratios = result.ratios
    ratio_range = f" ({min(ratios):.3g}–{max(ratios):.3g})" if len(ratios) > 1 else ""
    return f"{median(ratios):.3g}×{' less' if result.is_speedup else ''}{ratio_range}"


def _format_target(result: Result) -> str:
    if result.min_speedup:
        target = f"{result.min_speedup:g}× less"
    elif result.limit is None:
        return ""
    elif result.baseline_samples:
        target = f"within {result.limit:g}×"
    else:
        target = f"within {_format_value(result.limit, result.unit)}"
    return f"{target}: {'met' if result.is_target_met else '**missed**'}"


def _format_value(value: float, unit: Unit) -> str:
    if unit != "s":
        return f"{value:,.0f} {unit}"
    if value < 1e-3:
        return f"{value * 1e6:.3g} µs"
    if value < 1:
        return f"{value * 1e3:.3g} ms"
    return f"{value:.3g} s"


if __name__ == "__main__":
    typer.run(main)
