"""Inspect and administer Kafka through librdkafka, which shares no code with the worker's client."""

from contextlib import closing, suppress
from functools import cached_property
from itertools import count

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
)

from tests.support.processes import wait_until

# The consumer group of each topic that a worker consumes.
GROUP_BY_TOPIC = {"requests": "route", "decisions": "record-decisions", "outcomes": "record-outcomes"}
MAX_RECORD_BYTES = 17 << 20


def build_client_config(broker):
    return {"bootstrap.servers": broker, "log_level": 0, "reconnect.backoff.max.ms": 500}


class KafkaAdmin:
    """Every `topic` parameter is a name without the prefix, such as `requests` or `dead-letters`."""

    def __init__(self, broker, topic_prefix):
        self._broker = broker
        self._topic_prefix = topic_prefix
        self._barrier_values = count(1000)
        self._offset_consumers = {}

    @cached_property
    def _admin(self):
        return AdminClient(build_client_config(self._broker))

    def get_full_name(self, topic):
        return f"{self._topic_prefix}.{topic}"

    def get_partitions(self, topic):
        """Return the metadata of each partition, by partition number."""
        full_name = self.get_full_name(topic)
        return _call_with_retry(self._admin.list_topics, full_name, timeout=5).topics[full_name].partitions

    def get_end_offsets(self, topic):
        get_watermarks = self._get_offset_consumer("requests").get_watermark_offsets
        return {
            topic_partition.partition: _call_with_retry(get_watermarks, topic_partition, timeout=5)[1]
            for topic_partition in self._list_topic_partitions(topic)
        }

    def get_committed_offsets(self, topic):
        consumer = self._get_offset_consumer(topic)
        commits = _call_with_retry(consumer.committed, self._list_topic_partitions(topic), timeout=5)
        return {commit.partition: commit.offset for commit in commits if commit.offset >= 0}

    def get_lag(self, topic):
        end_offsets = self.get_end_offsets(topic)
        committed_offsets = self.get_committed_offsets(topic)
        return sum(end - committed_offsets.get(partition, 0) for partition, end in end_offsets.items())

    def count_assigned_members(self, topic):
        """Return how many members of the topic's consumer group have at least one partition."""
        return sum(1 for member in self._list_members(topic) if member.assignment.topic_partitions)

    def is_group_empty(self, topic):
        return not self._list_members(topic)

    def iter_records(self, topic):
        """Yield every record of `topic`, in offset order within each partition."""
        full_name = self.get_full_name(topic)
        pending_partitions = set(self.get_partitions(topic))
        with closing(self._create_consumer("test-reader")) as consumer:
            consumer.assign(
                [TopicPartition(full_name, partition, OFFSET_BEGINNING) for partition in pending_partitions]
            )
            while pending_partitions:
                record = consumer.poll(60)
                assert record is not None, f"timed out reading partitions {pending_partitions} of {full_name}"
                if not record.error():
                    yield record
                elif record.error().code() == KafkaError._PARTITION_EOF:
                    pending_partitions.discard(record.partition())

    def create_topic(self, topic, partition_count, cleanup_policy="delete"):
        config = {"max.message.bytes": str(MAX_RECORD_BYTES), "cleanup.policy": cleanup_policy}
        new_topic = NewTopic(self.get_full_name(topic), partition_count, config=config)
        _get_result(self._admin.create_topics([new_topic]))
        wait_until(lambda: self.get_partitions(topic), f"{topic} to be created")

    def delete_topic(self, topic):
        _get_result(self._admin.delete_topics([self.get_full_name(topic)]))
        wait_until(lambda: not self.get_partitions(topic), f"{topic} to be deleted")

    def add_partitions(self, topic, total_count):
        _get_result(self._admin.create_partitions([NewPartitions(self.get_full_name(topic), total_count)]))
        wait_until(
            lambda: len(self.get_partitions(topic)) == total_count,
            f"{topic} to have {total_count} partitions",
        )

    def configure_topic(self, topic, config):
        """Apply `config` and wait until it takes effect. A value of None restores the broker's default."""
        self._alter_config(topic, config)
        # A broker reports a change before it enforces it, but enforces it before it reports the next
        # change. A second, harmless change is therefore a barrier.
        self._alter_config(topic, {"file.delete.delay.ms": next(self._barrier_values)})

    def truncate_topic(self, topic):
        """Delete every record, as retention would."""
        end_offsets = [
            TopicPartition(self.get_full_name(topic), partition, offset)
            for partition, offset in self.get_end_offsets(topic).items()
        ]
        for future in self._admin.delete_records(end_offsets).values():
            future.result()

    def reset_offsets(self, topic):
        """Commit offset 0 on every partition for the topic's consumer group, which must be empty."""
        offsets = [
            TopicPartition(self.get_full_name(topic), partition, 0)
            for partition in self.get_partitions(topic)
        ]
        _call_with_retry(self._get_offset_consumer(topic).commit, offsets=offsets, asynchronous=False)

    def close(self):
        for consumer in self._offset_consumers.values():
            consumer.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _alter_config(self, topic, config):
        full_name = self.get_full_name(topic)
        entries = [
            ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
            if value is not None
            else ConfigEntry(name, None, incremental_operation=AlterConfigOpType.DELETE)
            for name, value in config.items()
        ]
        resource = ConfigResource("topic", full_name, incremental_configs=entries)
        _get_result(self._admin.incremental_alter_configs([resource]))

        def is_visible():
            actual = _get_result(self._admin.describe_configs([ConfigResource("topic", full_name)]))
            return all(value is None or actual[name].value == str(value) for name, value in config.items())

        wait_until(is_visible, f"{topic} to report {config}")

    def _list_members(self, topic):
        group_id = self.get_full_name(GROUP_BY_TOPIC[topic])

        def describe_group():
            return _get_result(self._admin.describe_consumer_groups([group_id]))

        return _call_with_retry(describe_group).members

    def _list_topic_partitions(self, topic):
        return [
            TopicPartition(self.get_full_name(topic), partition) for partition in self.get_partitions(topic)
        ]

    def _get_offset_consumer(self, topic):
        """Return a consumer that has the topic's group id but never joins the group.

        Unlike the admin client's offset calls, a consumer's still work after a broker restart.
        """
        if topic not in self._offset_consumers:
            self._offset_consumers[topic] = self._create_consumer(self.get_full_name(GROUP_BY_TOPIC[topic]))
        return self._offset_consumers[topic]

    def _create_consumer(self, group_id):
        config = {
            "group.id": group_id,
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "isolation.level": "read_uncommitted",
            "fetch.wait.max.ms": 10,
        }
        return Consumer(build_client_config(self._broker) | config)


def _call_with_retry(function, *args, **kwargs):
    """Retry on KafkaException, because leaders and coordinators change during a fault."""

    def try_call():
        with suppress(KafkaException):
            return [function(*args, **kwargs)]  # in a list, so that a falsy result ends the polling too

    [result] = wait_until(try_call, f"{function.__name__}() to succeed")
    return result


def _get_result(futures):
    [future] = futures.values()
    return future.result(timeout=120)
