"""Rules that hold for the options of every command."""

import json
from collections import defaultdict

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from router.policy.loading import load_policy, revise
from streams.cli.main import build_app
from streams.policies.registry import KafkaPolicyRegistry
from streams.settings import Settings
from tests.support.stores import fill_store, query_store

# This one is LiteLLM's price file, not a shared price file.
OPTIONS_WITH_ANOTHER_MEANING = {("policy init", "--prices")}


def iter_options(command, path=()):
    """Yield the command line and the option of each option of each command that has no subcommands."""
    if subcommands := getattr(command, "commands", None):
        for name, subcommand in subcommands.items():
            yield from iter_options(subcommand, (*path, name))
    else:
        yield from ((path, option) for option in command.params if option.param_type_name == "option")


def run_command(*arguments, **variables):
    env = {f"TURNOUT_{name.upper()}": str(value) for name, value in variables.items()}
    return CliRunner().invoke(build_app(arguments[0]), list(map(str, arguments)), env=env)


@pytest.fixture
def kafka_variables(broker, topic_prefix):
    return {"broker": broker, "topic_prefix": topic_prefix}


def test_each_flag_has_one_variable_and_each_variable_one_flag():
    variables_by_flag = defaultdict(dict)
    flags_by_variable = defaultdict(set)
    for path, option in iter_options(get_command(build_app())):
        flag = option.opts[0]
        if (" ".join(path), flag) not in OPTIONS_WITH_ANOTHER_MEANING:
            variables_by_flag[flag][option.envvar] = path
            flags_by_variable[option.envvar].add(flag)
    del flags_by_variable[None]
    assert {flag: paths for flag, paths in variables_by_flag.items() if len(paths) > 1} == {}
    assert {name: flags for name, flags in flags_by_variable.items() if len(flags) > 1} == {}
    assert list(variables_by_flag["--tenant"]) == ["TURNOUT_TENANT"]


def test_every_single_valued_option_rejects_a_repetition():
    root = get_command(build_app())
    checked_count = 0
    for path, option in iter_options(root):
        flag = option.opts[0]
        if option.multiple or (option.is_flag and not option.secondary_opts):
            continue
        arguments = [flag, *option.secondary_opts] if option.is_flag else [flag, "1", f"{flag}=2"]
        command = root
        for name in path:
            command = command.commands[name]
        with pytest.raises(Exception, match=f"{flag}.* was given 2 times"):
            command.make_context("turnout", arguments)  # parses, and never runs the command
        checked_count += 1
    assert checked_count > 100


def test_repeated_retention_deletes_nothing(tmp_path):
    fill_store(tmp_path, [{"prompt": "Hi", "ts": "2026-01-01"}], "structural")
    result = run_command("store", "expire", "--retention", "10y", "--retention", "1d", store=tmp_path)
    assert result.exit_code == 2
    assert query_store(tmp_path, "SELECT count(*) FROM decisions") == [(1,)]


def test_tenant_variable_narrows_an_erasure_but_never_selects_one(tmp_path):
    tenants = ("acme corp", "acme", "other")
    requests = [
        {"prompt": "Hi", "tenant": tenant, "session_id": session} for tenant in tenants for session in "ab"
    ]
    fill_store(tmp_path, requests, "structural")
    variables = {"store": tmp_path, "tenant": "acme corp"}
    assert run_command("store", "erase", **variables).exit_code != 0
    assert run_command("store", "erase", "--orphans", **variables).exit_code == 0
    assert run_command("store", "erase", "--session", "a", **variables).exit_code == 0
    counts = query_store(tmp_path, "SELECT tenant, count(*) FROM decisions GROUP BY tenant")
    assert dict(counts) == {"acme corp": 1, "acme": 2, "other": 2}


def test_tenant_variable_limits_every_policy_command(kafka_variables):
    for preset, tenant in [("intent", ""), ("structural", "acme"), ("dimensions", "acme")]:
        run_command("policy", "publish", preset, tenant=tenant, **kafka_variables)
    run_command("policy", "rollback", tenant="acme", **kafka_variables)
    assert run_command("policy", "rollback", "--tenant", "", **kafka_variables).exit_code == 2

    def run_for_json(*arguments, tenant):
        return json.loads(
            run_command("policy", *arguments, "--json", tenant=tenant, **kafka_variables).stdout
        )

    assert run_for_json("show", tenant="")["name"] == "intent"
    assert run_for_json("show", tenant="acme")["name"] == "structural"
    assert [row["state"] for row in run_for_json("list", tenant="acme")] == ["rolled back", "live"]


@pytest.mark.parametrize("has_live_policy", [True, False])
def test_publishing_job_starts_from_the_live_policy_if_there_is_one(
    kafka_variables, tmp_path, has_live_policy
):
    registry = KafkaPolicyRegistry(Settings.load(**kafka_variables))
    policy = load_policy("default")
    if has_live_policy:
        policy = revise(policy, name="limited", budget_usd=0.5, max_tier="complex", exploration=0.07)
        registry.publish_policy(policy, "default")
    prompts = [f"Explain step {index} of the proof. " + "word " * index for index in range(300)]
    fill_store(tmp_path, prompts, policy)
    shares = "simple=0.3,moderate=0.3,complex=0.4"
    result = run_command("tune", "--publish", "--share", shares, store=tmp_path, **kafka_variables)
    assert result.exit_code == 0, result.exception
    published = registry.get_live_policy("default")
    assert published.boundaries != policy.boundaries
    assert published == revise(policy, boundaries=published.boundaries)
