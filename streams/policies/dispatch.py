"""Selects the router for a request, by tenant and canary assignment."""

from collections.abc import Iterator, Mapping

from router import Router
from router.events.decision import Canary, Decision
from router.events.request import DEFAULT_TENANT, Request
from router.exploration import hash_to_unit_interval
from router.features.extractor import RequestFeatures
from streams.policies.state import Deployment


class CanaryRouter:
    """Routes `percent` of the sessions with `candidate` and the rest with `stable`.

    It sets `canary` on the decisions of both, so that reports can compare them.
    """

    def __init__(self, stable: Router, candidate: Router, percent: float) -> None:
        self.stable = stable
        self.candidate = candidate
        self._candidate_fraction = percent / 100
        self.canary = Canary(
            stable=stable.policy.version, candidate=candidate.policy.version, percent=percent
        )
        # Salted by version: raising `percent` keeps the assigned sessions, and a new candidate resamples.
        self._salt = f"canary {candidate.policy.version}"

    def extract_features(self, request: Request) -> RequestFeatures:
        return self.select_router(request).extract_features(request)

    def make_decision(
        self, request: Request, features: RequestFeatures | None = None, *, forward: bool = True
    ) -> Decision:
        decision = self.select_router(request).make_decision(request, features, forward=forward)
        decision["canary"] = self.canary
        return decision

    def select_router(self, request: Request) -> Router:
        session_key = request.get("session_id") or f"{request['id']}{request.get('_fingerprint', '')}"
        sample = hash_to_unit_interval(self._salt, request["tenant"] or "", session_key)
        return self.candidate if sample < self._candidate_fraction else self.stable


class RouterTable:
    """An immutable map from tenant to router. `local_router` runs the worker's `--policy`."""

    def __init__(self, local_router: Router, deployments: Mapping[str, Deployment]) -> None:
        self.local_router = local_router
        self.deployments = deployments
        default = deployments.get(DEFAULT_TENANT, Deployment())
        self._default_stable_router = default.stable.router if default.stable else local_router
        self._default_router = self._build_router(default)
        self._routers_by_tenant: dict[str | None, Router | CanaryRouter] = {
            tenant: self._build_router(deployment)
            for tenant, deployment in deployments.items()
            if deployment.stable or deployment.canary
        }
        # Every price table that can price a request, by version.
        self.price_tables = {
            router.routes.prices.version: router.routes.prices for router in self._iter_live_routers()
        }

    def get_router(self, request: Request) -> Router | CanaryRouter:
        """Return the tenant's published router, else the published default, else `local_router`."""
        return self._routers_by_tenant.get(request["tenant"], self._default_router)

    def list_routers(self, tenant: str) -> list[Router]:
        """Return the routers that can route a request of `tenant`, the stable one first."""
        router = self._routers_by_tenant.get(tenant, self._default_router)
        return [router.stable, router.candidate] if isinstance(router, CanaryRouter) else [router]

    def get_live_versions(self) -> set[str]:
        """Return the version of every policy that can route a request."""
        return {router.policy.version for router in self._iter_live_routers()}

    def _iter_live_routers(self) -> Iterator[Router]:
        yield self._default_stable_router
        for deployment in self.deployments.values():
            yield from (compiled.router for compiled in deployment if compiled)

    def _build_router(self, deployment: Deployment) -> Router | CanaryRouter:
        stable = deployment.stable.router if deployment.stable else self._default_stable_router
        if canary := deployment.canary:
            return CanaryRouter(stable, canary.router, canary.release.key.canary or 0)
        return stable
