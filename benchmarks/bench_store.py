"""The store: recording, loading, compaction, disk usage and query scaling. All data is simulated."""

import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from analytics.store.batches import DecisionBatch
from analytics.store.catalog import publish_snapshot
from analytics.store.compaction import FULL_SEGMENT_ROWS
from analytics.store.reader import get_usage
from analytics.store.writer import Store
from benchmarks.harness import BenchmarkContext, Result
from benchmarks.stores import add_segments, build_decision_pool, sample_decisions, simulate_outcomes
from router import Router
from router.events.codec import encode_json, parse_request

_LAST_HOUR_SQL = "SELECT tier, count(*) FROM decisions WHERE ts > now() - INTERVAL 1 HOUR GROUP BY tier"
_ROWS_PER_HOUR = 100_000
# Enough writes to trigger one compaction.
_WRITE_COUNT = 32


def run_benchmark(context: BenchmarkContext) -> Iterator[Result]:
    router = Router()
    pool = build_decision_pool(router.policy, context.requests, len(context.requests))
    yield from _benchmark_recording(context, router)
    yield _benchmark_loading(context, router)
    yield from _benchmark_compaction(context, router, pool)
    yield _benchmark_last_hour_query(context, pool)


def _benchmark_recording(context: BenchmarkContext, router: Router) -> Iterator[Result]:
    """Compare durably writing a decision, including compaction, with routing it. Kafka is not involved."""
    requests = [encode_json(request) for request in context.requests]
    now = datetime.now(UTC)

    def route_batch(first_id: int, batch_size: int) -> list[bytes]:
        return [
            encode_json(router.make_decision(parse_request(payload, str(request_id), now)))
            for request_id, payload in enumerate(islice(cycle(requests), batch_size), first_id)
        ]

    def record_batch(store: Store, payloads: list[bytes]) -> None:
        batch = DecisionBatch()
        for payload in payloads:
            batch.add_event(payload)
        store.write_batch(batch)
        store.run_maintenance()

    def measure_round(batch_size: int) -> tuple[float, float]:
        store = _reset_store(context)
        decision_count = _WRITE_COUNT * batch_size
        recording_cpu_s = 0.0
        routing_cpu_s = 0.0
        for first_id in range(0, decision_count, batch_size):
            start_time = time.process_time()
            payloads = route_batch(first_id, batch_size)
            routing_cpu_s += time.process_time() - start_time
            recording_cpu_s += _measure_cpu(partial(record_batch, store, payloads))
        return recording_cpu_s / decision_count, routing_cpu_s / decision_count

    for batch_size, limit in ((len(requests), 1), (100, None)):
        rounds = [measure_round(batch_size) for _ in range(context.round_count)]
        recording, routing = zip(*rounds, strict=True)
        name = f"Recording a decision, {batch_size:,} to a write, CPU"
        yield Result(name, recording, "routing it", routing, limit=limit)


def _benchmark_loading(context: BenchmarkContext, router: Router) -> Result:
    decisions = [router.route(request) | {"request": None} for request in context.requests]

    def write_input_file(row_count: int) -> Path:
        path = context.temp_directory / f"{row_count}.jsonl"
        with path.open("wb") as file:
            for index, decision in enumerate(islice(cycle(decisions), row_count)):
                file.write(encode_json(decision | {"decision_id": f"{index:032x}"}) + b"\n")
        return path

    def measure_cpu_per_row(path: Path, row_count: int) -> float:
        store_directory = _reset_store(context).layout.directory
        command = [sys.executable, "-m", "streams", "load", "decisions", path, "--store", store_directory]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(command, check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) / row_count

    base_count = context.scale_count(50_000)
    large, small = context.measure_interleaved(
        *(
            partial(measure_cpu_per_row, write_input_file(count), count)
            for count in (10 * base_count, base_count)
        ),
        round_count=min(context.round_count, 3),
    )
    name = f"`load` of {10 * base_count:,} decisions, CPU each"
    return Result(name, large, f"of {base_count:,}", small, limit=1.3)


def _benchmark_compaction(context: BenchmarkContext, router: Router, pool: pa.Table) -> Iterator[Result]:
    rng = np.random.default_rng(0)

    def measure_cpu_per_row(row_count: int) -> float:
        store = _reset_store(context)
        for decisions in sample_decisions(pool, row_count, timedelta(days=1), rng):
            for offset in range(0, len(decisions), 10_000):
                chunk = decisions.slice(offset, 10_000)
                store.write_rows("decisions", chunk)
                store.write_rows("outcomes", simulate_outcomes(chunk, router.policy, rng))
        return _measure_cpu(store.maintenance.compact_store) / row_count

    base_count = context.scale_count(100_000)
    small, large = context.measure_interleaved(
        partial(measure_cpu_per_row, base_count),
        partial(measure_cpu_per_row, 10 * base_count),
        round_count=min(context.round_count, 3),
    )
    name = f"Compaction of {10 * base_count:,} decisions with outcomes, CPU each"
    yield Result(name, large, f"of {base_count:,}", small, limit=1.3)
    usage_by_table = get_usage(context.temp_directory / "store")
    for table_name, row_label in (("decisions", "decision, without its prompt"), ("outcomes", "outcome")):
        usage = usage_by_table[table_name]
        yield Result(f"Disk for each {row_label}", [usage.bytes / usage.rows], unit="B")


def _benchmark_last_hour_query(context: BenchmarkContext, pool: pa.Table) -> Result:
    """Query two stores with the same traffic rate, each time through a new plain DuckDB connection."""

    def measure_query(directory: Path) -> float:
        start_time = time.perf_counter()
        with duckdb.connect(directory / "turnout.duckdb", read_only=True) as connection:
            tier_counts = connection.execute(_LAST_HOUR_SQL).fetchall()
        assert tier_counts
        return time.perf_counter() - start_time

    base_count = context.scale_count(10_000_000)
    directories = [
        _generate_linked_store(context.temp_directory / str(row_count), row_count, pool)
        for row_count in (10 * base_count, base_count)
    ]
    large, small = context.measure_interleaved(
        *(partial(measure_query, directory) for directory in directories), round_count=5 * context.round_count
    )
    for directory in directories:
        shutil.rmtree(directory)
    name = f"Tier distribution over the last hour, {10 * base_count:,} rows (old files linked)"
    return Result(name, large, f"{base_count:,} rows", small, limit=2)


def _generate_linked_store(directory: Path, row_count: int, pool: pa.Table) -> Path:
    """Generate a store quickly, by hard-linking older segments to one file. Views scan each separately."""
    store = Store(directory)
    layout = store.layout
    segment_rows = min(FULL_SEGMENT_ROWS, row_count // 2)
    duration = timedelta(hours=max(4, 2 * segment_rows / _ROWS_PER_HOUR))
    decisions = pa.concat_tables(sample_decisions(pool, 2 * segment_rows, duration, np.random.default_rng(0)))
    add_segments(store, [decisions.slice(0, segment_rows), decisions.slice(segment_rows)])
    manifest = layout.read_manifest()
    segments = manifest.tables["decisions"].segments
    oldest_segment = segments[0]
    oldest_path = layout.get_segment_path("decisions", oldest_segment)
    for index in range(row_count // segment_rows - 2):
        linked_segment = replace(oldest_segment, name=f"copy{index}")
        layout.get_segment_path("decisions", linked_segment).hardlink_to(oldest_path)
        segments.insert(0, linked_segment)
    publish_snapshot(layout, manifest)
    return directory


def _reset_store(context: BenchmarkContext) -> Store:
    directory = context.temp_directory / "store"
    shutil.rmtree(directory, ignore_errors=True)
    return Store(directory)


def _measure_cpu(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time
