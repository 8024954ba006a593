"""Broker faults: unavailable at startup, restarted, suspended, and leader failover."""

import pytest

from tests.support.processes import is_listening, reserve_port
from tests.support.workers import fetch_endpoint, wait_until_ready

pytestmark = pytest.mark.own_kafka


def wait_until_not_ready(worker):
    worker.wait_until(lambda: fetch_endpoint(worker, "/readyz")[0] == 503, "/readyz to return 503")


def test_worker_waits_connect_timeout_for_an_unavailable_broker(harness, cluster):
    harness.traffic.send_burst()
    cluster.kill()
    port = reserve_port()
    long_timeout_worker = harness.start_worker(connect_timeout_s=200, http_port=port)
    short_timeout_worker = harness.start_worker("route", connect_timeout_s=0.5)
    assert short_timeout_worker.wait() == 1
    assert short_timeout_worker.log.splitlines() == [
        f"error: cannot reach Kafka at {cluster.address}: Connection refused; start Kafka, or set --broker"
    ]
    long_timeout_worker.wait_until(lambda: is_listening(port), "the HTTP server to start")
    assert fetch_endpoint(long_timeout_worker, "/healthz", port)[0] == 200
    assert fetch_endpoint(long_timeout_worker, "/readyz", port)[0] == 503
    cluster.start()
    harness.drain_and_verify(long_timeout_worker)


def test_worker_recovers_from_a_broker_restart(harness, cluster):
    worker = harness.start_worker()
    with harness.traffic.generate_load():
        harness.wait_for_commit(wait_until_ready(worker))
        cluster.kill()
        wait_until_not_ready(worker)
        assert fetch_endpoint(worker, "/healthz")[0] == 200
        cluster.start()
        harness.wait_for_commit(wait_until_ready(worker))
    harness.drain_and_verify(worker)


def test_worker_recovers_from_a_suspended_broker(harness, cluster):
    [node] = cluster.nodes
    worker = harness.start_worker(request_timeout_s=4)
    with harness.traffic.generate_load():
        harness.wait_for_commit(wait_until_ready(worker))
        node.suspend()
        wait_until_not_ready(worker)
        worker.wait_until(lambda: "RequestTimedOutError" in worker.log, "a request to time out")
        node.resume()
        harness.wait_for_commit(wait_until_ready(worker))
    harness.drain_and_verify(worker)


def test_sigterm_exits_with_status_0_while_the_broker_is_down(harness, cluster):
    worker = harness.start_worker(drain_timeout_s=2)
    with harness.traffic.generate_load():
        harness.wait_for_commit(wait_until_ready(worker))
        cluster.kill()
        assert worker.stop() == 0, worker.log
        cluster.start()
    harness.drain_and_verify(harness.start_worker())


@pytest.mark.own_kafka(node_count=3)
def test_worker_recovers_from_leader_failover(harness, cluster):
    worker = harness.start_worker()
    with harness.traffic.generate_load():
        harness.wait_for_commit(wait_until_ready(worker))
        topic = harness.rng.choice(["requests", "decisions"])
        leader_id = harness.admin.get_partitions(topic)[0].leader
        cluster.nodes[leader_id - 1].kill()
        worker.wait_until(
            lambda: harness.admin.get_partitions(topic)[0].leader not in (leader_id, -1), "a leader election"
        )
        harness.wait_for_commit(worker)
    harness.drain_and_verify(worker)
