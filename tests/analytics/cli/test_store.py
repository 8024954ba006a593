import json
import shutil
from pathlib import Path
from stat import S_IMODE

import pytest

from analytics.store.writer import Store
from tests.support.stores import (
    make_decisions,
    make_outcome,
    query_catalog,
    query_store,
    read_stored_text,
    write_decisions,
    write_outcomes,
)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:100])


def test_restore_recovers_every_row_of_a_deleted_store(store_cli, store, store_directory, tmp_path):
    for numbers in (range(5), range(5, 8)):
        store.maintenance.compact_store()
        decisions = make_decisions(numbers)
        write_decisions(store, decisions)
        write_outcomes(store, [make_outcome(decision, quality=1) for decision in decisions])
    sql = "FROM routed ORDER BY ts"
    expected_rows = query_store(store_directory, sql)
    backup_directory = tmp_path / "backup"
    assert store_cli("store", "backup", backup_directory).exit_code == 0
    assert f"{store_directory} is not an empty" in store_cli("store", "restore", backup_directory).exit_code
    shutil.rmtree(store_directory)
    assert query_catalog(backup_directory, sql) == expected_rows
    assert "from `turnout store backup`" in store_cli("store", "restore", tmp_path / "absent").exit_code
    assert store_cli("store", "restore", backup_directory).exit_code == 0
    shutil.rmtree(backup_directory)
    assert query_catalog(store_directory, sql) == expected_rows
    assert write_decisions(Store(store_directory), make_decisions(range(9))) == 1


def test_environment_variables_never_extend_erase_or_expire(store_cli, store, monkeypatch):
    decisions = make_decisions(range(3), tenant="acme") + make_decisions(range(2))
    write_decisions(store, decisions, store_prompts=True)
    monkeypatch.setenv("TURNOUT_TENANT", "acme")
    assert "--tenant" in store_cli("store", "erase").exit_code
    assert "--retention" in store_cli("store", "expire").exit_code
    assert store_cli("store", "erase", "--tenant", "acme").stdout.startswith("Erased 3 decisions")
    assert "'6m'" in store_cli("store", "expire", "--retention", "6m").exit_code
    monkeypatch.setenv("TURNOUT_STORE_RETENTION", "1s")
    assert "prompts of 2 more" in store_cli("store", "expire", "--prompt-retention", "1s").stdout
    assert json.loads(store_cli("store", "info", "--json").stdout)["decisions"]["rows"] == 2
    assert store_cli("store", "expire").stdout.startswith("Deleted 2 decisions")


def test_erase_accepts_multiple_tenants(store_cli, store, store_directory):
    write_decisions(store, [make_decisions([1], tenant=tenant)[0] for tenant in "abc"])
    assert store_cli("store", "erase", "--tenant", "a", "--tenant", "c").stdout.startswith(
        "Erased 2 decisions"
    )
    assert query_store(store_directory, "SELECT tenant FROM decisions") == [("b",)]


@pytest.mark.parametrize("extra_arguments", [[], ["--session", "2"]])
def test_erase_rejects_sessions_with_multiple_tenants(store_cli, store, store_directory, extra_arguments):
    rows = [(tenant, session) for tenant in "ab" for session in "123"]
    decisions = [
        make_decisions([int(session)], tenant=tenant, session_id=session)[0] for tenant, session in rows
    ]
    write_decisions(store, decisions)
    sql = "SELECT tenant, session_id FROM decisions ORDER BY ALL"
    result = store_cli("store", "erase", "--tenant", "a", "--session", "1", "--tenant", "b", *extra_arguments)
    assert query_store(store_directory, sql) == rows
    assert "--session" in result.exit_code
    assert "2 tenants" in result.exit_code
    store_cli("store", "erase", "--tenant", "a", "--session", "1", "--session", "2")
    assert query_store(store_directory, sql) == rows[2:]


def test_erase_orphans_deletes_only_outcomes_without_a_decision(store_cli, store, store_directory):
    decisions = make_decisions([1, 2])
    write_decisions(store, decisions[1:])
    outcomes = [make_outcome(decision, error=f"error-{decision['id']}") for decision in decisions]
    write_outcomes(store, outcomes, store_prompts=True)
    assert "outcomes of 1 decisions" in store_cli("store", "erase", "--orphans").stdout
    stored_text = read_stored_text(store_directory)
    assert "error-1" not in stored_text
    assert "error-2" in stored_text


def test_the_tenant_variable_only_narrows_an_erasure(store_cli, store, store_directory, monkeypatch):
    for tenant in ("acme corp", "acme"):
        write_decisions(store, make_decisions([1], tenant=tenant, session_id="s"))
    monkeypatch.setenv("TURNOUT_TENANT", "acme corp")
    assert "nothing selected" in store_cli("store", "erase").exit_code
    store_cli("store", "erase", "--session", "s")
    assert query_store(store_directory, "SELECT tenant FROM decisions") == [("acme",)]


def test_expire_reports_files_retained_for_an_open_client(store_cli, store, store_directory, external_client):
    write_decisions(store, make_decisions([1]), store_prompts=True)
    assert "open DuckDB client" in store_cli("store", "expire", "--prompt-retention", "1s").stderr
    assert "Question" in read_stored_text(store_directory)


def test_backup_preserves_permissions(store_cli, store, store_directory, tmp_path):
    write_decisions(store, make_decisions([1]), store_prompts=True)
    store_directory.chmod(0o700)
    hot_path = store.layout.get_hot_path("decisions", 1)
    hot_path.chmod(0o600)
    backup_directory = tmp_path / "backup"
    store_cli("store", "backup", backup_directory)
    assert S_IMODE(backup_directory.stat().st_mode) == 0o700
    assert S_IMODE((backup_directory / hot_path.relative_to(store_directory)).stat().st_mode) == 0o600


@pytest.mark.parametrize("corrupt_file", [Path.unlink, truncate_file])
def test_backup_rejects_a_corrupted_store(store_cli, store, store_directory, tmp_path, corrupt_file):
    write_decisions(store, make_decisions([1]))
    store.maintenance.compact_store()
    corrupt_file(*store_directory.glob("parquet/decisions/segments/*"))
    assert f"{store_directory} is damaged" in store_cli("store", "backup", tmp_path / "backup").exit_code
    assert not (tmp_path / "backup").exists()


def test_compact_does_not_create_a_missing_store(store_cli, store_directory):
    assert f"no store at {store_directory}" in store_cli("store", "compact").exit_code
    assert not store_directory.exists()
