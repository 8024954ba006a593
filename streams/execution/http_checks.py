"""A team's own checks. Their URLs are local configuration, so that a policy cannot redirect prompts."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import structlog
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, Field, field_validator
from yarl import URL

from router.errors import BadPolicy, TurnoutError
from router.events.codec import encode_json
from router.policy.base import PolicyTable
from router.policy.checks import CheckName
from router.policy.files import read_document, validate_document

_MAX_REPLY_BYTES = 64 * 1024

_log = structlog.get_logger()


class CheckSettings(PolicyTable):
    url: str = Field(description="Receives a POST for each answer. Redirects are not followed.")
    api_key_env: str = Field(
        "", pattern=r"^([A-Z_][A-Z0-9_]*)?$", description="The variable that holds a bearer key."
    )
    timeout_s: float = Field(30, gt=0, le=3600, description="Timeout for the whole check, with queueing.")
    max_concurrency: int = Field(256, ge=1, description="Checks in flight in each process.")

    @field_validator("url")
    @classmethod
    def _check_url(cls, text: str) -> str:
        """The error omits the value received, because it may contain a key."""
        try:
            url = URL(text)
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.host or url.user or url.password:
            raise ValueError("expected an http:// or https:// URL without credentials")
        return text


class _ChecksFile(BaseModel, defer_build=True):
    checks: dict[CheckName, CheckSettings] = Field({})


class _Reply(msgspec.Struct):
    passed: bool | None


@dataclass(frozen=True)
class CheckEndpoint:
    settings: CheckSettings = field(repr=False)
    api_key: str = field(default="", repr=False)


def load_check_endpoints(
    path: Path | None, environ: Mapping[str, str] = os.environ
) -> dict[str, CheckEndpoint]:
    """Return the `[checks.NAME]` tables of the providers file at `path`. Raises `TurnoutError`."""
    try:
        tables = validate_document(_ChecksFile, read_document(path), str(path)).checks if path else {}
    except BadPolicy as error:
        raise TurnoutError(str(error)) from None
    endpoints = {}
    for name, settings in tables.items():
        api_key = environ.get(settings.api_key_env, "").strip()
        if settings.api_key_env and not (api_key and api_key.isascii() and api_key.isprintable()):
            raise TurnoutError(f"{path}: checks.{name}: expected an ASCII key in {settings.api_key_env}")
        endpoints[name] = CheckEndpoint(settings, api_key)
    return endpoints


class HttpChecker:
    def __init__(self, endpoints: Mapping[str, CheckEndpoint]) -> None:
        self._endpoints = endpoints
        self._sessions: dict[str, aiohttp.ClientSession] = {}
        self._unavailable_names: set[str] = set()

    def require_endpoints(self, names: Iterable[str]) -> None:
        if tables := [f"[checks.{name}]" for name in names if name not in self._endpoints]:
            raise TurnoutError(
                f"checks.http: expected {' and '.join(tables)} in the --providers file, "
                f"got {', '.join(self._endpoints) or 'no checks'}"
            )

    async def close(self) -> None:
        while self._sessions:
            await self._sessions.popitem()[1].close()

    async def run_check(self, name: str, document: Mapping[str, Any], timeout_s: float | None) -> bool | None:
        """Return whether `document` passes the check `name`, or None if the check gave no verdict."""
        if (endpoint := self._endpoints.get(name)) is None:
            self._log_failure(name, "not in the providers file")
            return None
        own_timeout_s = endpoint.settings.timeout_s
        try:
            async with asyncio.timeout(own_timeout_s if timeout_s is None else min(timeout_s, own_timeout_s)):
                status, payload = await self._post_document(name, endpoint, document)
            if status != 200:
                self._log_failure(name, f"HTTP {status}")
                return None
            reply = msgspec.json.decode(payload, type=_Reply)
        except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError, RecursionError) as error:
            self._log_failure(name, type(error).__name__)  # its message can quote the URL or the reply
            return None
        if name in self._unavailable_names:
            self._unavailable_names.remove(name)
            _log.info("check_recovered", check=name)
        return reply.passed

    async def _post_document(
        self, name: str, endpoint: CheckEndpoint, document: Mapping[str, Any]
    ) -> tuple[int, bytes]:
        """Return the reply's status and at most `_MAX_REPLY_BYTES` of its body."""
        if name not in self._sessions:
            self._sessions[name] = _create_session(endpoint)
        async with self._sessions[name].post(
            endpoint.settings.url, data=encode_json({"check": name, **document}), allow_redirects=False
        ) as response:
            try:
                return response.status, await response.content.readexactly(_MAX_REPLY_BYTES)
            except asyncio.IncompleteReadError as error:
                return response.status, error.partial

    def _log_failure(self, name: str, cause: str) -> None:
        """Log only the first of consecutive failures."""
        if name not in self._unavailable_names:
            self._unavailable_names.add(name)
            _log.warning("check_unavailable", check=name, cause=cause)


def _create_session(endpoint: CheckEndpoint) -> aiohttp.ClientSession:
    headers = {"content-type": "application/json"}
    if endpoint.api_key:
        headers["authorization"] = f"Bearer {endpoint.api_key}"
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=endpoint.settings.max_concurrency),
        headers=headers,
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
