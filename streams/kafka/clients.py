"""Factories for every aiokafka client, with defaults that neither lose nor reorder records."""

import asyncio
import logging
import os
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import uvloop
from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import create_conn
from aiokafka.errors import (
    GroupAuthorizationFailedError,
    IllegalSaslStateError,
    KafkaConnectionError,
    KafkaError,
    TopicAuthorizationFailedError,
)
from aiokafka.protocol.metadata import MetadataRequest

from router.errors import TurnoutError
from streams.kafka import patches
from streams.kafka.token_provider import get_token_provider
from streams.kafka.token_sources import TokenError
from streams.settings import Settings

RECORD_OVERHEAD_BYTES = 64 * 1024  # added to `max_event_bytes` for the key, headers and decision fields
_PROBE_TIMEOUT_S = 5.0
_PROBE_INTERVAL_S = 0.25
_CLOSE_TIMEOUT_S = 1.5
_RETRY_DELAY_S = 1
_RESOURCE_TYPE_BY_ERROR = {TopicAuthorizationFailedError: "topic", GroupAuthorizationFailedError: "group"}

_reached_brokers: set[str] = set()  # the values of `settings.broker` that have responded to this process


class BrokerUnreachableError(TurnoutError):
    """No broker responded, or the TLS or SASL handshake failed."""


class _RawClient(AIOKafkaClient):  # type: ignore[misc]
    """The low-level client, with the same lifecycle methods as a producer or consumer."""

    start = AIOKafkaClient.bootstrap
    stop = AIOKafkaClient.close


def run[Result](main: Coroutine[Any, Any, Result]) -> Result:
    """Run `main` on uvloop, converting a `KafkaError` to a `TurnoutError` with a one-line message."""
    logging.getLogger("aiokafka").addHandler(logging.NullHandler())
    try:
        return uvloop.run(main)
    except KafkaError as error:
        raise TurnoutError(f"Kafka: {describe_error(error)}") from None


def describe_error(error: BaseException) -> str:
    """Return a non-empty message for `error`. An authorization failure names the topic or group."""
    resource_type = _RESOURCE_TYPE_BY_ERROR.get(type(error))
    if resource_type and error.args:
        return (
            f"not authorized for {resource_type} {error.args[0]}; docs/operating.md lists the required ACLs"
        )
    return str(error) or type(error).__name__


def producer(settings: Settings, **options: Any) -> AbstractAsyncContextManager[AIOKafkaProducer]:
    """Open an idempotent producer. `options` override the arguments of `AIOKafkaProducer`."""
    defaults = {
        "enable_idempotence": True,  # implies acks=all, and preserves order across retries
        "compression_type": None if settings.compression == "none" else settings.compression,
        "max_request_size": settings.max_event_bytes + RECORD_OVERHEAD_BYTES,
    }
    return _open_client(AIOKafkaProducer, settings, defaults | options)


def consumer(settings: Settings, **options: Any) -> AbstractAsyncContextManager[AIOKafkaConsumer]:
    """Open a consumer without auto-commit; the caller calls `subscribe` or `assign`.

    `options` override the arguments of `AIOKafkaConsumer`.
    """
    patches.patch_header_name_decoding()
    patches.patch_non_member_commits()
    defaults = {
        "enable_auto_commit": False,
        "auto_offset_reset": "earliest",
        "isolation_level": "read_committed",
        "session_timeout_ms": int(settings.session_timeout_s * 1000),
        "heartbeat_interval_ms": int(min(settings.session_timeout_s / 3, 1) * 1000),
        "fetch_max_wait_ms": settings.fetch_wait_ms,
        "fetch_max_bytes": 8 * 1024 * 1024,
    }
    return _open_client(patches.FailFastConsumer, settings, defaults | options)


def open_offset_consumer(settings: Settings) -> AbstractAsyncContextManager[AIOKafkaConsumer]:
    """Open a consumer for querying end offsets.

    It uses `read_uncommitted`: with `read_committed`, a partition ends at its first open transaction.
    """
    return consumer(settings, isolation_level="read_uncommitted")


def admin(settings: Settings) -> AbstractAsyncContextManager[AIOKafkaAdminClient]:
    """Open an admin client."""
    return _open_client(AIOKafkaAdminClient, settings, {})


def open_raw_client(settings: Settings) -> AbstractAsyncContextManager[AIOKafkaClient]:
    """Open a low-level client, for protocol requests that the other clients do not support."""
    return _open_client(_RawClient, settings, {})


async def wait_for_broker(settings: Settings, timeout_s: float = 0) -> None:
    """Return once any broker responds, or raise `BrokerUnreachableError` after `timeout_s`.

    This probes each address directly, because aiokafka's bootstrap discards the cause of a failure.
    """
    patches.patch_closed_socket_writes()  # every client calls this function before it connects
    patches.patch_token_rejections()
    deadline = time.monotonic() + timeout_s
    addresses = settings.broker.split(",")
    while True:
        results = await asyncio.gather(*(_probe_broker(settings, address) for address in addresses))
        errors = [result for result in results if result is not None]
        if len(errors) < len(addresses):
            _reached_brokers.add(settings.broker)
            return
        if time.monotonic() >= deadline or not all(map(_is_retriable, errors)):
            causes = dict.fromkeys(_describe_connection_error(error, settings) for error in errors)
            raise BrokerUnreachableError(f"cannot reach Kafka at {settings.broker}: {'; '.join(causes)}")
        await asyncio.sleep(_PROBE_INTERVAL_S)


async def retry_while_unavailable[Result](read: Callable[[], Awaitable[Result]]) -> Result:
    """Repeat `read` until Kafka answers it. An authorization failure is raised."""
    while True:
        try:
            return await read()
        except (KafkaError, TurnoutError, OSError) as error:
            if type(error) in _RESOURCE_TYPE_BY_ERROR:
                raise
            logging.getLogger(__name__).warning("cannot read from Kafka; retrying: %s", describe_error(error))
        await asyncio.sleep(_RETRY_DELAY_S)


@asynccontextmanager
async def _open_client(client_class: Any, settings: Settings, options: dict[str, Any]) -> AsyncIterator[Any]:
    # An address that has never responded may be wrong. One that has is in an outage, which may be short.
    await wait_for_broker(settings, settings.connect_timeout_s if settings.broker in _reached_brokers else 0)
    cluster_options = {
        "bootstrap_servers": settings.broker,
        "metadata_max_age_ms": int(settings.metadata_max_age_s * 1000),
    }
    client = client_class(**(cluster_options | _build_connection_options(settings) | options))
    try:
        await client.start()
        yield client
    finally:
        # Closing needs a timeout: it blocks indefinitely while the broker is down.
        close_client = client.close if client_class is AIOKafkaAdminClient else client.stop
        close_task = asyncio.ensure_future(close_client())
        await asyncio.wait([close_task], timeout=_CLOSE_TIMEOUT_S)
        close_task.cancel()
        with suppress(KafkaError, asyncio.CancelledError, asyncio.InvalidStateError):
            close_task.result()


def _build_connection_options(settings: Settings) -> dict[str, Any]:
    return {
        "client_id": "turnout",
        "request_timeout_ms": int(settings.request_timeout_s * 1000),
        "security_protocol": settings.security_protocol,
        "ssl_context": _create_ssl_context(settings) if settings.uses_tls else None,
        "sasl_mechanism": "OAUTHBEARER" if settings.uses_tokens else settings.sasl_mechanism,
        "sasl_oauth_token_provider": get_token_provider(settings),
        "sasl_plain_username": settings.sasl_username,
        "sasl_plain_password": settings.sasl_password and settings.sasl_password.get_secret_value(),
    }


def _create_ssl_context(settings: Settings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ssl_ca_location)
        if settings.ssl_certificate_location:
            # An empty password stops OpenSSL from prompting on the terminal.
            password = settings.ssl_key_password.get_secret_value() if settings.ssl_key_password else ""
            context.load_cert_chain(settings.ssl_certificate_location, settings.ssl_key_location, password)
    except OSError as error:
        paths = (settings.ssl_ca_location, settings.ssl_certificate_location, settings.ssl_key_location)
        raise TurnoutError(
            f"cannot load the TLS files {[str(path) for path in paths if path]} ({error.strerror}); "
            "expected PEM format, and TURNOUT_SSL_KEY_PASSWORD for an encrypted key"
        ) from None
    return context


async def _probe_broker(settings: Settings, address: str) -> Exception | None:
    """Send one Metadata request to `address`. Return the error, or None on success."""
    host, _, port = address.rpartition(":")
    options = _build_connection_options(settings)
    try:
        if token_provider := get_token_provider(settings):
            await token_provider.token()  # first, so that a slow token source is not blamed on the broker
        async with asyncio.timeout(_PROBE_TIMEOUT_S):
            connection = await create_conn(host.strip("[]"), int(port), **options)
            try:
                await connection.send(MetadataRequest([]))
            finally:
                connection.close()
    except (OSError, KafkaError, ValueError) as error:
        return error
    return None


def _is_retriable(error: Exception) -> bool:
    """Network errors are retriable; certificate and authentication errors are not."""
    if isinstance(error, TokenError):
        return error.retriable
    return isinstance(error, OSError | KafkaConnectionError) and not isinstance(error, ssl.SSLError)


def _describe_connection_error(error: Exception, settings: Settings) -> str:
    protocol = f"security_protocol={settings.security_protocol}"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate failed verification ({error.verify_message}); see TURNOUT_SSL_CA_LOCATION"
    if isinstance(error, ssl.SSLError):
        return f"the TLS handshake failed ({error.reason})"
    if isinstance(error, KafkaConnectionError | ConnectionResetError):
        return f"the broker closed the connection; check {protocol} and the credentials"
    if isinstance(error, IllegalSaslStateError):
        return f"the listener does not use SASL, but {protocol}"
    if isinstance(error, TimeoutError):
        return f"no response within {_PROBE_TIMEOUT_S:g} s"
    if isinstance(error, ConnectionRefusedError):
        return "Connection refused; start Kafka, or set --broker"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return describe_error(error)
