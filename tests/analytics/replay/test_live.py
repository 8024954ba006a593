import json

from tests.support.stores import fill_store


def test_replay_of_live_equals_replay_of_the_published_policy(workers):
    def run_replay(policy):
        process = workers.run_command("replay", "--policy", policy, "--tenant", "acme", "--json")
        return json.loads(process.stdout)

    fill_store(workers.store, [{"prompt": "Hi", "tenant": "acme"}], "structural")
    workers.run_command("policy", "publish", "intent", "--tenant", "acme")
    assert run_replay("live") == run_replay("intent")
