"""The policy topic: its record format, reader and writer.

A record's value is a policy as JSON, and its key is a `PolicyKey`. Every release has a unique key, so log
compaction retains everything that a rollback or a restart needs. Only partition 0 is used, so all readers
see the same order.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Annotated, Literal, NamedTuple, Self

from aiokafka import AIOKafkaConsumer, TopicPartition
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from router.errors import BadPolicy, TurnoutError, format_validation_error
from router.events.types import Name
from router.policy.schema import MAX_POLICY_BYTES, Policy
from streams.kafka import clients
from streams.kafka.offsets import spans
from streams.kafka.scanning import scan_ranges
from streams.kafka.topics import Topics
from streams.settings import Settings

# An announcement carries a worker's local `--policy`, so that the store can archive it. It routes nothing.
type RecordKind = Literal["release", "rollback", "announcement"]

_PARTITION = 0
_POLL_TIMEOUT_MS = 60_000


class PolicyKey(BaseModel):
    """A record key. The field names and their order are the wire format."""

    model_config = ConfigDict(frozen=True)

    kind: RecordKind
    version: Name
    tenant: Name | None = None
    canary: Annotated[float, Field(gt=0, lt=100)] | None = None  # percent of sessions
    at: AwareDatetime | None = None  # publication time

    @classmethod
    def from_bytes(cls, data: bytes | None) -> Self:
        """Raise `BadPolicy` if `data` is not a valid key."""
        try:
            return cls.model_validate_json(data or b"")
        except ValidationError as error:
            cause = format_validation_error(error)
            raise BadPolicy(f"invalid key, expected one written by `turnout policy`: {cause}") from None

    def to_bytes(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()

    def replace_kind(self, kind: RecordKind) -> Self:
        return self.model_copy(update={"kind": kind})


class ExtensionKey(BaseModel, frozen=True):
    """The key of a record that is not a policy's. The field names and their order are the wire format."""

    # Turnout 0.1 reads such a key as the rollback of an unknown release, and ignores it. It would report any
    # new kind as a rejected policy, which raises an alert.
    kind: Literal["rollback"] = "rollback"

    @classmethod
    def from_bytes(cls, data: bytes | None) -> Self | None:
        """Return None if `data` is a key of another class."""
        try:
            return cls.model_validate_json(data or b"")
        except ValidationError:
            return None


class PolicyRecord(NamedTuple):
    key: bytes | None
    value: bytes | None


def build_release_record(policy: Policy, tenant: str, canary_percent: float | None = None) -> PolicyRecord:
    """Raise `BadPolicy` if `tenant` or `canary_percent` is invalid."""
    try:
        key = PolicyKey(
            kind="release", version=policy.version, tenant=tenant, canary=canary_percent, at=datetime.now(UTC)
        )
    except ValidationError as error:
        raise BadPolicy(format_validation_error(error)) from None
    return PolicyRecord(key.to_bytes(), policy.to_json())


def build_announcement_record(policy: Policy) -> PolicyRecord:
    return PolicyRecord(PolicyKey(kind="announcement", version=policy.version).to_bytes(), policy.to_json())


def build_rollback_record(release_key: PolicyKey) -> PolicyRecord:
    """Return a marker with its own key. A tombstone could delete a release that is not yet archived."""
    return PolicyRecord(release_key.replace_kind("rollback").to_bytes(), b"{}")


def build_tombstones(release_key: PolicyKey) -> list[PolicyRecord]:
    """Return the tombstones that delete a release and its rollback marker."""
    return [PolicyRecord(key.to_bytes(), None) for key in (release_key, release_key.replace_kind("rollback"))]


class PolicyReader:
    """Reads from the earliest offset without a consumer group, because every worker needs every policy."""

    def __init__(self, consumer: AIOKafkaConsumer, settings: Settings) -> None:
        self._consumer = consumer
        self._timeout_s = settings.request_timeout_s
        self._partition = TopicPartition(Topics.of(settings).policies, _PARTITION)
        self._backlog_offset = 0
        consumer.assign([self._partition])

    async def read_backlog(self) -> AsyncIterator[list[PolicyRecord]]:
        """Yield batches of records up to the current end offset. A further call continues from there."""
        offset_ranges = {
            partition: offsets._replace(start=max(offsets.start, self._backlog_offset))
            for partition, offsets in (await spans(self._consumer, [self._partition])).items()
        }
        async for records in scan_ranges(self._consumer, offset_ranges, self._timeout_s):
            yield [PolicyRecord(record.key, record.value) for record in records]
            self._backlog_offset = records[-1].offset + 1

    async def poll_records(self) -> list[PolicyRecord]:
        """Wait for at least one new record, and return those fetched."""
        while True:
            if fetched := await self._consumer.getmany(timeout_ms=_POLL_TIMEOUT_MS):
                return [PolicyRecord(record.key, record.value) for record in fetched[self._partition]]


@asynccontextmanager
async def open_policy_reader(settings: Settings) -> AsyncIterator[PolicyReader]:
    async with clients.consumer(settings) as consumer:
        yield PolicyReader(consumer, settings)


async def write_records(settings: Settings, records: Iterable[PolicyRecord]) -> None:
    """Raise `TurnoutError` unless Kafka acknowledges all `records` within `request_timeout_s`."""
    topic = Topics.of(settings).policies
    timeout_s = settings.request_timeout_s
    async with clients.producer(settings, max_request_size=2 * MAX_POLICY_BYTES) as producer:
        try:
            async with asyncio.timeout(timeout_s):  # an idempotent producer retries without limit
                acknowledgements = [
                    await producer.send(topic, record.value, record.key, _PARTITION) for record in records
                ]
                await asyncio.gather(*acknowledgements)
        except TimeoutError:
            raise TurnoutError(
                f"{topic}: a write was not acknowledged within request_timeout_s={timeout_s:g}"
            ) from None
