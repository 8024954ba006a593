"""Callers' API keys, and the tenant of each."""

import hashlib
import os
import re
import tomllib
from collections.abc import Mapping
from ipaddress import ip_address
from pathlib import Path

from router.errors import TurnoutError
from router.events.request import DEFAULT_TENANT
from router.events.types import MAX_NAME_CHARS

KEY_VARIABLE = "TURNOUT_GATEWAY_KEY"
MIN_NETWORK_KEY_CHARS = 16
_KEY_PREFIX = "sk-"
_KEY_PATTERN = re.compile(r"[!-~]+")


class KeyTable:
    """Compares digests under a random secret, so the time of a lookup reveals nothing about any key."""

    def __init__(self, tenants_by_key: Mapping[str, str]) -> None:
        self.tenants = sorted(set(tenants_by_key.values()))
        self._secret = os.urandom(32)
        self._tenants_by_digest = {self._compute_digest(key): name for key, name in tenants_by_key.items()}

    def find_tenant(self, headers: Mapping[str, str]) -> str | None:
        """Return the tenant of the bearer token, or else of `x-api-key`, or None."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if key and (tenant := self._tenants_by_digest.get(self._compute_digest(key.strip()))):
                return tenant
        return None

    def _compute_digest(self, key: str) -> bytes:
        return hashlib.blake2b(key.encode(errors="surrogateescape"), key=self._secret).digest()


def load_keys(path: Path | None, host: str, environ: Mapping[str, str] = os.environ) -> KeyTable:
    """Return the keys of the file at `path` and of `KEY_VARIABLE`. Errors never contain a key."""
    min_length = 1 if _is_loopback(host) else MIN_NETWORK_KEY_CHARS
    tenants_by_key = _read_key_file(path, min_length) if path else {}
    if key := environ.get(KEY_VARIABLE, "").strip():
        _validate_key(key, min_length, KEY_VARIABLE)
        if tenants_by_key.setdefault(key, DEFAULT_TENANT) != DEFAULT_TENANT:
            raise TurnoutError(f"{KEY_VARIABLE}: expected a key that {path} does not give to another tenant")
    if not tenants_by_key:
        raise TurnoutError(f"expected a key for callers in {KEY_VARIABLE} or in a --keys file, got none")
    return KeyTable(tenants_by_key)


def _read_key_file(path: Path, min_length: int) -> dict[str, str]:
    expected = 'expected UTF-8 lines of "KEY" = "TENANT", with each key once'
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except tomllib.TOMLDecodeError as error:  # its message can quote a key
        raise TurnoutError(f"{path}: line {error.lineno}: {expected}") from None
    except UnicodeDecodeError:
        raise TurnoutError(f"{path}: {expected}") from None
    for number, (key, tenant) in enumerate(document.items(), 1):
        source = f"{path}: entry {number}"
        if type(tenant) is not str or not 0 < len(tenant) <= MAX_NAME_CHARS:
            raise TurnoutError(f"{source}: {expected} and a tenant of 1 to {MAX_NAME_CHARS} characters")
        if tenant.startswith(_KEY_PREFIX) and not key.startswith(_KEY_PREFIX):
            # The tenant's name would be the key, and the secret would appear in events and metrics.
            raise TurnoutError(f'{source}: expected "KEY" = "TENANT", got a key on the right side')
        _validate_key(key, min_length, source)
    return document


def _validate_key(key: str, min_length: int, source: str) -> None:
    if not _KEY_PATTERN.fullmatch(key):
        raise TurnoutError(f"{source}: expected a key of printable ASCII without spaces")
    if len(key) < min_length:
        raise TurnoutError(
            f"{source}: expected a key of at least {min_length} characters, because --host is not a "
            f"loopback address, got {len(key)}"
        )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
