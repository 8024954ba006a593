"""Follows live policies and prices, and keeps the last ones while Kafka is unavailable."""

import asyncio

import structlog
from aiokafka.errors import KafkaError

from router.cli import load_price_table
from router.errors import TurnoutError
from router.policy.loading import load_policy
from streams.gateway.publisher import RETRY_DELAY_S
from streams.kafka.clients import describe_error
from streams.policies.watcher import PolicyWatcher
from streams.settings import Settings

log = structlog.get_logger()


class PolicyFollower:
    """Replaces a `PolicyWatcher` that fails. A worker exits instead, because it has no calls to lose."""

    watcher: PolicyWatcher  # set by `start`

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._local_policy = load_policy(settings.policy)
        self._local_prices = load_price_table(settings.prices).shared

    async def start(self) -> None:
        watcher = PolicyWatcher(self._settings, self._local_policy, self._local_prices)
        try:
            await watcher.start()
        except BaseException:
            await watcher.stop()
            raise
        self.watcher = watcher

    async def stop(self) -> None:
        await self.watcher.stop()

    async def follow_topic(self) -> None:
        """Apply new records until canceled."""
        has_failed = False
        while True:
            try:
                if has_failed:
                    await self.start()
                await self.watcher.watch_topic()
            except (TurnoutError, KafkaError, OSError) as error:
                log.warning("cannot read policies; the last ones remain active", cause=describe_error(error))
                has_failed = True
                await self.stop()
                await asyncio.sleep(RETRY_DELAY_S)
