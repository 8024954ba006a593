import json

from router.policy.loading import load_policy, save_policy
from tests.support.learning import LARGE, SMALL, build_rule_policy, generate_labeled_rows
from tests.support.topics import TopicClient


def test_worker_serves_a_published_learned_policy(workers):
    save_policy(build_rule_policy(exploration=0), workers.directory / "rules.toml")
    training_jsonl = "\n".join(map(json.dumps, generate_labeled_rows(800, "words")))
    options = ("--policy", "rules.toml", "--data", "-", "--keep-quality", 0.95, "--out", "new.toml")
    process = workers.run_command("learn", *options, "--publish", stdin=training_jsonl)
    assert process.returncode == 0, process.stderr

    topics = TopicClient.from_workers(workers)
    worker = workers.start_worker("route")
    test_rows = generate_labeled_rows(40, "words", seed=1)
    requests = [{"id": index, "prompt": row["prompt"]} for index, row in enumerate(test_rows)]
    topics.produce_records("requests", *requests)
    worker.wait_until(lambda: len(topics.read_events("decisions")) == len(test_rows))

    decisions = topics.read_events("decisions")
    expected_version = load_policy(workers.directory / "new.toml").version
    assert {decision["policy"] for decision in decisions} == {expected_version}
    assert all(decision["source"] == "learned" for decision in decisions)
    assert all(set(decision["predictions"]) == {SMALL, LARGE} for decision in decisions)
    easy_decisions = [decision for decision in decisions if not test_rows[int(decision["id"])]["hard"]]
    assert {decision["model"] for decision in easy_decisions} == {SMALL}
    assert LARGE in {decision["model"] for decision in decisions}
