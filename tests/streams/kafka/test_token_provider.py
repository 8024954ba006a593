import asyncio
import base64
import os
import sys
from urllib.parse import parse_qsl, urlsplit

import pytest

from streams.kafka.token_provider import TokenProvider
from streams.kafka.token_sources import TokenError
from streams.settings import Settings
from tests.interop.token_endpoint import TokenEndpoint

MSK_SETTINGS = {
    "security_protocol": "SASL_SSL",
    "sasl_mechanism": "aws_msk_iam",
    "sasl_aws_region": "eu-west-1",
}


class Clock:
    time = 0.0

    def __call__(self):
        return self.time


@pytest.fixture
def endpoint():
    with TokenEndpoint() as endpoint:
        yield endpoint


@pytest.fixture
def offline_aws(monkeypatch, tmp_path):
    """Leave AWS's provider chain with no credentials, and with no network source to ask."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "missing"))


def get_token(provider):
    return asyncio.run(provider.token())


def test_concurrent_connections_share_one_token_request(endpoint):
    provider = TokenProvider(Settings.load(sasl_oauthbearer_scope="kafka read", **endpoint.settings))

    async def get_tokens():
        return await asyncio.gather(*(provider.token() for _ in range(8)))

    assert set(asyncio.run(get_tokens())) == set(endpoint.tokens)
    assert endpoint.forms == [{"grant_type": "client_credentials", "scope": "kafka read"}]


def test_token_is_refreshed_before_expiry_and_survives_a_failed_refresh(endpoint):
    clock = Clock()
    provider = TokenProvider(Settings.load(**endpoint.settings), clock)

    def get_token_at(time, response):
        clock.time = time
        endpoint.response = response
        return get_token(provider)

    assert get_token_at(0, (200, {"access_token": "first", "expires_in": "100"})) == "first"
    assert get_token_at(79, (200, {"access_token": "second", "expires_in": 100})) == "first"
    assert get_token_at(81, endpoint.response) == "second"
    assert get_token_at(170, (503, {})) == get_token_at(170.5, (503, {})) == "second"
    assert len(endpoint.forms) == 3
    with pytest.raises(TokenError, match="HTTP 503") as error:
        get_token_at(182, (503, {}))
    assert error.value.retriable
    assert get_token_at(184, (200, {"access_token": "third"})) == "third"
    provider.expire_token()
    assert get_token_at(186, (200, {"access_token": "fourth"})) == "fourth"


@pytest.mark.parametrize(
    "body", ["marker", {"token": "marker"}, {"access_token": "marker\x01a=b"}, {"access_token": ""}]
)
def test_invalid_response_is_reported_without_its_text(endpoint, body):
    endpoint.response = (200, body)
    with pytest.raises(TokenError, match=r"the token endpoint at 127\.0\.0\.1:\d+: expected") as error:
        get_token(TokenProvider(Settings.load(**endpoint.settings)))
    assert "marker" not in str(error.value)


def test_msk_token_is_a_connect_url_signed_for_the_region(offline_aws, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "DUMMYKEYID")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    url = base64.urlsafe_b64decode(get_token(TokenProvider(Settings.load(**MSK_SETTINGS))) + "==").decode()
    query = dict(parse_qsl(urlsplit(url).query))
    assert query["Action"] == "kafka-cluster:Connect"
    assert query["X-Amz-Credential"].startswith("DUMMYKEYID/")
    assert query["X-Amz-Credential"].endswith("/eu-west-1/kafka-cluster/aws4_request")
    assert query["X-Amz-Signature"]
    assert "dummy-secret" not in url


def test_msk_errors_name_the_missing_credentials_or_extra(offline_aws, monkeypatch):
    with pytest.raises(TokenError, match="no AWS credentials"):
        get_token(TokenProvider(Settings.load(**MSK_SETTINGS)))
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer", None)
    with pytest.raises(TokenError, match=r"turnout\[msk\]"):
        get_token(TokenProvider(Settings.load(**MSK_SETTINGS)))
