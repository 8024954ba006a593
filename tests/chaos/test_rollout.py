"""The unattended loop with a simulated provider and judge: a degraded model, and SIGKILL at each step."""

import json
import random
import re
from itertools import count

import pytest

from router.policy.loading import revise, save_policy
from streams.policies.registry import KafkaPolicyRegistry
from tests.support.processes import wait_until
from tests.support.provider_simulator import ProviderSimulator, Reply
from tests.support.rollouts import LARGE, SMALL, make_policy
from tests.support.stores import query_store
from tests.support.topics import TopicClient
from tests.support.workers import wait_until_ready

pytestmark = pytest.mark.apache_kafka

JUDGE = "acme/judge"
BATCH_SIZE = 50


class UnattendedLoop:
    """`faults` maps a model to `errors` or `quality`. No policy is published by an operator."""

    def __init__(self, workers, simulator, **rollout):
        self.workers = workers
        self.faults = {}
        self.topics = TopicClient.from_workers(workers, partitions=2)
        self._request_ids = count()
        self._rng = random.Random(0)
        policy = make_policy(job="tune", min_stage_s=0, **rollout)
        self.policy = revise(
            policy,
            models=policy.to_dict()["models"] | {JUDGE: policy.to_dict()["models"][SMALL]},
            judge={"model": JUDGE, "daily_usd": 100, "rate": 1},
            shadow={"daily_usd": 100, "rate": 1},
        )
        save_policy(self.policy, workers.directory / "policy.toml")
        simulator.responder = self._build_reply
        providers = simulator.write_providers_file(
            workers.directory / "providers.toml", ["acme"], max_retries=0, breaker_failure_count=1000
        )
        workers.settings |= {"policy": "policy.toml", "providers": providers, "optimize_poll_s": 2}

    def serve_batch(self):
        """Send requests, and return their responses."""
        ids = [f"r{next(self._request_ids)}" for _ in range(BATCH_SIZE)]
        expected_count = self.topics.count_records("responses") + BATCH_SIZE
        self.topics.produce_records("requests", *({"id": id_, "prompt": f"Question {id_}"} for id_ in ids))
        wait_until(lambda: self.topics.count_records("responses") >= expected_count, "the responses", 300, 1)
        return [response for response in self.topics.read_events("responses") if response["id"] in ids]

    def serve_until(self, condition, description):
        def serve_and_check():
            self.serve_batch()
            return condition()

        wait_until(serve_and_check, description, timeout_s=900, interval_s=1)

    def read_state(self):
        return KafkaPolicyRegistry(self.topics.settings).read_state()

    def list_actions(self):
        return [
            step["action"] for step in reversed(self.read_state().list_steps()) if step["action"] != "hold"
        ]

    def _build_reply(self, call):
        model = f"acme/{call.model}"
        if model == JUDGE:
            answers = re.findall(r'label="([^"]+)">\n(Right|Wrong)', call.prompt)
            return Reply(json.dumps({"grades": {label: int(text == "Right") for label, text in answers}}))
        fault = self.faults.get(model) if self._rng.random() < 0.7 else None
        return Reply(status=500) if fault == "errors" else Reply("Wrong" if fault else "Right")


@pytest.fixture
def simulator(monkeypatch):
    with ProviderSimulator() as simulator:
        for name, value in simulator.environ.items():
            monkeypatch.setenv(name, value)
        yield simulator


@pytest.mark.parametrize("fault", ["errors", "quality"])
def test_model_that_degrades_during_a_canary_is_routed_around(workers, simulator, fault):
    loop = UnattendedLoop(workers, simulator, interval_s=5, min_sessions=10**6)
    wait_until_ready(workers.start_worker("all,execute,judge,optimize"))
    loop.serve_until(lambda: loop.list_actions() == ["start"], "a canary")

    loop.faults[LARGE] = fault
    loop.serve_until(lambda: "suspend" in loop.list_actions(), "a suspension")

    step = next(step for step in loop.read_state().list_steps() if step["action"] == "suspend")
    assert (step["model"], step["evidence"]["measure"]) == (LARGE, fault)
    loop.serve_batch()
    responses = loop.serve_batch()
    assert {(response["status"], response["model"]) for response in responses} == {("ok", SMALL)}
    assert {
        decision["model"]
        for decision in loop.topics.read_events("decisions")
        if decision["id"] == responses[0]["id"]
    } == {SMALL}


def test_sigkill_at_each_step_of_two_optimizers_leaves_one_consistent_policy(workers, simulator):
    loop = UnattendedLoop(
        workers,
        simulator,
        interval_s=5,
        cooldown_s=1,
        suspension_s=10,
        percents=(30, 60),
        min_sessions=20,
        max_latency_ratio=1000,
    )
    wait_until_ready(workers.start_worker("all,execute,judge"))
    optimizers = [workers.start_worker("optimize", ("tests.chaos.rollout_crashes",)) for _ in range(2)]

    def has_reached(action):
        """Restart the killed optimizers, and check what a new worker would route by."""
        for optimizer in optimizers:
            if not optimizer.is_running:
                assert optimizer.wait() == -9, optimizer.log_tail
                optimizer.start()
        state = loop.read_state()
        entry = state.get_step_log("default").latest_entry
        stable, canary = (
            compiled and compiled.release.key for compiled in state.resolve_deployment("default")
        )
        plan = entry and entry.state.canary
        assert (canary and (canary.version, canary.canary)) == (plan and (plan.candidate, plan.percent))
        promoted = [step["candidate"] for step in state.list_steps() if step["action"] == "promote"]
        assert (stable and stable.version) == next(iter(promoted), None)
        assert not state.errors
        return any(step["action"] == action for step in state.list_steps())

    loop.serve_until(lambda: has_reached("start"), "a canary")
    loop.faults[SMALL] = "errors"
    loop.serve_until(lambda: has_reached("rollback"), "a rollback")
    loop.faults.clear()
    loop.serve_until(lambda: has_reached("promote"), "a promotion")
    promoted_version = loop.read_state().resolve_deployment("default").stable.release.key.version
    loop.faults[SMALL] = "errors"
    loop.serve_until(lambda: has_reached("suspend"), "a suspension")
    loop.faults.clear()
    loop.serve_until(lambda: has_reached("resume"), "the end of the suspension")
    wait_until((workers.directory / "crash-after-resume").exists, "the last crash")
    for optimizer in optimizers:
        optimizer.kill()

    actions = ("start", "widen", "promote", "rollback", "suspend", "resume")
    crash_points = {path.name for path in workers.directory.glob("crash-*")}
    assert crash_points >= {f"crash-{side}-{action}" for side in ("before", "after") for action in actions}
    history = " ".join(loop.list_actions())
    assert re.match(r"start (widen )?rollback start widen promote", history), history
    assert promoted_version in {decision["policy"] for decision in loop.topics.read_events("decisions")}
    step_ids = {step["step_id"] for step in loop.read_state().list_steps() if step["action"] != "hold"}
    sql = "SELECT step_id FROM rollout_steps WHERE action <> 'hold'"
    wait_until(
        lambda: {step_id for (step_id,) in query_store(workers.store, sql)} == step_ids,
        "the store",
        interval_s=2,
    )
