import re
import signal
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from analytics.store.writer import Store
from streams.cli.main import COMMANDS, build_app
from tests.support.processes import wait_until


def walk_commands(command, path=()):
    yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from walk_commands(subcommand, (*path, name))


def remove_whitespace(text):
    return "".join(text.split())


def run_with_sigint(arguments, is_running, stdin=b""):
    """Send SIGINT to a command once `is_running()` is true, and return its exit code and stderr."""
    with subprocess.Popen(
        [sys.executable, "-m", "streams", *map(str, arguments)],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            process.stdin.write(stdin)
            wait_until(is_running)
            process.send_signal(signal.SIGINT)
            return process.wait(60), process.stderr.read().decode()
        finally:
            process.kill()


def test_help_shows_every_flag_and_summary_untruncated():
    app = build_app()
    for path, command in walk_commands(get_command(app)):
        help_text = remove_whitespace(CliRunner().invoke(app, [*path, "-h"]).stdout)
        names = [name for parameter in command.params for name in parameter.opts + parameter.secondary_opts]
        flags = [name for name in names if name.startswith("-")]
        summaries = [child.help.splitlines()[0] for child in getattr(command, "commands", {}).values()]
        assert all(remove_whitespace(text) in help_text for text in flags + summaries), path
        assert all(parameter.help for parameter in command.params), path
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        assert all(re.fullmatch("[A-Z]+", argument.metavar or "") for argument in arguments), path


@pytest.mark.parametrize("command_name", COMMANDS)
@pytest.mark.slow
def test_building_a_command_imports_no_heavy_library(command_name):
    script = "import sys; from streams.cli.main import build_app; build_app(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, command_name], text=True).split()
    assert not {"aiokafka", "duckdb", "faust", "numpy", "scipy"}.intersection(modules)


def test_sigint_stops_a_long_query(tmp_path):
    Store(tmp_path / "store")
    marker_file = tmp_path / "out.csv"
    query = f"COPY (SELECT 1) TO '{marker_file}'; SELECT max(hash(range)) FROM range(1000000000000)"
    exit_code, stderr = run_with_sigint(["sql", "--store", tmp_path / "store", query], marker_file.exists)
    assert exit_code == 130
    assert "Traceback" not in stderr


def test_sigint_stops_send_while_it_is_blocked_on_stdin(topics, broker, topic_prefix):
    topics.ensure_topics()
    arguments = ["send", "requests", "-", "--broker", broker, "--topic-prefix", topic_prefix]
    result = run_with_sigint(arguments, lambda: topics.count_records("requests"), b'{"prompt": "Hi"}\n')
    assert result == (130, "")


def test_closed_standard_streams_are_treated_as_empty():
    command = ["sh", "-c", '"$0" -m streams route --policy structural - <&- >&-', sys.executable]
    result = subprocess.run(command, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_stdout_is_utf_8_in_any_locale(tmp_path, monkeypatch):
    policy_file = tmp_path / "policy.toml"
    policy_file.write_bytes('extends = "structural"\nname = "Grüße"'.encode())
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    stdout = subprocess.check_output([sys.executable, "-m", "streams", "policy", "show", policy_file])
    assert 'name = "Grüße"'.encode() in stdout
