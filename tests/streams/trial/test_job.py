"""The trial, through the command, against the provider simulator.

acme/small answers the `EASY_TASKS` as well as acme/large does, and fails the `HARD_TASK`.
"""

import json
import os
import re
import signal
from collections import Counter
from pathlib import Path

import pytest
from pytest import approx

from router import Router
from router.workload import derive_workload
from streams.kafka.mock_broker import start_mock_broker
from streams.trial.journal import open_journal
from tests.support.audit_logs import (
    RATES,
    build_messages,
    build_spend_row,
    invoke_audit,
    invoke_command,
    write_jsonl,
)
from tests.support.provider_simulator import ProviderSimulator, Reply

EASY_TASKS = ("Classify the ticket.", "Translate to French.", "Write a title.")
HARD_TASK = "Prove the theorem."
ANSWER_PATTERN = re.compile(r'label="(\w+)"[^>]*>\s*(right|wrong)')


def build_reply(call):
    if call.model == "judge":
        grades = {label: int(text == "right") for label, text in ANSWER_PATTERN.findall(call.prompt)}
        return Reply(text=json.dumps({"grades": grades}), usage={"input_tokens": 400, "output_tokens": 20})
    is_wrong = call.model == "small" and HARD_TASK in call.prompt
    return Reply(text="wrong" if is_wrong else "right", usage={"input_tokens": 1000, "output_tokens": 100})


class Trial:
    def __init__(self, directory, simulator):
        self.directory = directory
        self.simulator = simulator
        self.output_directory = directory / "trial"
        simulator.responder = build_reply
        simulator.write_providers_file(directory / "providers.toml", names=("acme",), max_retries=0)
        tasks = [*EASY_TASKS, EASY_TASKS[0], HARD_TASK]
        self.write_log([build_spend_row(index, f"Item {index}", tasks[index % 5]) for index in range(500)])

    def write_log(self, rows):
        write_jsonl(self.directory / "log.jsonl", rows)

    def invoke(self, *arguments):
        flags = ["--trial", "--judge", "acme/judge", "--providers", self.directory / "providers.toml"]
        flags += ["--output-directory", self.output_directory, *arguments]
        return invoke_audit(self.directory, self.directory / "log.jsonl", *flags, env=self.simulator.environ)

    def run(self, max_usd, sample_size, *arguments):
        result = self.invoke("--json", "--max-usd", max_usd, "--sample-size", sample_size, *arguments)
        assert result.exit_code == 0, (result.exception, result.stderr)
        return json.loads(result.stdout)["trial"]

    def compute_bill(self):
        return self.simulator.compute_bill(RATES)

    def count_repeated_calls(self):
        billed_calls = (call for call in self.simulator.calls if call.usage)
        counts = Counter((call.model, re.search(r"Item \d+", call.prompt)[0]) for call in billed_calls)
        return counts.total() - len(counts)


@pytest.fixture
def trial(tmp_path, simulator):
    return Trial(tmp_path, simulator)


@pytest.mark.slow
def test_trial_moves_the_workloads_that_keep_their_quality(trial):
    result = trial.run(5, 120, "--keep-quality", 0.94)
    assert result["status"] == "changed"
    assert result["spent_usd"] == approx(trial.compute_bill())
    assert result["expected_cost_usd"] == approx(result["spent_usd"], rel=0.2)
    verdicts = {entry["workload"]: entry["verdict"] for entry in result["workloads"]}
    assert [verdicts[derive_workload([task], [])] for task in (*EASY_TASKS, HARD_TASK)] == [
        *["move"] * 3,
        "stay",
    ]
    assert result["total"]["saving_usd"] == approx(400 * 0.0108)
    router = Router(result["policy_path"])
    for task, model in ((EASY_TASKS[0], "acme/small"), (HARD_TASK, "acme/large")):
        assert (
            router.route({"model": "acme/large", "messages": build_messages("Item 9999", task)})["model"]
            == model
        )
    for command in ("learn", "evaluate"):
        arguments = ["--data", result["labeled_set_path"], "--policy", trial.directory / "policy.toml"]
        assert invoke_command(command, *arguments, catch_exceptions=False).exit_code == 0
    with start_mock_broker() as broker:
        published = invoke_command("policy", "publish", result["policy_path"], "--broker", broker)
    assert published.exit_code == 0, published.exception
    call_count = len(trial.simulator.calls)
    text = trial.invoke("--max-usd", 5, "--sample-size", 120, "--keep-quality", 0.94).stdout
    assert re.search(r"3 workloads \(.*\) can move to acme/small, and save \$4.32", text)
    assert len(trial.simulator.calls) == call_count


def test_real_log_is_tried_in_each_of_its_apis(tmp_path):
    def build_default_reply(call):
        grades = dict.fromkeys(re.findall(r'label="(\w+)"', call.prompt), 1)
        return Reply(text=json.dumps({"grades": grades})) if grades else None

    log_path = Path(__file__).parents[2] / "analytics/audit/fixtures/litellm_spend_logs.csv.gz"
    with ProviderSimulator() as simulator:
        simulator.responder = build_default_reply
        flags = ["--providers", simulator.write_providers_file(tmp_path / "providers.toml")]
        flags += [
            "--trial",
            "--judge",
            "gpt-6-sol",
            "--max-usd",
            5,
            "--output-directory",
            tmp_path / "trial",
            "--json",
        ]
        result = invoke_command("audit", log_path, *flags, env=simulator.environ, catch_exceptions=False)
        trial = json.loads(result.stdout)["trial"]
        assert (trial["graded_count"], trial["notes"]) == (5, [])  # one is truncated, and one was translated
        assert trial["spent_usd"] == approx(simulator.compute_bill())
        assert {call.api for call in simulator.calls} == {"chat", "responses", "messages"}
    router = Router(trial["policy_path"])
    for model in ("anthropic/claude-sonnet-4-5", "openai/gpt-5", "openai/gpt-5-mini"):
        assert router.route({"model": model, "prompt": "What is a B-tree?"})["model"] == model


def test_without_a_cap_it_only_prints_the_cost(trial):
    result = trial.invoke("--sample-size", 100)
    assert "Expected cost: $1." in result.stderr and "needs --max-usd" in str(result.exception)
    assert not trial.simulator.calls and not trial.output_directory.exists()


def test_cap_holds_across_runs_and_nothing_is_paid_twice(trial):
    graded_counts = []
    for max_usd in (0.001, 0.2, 0.2, 0.35):
        result = trial.run(max_usd, 40)
        assert result["is_cap_reached"] and result["status"] == "refused"
        assert result["spent_usd"] == approx(trial.compute_bill()) and trial.compute_bill() <= max_usd
        graded_counts.append(result["graded_count"])
    assert 0 == graded_counts[0] < graded_counts[1] == graded_counts[2] < graded_counts[3]
    assert trial.count_repeated_calls() == 0
    assert (
        Router(result["policy_path"]).route({"model": "acme/large", "prompt": "Hi"})["model"] == "acme/large"
    )


def test_cap_holds_if_every_answer_reaches_its_limit(trial):
    def build_long_reply(call):
        reply = build_reply(call)
        return Reply(text=reply.text, usage={"input_tokens": 1000, "output_tokens": call.body["max_tokens"]})

    trial.simulator.responder = build_long_reply
    assert trial.run(0.5, 40)["is_cap_reached"]
    assert 0.2 < trial.compute_bill() <= 0.5


def test_interrupted_trial_finishes_its_requests_and_resumes(trial):
    def interrupt_once(call):
        trial.simulator.responder = build_reply
        os.kill(os.getpid(), signal.SIGINT)
        return build_reply(call)

    trial.simulator.responder = interrupt_once
    assert "interrupted" in str(trial.invoke("--max-usd", 5, "--sample-size", 20).exception)
    assert 0 < len(trial.simulator.calls) < 60
    assert trial.run(5, 20)["graded_count"] == 20
    assert len(trial.simulator.calls) == 60


def test_call_in_flight_at_a_crash_is_reserved_and_not_repeated(trial):
    trial.run(5, 3)
    journal_path = trial.output_directory / "journal.jsonl"
    journal_path.write_bytes(journal_path.read_bytes()[:-10])
    result = trial.run(5, 4)
    assert result["graded_count"] == 3
    assert result["spent_usd"] < trial.compute_bill() <= result["spent_usd"] + result["unconfirmed_usd"]
    assert trial.count_repeated_calls() == 0


def test_unbilled_failure_is_retried_by_the_next_run(trial):
    trial.simulator.script(Reply(status=500), model="small")
    assert trial.run(5, 4)["graded_count"] == 3
    assert trial.run(5, 4)["graded_count"] == 4
    assert trial.count_repeated_calls() == 0


def test_rejected_request_has_quality_zero(trial):
    trial.simulator.script(Reply(status=400), model="small")
    assert trial.run(5, 1)["workloads"][0]["mean_grades"] == {"acme/large": 1, "acme/small": 0}


@pytest.mark.parametrize(
    ("model", "reply", "message"),
    [
        ("small", Reply(status=401), "authentication"),
        ("judge", Reply(text="No idea"), "gave no grade"),
        *((model, Reply(status=404), "not_found") for model in ("small", "large", "judge")),
    ],
)
def test_persistent_failure_stops_the_trial_early(trial, model, reply, message):
    trial.simulator.script(reply, model=model, repeat=True)
    assert message in str(trial.invoke("--max-usd", 5).exception)
    assert len(trial.simulator.calls) < 50


@pytest.mark.parametrize("max_usd", [5, 0.25])
def test_retired_logged_model_is_left_out_with_a_note(trial, max_usd):
    retired_model = "openai/gpt-4o"  # it costs less than acme/large, so it is a candidate too
    trial.simulator.write_providers_file(
        trial.directory / "providers.toml", ("acme", "openai"), max_retries=0
    )
    trial.simulator.script(Reply(status=404), model="gpt-4o", repeat=True)
    rows = [build_spend_row(index, f"Item {index}", EASY_TASKS[0]) for index in range(20)]
    rows += [
        build_spend_row(index, f"Item {index}", HARD_TASK, model=retired_model) for index in range(20, 30)
    ]
    trial.write_log(rows)
    result = trial.run(max_usd, 12)
    assert result["models"] == ["acme/large", "acme/small"] and retired_model in result["notes"][-1]
    assert result["total"]["request_count"] == 20
    assert result["graded_count"] == 12 or (result["is_cap_reached"] and result["graded_count"])
    assert retired_model not in [
        route.model for tier in Router(result["policy_path"]).routes.tiers for route in tier
    ]
    resumed = trial.run(max_usd, 12)
    assert (resumed["graded_count"], resumed["notes"]) == (result["graded_count"], result["notes"])
    assert resumed["spent_usd"] == approx(trial.compute_bill()) and trial.count_repeated_calls() == 0


def test_only_complete_and_harmless_bodies_are_sent_and_each_once(trial):
    bodies = [
        {
            "messages": build_messages("Item 1"),
            "api_key": "secret",
            "metadata": {"user": "ann"},
            "stream": True,
        },
        {"messages": build_messages("Item 1")},
        {"messages": build_messages("Item 2 ... (litellm_truncated skipped 9 chars) ...")},
        {"messages": build_messages("Item 3"), "web_search_options": {"search_context_size": "low"}},
    ]
    trial.write_log([build_spend_row(index, proxy_server_request=body) for index, body in enumerate(bodies)])
    trial.run(5, 10)
    assert [call.model for call in trial.simulator.calls] == ["large", "small", "judge"]
    assert trial.simulator.calls[0].body == {
        "model": "large",
        "messages": build_messages("Item 1"),
        "max_tokens": 4096,
    }


def test_second_trial_in_one_directory_is_refused(trial):
    with open_journal(trial.output_directory):
        assert "another trial" in str(trial.invoke("--max-usd", 5).exception)
    assert not trial.simulator.calls


def test_only_proven_workloads_leave_the_requested_model(trial):
    tasks = [EASY_TASKS[0]] * 485 + [HARD_TASK] * 15 + [EASY_TASKS[1]] * 3
    rows = [build_spend_row(index, f"Item {index}", task) for index, task in enumerate(tasks)]
    trial.write_log([row | {"model_group": "prod-chat"} for row in rows])
    result = trial.run(5, 80, "--keep-quality", 0.9)
    easy, hard, rare = result["workloads"]
    assert easy["verdict"].startswith("move") and rare["verdict"] == "unproven"
    assert hard["saving_usd"] == rare["saving_usd"] == 0  # moving both would still meet the overall goal
    assert result["total"]["saving_usd"] == approx(485 * easy["moved_share"] * 0.0108)
    assert result["refused_models"] == []
    router = Router(result["policy_path"])
    for model in ("acme/large", "prod-chat", "openai/gpt-5"):
        for task in (HARD_TASK, EASY_TASKS[1], "A task that is not in the log.", None):
            assert (
                router.route({"model": model, "messages": build_messages("Item 1", task)})["model"] == model
            )
    conversations = (build_messages(f"Item {index}", EASY_TASKS[0]) for index in range(0, 500, 50))
    decisions = [router.route({"model": "prod-chat", "messages": messages}) for messages in conversations]
    assert "acme/small" in [decision["model"] for decision in decisions]


def test_model_that_the_policy_would_refuse_is_named(trial):
    trial.write_log([build_spend_row(0), build_spend_row(1, model="in-house")])
    assert trial.run(5, 1)["refused_models"] == ["in-house"]
    assert "Do not publish" in trial.invoke("--max-usd", 5).stdout
