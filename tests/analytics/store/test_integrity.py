import shutil

import duckdb
import pytest

from analytics.store.backup import copy_store
from analytics.store.errors import StoreCorruptedError, StoreError
from analytics.store.layout import StoreLayout
from analytics.store.writer import Store
from tests.support.stores import (
    make_decisions,
    make_outcome,
    query_catalog,
    query_store,
    write_decisions,
    write_outcomes,
)

COUNT_SQL = "SELECT count(*) FROM decisions"


@pytest.fixture(autouse=True)
def backup_directory(store, tmp_path):
    """A backup of the first row. The store then has one segment and three hot files, of one row each."""
    write_decisions(store, make_decisions([1]))
    store.maintenance.compact_store()
    copy_store(store.layout, StoreLayout(tmp_path / "backup"))
    for number in (2, 3, 4):
        write_decisions(store, make_decisions([number]))
    return tmp_path / "backup"


@pytest.mark.parametrize("pattern", ["hot/*3.parquet", "hot/*4.parquet", "segments/*"])
def test_a_deleted_file_is_detected(store, store_directory, pattern):
    [path] = store_directory.glob(f"parquet/decisions/{pattern}")
    path.unlink()
    operations = [
        store.run_maintenance,
        store.maintenance.compact_store,
        lambda: Store(store_directory),
        lambda: query_store(store_directory, COUNT_SQL),
    ]
    for operation in operations:
        with pytest.raises(StoreCorruptedError, match=path.name):
            operation()


def test_stock_duckdb_fails_without_any_hot_file(store, store_directory):
    write_outcomes(store, [make_outcome(make_decisions([2])[0], quality=1)])
    decision_queries = [COUNT_SQL, "FROM routed WHERE ts > TIMESTAMPTZ '2026-01-01 00:00:02Z' LIMIT 1"]
    cases = [("decisions", number, decision_queries) for number in (2, 3, 4)]
    cases += [("outcomes", 1, ["SELECT count(*) FROM outcomes", "SELECT sum(quality) FROM routed"])]
    for table_name, number, queries in cases:
        path = store.layout.get_hot_path(table_name, number)
        moved_path = path.rename(store_directory / "moved")
        for sql in queries:
            with pytest.raises(duckdb.Error, match=f"a file is missing from .*{table_name}"):
                query_catalog(store_directory, sql)
        moved_path.rename(path)
    assert query_catalog(store_directory, COUNT_SQL) == [(4,)]


def test_a_backup_without_its_latest_hot_file_is_not_restored(store, tmp_path):
    backup_layout = StoreLayout(tmp_path / "second-backup")
    copy_store(store.layout, backup_layout)
    backup_layout.get_hot_path("decisions", 4).unlink()
    with pytest.raises(StoreCorruptedError, match=r"4\.parquet"):
        copy_store(backup_layout, StoreLayout(tmp_path / "restored"))


@pytest.mark.parametrize("name", ["newest-000000000002", "newest"])
def test_a_stale_or_invalid_sequence_number_file_is_tolerated(store_directory, name):
    [path] = store_directory.glob("parquet/decisions/hot/newest*")
    path.rename(path.with_name(name))
    assert write_decisions(Store(store_directory), make_decisions([4, 5])) == 1
    assert query_store(store_directory, COUNT_SQL) == [(5,)]


@pytest.mark.parametrize("sequence_number", [3, 4])
def test_a_lost_hot_file_can_be_replaced_by_an_empty_one_and_redelivered(
    store, store_directory, sequence_number
):
    empty_path = store.layout.get_hot_path("decisions", 0)
    shutil.copyfile(empty_path, store.layout.get_hot_path("decisions", sequence_number))
    repaired_store = Store(store_directory)
    assert write_decisions(repaired_store, make_decisions([1, 2, 3, 4])) == 1
    repaired_store.maintenance.compact_store()
    assert query_store(store_directory, COUNT_SQL) == [(4,)]


def test_a_write_fails_after_the_directory_is_replaced(store, store_directory, backup_directory):
    for number in range(10, 20):
        write_decisions(Store(backup_directory), make_decisions([number]))
    shutil.rmtree(store_directory)
    backup_directory.rename(store_directory)
    with pytest.raises(StoreError, match="was replaced"):
        write_decisions(store, make_decisions([5]))


def test_a_write_fails_after_the_sequence_number_decreases(store):
    store.layout.get_hot_path("decisions", 4).unlink()
    store.layout.write_latest_hot_number("decisions", 3)
    with pytest.raises(StoreError, match="lost files"):
        write_decisions(store, make_decisions([5]))


def test_an_incomplete_directory_listing_loses_no_row(store, store_directory, monkeypatch):
    list_hot_numbers = StoreLayout.list_hot_numbers
    monkeypatch.setattr(StoreLayout, "list_hot_numbers", lambda *args: set(list_hot_numbers(*args)) - {3})
    store.maintenance.compact_store()
    assert query_store(store_directory, COUNT_SQL) == [(4,)]
