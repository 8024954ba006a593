"""What all calls to one provider share."""

import aiohttp

from streams.providers.breaker import CircuitBreaker
from streams.providers.config import Provider
from streams.providers.limiter import FairLimiter
from streams.providers.requests import build_headers

# Below the 5 s after which uvicorn and Node.js close an idle connection, which would race with a request.
_KEEPALIVE_TIMEOUT_S = 4


class Endpoint:
    """A provider's connection pool, headers, concurrency limit and circuit breaker."""

    def __init__(self, provider: Provider) -> None:
        settings = provider.settings
        self.provider = provider
        self.headers = {api: build_headers(provider, api) for api in settings.apis}
        self.limiter = FairLimiter(settings.max_concurrency)
        self.breaker = CircuitBreaker(settings.breaker_failure_count, settings.breaker_cooldown_s)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=settings.connect_timeout_s),
            proxy=provider.find_proxy_url(),
        )
