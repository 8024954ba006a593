import pytest

from analytics.store.writer import Store
from router import TurnoutError
from streams.demo.sandbox import reset_demo_store
from tests.support.stores import fill_store, query_store


def count_decisions(store_directory):
    [(decision_count,)] = query_store(store_directory, "SELECT count(*) FROM decisions")
    return decision_count


def test_store_that_no_demo_created_is_not_reset(tmp_path):
    fill_store(tmp_path, ["Hi"], "structural")
    with pytest.raises(TurnoutError, match=r"--store .* turnout\.duckdb"), reset_demo_store(tmp_path):
        pass
    assert count_decisions(tmp_path) == 1


def test_reset_deletes_the_demo_store_and_keeps_unrelated_files(tmp_path):
    nested_store = tmp_path / "production"
    fill_store(nested_store, ["Hi"], "structural")
    unrelated_file = tmp_path / "notes.txt"
    unrelated_file.write_text("user data")
    with reset_demo_store(tmp_path):
        Store(tmp_path)
    with reset_demo_store(tmp_path):
        assert not (tmp_path / "turnout.duckdb").exists()
    assert unrelated_file.read_text() == "user data"
    assert count_decisions(nested_store) == 1


def test_concurrent_demos_cannot_share_a_store(tmp_path):
    with (
        reset_demo_store(tmp_path),
        pytest.raises(TurnoutError, match=r"--store .* another demo"),
        reset_demo_store(tmp_path),
    ):
        pass


def test_demo_store_with_decisions_from_another_source_is_not_reset(tmp_path):
    with reset_demo_store(tmp_path):
        fill_store(tmp_path, ["Recorded later by another process"], "structural")
    with pytest.raises(TurnoutError, match=r"--store .* contains decisions"), reset_demo_store(tmp_path):
        pass
    assert count_decisions(tmp_path) == 1
