"""SASL OAUTHBEARER against Apache Kafka, which verifies each token's signature, audience and expiry."""

import pytest

from router.errors import TurnoutError
from streams.kafka import clients
from streams.settings import Settings
from tests.interop.token_endpoint import CLIENT_SECRET, TokenEndpoint, sign_token
from tests.support.workers import get_log_events, wait_until_ready

pytestmark = pytest.mark.own_kafka


@pytest.fixture
def endpoint(cluster, cluster_directory):
    with TokenEndpoint(cluster_directory / "broker.pem") as endpoint:
        yield endpoint


@pytest.fixture
def listener_settings(cluster, cluster_directory):
    return {
        "broker": cluster.listeners["OAUTH"],
        "security_protocol": "SASL_SSL",
        "sasl_mechanism": "OAUTHBEARER",
        "ssl_ca_location": cluster_directory / "ca.pem",
    }


def connect_to_broker(**settings):
    clients.run(clients.wait_for_broker(Settings.load(**settings)))


def test_worker_outlives_its_tokens_and_an_endpoint_outage(harness, endpoint, listener_settings):
    endpoint.lifetime_s = 5
    settings = endpoint.settings | listener_settings
    with harness.traffic.generate_load():
        worker = wait_until_ready(harness.start_worker(log_level="debug", **settings))
        worker.wait_until(lambda: len(endpoint.tokens) >= 2, "a refresh")
        endpoint.response = (503, {})
        failure_count = len(endpoint.forms) + 3
        worker.wait_until(lambda: len(endpoint.forms) >= failure_count, "the token to expire")
        endpoint.lifetime_s = 600
        endpoint.response = None
    harness.drain_and_verify(worker)
    assert get_log_events(worker, "cannot refresh the SASL token")
    assert not any(secret in worker.log for secret in (CLIENT_SECRET, *endpoint.tokens))


def test_token_file_is_read_at_each_connection(listener_settings, tmp_path):
    token_file = tmp_path / "token"
    settings = listener_settings | {
        "sasl_oauthbearer_token_file": token_file,
        "sasl_oauthbearer_extensions": "logicalCluster=lkc-1,identityPoolId=pool-1",
    }
    for invalid_token in (sign_token(lifetime_s=-10), sign_token(audience="other"), "not-a-jwt"):
        token_file.write_text(invalid_token)
        with pytest.raises(TurnoutError, match="the broker rejected the token") as error:
            connect_to_broker(**settings)
        assert invalid_token not in str(error.value)
        token_file.write_text(sign_token() + "\n")
        connect_to_broker(**settings)


def test_wrong_client_secret_exits_at_once_with_a_one_line_error(harness, endpoint, listener_settings):
    settings = endpoint.settings | listener_settings | {"sasl_oauthbearer_client_secret": "wrong-marker"}
    worker = harness.start_worker("route", **settings)
    assert worker.wait() == 1
    [message] = worker.log.splitlines()
    assert "HTTP 401 (invalid_client)" in message
    assert "wrong-marker" not in message
    assert len(endpoint.forms) == 1


def test_untrusted_token_endpoint_never_receives_the_secret(endpoint, listener_settings, cluster_directory):
    settings = endpoint.settings | listener_settings | {"ssl_ca_location": cluster_directory / "other-ca.pem"}
    with pytest.raises(TurnoutError, match=r"cannot reach the token endpoint.*certificate verify failed"):
        connect_to_broker(**settings)
    assert endpoint.forms == []
