"""Caches and refreshes the SASL OAUTHBEARER token that all of a process's Kafka clients share."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from functools import cache

from aiokafka.abc import AbstractTokenProvider

from streams.kafka.token_sources import Token, TokenError, fetch_token
from streams.settings import Settings

_REFRESH_FRACTION = 0.8  # of a token's lifetime
_RETRY_INTERVAL_S = 1.0  # aiokafka retries each connection ten times a second

log = logging.getLogger(__name__)


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """aiokafka calls `token` for each new connection. Thread-safe, and bound to no event loop."""

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.monotonic) -> None:
        self._settings = settings
        self._clock = clock
        self._lock = threading.Lock()
        self._token: Token | None = None
        self._error: TokenError | None = None
        self._expiry_time = 0.0
        self._refresh_time = -float("inf")

    async def token(self) -> str:
        """Return an unexpired token, or raise `TokenError`. A failed refresh keeps the current token."""
        return await asyncio.to_thread(self._get_token_value)

    def extensions(self) -> dict[str, str]:
        pairs = self._settings.sasl_oauthbearer_extensions
        return dict(pair.split("=", 1) for pair in pairs.split(",")) if pairs else {}

    def expire_token(self) -> None:
        """Replace the token soon, because the broker has rejected it."""
        self._refresh_time = min(self._refresh_time, self._clock() + _RETRY_INTERVAL_S)

    def _get_token_value(self) -> str:
        with self._lock:
            if self._clock() >= self._refresh_time:
                self._refresh_token()
            if self._error and self._clock() >= self._expiry_time:
                raise self._error.with_traceback(None)
            assert self._token
            return self._token.value.get_secret_value()

    def _refresh_token(self) -> None:
        start_time = self._clock()
        try:
            self._token = fetch_token(self._settings)
        except TokenError as error:
            if self._token:
                log.warning("cannot refresh the SASL token: %s", error)
            else:
                self._expiry_time = start_time
            self._error = error
            self._refresh_time = self._clock() + _RETRY_INTERVAL_S
        else:
            self._error = None
            self._expiry_time = start_time + self._token.lifetime_s
            self._refresh_time = start_time + _REFRESH_FRACTION * self._token.lifetime_s


@cache
def get_token_provider(settings: Settings) -> TokenProvider | None:
    """Return None unless `settings` selects a mechanism that uses tokens."""
    return TokenProvider(settings) if settings.uses_tokens else None
