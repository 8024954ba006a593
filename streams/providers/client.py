"""The HTTP client for all providers."""

from collections.abc import Mapping
from typing import Any, Self

from router.events.types import Api
from streams.providers.call import ProviderCall
from streams.providers.config import Providers
from streams.providers.endpoint import Endpoint


class ProviderClient:
    """Creates calls. Use it in one event loop, and close it."""

    def __init__(self, providers: Providers) -> None:
        self.providers = providers
        self._endpoints: dict[str, Endpoint] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        for endpoint in list(self._endpoints.values()):
            await endpoint.session.close()

    def create_call(
        self,
        model: str,
        api: Api,
        body: Mapping[str, Any],
        *,
        tenant: str | None = None,
        timeout_s: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> ProviderCall:
        """Return an unsent call. `timeout_s` bounds all of it, including its queueing and its retries."""
        provider = self.providers.find_provider(model)
        if provider and provider.name not in self._endpoints:
            self._endpoints[provider.name] = Endpoint(provider)
        return ProviderCall(self._find_endpoint(model), model, api, body, tenant, timeout_s, headers)

    def is_available(self, model: str) -> bool:
        """Return False while a call to `model` would fail with `circuit_open`."""
        endpoint = self._find_endpoint(model)
        return endpoint is None or endpoint.breaker.is_available(model)

    def count_in_flight(self) -> dict[str, int]:
        """Return the number of calls in flight by provider."""
        return {name: endpoint.limiter.in_flight_count for name, endpoint in self._endpoints.items()}

    def list_open_circuits(self) -> list[str]:
        breakers = [endpoint.breaker for endpoint in self._endpoints.values()]
        return [model for breaker in breakers for model in breaker.list_open_circuits()]

    def _find_endpoint(self, model: str) -> Endpoint | None:
        provider = self.providers.find_provider(model)
        return self._endpoints.get(provider.name) if provider else None
