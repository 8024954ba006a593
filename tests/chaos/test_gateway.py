"""The gateway through a broker outage, a provider outage and kill -9. Spend is checked against the bill."""

import signal
from contextlib import contextmanager

import pytest

from router import Router
from streams.policies.registry import KafkaPolicyRegistry
from tests.chaos.billing import wait_for_stored_spend
from tests.support.gateway import build_chat_body, read_response, run_gateway_process
from tests.support.policies import get_router
from tests.support.processes import wait_until
from tests.support.provider_simulator import Reply
from tests.support.topics import TopicClient
from tests.support.workers import fetch_endpoint, get_log_events, get_metric

BUFFER_BYTES = 50_000
MAX_REQUEST_COUNT = 200


@pytest.fixture
def topics(cluster, topic_prefix):
    with TopicClient(cluster.address, topic_prefix) as client:
        yield client


@contextmanager
def run_gateway(topics, simulator, directory):
    providers = simulator.write_providers_file(directory / "providers.toml", max_retries=0)
    environ = simulator.environ | {"TURNOUT_DELIVERY_TIMEOUT_S": "5"}
    settings = topics.settings
    flags = ("--buffer-bytes", str(BUFFER_BYTES))
    with run_gateway_process(settings.broker, settings.topic_prefix, providers, environ, *flags) as running:
        yield running


def send_requests(gateway, max_count):
    """Alternate between streamed and plain requests until one gets 503. Return the ids of the answered."""
    decision_ids = []
    for index in range(max_count):
        response = gateway.send_request(build_chat_body(stream=index % 2 == 1))
        if response.status == 503:
            break
        assert response.status == 200
        decision_ids.append(response.decision_id)
    return decision_ids


@pytest.mark.own_kafka
def test_spend_equals_the_bill_through_outages_and_a_kill(cluster, topics, simulator, tmp_path):
    with run_gateway(topics, simulator, tmp_path) as (process, gateway):
        decision_ids = send_requests(gateway, 4)
        cluster.kill()
        buffered_ids = send_requests(gateway, MAX_REQUEST_COUNT)
        assert 10 < len(buffered_ids) < MAX_REQUEST_COUNT
        decision_ids += buffered_ids
        assert len(simulator.calls) == len(decision_ids)
        assert [fetch_endpoint(process, path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
        process.wait_until(lambda: get_log_events(process, "cannot publish"), "a write to time out")
        cluster.start()
        process.wait_until(lambda: not get_metric(process, "turnout_gateway_buffered_bytes"))

        policy = get_router('extends = "default"\nmax_fallbacks = 3').policy
        KafkaPolicyRegistry(topics.settings).publish_policy(policy, "default")
        process.wait_until(lambda: policy.version in fetch_endpoint(process, "/metrics")[1])
        simulator.script(Reply(status=503), model=Router().route("Hi")["model"], repeat=True)
        fallback_ids = send_requests(gateway, 10)
        assert len(fallback_ids) == 10
        decision_ids += fallback_ids
        process.wait_until(lambda: not get_metric(process, "turnout_gateway_buffered_bytes"))

        bill_usd = simulator.compute_bill()
        simulator.clear_scripts()
        simulator.script(Reply(hold=True))
        connection = gateway.start_request(build_chat_body())
        wait_until(lambda: simulator.in_flight_count)
        process.kill()
        connection.close()
    outcomes = {(item["decision_id"], item["attempt"]): item for item in topics.read_events("outcomes")}
    served_ids = [item["decision_id"] for item in outcomes.values() if "error" not in item]
    assert sorted(served_ids) == sorted(decision_ids)
    assert sum(item["cost_usd"] for item in outcomes.values()) == pytest.approx(bill_usd)
    assert {decision["decision_id"] for decision in topics.read_events("decisions")} >= set(decision_ids)

    with run_gateway(topics, simulator, tmp_path) as (process, gateway):
        feedback = {"decision_id": decision_ids[0], "quality": 1}
        cluster.kill()
        assert gateway.send_request(feedback, "/v1/feedback").status == 200
        assert process.stop() == 1
        assert "did not acknowledge 1 decisions and outcomes" in process.log


@pytest.mark.apache_kafka
def test_the_store_equals_the_bill_when_gateways_are_replaced(workers, simulator, tmp_path):
    """A gateway has no consumer group, so its rebalance is a replacement: by SIGTERM, then by kill -9."""
    workers.start_worker("record", http_port=0)
    with TopicClient.from_workers(workers) as topics:
        with run_gateway(topics, simulator, tmp_path) as (process, gateway):
            decision_ids = send_requests(gateway, 6)
            simulator.script(Reply(hold=True))
            connection = gateway.start_request(build_chat_body())
            wait_until(lambda: simulator.in_flight_count)
            process.send_signal(signal.SIGTERM)
            process.wait_until(lambda: get_log_events(process, "draining"))
            simulator.release()
            response = read_response(connection)
            assert (response.status, process.wait()) == (200, 0)
        with run_gateway(topics, simulator, tmp_path) as (process, gateway):
            decision_ids += [response.decision_id, *send_requests(gateway, 6)]
            process.wait_until(lambda: topics.count_records("outcomes") == len(decision_ids))
            bill_usd = simulator.compute_bill()
            simulator.script(Reply(hold=True))
            connection = gateway.start_request(build_chat_body())
            wait_until(lambda: simulator.in_flight_count)
            process.kill()
            connection.close()
    assert len(simulator.calls) == len(decision_ids) + 1
    assert wait_for_stored_spend(workers) == pytest.approx(bill_usd)
