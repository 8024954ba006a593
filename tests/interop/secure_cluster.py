"""A single-node Apache Kafka cluster with one listener per security configuration, and its certificates."""

from datetime import UTC, datetime
from pathlib import Path

import trustme
from cryptography.hazmat.primitives import serialization

from tests.interop.token_endpoint import AUDIENCE, ISSUER, write_signing_keys
from tests.kafka import jars
from tests.kafka.cluster import PLUGIN_DIRECTORY, Cluster

SUPERUSER = "turnout"
RESTRICTED_USER = "restricted"  # the only principal that is subject to ACLs
PASSWORD = "pw-marker-7f3a9c"
MAX_REAUTH_MS = 1500  # the SASL session lifetime on the REAUTH listener

_SECURITY_PACKAGE = "org.apache.kafka.common.security"
_PROTOCOL_BY_LISTENER = {
    "TLS": "SSL",
    "MUTUAL": "SSL",
    "WRONGHOST": "SSL",
    "EXPIRED": "SSL",
    "SASL": "SASL_SSL",
    "SASLPLAINTEXT": "SASL_PLAINTEXT",
    "REAUTH": "SASL_SSL",
    "OAUTH": "SASL_SSL",
}


def create_secure_cluster(directory):
    """Return the cluster, not started. Clients use these PEM files in `directory`:

    `ca.pem`, `other-ca.pem`, and `client` and `untrusted-client`, each with `.pem` and `.key`.
    """
    _write_certificates(directory)
    jwks_url = write_signing_keys(directory).as_uri()
    jars.compile_plugin(Path(__file__).with_name("RefusingTopicPolicy.java"), directory / PLUGIN_DIRECTORY)
    scram_options = [
        f"--add-scram=SCRAM-SHA-{bits}=[name={SUPERUSER},password={PASSWORD}]" for bits in (256, 512)
    ]
    return Cluster(
        directory,
        settings=_build_broker_properties(directory) | _build_oauth_properties(jwks_url),
        listeners=_PROTOCOL_BY_LISTENER,
        format_options=scram_options,
        system_properties={"org.apache.kafka.sasl.oauthbearer.allowed.urls": jwks_url},
    )


def _write_certificates(directory):
    ca = trustme.CA()
    other_ca = trustme.CA()
    ca.cert_pem.write_to_path(directory / "ca.pem")
    other_ca.cert_pem.write_to_path(directory / "other-ca.pem")
    for name, issuer in {"client": ca, "untrusted-client": other_ca}.items():
        certificate = issuer.issue_cert(f"{name}.test")
        certificate.cert_chain_pems[0].write_to_path(directory / f"{name}.pem")
        key = _serialize_key(certificate, serialization.BestAvailableEncryption(PASSWORD.encode()))
        (directory / f"{name}.key").write_bytes(key)
    server_certificates = {
        "broker": ca.issue_cert("127.0.0.1"),
        "wrong-host": ca.issue_cert("other-host.test"),
        "expired": ca.issue_cert(
            "127.0.0.1",
            not_before=datetime(2001, 1, 1, tzinfo=UTC),
            not_after=datetime(2002, 1, 1, tzinfo=UTC),
        ),
    }
    for name, certificate in server_certificates.items():
        key = _serialize_key(certificate, serialization.NoEncryption())
        (directory / f"{name}.pem").write_bytes(key + certificate.cert_chain_pems[0].bytes())


def _build_broker_properties(directory):
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": directory / "broker.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": directory / "ca.pem",
        "listener.name.mutual.ssl.client.auth": "required",
        "listener.name.wronghost.ssl.keystore.location": directory / "wrong-host.pem",
        "listener.name.expired.ssl.keystore.location": directory / "expired.pem",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "listener.name.reauth.plain.connections.max.reauth.ms": MAX_REAUTH_MS,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "ssl.principal.mapping.rules": f"RULE:^.*$/{SUPERUSER}/",
        "create.topic.policy.class.name": "RefusingTopicPolicy",
        "super.users": f"User:ANONYMOUS;User:{SUPERUSER}",
    }
    credentials = " ".join(f'user_{user}="{PASSWORD}"' for user in (SUPERUSER, RESTRICTED_USER))
    jaas_configs = {
        "plain": f"{_SECURITY_PACKAGE}.plain.PlainLoginModule required {credentials};",
        "scram-sha-256": f"{_SECURITY_PACKAGE}.scram.ScramLoginModule required;",
        "scram-sha-512": f"{_SECURITY_PACKAGE}.scram.ScramLoginModule required;",
    }
    for listener, protocol in _PROTOCOL_BY_LISTENER.items():
        if protocol.startswith("SASL"):
            for mechanism, jaas_config in jaas_configs.items():
                properties[f"listener.name.{listener.lower()}.{mechanism}.sasl.jaas.config"] = jaas_config
    return properties


def _build_oauth_properties(jwks_url):
    """The OAUTH listener verifies signed JWTs, and ends each session after `MAX_REAUTH_MS`."""
    package = f"{_SECURITY_PACKAGE}.oauthbearer"
    mechanism_properties = {
        "sasl.jaas.config": f"{package}.OAuthBearerLoginModule required;",
        "sasl.server.callback.handler.class": f"{package}.OAuthBearerValidatorCallbackHandler",
        "connections.max.reauth.ms": MAX_REAUTH_MS,
    }
    return {
        f"listener.name.oauth.oauthbearer.{name}": value for name, value in mechanism_properties.items()
    } | {
        "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
        "sasl.oauthbearer.jwks.endpoint.url": jwks_url,
        "sasl.oauthbearer.expected.audience": AUDIENCE,
        "sasl.oauthbearer.expected.issuer": ISSUER,
        "sasl.oauthbearer.clock.skew.seconds": 0,
    }


def _serialize_key(certificate, encryption):
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
