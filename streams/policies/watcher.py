"""A worker's subscription to the policy topic, which updates its routers."""

import asyncio
from contextlib import AsyncExitStack, suppress

import structlog

from router.errors import BadPolicy
from router.events.request import DEFAULT_TENANT
from router.policy.schema import Policy
from router.pricing.table import SharedPrices
from router.routes import MissingPriceError
from streams.kafka import clients
from streams.policies.controls import Controls
from streams.policies.dispatch import RouterTable
from streams.policies.price_records import (
    PriceKey,
    build_price_announcement_record,
    build_price_table_record,
)
from streams.policies.state import Deployment, Release, ReleaseState
from streams.policies.topic import PolicyRecord, build_announcement_record, open_policy_reader, write_records
from streams.settings import Settings

log = structlog.get_logger()


class PolicyWatcher:
    """Keeps `table` current. It is replaced atomically, after the new routers are compiled in a thread.

    `local_policy` and `local_prices` apply while none are published. With `follows_announcements`, the
    policy that a worker announced last replaces `local_policy`.
    """

    table: RouterTable  # set by `start`

    def __init__(
        self,
        settings: Settings,
        local_policy: Policy,
        local_prices: SharedPrices,
        *,
        follows_announcements: bool = False,
    ) -> None:
        self.rejected_count = 0
        self._settings = settings
        self._local_policy = local_policy
        self._local_prices = local_prices
        self._follows_announcements = follows_announcements
        self._state = ReleaseState(local_prices)
        self._exit_stack = AsyncExitStack()

    @property
    def disabled_models(self) -> tuple[str, ...]:
        return self._state.disabled.names

    async def start(self, *, announce: bool = True) -> None:
        """Return once `table` has all that is published so far. `announce` the local policy and prices."""
        self._reader = await self._exit_stack.enter_async_context(open_policy_reader(self._settings))
        tenants: set[str] = set()
        async for records in self._reader.read_backlog():
            tenants |= await asyncio.to_thread(self._state.apply_records, records)
        self.table = RouterTable(await asyncio.to_thread(self._state.build_router, self._local_policy), {})
        if announce:
            announcements = [
                build_announcement_record(self._local_policy),
                build_price_announcement_record(self._local_prices),
            ]
            await write_records(self._settings, announcements)
        await self._update_table(tenants)
        log.info(
            "policies read",
            local=self._local_policy.version,
            tenants=len(self.table.deployments),
            prices=sorted(self.table.price_tables),
        )
        if default := self.table.deployments.get(DEFAULT_TENANT, Deployment()).stable:
            log.info("the published default replaces --policy", version=default.router.policy.version)
        if self._local_prices.models and (stack := self._state.prices.stack):
            log.info("the published prices replace --prices", version=stack[0].key.version)

    def get_controls(self, tenant: str) -> Controls:
        return self._state.get_controls(tenant)

    async def watch_topic(self) -> None:
        """Apply new records until canceled."""
        while True:
            await self.apply_records(await self._reader.poll_records())

    async def apply_records(self, records: list[PolicyRecord]) -> None:
        previous_price_versions = sorted(self.table.price_tables)
        affected_tenants = await asyncio.to_thread(self._state.apply_records, records)
        for tenant in await self._update_table(affected_tenants):
            deployment = self.table.deployments[tenant]
            stable, canary = (compiled.router.policy.version if compiled else None for compiled in deployment)
            log.info("policy changed", tenant=tenant, stable=stable, canary=canary)
        if (price_versions := sorted(self.table.price_tables)) != previous_price_versions:
            log.info("prices changed", prices=price_versions)

    async def stop(self) -> None:
        await self._exit_stack.aclose()

    async def _update_table(self, tenants: set[str]) -> list[str]:
        """Recompile the deployments of `tenants`, and return the tenants whose policies changed."""
        previous = self.table.deployments
        table = await asyncio.to_thread(self._build_table, tenants)
        await self._announce_price_tables(table)
        self.table = table
        for error in self._state.errors:
            log.warning("policy rejected; the last valid policy remains active", cause=error)
        self.rejected_count += len(self._state.errors)
        self._state.errors.clear()
        return [
            tenant
            for tenant in tenants
            if _get_releases(table.deployments[tenant]) != _get_releases(previous.get(tenant, Deployment()))
        ]

    def _build_table(self, tenants: set[str]) -> RouterTable:
        local_router = self.table.local_router
        if self._follows_announcements and (announcements := self._state.announcements):
            with suppress(BadPolicy):  # it can depend on the `--prices` of its worker
                local_router = self._state.build_router(announcements[0].decode_policy())
        elif local_router.routes.prices is not self._state.prices.get_live_table():
            with suppress(MissingPriceError):  # its prices were rolled back, so it keeps them
                local_router = self._state.build_router(self._local_policy)
        updated = {tenant: self._state.resolve_deployment(tenant) for tenant in tenants}
        return RouterTable(local_router, {**self.table.deployments, **updated})

    async def _announce_price_tables(self, table: RouterTable) -> None:
        """Put each price table on the topic before a decision names it, so that the store can archive it."""
        for prices in table.price_tables.values():
            if (key := PriceKey.from_table(prices)) not in self._state.prices.table_keys:
                record = await asyncio.to_thread(build_price_table_record, prices)
                await clients.wait_for_broker(self._settings, self._settings.delivery_timeout_s)
                await write_records(self._settings, [record])
                self._state.prices.apply_record(key, record.value)


def _get_releases(deployment: Deployment) -> list[Release | None]:
    return [compiled.release if compiled else None for compiled in deployment]
