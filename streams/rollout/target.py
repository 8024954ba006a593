"""Takes from the policy topic's state what the controller needs to know about each tenant."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from analytics.scope import Scope
from router.errors import BadPolicy
from router.events.request import DEFAULT_TENANT
from router.policy.rollout import Rollout
from router.policy.schema import Policy
from streams.policies.state import ReleaseState
from streams.policies.step_records import RolloutState

_MAX_ANNOUNCEMENT_COUNT = 20

type VersionFinder = Callable[[Scope], str | None]


@dataclass(frozen=True)
class Target:
    """An immutable snapshot of one tenant. A step that is planned from it is void once `head` has moved."""

    tenant: str
    stable: Policy
    scope: Scope  # the decisions that its policy routes
    state: RolloutState
    sequence: int = 0
    head: str | None = None
    candidate: Policy | None = None  # of the live canary, whoever published it
    is_overridden: bool = False  # an operator has published or rolled back since the latest step
    reverted_version: str | None = None  # the automatic release that an operator has just rolled back
    published_at: datetime | None = None  # of `stable`, if an operator published it

    @property
    def rollout(self) -> Rollout:
        """The settings, or the defaults for ending what was begun before the tenant opted out."""
        return self.stable.rollout or Rollout()

    def get_scope(self, now: datetime) -> Scope:
        return replace(self.scope, since=now - timedelta(seconds=self.rollout.history_s))


def iter_targets(
    state: ReleaseState, local_policy: Policy | None, find_version: VersionFinder
) -> Iterator[Target]:
    """Yield the tenants that have opted in, or that have a canary or a suspension to end."""
    own_tenants = [name for name in state.tenants if state.has_own_policy(name) and name != DEFAULT_TENANT]
    default_scope = Scope(excluded_tenants=tuple(own_tenants) or None)
    default_policy = _find_published_policy(state, DEFAULT_TENANT) or _find_worker_policy(
        state, local_policy, lambda: find_version(default_scope)
    )
    for tenant in dict.fromkeys([DEFAULT_TENANT, *state.tenants]):
        is_default = tenant == DEFAULT_TENANT
        own_policy = default_policy if is_default else _find_published_policy(state, tenant)
        if not (stable := own_policy or default_policy):
            continue
        # A tenant without a policy of its own is part of the default's traffic, and has not opted in itself.
        stable = stable if own_policy else stable.model_copy(update={"rollout": None})
        target = _build_target(state, tenant, stable, default_scope if is_default else Scope(tenant))
        if stable.rollout or target.state.canary or target.state.controls.suspended_until:
            yield target


def _find_published_policy(state: ReleaseState, tenant: str) -> Policy | None:
    releases = (release for release in state.list_active_releases(tenant) if not release.key.canary)
    return next((release.decode_policy() for release in releases), None)


def _find_worker_policy(
    state: ReleaseState, local_policy: Policy | None, find_version: Callable[[], str | None]
) -> Policy | None:
    """Return the `--policy` that routes: the one in the latest decision, else the latest announced."""
    policies = []
    for release in state.announcements[:_MAX_ANNOUNCEMENT_COUNT]:
        with suppress(BadPolicy):  # from a newer worker
            policies.append(release.decode_policy())
    if local_policy:
        policies.append(local_policy)
    if len({policy.version for policy in policies}) > 1 and any(policy.rollout for policy in policies):
        version = find_version()
        policies = sorted(policies, key=lambda policy: policy.version != version)
    return policies[0] if policies else None


def _build_target(state: ReleaseState, tenant: str, stable: Policy, scope: Scope) -> Target:
    step_log = state.get_step_log(tenant)
    entry = step_log.latest_entry
    active_releases = state.list_active_releases(tenant)
    canary = next((release for release in active_releases if release.key.canary), None)
    manual_times = (release.key.at for release in active_releases if not release.step_key)
    rollout_state = entry.state if entry else RolloutState()
    latest_releases = {release.key.version: release for release in reversed(state.get_history(tenant))}
    reverted_versions = (
        version
        for version in rollout_state.released_versions
        if version in latest_releases and latest_releases[version].is_rolled_back
    )
    return Target(
        tenant,
        stable,
        scope,
        rollout_state,
        sequence=entry.sequence if entry else 0,
        head=step_log.head,
        candidate=canary.decode_policy() if canary else None,
        is_overridden=step_log.is_overridden,
        reverted_version=next(reverted_versions, None),
        published_at=next(manual_times, None),
    )
