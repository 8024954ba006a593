import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from analytics.store.errors import StoreBusyError, StoreNotFoundError, StoreUnwritableError
from analytics.store.reader import connect, load_stored_policies
from analytics.store.writer import Store
from router.policy.loading import load_policy
from tests.support.stores import make_decisions, query_catalog, query_store, write_decisions

COUNT_SQL = "SELECT count(*), count(DISTINCT decision_id) FROM decisions"


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: a write fails if it would extend a file beyond `max_bytes`."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, original_handler)


def test_concurrent_writers_on_a_new_store_add_each_row_once(store_directory):
    def write_overlapping_batches(first_number):
        store = Store(store_directory, hot_file_limit=6)
        added_count = 0
        for start in range(first_number, 300, 20):
            added_count += write_decisions(store, make_decisions(range(start, min(start + 30, 300))))
            store.run_maintenance()
        return added_count

    with ThreadPoolExecutor(3) as executor:
        assert sum(executor.map(write_overlapping_batches, [0, 7, 13])) == 300
    assert query_catalog(store_directory, COUNT_SQL) == [(300, 300)]


def test_a_policy_is_stored_once_and_round_trips(store, store_directory):
    policy = load_policy("structural")
    assert store.write_policies([policy, policy]) == 1
    store.maintenance.compact_store()
    assert store.write_policies([policy]) == 0
    with connect(store_directory) as db:
        assert load_stored_policies(db, [policy.version])[policy.version].version == policy.version
        assert load_stored_policies(db, ["other@0"]) == {}
        assert db.execute("SELECT tiers FROM policies").fetchall() == [(policy.tier_names,)]


def test_a_lock_timeout_names_the_lock_and_is_retryable(store, store_directory):
    second_store = Store(store_directory, lock_timeout_s=0.05)
    with store.layout.lock_for_write():
        with pytest.raises(StoreBusyError, match=r"write\.lock"):
            write_decisions(second_store, make_decisions([1]))
        assert query_store(store_directory, COUNT_SQL) == [(0, 0)]
    assert write_decisions(second_store, make_decisions([1])) == 1


def test_the_maintenance_lock_does_not_block_writes(store):
    with store.layout.lock_for_maintenance():
        assert write_decisions(store, make_decisions([1])) == 1
        assert not store.run_maintenance()


@pytest.mark.parametrize("max_bytes", [1000, 100_000])
def test_a_full_disk_loses_no_rows_and_leaves_no_partial_files(store, store_directory, max_bytes):
    write_decisions(store, make_decisions(range(10)))
    with limit_file_size(1000), pytest.raises(StoreUnwritableError):
        write_decisions(store, make_decisions(range(10, 20)))
    with limit_file_size(max_bytes), pytest.raises(StoreUnwritableError):
        store.maintenance.compact_store()
    assert [*store_directory.rglob(".draft"), *store_directory.glob("parquet/*/segments/*")] == []
    assert write_decisions(store, make_decisions(range(20))) == 10
    store.maintenance.compact_store()
    assert query_catalog(store_directory, COUNT_SQL) == [(20, 20)]


def test_a_write_does_not_recreate_a_moved_store(store, store_directory):
    shutil.move(store_directory, store_directory.with_name("moved"))
    with pytest.raises(StoreNotFoundError):
        write_decisions(store, make_decisions([1]))
    assert not store_directory.exists()
