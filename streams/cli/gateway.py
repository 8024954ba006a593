"""`turnout gateway`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from streams.cli.flags import add_setting_flags, list_non_secret_settings
from streams.gateway.options import GatewayOptions
from streams.settings import Settings
lazy from streams.gateway.app import run_gateway

_DEFAULTS = GatewayOptions()
_SETTING_NAMES = (
    *("broker", "topic_prefix", "policy", "prices", "store_prompts", "max_event_bytes", "security_protocol"),
    *(name for name in list_non_secret_settings() if name.startswith(("ssl_", "sasl_"))),
    *("compression", "connect_timeout_s", "drain_timeout_s"),
    *("http_host", "http_port", "log_level", "log_format"),
)


def _create_option(name: str, description: str, **limits: Any) -> Any:
    return typer.Option(help=description, envvar=f"TURNOUT_GATEWAY_{name.upper()}", **limits)


@add_setting_flags(*_SETTING_NAMES)
def run_gateway_command(
    settings: Settings,
    host: Annotated[str, _create_option("host", "Listen address of the API.")] = _DEFAULTS.host,
    port: Annotated[
        int, _create_option("port", "Port of the API; 0 for an ephemeral port.", min=0, max=65535)
    ] = _DEFAULTS.port,
    providers: Annotated[
        Path | None, typer.Option(help="The providers file.", envvar="TURNOUT_PROVIDERS")
    ] = None,
    keys: Annotated[Path | None, _create_option("keys", 'A TOML file of "KEY" = "TENANT" lines.')] = None,
    buffer_bytes: Annotated[
        int, _create_option("buffer_bytes", "Answer 503 when unacknowledged events reach this size.", min=1)
    ] = _DEFAULTS.buffer_bytes,
    max_requests: Annotated[
        int, _create_option("max_requests", "Answer 503 with this many requests in flight.", min=1)
    ] = _DEFAULTS.max_requests,
    max_request_bytes: Annotated[
        int,
        _create_option("max_request_bytes", "Answer 503 when the bodies in flight reach this size.", min=1),
    ] = _DEFAULTS.max_request_bytes,
    client_timeout_s: Annotated[
        float, _create_option("client_timeout_s", "Timeout for a caller to send or to read.", min=0.001)
    ] = _DEFAULTS.client_timeout_s,
    shutdown_timeout_s: Annotated[
        float, _create_option("shutdown_timeout_s", "How long SIGTERM waits for requests.", min=0)
    ] = _DEFAULTS.shutdown_timeout_s,
) -> None:
    """Serve the OpenAI and Anthropic APIs: route each request, call the model, and record both.

    This spends money. Callers need a key: TURNOUT_GATEWAY_KEY, or one in the --keys file.
    """
    if not host.strip():  # it would bind every interface
        raise typer.BadParameter(f"expected an address, got {host!r}", param_hint="--host")
    options = GatewayOptions(
        host,
        port,
        providers,
        keys,
        buffer_bytes,
        max_requests,
        max_request_bytes,
        client_timeout_s,
        shutdown_timeout_s,
    )
    run_gateway(settings, options)
