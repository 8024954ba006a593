"""The gateway's own options. Kafka, logging and the policy come from `Settings`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class GatewayOptions:
    host: str = "127.0.0.1"
    port: int = 8080
    providers: Path | None = None
    keys: Path | None = None
    buffer_bytes: int = 64 * 1024 * 1024
    max_requests: int = 4096
    max_request_bytes: int = 256 * 1024 * 1024
    client_timeout_s: float = 60
    shutdown_timeout_s: float = 20
