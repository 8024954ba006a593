"""The state built from the policy topic's records: each tenant's releases, and which of them are active."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from dataclasses import dataclass
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

from router import Router
from router.errors import BadPolicy
from router.events.request import DEFAULT_TENANT
from router.events.rollout_step import RolloutStep
from router.policy.loading import parse_policy
from router.policy.schema import Policy
from router.pricing.table import PriceTable, SharedPrices
from router.routes import MissingPriceError
from streams.policies.controls import NO_CONTROLS, Controls
from streams.policies.disabled import DisabledModels
from streams.policies.price_records import PriceKey
from streams.policies.price_state import PriceState
from streams.policies.step_log import StepLog
from streams.policies.step_records import StepKey, parse_step_record
from streams.policies.topic import PolicyKey, PolicyRecord
from streams.policies.validation import PolicyValidator

type PolicyLoader[T] = Callable[[Policy, PriceTable], T]


@dataclass(slots=True, eq=False)
class Release:
    key: PolicyKey
    compressed_json: bytes  # compressed because most releases are history that a worker never runs
    step_key: StepKey | None = None  # of the rollout step that made it; None if an operator did
    is_rolled_back: bool = False
    is_superseded: bool = False  # an automatic canary that ended, and that no rollback restores
    successor: Release | None = None  # the next stage of the same rollout
    error: str | None = None  # why the policy failed to compile
    is_price_missing: bool = False  # `error` lasts only until the prices change

    @classmethod
    def from_json(cls, key: PolicyKey, policy_json: bytes, step_key: StepKey | None = None) -> Self:
        return cls(key, zstd.compress(policy_json, 1), step_key)

    def decode_policy(self) -> Policy:
        return parse_policy(zstd.decompress(self.compressed_json))


class CompiledRelease(NamedTuple):
    release: Release
    router: Router


class Deployment(NamedTuple):
    """The active releases of one tenant. The default policy replaces a missing `stable`."""

    stable: CompiledRelease | None = None
    canary: CompiledRelease | None = None


class ReleaseState:
    """`errors` accumulates a message for each invalid key and each release that fails to compile.

    `on_step` is called with each rollout step that takes effect.
    """

    def __init__(
        self, local_prices: SharedPrices | None = None, on_step: Callable[[RolloutStep], object] | None = None
    ) -> None:
        self.disabled = DisabledModels()
        self._on_step = on_step
        self._step_logs = defaultdict[str, StepLog](StepLog)
        self._tenants_with_policy: set[str] = set()
        self.prices = PriceState(local_prices)
        self.errors: list[str] = []
        self._releases_by_tenant: dict[str, dict[PolicyKey, Release]] = {}
        self._announcements: dict[PolicyKey, Release] = {}
        self._routers_by_versions = WeakValueDictionary[tuple[str, str], Router]()
        self._validator = PolicyValidator()

    @property
    def tenants(self) -> list[str]:
        return sorted(tenant for tenant, releases in self._releases_by_tenant.items() if releases)

    @property
    def announcements(self) -> list[Release]:
        """The workers' local policies, most recently announced first."""
        return list(reversed(self._announcements.values()))

    def get_history(self, tenant: str) -> list[Release]:
        """Return all releases of `tenant`, newest first."""
        return list(reversed(self._releases_by_tenant.get(tenant, {}).values()))

    def get_release_stack(self, tenant: str) -> list[Release]:
        """Return the releases of `tenant` that are live or that rollbacks would restore, newest first."""
        history = self.get_history(tenant)
        return [release for release in history if not (release.is_rolled_back or release.is_superseded)]

    def has_own_policy(self, tenant: str) -> bool:
        return tenant in self._tenants_with_policy

    def get_step_log(self, tenant: str) -> StepLog:
        return self._step_logs.get(tenant) or StepLog()

    def list_steps(self, tenant: str | None = None) -> list[RolloutStep]:
        """Return the rollout steps of `tenant` or of all tenants, newest first within a tenant."""
        tenants = [tenant] if tenant else sorted(self._step_logs)
        return [step for name in tenants for step in reversed(self.get_step_log(name).steps.values())]

    def get_controls(self, tenant: str) -> Controls:
        """Return the controls for a request of `tenant`. Another thread may be applying records."""
        step_log = self._step_logs.get(tenant if tenant in self._tenants_with_policy else DEFAULT_TENANT)
        return step_log.controls if step_log else NO_CONTROLS

    def iter_releases(self) -> Iterator[Release]:
        """Yield the releases of all tenants, then the announcements."""
        for releases in (*self._releases_by_tenant.values(), self._announcements):
            yield from releases.values()

    def apply_records(self, records: Iterable[PolicyRecord]) -> set[str]:
        """Update the state, and return the tenants whose deployment may have changed."""
        affected_tenants = set()
        for record in records:
            if self.disabled.apply_record(record):
                continue
            if step_key := StepKey.from_bytes(record.key):
                if self._apply_step_record(step_key, record.value):
                    affected_tenants.add(step_key.tenant)
                continue
            if price_key := PriceKey.from_bytes(record.key):
                affected_tenants.update(self._apply_price_record(price_key, record.value))
                continue
            try:
                key = PolicyKey.from_bytes(record.key)
            except BadPolicy as error:
                self.errors.append(str(error))
                continue
            if key.kind == "announcement":
                self._apply_announcement(key, record.value)
            else:
                tenant = key.tenant or DEFAULT_TENANT
                affected_tenants.add(tenant)
                self._apply_tenant_record(tenant, key, record.value)
        for tenant in affected_tenants:
            if self.get_release_stack(tenant):
                self._tenants_with_policy.add(tenant)
            else:
                self._tenants_with_policy.discard(tenant)
        return affected_tenants

    def resolve_deployment(self, tenant: str) -> Deployment:
        """Compile the newest valid release and, if it is a canary, the newest valid full release."""
        routers = self._load_active_releases(tenant, self._get_router)
        by_is_canary = {
            bool(release.key.canary): CompiledRelease(release, router) for release, router in routers
        }
        return Deployment(by_is_canary.get(False), by_is_canary.get(True))

    def list_active_releases(self, tenant: str) -> list[Release]:
        """Return the releases of `resolve_deployment`, without compiling them."""
        return [release for release, _ in self._load_active_releases(tenant, self._validator.validate_policy)]

    def build_router(self, policy: Policy) -> Router:
        return self._load_with_prices(policy, self._get_router)

    def _get_router(self, policy: Policy, prices: PriceTable) -> Router:
        versions = (policy.version, prices.version)
        router = self._routers_by_versions.get(versions) or Router(policy, prices)
        self._routers_by_versions[versions] = router
        return router

    def _load_active_releases[T](self, tenant: str, load: PolicyLoader[T]) -> Iterator[tuple[Release, T]]:
        """Yield the active releases with the result of `load`. An invalid one's error is recorded once."""
        has_canary = False
        for release in self.get_release_stack(tenant):
            if release.error or (has_canary and release.key.canary):
                continue
            try:
                loaded = self._load_with_prices(release.decode_policy(), load)
            except Exception as error:  # a worker that exited would fail on the same record at every restart
                self._reject_release(release, error)
                continue
            yield release, loaded
            if not release.key.canary:
                return
            has_canary = True

    def _load_with_prices[T](self, policy: Policy, load: PolicyLoader[T]) -> T:
        """Load `policy` with the prices in force or, if those lack one of its models, with earlier ones.

        Otherwise a price change could replace a tenant's policy, and its limits, with an older one.
        """
        errors = []
        for table in self.prices.iter_tables():
            try:
                return load(policy, table)
            except MissingPriceError as error:
                errors.append(error)
        raise errors[0]

    def _apply_price_record(self, key: PriceKey, value: bytes | None) -> list[str]:
        """Return the tenants whose prices may have changed."""
        try:
            self.prices.apply_record(key, value)
        except BadPolicy as error:
            self.errors.append(f"{key.version}: {error}")
            return []
        if key.prices not in ("release", "rollback"):
            return []
        for release in self.iter_releases():
            if release.is_price_missing:
                release.error = None
        return self.tenants

    def _apply_announcement(self, key: PolicyKey, value: bytes | None) -> None:
        self._announcements.pop(key, None)  # so that a repeated announcement becomes the newest
        if value is not None:
            self._announcements[key] = Release.from_json(key, value)

    def _apply_tenant_record(self, tenant: str, key: PolicyKey, value: bytes | None) -> None:
        releases = self._releases_by_tenant.setdefault(tenant, {})
        if value is None:
            releases.pop(key, None)
            self._step_logs[tenant].remove_manual_record(key)
            return
        if key in releases:
            return
        self._step_logs[tenant].add_manual_record(key)
        if canary := self._find_automatic_canary(tenant):
            canary.is_superseded = True
        if key.kind == "release":
            releases[key] = Release.from_json(key, value)
            return
        # The optimizer may have widened or promoted the release since the operator read the topic.
        release = releases.get(key.replace_kind("release"))
        while release:
            release.is_rolled_back = True
            release = release.successor

    def _apply_step_record(self, key: StepKey, value: bytes | None) -> bool:
        """Return whether the tenant's releases changed."""
        step_log = self._step_logs[key.tenant]
        releases = self._releases_by_tenant.setdefault(key.tenant, {})
        if value is None:
            step_log.remove_step(key)
            expired = next((release for release in releases.values() if release.step_key == key), None)
            return bool(expired and releases.pop(expired.key))
        try:
            entry, policy_json = parse_step_record(key, value)
        except BadPolicy as error:
            self.errors.append(str(error))
            return False
        if not step_log.add_step(entry):
            return False
        if self._on_step:
            self._on_step(entry.step)
        canary = self._find_automatic_canary(key.tenant)
        if release_key := entry.release_key:
            releases[release_key] = Release.from_json(release_key, policy_json, key)
            if canary:
                canary.is_superseded = True
                canary.successor = releases[release_key] if entry.step["action"] != "start" else None
            return True
        if canary and not entry.state.canary:
            canary.is_rolled_back = True
            return True
        return False

    def _find_automatic_canary(self, tenant: str) -> Release | None:
        """Only the newest release can be one, because any later record of an operator or a step ends it."""
        release = next(reversed(self._releases_by_tenant[tenant].values()), None)
        if not release or release.is_rolled_back or release.is_superseded:
            return None
        return release if release.step_key and release.key.canary else None

    def _reject_release(self, release: Release, error: Exception) -> None:
        release.error = str(error) if isinstance(error, BadPolicy) else f"unexpected {type(error).__name__}"
        release.is_price_missing = isinstance(error, MissingPriceError)
        self.errors.append(f"{release.key.version} for tenant {release.key.tenant}: {release.error}")
