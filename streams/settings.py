"""Settings for the commands that use Kafka. Each is read from `TURNOUT_<NAME>`, and a flag overrides it."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    FilePath,
    HttpUrl,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from analytics.cli.options import DEFAULT_STORE
from analytics.scope import parse_retention
from router.errors import TurnoutError, format_validation_error
from router.events.codec import MAX_EVENT_BYTES

ENV_PREFIX = "TURNOUT_"
ROLES = ("route", "record", "execute", "judge", "optimize")
_ROLES_IN_ALL = ("route", "record")  # the others spend money or publish policies

# Not `type` statements: streams/cli/flags.py inspects the field annotations at run time.
KafkaName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]+$", max_length=200)]
Duration = Annotated[float, Field(gt=0, le=1e6)]

_CREDENTIALS_BY_MECHANISM = {
    "AWS_MSK_IAM": {"sasl_aws_region"},
    "OAUTHBEARER": {
        "sasl_oauthbearer_token_endpoint_url",
        "sasl_oauthbearer_client_id",
        "sasl_oauthbearer_client_secret",
    },
}
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")


def get_env_var_name(setting: str) -> str:
    return f"{ENV_PREFIX}{setting.upper()}"


class Settings(BaseSettings):
    """Each field's `description` is also the help text of its flag."""

    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True)

    role: str = Field(
        "all",
        description="A list of `route`, `record`, `execute`, `judge`, `optimize`; `all` is `route,record`.",
    )
    broker: str = Field("localhost:9092", description="Kafka bootstrap servers: comma-separated `host:port`.")
    topic_prefix: KafkaName = Field("turnout", description="Topics are named `PREFIX.requests` and so on.")
    group_prefix: KafkaName | None = Field(
        None, description="Prefix of consumer group ids; the topic prefix if unset."
    )
    policy: str = Field("default", description="A preset or a file, for tenants with no published policy.")
    prices: str | None = Field(None, description="A shared price file, used while none is published.")
    providers: Path | None = Field(None, description="The providers file, for `execute` and `judge`.")
    store: Path = Field(DEFAULT_STORE, description="The store directory.")
    store_prompts: bool = Field(False, description="Keep prompt text in the store.")
    store_retention: timedelta | None = Field(
        None, description="Delete decisions older than this, such as `400d`; never if unset."
    )
    store_prompt_retention: timedelta | None = Field(
        None, description="Delete prompt text older than this, and keep its decision."
    )
    store_hot_files: int = Field(32, ge=1, description="Compact a table when it has this many hot files.")
    forward_request: bool = Field(True, description="Include the provider-ready request in its decision.")
    max_event_bytes: int = Field(MAX_EVENT_BYTES, ge=1, le=2**30, description="Larger events are rejected.")

    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = Field(
        "PLAINTEXT", description="Protocol for broker connections. TLS verifies the certificate and hostname."
    )
    ssl_ca_location: FilePath | None = Field(None, description="CAs to trust (PEM); the system's if unset.")
    ssl_certificate_location: FilePath | None = Field(None, description="Mutual TLS: the certificate (PEM).")
    ssl_key_location: FilePath | None = Field(None, description="Mutual TLS: the private key (PEM).")
    ssl_key_password: SecretStr | None = Field(None, description="Password of an encrypted private key.")
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] = Field(
        "PLAIN", description="Mechanism for a `SASL_*` protocol."
    )
    sasl_username: str | None = Field(None, description="Username for `PLAIN` and `SCRAM-*`.")
    sasl_password: SecretStr | None = Field(None, description="Password for `PLAIN` and `SCRAM-*`.")
    sasl_oauthbearer_token_endpoint_url: HttpUrl | None = Field(
        None, description="`OAUTHBEARER`: the OIDC token endpoint, for the client credentials grant."
    )
    sasl_oauthbearer_client_id: str | None = Field(None, description="The OIDC client id.")
    sasl_oauthbearer_client_secret: SecretStr | None = Field(None, description="The OIDC client secret.")
    sasl_oauthbearer_scope: str | None = Field(None, description="The OIDC scopes to request, if any.")
    sasl_oauthbearer_token_file: FilePath | None = Field(
        None, description="`OAUTHBEARER` without an endpoint: a file with a token, read at each connection."
    )
    sasl_oauthbearer_extensions: str | None = Field(
        None,
        pattern=r"^[A-Za-z]+=[!-+\--~]+(,[A-Za-z]+=[!-+\--~]+)*$",
        description="`OAUTHBEARER`: SASL extensions, as comma-separated `name=value`.",
    )
    sasl_aws_region: str | None = Field(
        None, pattern=r"^[a-z]+(-[a-z]+)+-\d+$", description="`AWS_MSK_IAM`: the cluster's region."
    )

    partitions: int = Field(
        6, ge=1, le=10_000, description="Partition count of the event topics that Turnout creates."
    )
    replication_factor: int | None = Field(
        None, ge=1, le=100, description="Replicas of the topics that Turnout creates; up to 3 if unset."
    )
    topic_retention_hours: Duration = Field(
        168, description="Retention of the event topics that Turnout creates."
    )
    topic_max_bytes: int = Field(
        1024 * 1024, ge=4096, description="The `max.message.bytes` to assume if a topic's cannot be read."
    )
    compression: Literal["none", "gzip", "snappy", "lz4", "zstd"] = Field(
        "none", description="Compression codec for the records that Turnout writes."
    )
    on_offset_out_of_range: Literal["stop", "earliest"] = Field(
        "stop", description="When Kafka has deleted unread records: stop, or log the gap and continue."
    )

    optimize_poll_s: Duration = Field(30, description="How often `optimize` examines canaries and models.")
    dry_run: bool = Field(False, description="`optimize` logs each step instead of taking it.")

    state_capacity: int = Field(
        100_000, ge=1000, description="Sessions and decisions that the state keeps; twice as many attempts."
    )
    batch_records: int = Field(1000, ge=1, le=1_000_000, description="Maximum records per batch.")
    fetch_wait_ms: int = Field(100, ge=1, le=500, description="Maximum time the broker holds an empty fetch.")
    connect_timeout_s: Duration = Field(15, description="How long to wait for an unreachable broker.")
    session_timeout_s: Duration = Field(
        10, description="A worker that sends no heartbeat for this long loses its partitions."
    )
    request_timeout_s: Duration = Field(30, description="Timeout for one request to the broker.")
    delivery_timeout_s: Duration = Field(120, description="Stop if a write is unacknowledged for this long.")
    drain_timeout_s: Duration = Field(
        5, description="How long SIGTERM waits for the batch in flight, or a gateway's buffer."
    )
    stall_timeout_s: Duration = Field(60, description="Liveness fails when a loop stalls for this long.")
    metadata_max_age_s: Duration = Field(10, description="New partitions are detected within this time.")

    max_running: int = Field(4096, ge=1, description="`execute`: decisions run at once.")
    max_running_bytes: int = Field(
        64 * 2**20, ge=1, description="`execute`: the total size of running decisions."
    )
    max_pending: int = Field(100_000, ge=1, description="`execute`: unfinished decisions read ahead.")
    call_drain_timeout_s: Duration = Field(600, description="How long SIGTERM then waits for model calls.")

    http_host: str = Field("127.0.0.1", description="Listen address for metrics and health checks.")
    http_port: int | None = Field(
        None,
        ge=0,
        le=65535,
        description="Port for metrics and health: the first free from 9464 if unset; 0 for an ephemeral one.",
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="Minimum log level.")
    log_format: Literal["auto", "json", "text"] = Field(
        "auto", description="`auto` is text on a terminal, and JSON otherwise."
    )

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Read the environment, overridden by the `flags` that are not None.

        Raises `TurnoutError` for an invalid setting. The message omits the value, which may be a secret.
        """
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            env_vars = [get_env_var_name(str(detail["loc"][0])) for detail in error.errors() if detail["loc"]]
            hint = f" (from its flag or {env_vars[0]})" if len(env_vars) == 1 else ""
            raise TurnoutError(f"invalid setting: {format_validation_error(error)}{hint}") from None

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles that `role` names, in the order of `ROLES`."""
        names = set(self.role.split(","))
        return tuple(role for role in ROLES if role in names or ("all" in names and role in _ROLES_IN_ALL))

    @property
    def uses_tls(self) -> bool:
        return self.security_protocol.endswith("SSL")

    @property
    def uses_tokens(self) -> bool:
        return self.security_protocol.startswith("SASL") and self.sasl_mechanism in _CREDENTIALS_BY_MECHANISM

    @field_validator("security_protocol", "sasl_mechanism", mode="before")
    @classmethod
    def _to_uppercase(cls, value: object) -> str:
        return str(value).upper()

    @field_validator("log_level", "log_format", "compression", mode="before")
    @classmethod
    def _to_lowercase(cls, value: object) -> str:
        return str(value).lower()

    @field_validator("store_retention", "store_prompt_retention", mode="before")
    @classmethod
    def _parse_retention(cls, value: object) -> object:
        try:
            return parse_retention(value) if isinstance(value, str) else value
        except TurnoutError as error:
            raise ValueError(error) from None

    @field_validator("role")
    @classmethod
    def _normalize_roles(cls, value: str) -> str:
        names = [name.strip() for name in value.split(",")]
        for name in names:
            if name not in (*ROLES, "all"):
                raise ValueError(
                    f"expected a comma-separated list of {', '.join(ROLES)} or all, got {name!r}"
                )
        return ",".join(names)

    @field_validator("broker")
    @classmethod
    def _normalize_addresses(cls, value: str) -> str:
        addresses = [address.strip() for address in value.split(",")]
        for address in addresses:
            host, _, port = address.rpartition(":")
            if not host or set(host) & set("/@ ") or not port.isdecimal() or not 0 < int(port) < 65536:
                # The message omits `address`: a URL may contain a password.
                raise ValueError("expected host:port, such as localhost:9092")
        return ",".join(addresses)

    @model_validator(mode="after")
    def _validate_security_settings(self) -> Self:
        """Reject an incomplete configuration, which could fall back to an unsecured connection."""
        protocol = self.security_protocol
        self._validate_sasl_settings()
        if not self.uses_tls and (self.ssl_ca_location or self.ssl_certificate_location):
            raise ValueError(
                f"certificates require TURNOUT_SECURITY_PROTOCOL=SSL or SASL_SSL, got {protocol}"
            )
        if self.ssl_key_location and not self.ssl_certificate_location:
            raise ValueError("TURNOUT_SSL_KEY_LOCATION requires TURNOUT_SSL_CERTIFICATE_LOCATION")
        return self

    def _validate_sasl_settings(self) -> None:
        """Require the mechanism's credentials, and reject those that it would ignore."""
        protocol = self.security_protocol
        mechanism = self.sasl_mechanism
        given = {name for name, value in self if name.startswith("sasl_") and value} - {"sasl_mechanism"}
        if not protocol.startswith("SASL"):
            if given or mechanism in _CREDENTIALS_BY_MECHANISM:
                raise ValueError(
                    "SASL credentials require TURNOUT_SECURITY_PROTOCOL=SASL_SSL or SASL_PLAINTEXT, "
                    f"got {protocol}"
                )
            return
        required = _CREDENTIALS_BY_MECHANISM.get(mechanism, {"sasl_username", "sasl_password"})
        optional = set()
        if mechanism == "OAUTHBEARER":
            optional.add("sasl_oauthbearer_extensions")
            if self.sasl_oauthbearer_token_file:
                required = {"sasl_oauthbearer_token_file"}
            else:
                optional.add("sasl_oauthbearer_scope")
        if unused := given - required - optional:
            raise ValueError(
                f"TURNOUT_SASL_MECHANISM={mechanism} uses {_join_env_vars(required)}, "
                f"and would ignore {_join_env_vars(unused)}"
            )
        if not required <= given:
            raise ValueError(f"{protocol} with {mechanism} requires {_join_env_vars(required)}")
        if mechanism == "AWS_MSK_IAM" and not self.uses_tls:
            raise ValueError(f"{mechanism} requires TURNOUT_SECURITY_PROTOCOL=SASL_SSL, got {protocol}")

    @field_validator("sasl_oauthbearer_token_endpoint_url")
    @classmethod
    def _validate_token_endpoint(cls, url: HttpUrl | None, info: ValidationInfo) -> HttpUrl | None:
        """Keep the client secret out of flags, and off the network unless Kafka is unencrypted too."""
        if url and (url.username or url.password):
            raise ValueError("expected a URL without credentials")
        is_cleartext = url and url.scheme == "http" and url.host not in _LOOPBACK_HOSTS
        if is_cleartext and info.data.get("security_protocol") == "SASL_SSL":
            raise ValueError("expected an https URL with security_protocol=SASL_SSL, got an http one")
        return url


def _join_env_vars(settings: set[str]) -> str:
    return " and ".join(get_env_var_name(name) for name in Settings.model_fields if name in settings)
