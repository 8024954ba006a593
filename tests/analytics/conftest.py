import subprocess
import sys
from typing import NamedTuple

import pytest

lazy from analytics.store.writer import Store
lazy from streams.cli.main import main

_EXTERNAL_CLIENT_SCRIPT = """
import sys, duckdb
db = duckdb.connect(sys.argv[1], read_only=True)
for sql in sys.stdin:
    try:
        print(db.execute(sql).fetchone()[0], flush=True)
    except duckdb.Error as error:
        print("error:", " ".join(str(error).split()), flush=True)
"""


class CommandResult(NamedTuple):
    stdout: str
    stderr: str
    exit_code: int | str  # the error message, if the command failed


@pytest.fixture
def store_directory(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(store_directory):
    return Store(store_directory)


@pytest.fixture
def external_client(store):
    """A function that queries the catalog from another process, over one connection that is opened now."""
    command = [sys.executable, "-c", _EXTERNAL_CLIENT_SCRIPT, store.layout.catalog_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run_query(sql):
            print(sql, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        assert run_query("SELECT 1") == "1"
        yield run_query


@pytest.fixture
def store_cli(store_directory, monkeypatch, capsys):
    """A function that runs a `turnout` command in this process, with TURNOUT_STORE set."""
    monkeypatch.setenv("TURNOUT_STORE", str(store_directory))

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["turnout", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(*capsys.readouterr(), exit_info.value.code)

    return run_command
