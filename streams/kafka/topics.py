"""The names of Turnout's topics and consumer groups, and the creation of missing topics."""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Iterator
from itertools import combinations
from typing import NamedTuple, Self

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from router.errors import TurnoutError
from streams.kafka import clients
from streams.settings import Settings

_DEFAULT_MAX_MESSAGE_BYTES = 1024 * 1024  # Kafka's default
_METADATA_POLL_INTERVAL_S = 0.02
# The configs that a cluster may refuse, in the order in which they are omitted.
_OPTIONAL_CONFIGS = (
    *("segment.bytes", "retention.bytes", "max.message.bytes"),
    *("min.insync.replicas", "retention.ms", "cleanup.policy"),
)
# Only the newest snapshot is read. It must outlast a month, and the size limit deletes those before it.
_STATE_CONFIGS = {
    "cleanup.policy": "delete",
    "retention.ms": str(40 * 86_400_000),
    "retention.bytes": str(512 * 2**20),
    "segment.bytes": str(64 * 2**20),
}
_CONFIG_ERRORS = (errors.PolicyViolationError, errors.InvalidConfigurationError, errors.InvalidRequestError)

log = logging.getLogger(__name__)


class Topics(NamedTuple):
    """Full topic names."""

    requests: str
    decisions: str
    outcomes: str
    dead_letters: str
    policies: str
    responses: str
    samples: str
    leases: str
    state: str

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Derive the names from `settings.topic_prefix`."""
        prefix = settings.topic_prefix.removesuffix(".")
        return cls(*(f"{prefix}.{field.replace('_', '-')}" for field in cls._fields))

    def get_input_topics(self, roles: Collection[str]) -> list[str]:
        """Return the topics that a worker with `roles` consumes in a consumer group, and the policy topic."""
        topics_by_role = {
            "route": [self.requests],
            "record": [self.decisions, self.outcomes],
            "execute": [self.decisions],
            "judge": [self.samples],
            "optimize": [],
        }
        topics = (topic for role in roles for topic in topics_by_role[role])
        return [self.policies, *dict.fromkeys(topics)]

    def get_required_topics(self, roles: Collection[str]) -> set[str]:
        """Return the topics without which a worker with `roles` cannot start."""
        topics = {*self.get_input_topics(roles), self.decisions, self.dead_letters}
        if "execute" in roles:
            topics |= {self.responses, self.outcomes, self.leases}
        if "judge" in roles:
            topics.add(self.outcomes)
        return topics


class ConsumerGroups(NamedTuple):
    """Consumer group ids. Each field is named after the topic that its group consumes."""

    requests: str
    decisions: str
    outcomes: str
    dead_letters: str
    executions: str  # the executors' group on the decisions topic
    samples: str

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        prefix = (settings.group_prefix or settings.topic_prefix).removesuffix(".")
        return cls(
            requests=f"{prefix}.route",
            decisions=f"{prefix}.record-decisions",
            outcomes=f"{prefix}.record-outcomes",
            dead_letters=f"{prefix}.dead-letters",
            executions=f"{prefix}.execute",
            samples=f"{prefix}.judge",
        )


async def ensure_topics(settings: Settings, *needed: str) -> list[str]:
    """Create any of Turnout's topics that are missing, and return the names of those created.

    A failure raises `TurnoutError` only for the `needed` topics, or for every topic if none is given.
    A config that the cluster refuses is left to the cluster, with a warning if its value then differs.
    """
    topics = Topics.of(settings)
    async with clients.admin(settings) as admin:
        existing_topics = set(await admin.list_topics())
        cluster = await admin.describe_cluster()
        broker_ids = [broker["node_id"] for broker in cluster["brokers"]]
        if cluster["controller_id"] not in broker_ids:
            return []  # the mock broker has no controller, and creates each topic on first use
        created_topics = []
        differences = []
        for topic in topics:
            if topic in existing_topics:
                continue
            try:
                spec = _build_topic_spec(topic, settings, len(broker_ids))
                omitted_configs = await _create_topic(admin, spec)
                await _wait_for_topic(admin, topic, settings.request_timeout_s)
            except errors.KafkaError as error:
                if topic in (needed or topics):
                    raise TurnoutError(_describe_creation_error(topic, error)) from None
                continue
            if omitted_configs is not None:
                created_topics.append(topic)
                differences += await _describe_differences(settings, spec, omitted_configs)
    if differences:
        log.warning("the cluster refused topic configs, so its own apply: %s", "; ".join(differences))
    return created_topics


def get_min_insync_replicas(replication_factor: int) -> int:
    """Return the value with which the loss of one broker neither loses records nor stops writes."""
    return 2 if replication_factor >= 3 else 1


async def require_uncompacted_topics(settings: Settings, *topics: str) -> None:
    """Raise `TurnoutError` if the cluster reports that one of `topics` is compacted."""
    for topic in topics:
        cleanup_policy = await fetch_topic_config(settings, topic, "cleanup.policy")
        if cleanup_policy and "compact" in cleanup_policy:
            raise TurnoutError(
                f"topic {topic}: expected cleanup.policy=delete, got {cleanup_policy}; compaction rejects "
                "records without a key and deletes those that share one, so calls would be paid for again"
            )


async def fetch_max_message_bytes(settings: Settings, topic: str) -> int:
    """Return the `max.message.bytes` of `topic`, or `settings.topic_max_bytes` if it cannot be read."""
    return int(await fetch_topic_config(settings, topic, "max.message.bytes") or settings.topic_max_bytes)


async def fetch_topic_config(settings: Settings, topic: str, config_name: str) -> str | None:
    """Return one config value of `topic`, or None if the cluster does not report it."""
    resource = ConfigResource(ConfigResourceType.TOPIC, topic, {config_name: None})
    async with clients.admin(settings) as admin:
        try:
            (response,) = await admin.describe_configs([resource])
        except errors.IncompatibleBrokerVersion:
            return None
    entries = response.to_object()["resources"][0]["config_entries"]
    return entries[0]["config_value"] if entries else None


def _build_topic_spec(topic: str, settings: Settings, broker_count: int) -> NewTopic:
    replication_factor = settings.replication_factor or min(3, broker_count)
    configs = {"min.insync.replicas": str(get_min_insync_replicas(replication_factor))}
    if topic == Topics.of(settings).policies:
        configs |= {"cleanup.policy": "compact", "max.message.bytes": str(2 * _DEFAULT_MAX_MESSAGE_BYTES)}
        # One partition, so that every worker sees releases in the same order.
        return NewTopic(topic, 1, replication_factor, topic_configs=configs)
    if topic == Topics.of(settings).state:
        return NewTopic(topic, 2, replication_factor, topic_configs=configs | _STATE_CONFIGS)
    topics = Topics.of(settings)
    # Samples contain prompts and answers, and a lease is useful for seconds.
    max_hours = {topics.samples: 24, topics.leases: 1}.get(topic, math.inf)
    max_record_bytes = settings.max_event_bytes + clients.RECORD_OVERHEAD_BYTES
    configs |= {
        "cleanup.policy": "delete",
        "retention.ms": str(int(min(settings.topic_retention_hours, max_hours) * 3_600_000)),
        "max.message.bytes": str(max(max_record_bytes, _DEFAULT_MAX_MESSAGE_BYTES)),
    }
    partition_count = 1 if topic == topics.leases else settings.partitions
    return NewTopic(topic, partition_count, replication_factor, topic_configs=configs)


async def _create_topic(admin: AIOKafkaAdminClient, spec: NewTopic) -> tuple[str, ...] | None:
    """Create the topic with as many of its configs as the cluster accepts, and return those omitted.

    Return None if another client created it first. A refusal names the config in no standard way, so the
    subsets are tried in turn.
    """
    for omitted_configs in _iter_omissions(spec.topic_configs):
        configs = {name: value for name, value in spec.topic_configs.items() if name not in omitted_configs}
        reduced_spec = NewTopic(
            spec.name, spec.num_partitions, spec.replication_factor, topic_configs=configs
        )
        ((_, error_code, *error_args),) = (await admin.create_topics([reduced_spec])).topic_errors
        error_class = errors.for_code(error_code)
        if error_class is errors.NoError:
            return omitted_configs
        if error_class is errors.TopicAlreadyExistsError:
            return None
        if error_class not in _CONFIG_ERRORS:
            break
    raise error_class(*error_args)


def _iter_omissions(configs: dict[str, str]) -> Iterator[tuple[str, ...]]:
    """Yield the subsets of `configs` that may be omitted, smallest first.

    Compaction is never omitted: without it, Kafka would delete live policies.
    """
    names = [name for name in _OPTIONAL_CONFIGS if configs.get(name) not in (None, "compact")]
    for count in range(len(names) + 1):
        yield from combinations(names, count)


async def _describe_differences(
    settings: Settings, spec: NewTopic, config_names: tuple[str, ...]
) -> list[str]:
    """Describe each of `config_names` whose value on the new topic is unknown or is not that of `spec`."""
    differences = []
    for name in config_names:
        value = await fetch_topic_config(settings, spec.name, name)
        if value != spec.topic_configs[name]:
            differences.append(
                f"{spec.name} has {name}={value or '(not reported)'}, expected {spec.topic_configs[name]}"
            )
    return differences


def _describe_creation_error(topic: str, error: errors.KafkaError) -> str:
    if isinstance(error, errors.TopicAuthorizationFailedError):  # a topic without an ACL appears missing
        return f"not authorized to describe topic {topic}, or to create it if it is missing"
    return f"topic {topic} is missing and cannot be created: {clients.describe_error(error)}"


async def _wait_for_topic(admin: AIOKafkaAdminClient, topic: str, timeout_s: float) -> None:
    """Wait for a new topic's metadata to reach the brokers. Until then, its configs cannot be read."""
    deadline = time.monotonic() + timeout_s
    while topic not in await admin.list_topics():
        if time.monotonic() > deadline:
            raise errors.UnknownTopicOrPartitionError
        await asyncio.sleep(_METADATA_POLL_INTERVAL_S)
