from datetime import UTC, datetime, timedelta

import pytest

from analytics.store import maintenance, tombstones
from analytics.store.backup import copy_store
from analytics.store.batches import OutcomeBatch
from analytics.store.errors import StoreCorruptedError
from analytics.store.layout import StoreLayout
from analytics.store.retention import Retention, RowDeleter
from analytics.store.writer import Store
from router.events.codec import encode_json
from tests.support.stores import (
    make_decisions,
    make_outcome,
    query_store,
    read_stored_text,
    write_decisions,
    write_outcomes,
)

COUNTS_SQL = "SELECT (SELECT count(*) FROM decisions), (SELECT count(*) FROM outcomes)"
RETENTION = Retention(decisions=timedelta(days=30))


def record_events(store, decisions):
    write_decisions(store, decisions)
    write_outcomes(store, [make_outcome(decision, quality=1) for decision in decisions])


def test_deleted_rows_do_not_return_even_after_a_restore(store, tmp_path):
    now = datetime.now(UTC)
    erased = make_decisions(range(3), ts=now, tenant="jane-doe", session_id="jane@example.com")
    decisions = [*erased, *make_decisions(range(3)), *make_decisions([9], ts=now)]
    record_events(store, decisions)
    assert store.maintenance.erase_decisions(["jane-doe"]) == 3
    assert store.maintenance.expire_rows(RETENTION) == (3, 0)
    copy_store(store.layout, StoreLayout(tmp_path / "backup"))
    restored_store = Store(tmp_path / "backup")
    new_decisions = make_decisions([4], ts=now, tenant="jane-doe") + make_decisions([4])
    stored_text = read_stored_text(tmp_path / "backup")
    assert "jane" not in stored_text
    assert erased[0]["decision_id"] not in stored_text
    record_events(restored_store, decisions + new_decisions)
    assert query_store(tmp_path / "backup", COUNTS_SQL) == [(3, 3)]
    next(restored_store.layout.tombstones_directory.iterdir()).write_bytes(b"")
    with pytest.raises(StoreCorruptedError, match="tombstones"):
        record_events(restored_store, decisions)


def test_an_erased_orphan_does_not_return_or_block_its_decision(store, store_directory):
    [decision] = make_decisions([1])
    orphan = OutcomeBatch()
    orphan.add_event(encode_json(make_outcome(decision, cost_usd=1)), 5, 7)
    store.write_batch(orphan)
    assert store.maintenance.erase_orphans() == 1
    assert store.write_batch(orphan) == 0
    record_events(store, [decision])
    assert query_store(store_directory, "SELECT quality, cost_usd FROM routed") == [(1, None)]


def test_an_outcome_written_during_an_erasure_is_erased(store, store_directory, monkeypatch):
    decisions = make_decisions([1], tenant="acme")
    write_decisions(store, decisions)

    class RacingDeleter(RowDeleter):
        def erase_decisions(self, filters):
            record_events(store, decisions)
            return super().erase_decisions(filters)

    monkeypatch.setattr(maintenance, "RowDeleter", RacingDeleter)
    store.maintenance.erase_decisions(["acme"])
    assert query_store(store_directory, COUNTS_SQL) == [(0, 0)]


def test_old_expiry_tombstones_become_a_timestamp(store, monkeypatch):
    decisions = make_decisions(range(3))
    write_decisions(store, decisions)
    store.maintenance.expire_rows(RETENTION)
    monkeypatch.setattr(tombstones, "_EXPIRY_TOMBSTONE_LIFETIME", timedelta(0))
    store.maintenance.expire_rows(RETENTION)
    assert list(store.layout.tombstones_directory.iterdir()) == []
    assert write_decisions(store, decisions + make_decisions([9], ts=datetime.now(UTC))) == 1
