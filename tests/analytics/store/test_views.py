from datetime import timedelta
from random import Random

import pytest

from analytics.store import compaction, merging
from analytics.store.batches import OutcomeBatch
from router.events.codec import encode_json
from tests.support.stores import (
    START_TIME,
    make_decisions,
    make_outcome,
    query_across_compaction,
    query_store,
    write_decisions,
    write_outcomes,
)


def merge_parts_in_python(deliveries):
    """A reference implementation of the merge, over (recorded_ms, position, part) tuples."""
    attempts = {}
    for _, _, part in sorted(deliveries, key=lambda delivery: delivery[:2]):
        fields = attempts.setdefault((part["decision_id"], part["attempt"]), {})
        fields.update({name: value for name, value in part.items() if value is not None})
    return [(*key, fields.get("quality"), fields.get("cost_usd")) for key, fields in sorted(attempts.items())]


def test_routed_joins_the_last_successful_attempt(store):
    decisions = make_decisions(range(6))
    without_outcome, successful, with_fallback, failed, shadow_only, unnumbered = decisions
    outcomes = [
        make_outcome(successful, quality=0.9, cost_usd=1, error=""),
        make_outcome(successful, model="judge", shadow=True, quality=0.1, cost_usd=8),
        make_outcome(with_fallback, attempt=3, model="third", error="timeout", cost_usd=4),
        make_outcome(with_fallback, attempt=2, model="second", quality=0.5, cost_usd=2),
        make_outcome(with_fallback, error="overloaded", quality=0, cost_usd=1),
        make_outcome(failed, error="timeout", quality=0, cost_usd=1),
        make_outcome(shadow_only, shadow=True, quality=1, cost_usd=1),
        make_outcome(unnumbered, cost_usd=1),
        make_outcome(unnumbered, model="later", cost_usd=1),
        make_outcome(unnumbered, quality=1),
        make_outcome(without_outcome, decision_id="orphan", quality=1),
    ]
    write_outcomes(store, outcomes)  # outcomes may arrive before their decisions
    write_decisions(store, decisions)
    sql = (
        "SELECT served_model, served_as_decided, quality, cost_usd, attempts, failed FROM routed ORDER BY ts"
    )
    assert query_across_compaction(store, sql) == [
        (None, None, None, None, 0, False),
        (successful["model"], True, 0.9, 1, 1, False),
        ("second", False, 0.5, 7, 3, False),
        (None, None, None, 1, 1, True),
        (None, None, None, None, 0, False),
        ("later", False, None, 2, 2, False),
    ]


def test_parts_merge_by_time_and_then_by_position(store):
    [decision] = make_decisions([1])
    next_day = START_TIME + timedelta(days=1)
    write_outcomes(store, [make_outcome(decision, quality=quality) for quality in (0.9, 0.2)], next_day)
    write_outcomes(store, [make_outcome(decision, quality=None, latency_ms=5)], next_day)
    write_outcomes(
        store, [make_outcome(decision, quality=0.7, cost_usd=3, attempt=1, shadow=False)], START_TIME
    )
    sql = "SELECT quality, cost_usd, latency_ms, recorded_at FROM outcomes"
    assert query_across_compaction(store, sql) == [(0.2, 3, 5, next_day)]


def test_council_fields_merge_individually(store):
    [decision] = make_decisions([1])
    write_decisions(store, [decision])
    parts = [{"ranks": {"a": 1, "b": 2.5}, "self_preferred": ["b"]}, {"value_added": 0.75}]
    write_outcomes(store, [make_outcome(decision, council=part) for part in parts])
    sql = "SELECT o.council, r.value_added FROM outcomes o JOIN routed r USING (decision_id)"
    assert query_across_compaction(store, sql) == [(parts[0] | parts[1], 0.75)]


@pytest.mark.slow
def test_outcomes_are_independent_of_delivery_order_and_compaction(store, monkeypatch):
    monkeypatch.setattr(compaction, "FULL_SEGMENT_ROWS", 20)
    monkeypatch.setattr(merging, "_PARTITION_ROWS", 12)
    rng = Random(0)
    parts = [
        (
            rng.randrange(3),
            position,
            {"decision_id": f"d{rng.randrange(60)}", "model": "m", "attempt": rng.randint(1, 2)}
            | {"latency_ms": 1}
            | {field: rng.choice([None, rng.random()]) for field in ("quality", "cost_usd")},
        )
        for position in range(200)
    ]
    deliveries = rng.sample(parts * 2, 400)
    [decision] = make_decisions([1])
    sql = "SELECT decision_id, attempt, quality, cost_usd FROM outcomes ORDER BY ALL"
    for start in range(0, 400, 80):
        end = start + 80
        batch = OutcomeBatch()
        for recorded_ms, position, part in deliveries[start:end]:
            batch.add_event(encode_json(part), recorded_ms, position)
        store.write_batch(batch)
        decision_ids = [f"d{number}" for number in range(start // 8, end // 8)]
        write_decisions(store, [decision | {"decision_id": decision_id} for decision_id in decision_ids])
        assert query_across_compaction(store, sql) == merge_parts_in_python(deliveries[:end])
    segments = store.layout.read_manifest().tables["outcomes"].all_segments
    assert sum(segment.row_count for segment in segments) == len(parts)


def test_a_query_for_recent_rows_prunes_old_segments(store, store_directory, monkeypatch):
    monkeypatch.setattr(compaction, "FULL_SEGMENT_ROWS", 1)
    for day in range(10):
        write_decisions(store, make_decisions([day * 86_400]))
    store.maintenance.compact_store()
    oldest_segment = store.layout.read_manifest().tables["decisions"].segments[0]
    store.layout.get_segment_path("decisions", oldest_segment).write_bytes(b"unreadable")
    condition = "ts > now() - (now() - TIMESTAMPTZ '2026-01-08 12:00:00Z')"
    assert query_store(store_directory, f"SELECT count(*) FROM decisions WHERE {condition}") == [(2,)]
