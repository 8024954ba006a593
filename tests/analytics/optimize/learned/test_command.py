"""`turnout learn`, and `turnout tune` on a learned policy."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from router.errors import TurnoutError
from router.policy.loading import load_policy, save_policy
from streams.cli.main import build_app
from tests.support.learning import (
    build_requests,
    build_rule_policy,
    generate_labeled_rows,
    get_prompt_independent_quality,
    get_served_label,
)
from tests.support.stores import fill_store


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_policy(build_rule_policy(), tmp_path / "rules.toml")


def run_command(command, *arguments):
    return CliRunner().invoke(build_app(command), [command, *arguments], catch_exceptions=False).stdout


def run_learn(rows, *arguments):
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    defaults = {"--policy": "rules.toml", "--data": "data.jsonl", "--out": "new.toml"}
    options = [f"{name}={value}" for name, value in defaults.items() if name not in arguments]
    return run_command("learn", *options, *arguments)


def test_learn_uses_the_train_split_and_prints_the_comparison():
    rows = [
        row | {"split": "train" if index < 500 else "test"}
        for index, row in enumerate(generate_labeled_rows(700))
    ]
    stdout = run_learn(rows)
    for expected in (
        "500 requests",
        "Current policy",
        "Best single model",
        "Random baseline",
        "Ready to publish",
    ):
        assert expected in stdout
    assert load_policy("new.toml").version in stdout


def test_rejected_policy_fails_before_connecting_to_the_broker():
    rows = generate_labeled_rows(500, get_quality=get_prompt_independent_quality)
    with pytest.raises(TurnoutError, match=r"not published: No policy is shown to cost"):
        run_learn(rows, "--max-cost", "1e-9", "--prices", "library", "--publish", "--broker", "127.0.0.1:1")


def test_tune_updates_the_cost_weight_of_a_policy_learned_from_a_store(tmp_path):
    requests = build_requests(generate_labeled_rows(1500))
    fill_store(tmp_path / "store", requests, build_rule_policy(), get_served_label)
    learned = json.loads(run_command("learn", "--policy", "rules.toml", "--out", "new.toml", "--json"))
    tuned = json.loads(
        run_command("tune", "--policy", "new.toml", "--out", "low.toml", "--keep-quality", "0.7", "--json")
    )
    assert tuned["proposed"]["cost_per_request"] < learned["proposed"]["cost_per_request"]
    assert load_policy("low.toml").learned.cost_weight == tuned["cost_weight"]


@pytest.mark.parametrize(
    ("arguments", "error_pattern"),
    [
        (["--keep-quality", "98"], "--keep-quality.*98"),
        (["--keep-quality", "0.9", "--max-cost", "1"], "--keep-quality.*--max-cost"),
        (["--since", "7d"], "--since.*--data"),
        (["--workload", "chat"], "--workload.*--data"),
        (["--out", "missing/new.toml"], "directory .*missing"),
        (["--policy", "council"], "council.*--data"),
    ],
)
def test_options_are_validated_before_the_data_is_read(arguments, error_pattern):
    with pytest.raises(TurnoutError, match=error_pattern):
        run_learn([], *arguments)
