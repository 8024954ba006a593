"""`turnout policy`, with no worker running."""

import json
import tomllib

import pytest

from router.policy.loading import build_policy, load_policy, revise
from tests.support.processes import reserve_port
from tests.support.workers import WorkerManager


@pytest.fixture
def offline_cli(tmp_path):
    """Runs commands against a port where no broker listens."""
    return WorkerManager(f"127.0.0.1:{reserve_port()}", "turnout", tmp_path)


def test_init_and_show_need_no_broker_and_init_does_not_overwrite(offline_cli):
    assert offline_cli.run_command("policy", "init", "custom.toml").returncode == 0
    policy = build_policy(tomllib.loads(offline_cli.run_command("policy", "show", "custom.toml").stdout))
    assert policy == revise(
        load_policy("default"), name="custom", exploration=0.05, requested_model="ceiling"
    )
    result = offline_cli.run_command("policy", "init", "custom.toml", "--extends", "intent")
    assert (result.returncode, result.stderr) == (1, "error: custom.toml: File exists\n")


def test_unreachable_broker_is_reported_in_one_line(offline_cli):
    result = offline_cli.run_command("policy", "list")
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: cannot reach Kafka at {offline_cli.broker}")
    assert result.stderr.count("\n") == 1


def test_publish_list_show_and_rollback(workers):
    def run_policy_command(*arguments):
        return workers.run_command("policy", *arguments).stdout

    tenant_flags = ["--tenant", "[bold]\x1b[2Jacme"]
    outputs = [
        run_policy_command("publish", "structural", *tenant_flags),
        run_policy_command("publish", "intent", "--canary", "12.5", *tenant_flags),
        run_policy_command("list"),
    ]
    assert all(r"[bold]\x1b[2Jacme" in output and "\x1b" not in output for output in outputs)
    assert "12.5%" in outputs[1]
    assert json.loads(run_policy_command("show", "--json", *tenant_flags))["name"] == "structural"
    assert 'name = "intent"' in run_policy_command("show", load_policy("intent").version)
    run_policy_command("rollback", *tenant_flags)
    rows = json.loads(run_policy_command("list", "--json"))
    assert [(row["state"], row["canary_percent"]) for row in rows] == [("rolled back", 12.5), ("live", None)]
