"""Helpers that populate stores through the real router and write path, and query them."""

from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import count

import duckdb
import pyarrow.parquet as pq

from analytics.store.batches import DecisionBatch, OutcomeBatch
from analytics.store.reader import connect
from analytics.store.writer import Store
from router import Router
from router.events.codec import encode_json

START_TIME = datetime(2026, 1, 1, tzinfo=UTC)

_positions = count(1)


def fill_store(directory, requests, policy="default", outcomes=None, store_prompts=False):
    """Route `requests` (bodies or prompts), store the decisions and the policy, and return the decisions.

    `outcomes(decision)` returns None, an outcome or a list of outcomes.
    Their `decision_id` and `model` default to the decision's.
    """
    router = policy if isinstance(policy, Router) else Router(policy)
    store = Store(directory)
    decisions = [router.route(request) for request in requests]
    store.write_policies([router.policy])
    store.write_prices([router.routes.prices])
    write_decisions(store, decisions, store_prompts)
    if outcomes:
        parts = [part for decision in decisions for part in _make_parts(decision, outcomes(decision))]
        write_outcomes(store, parts, store_prompts=store_prompts)
    return decisions


def make_decisions(numbers, **fields):
    """Return a decision per number. The number is its `id` and its offset from `START_TIME` in seconds."""
    requests = (
        {"id": number, "ts": START_TIME + timedelta(seconds=number), "prompt": f"Question {number}?"}
        for number in numbers
    )
    return [_get_structural_router().route(request | fields) for request in requests]


def make_outcome(decision, **fields):
    return {"decision_id": decision["decision_id"], "model": decision["model"]} | fields


def write_decisions(store, decisions, store_prompts=False):
    batch = DecisionBatch(store_prompts=store_prompts)
    for decision in decisions:
        batch.add_event(encode_json(decision))
    return store.write_batch(batch)


def write_outcomes(store, outcomes, recorded_at=None, store_prompts=False):
    """Write `outcomes` with increasing positions, so the last one wins among those with equal times."""
    batch = OutcomeBatch(store_prompts=store_prompts)
    recorded_ms = int((recorded_at or datetime.now(UTC)).timestamp() * 1000)
    for outcome in outcomes:
        batch.add_event(encode_json(outcome), recorded_ms, next(_positions))
    return store.write_batch(batch)


def query_store(directory, sql, parameters=None):
    with connect(directory) as db:
        return db.execute(sql, parameters).fetchall()


def query_across_compaction(store, sql):
    """Return the rows of `sql`, after asserting that compaction does not change them."""
    rows = query_store(store.layout.directory, sql)
    store.maintenance.compact_store()
    assert query_store(store.layout.directory, sql) == rows
    return rows


def query_catalog(directory, sql):
    """Query the catalog file as an external DuckDB client does, without Turnout's reader."""
    with duckdb.connect(directory / "turnout.duckdb", read_only=True) as db:
        return db.execute(sql).fetchall()


def read_stored_text(directory):
    """Return every byte and every Parquet value under `directory`, including unreferenced files."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    values = [pq.read_table(path).to_pylist() for path in paths if path.suffix == ".parquet"]
    return repr(values) + "".join(path.read_bytes().decode("latin-1") for path in paths)


def _make_parts(decision, outcomes):
    parts = [outcomes] if isinstance(outcomes, dict) else outcomes or []
    return [make_outcome(decision, **part) for part in parts]


@cache
def _get_structural_router():
    return Router("structural")
