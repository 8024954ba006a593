"""Tracks which dead letters are pending, and which are resolved (resent or dismissed).

The state is stored as a consumer group's committed offsets, so that no dead letter is resent twice. A
partition's committed offset is its first pending offset, and the commit's metadata lists the resolved offsets
after that, such as `7,9-500`.
"""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

from aiokafka import TopicPartition
from aiokafka.structs import OffsetAndMetadata

from router.errors import TurnoutError
from streams.kafka import clients
from streams.kafka.offsets import OffsetRange, fetch_group_commits, partitions_of, spans
from streams.kafka.topics import ConsumerGroups, Topics
from streams.settings import Settings

_MAX_METADATA_BYTES = 4096  # Kafka's default `offset.metadata.max.bytes`


class DeadLetterId(NamedTuple):
    """A position on the DLQ topic, written as `partition:offset`."""

    partition: int
    offset: int

    @classmethod
    def from_string(cls, text: str) -> Self:
        partition, _, offset = text.partition(":")
        if not (partition.isdecimal() and offset.isdecimal()):
            raise TurnoutError(
                f"ID: expected PARTITION:OFFSET from `turnout dead-letters list`, such as 0:17, got {text!r}"
            )
        return cls(int(partition), int(offset))

    def __str__(self) -> str:
        return f"{self.partition}:{self.offset}"


@dataclass
class DlqCursor:
    """The pending offsets of one partition of the DLQ topic."""

    topic_partition: TopicPartition
    end_offset: int
    pending_ranges: list[range]  # disjoint and ascending

    @property
    def first_pending_offset(self) -> int:
        return self.pending_ranges[0].start if self.pending_ranges else self.end_offset

    @property
    def pending_count(self) -> int:
        return sum(map(len, self.pending_ranges))

    def is_pending(self, offset: int) -> bool:
        return any(offset in offsets for offsets in self.pending_ranges)

    def get_newest_range(self, count: int) -> OffsetRange:
        """Return the range from the oldest of the last `count` pending offsets to `end_offset`."""
        for offsets in reversed(self.pending_ranges):
            if count <= len(offsets):
                return OffsetRange(offsets.stop - count, self.end_offset)
            count -= len(offsets)
        return OffsetRange(self.first_pending_offset, self.end_offset)

    def mark_resolved(self, first_offset: int, last_offset: int) -> None:
        """Resolve the offsets from `first_offset` to `last_offset`, inclusive."""
        before = (range(offsets.start, min(offsets.stop, first_offset)) for offsets in self.pending_ranges)
        after = (range(max(offsets.start, last_offset + 1), offsets.stop) for offsets in self.pending_ranges)
        self.pending_ranges = [offsets for offsets in (*before, *after) if offsets]

    def require_capacity(self, offset: int) -> int:
        """Return how many more offsets, including `offset`, are certain to fit in the commit metadata.

        Raises `TurnoutError` if none is. The first pending offset always fits: it needs no metadata.
        """
        max_entry_bytes = len(f"{self.end_offset}-{self.end_offset},")
        capacity = (_MAX_METADATA_BYTES - len(self.to_commit().metadata)) // max_entry_bytes
        if capacity > 0:
            return capacity
        if offset == self.first_pending_offset:
            return 1
        raise TurnoutError(
            f"the resolved offsets of dead-letter partition {self.topic_partition.partition} are too "
            f"fragmented for {_MAX_METADATA_BYTES} bytes of commit metadata; "
            "resend or dismiss the oldest first"
        )

    def to_commit(self) -> OffsetAndMetadata:
        entries = []
        for previous, following in pairwise([*self.pending_ranges, range(self.end_offset, self.end_offset)]):
            resolved = range(previous.stop, following.start)
            if len(resolved) == 1:
                entries.append(str(resolved[0]))
            elif resolved:
                entries.append(f"{resolved[0]}-{resolved[-1]}")
        return OffsetAndMetadata(self.first_pending_offset, ",".join(entries))

    def apply_commit(self, commit: OffsetAndMetadata) -> None:
        """Resolve every offset that `commit`, a result of `to_commit`, records as resolved."""
        self.mark_resolved(0, commit.offset - 1)
        for first_offset, last_offset in re.findall(r"(\d+)(?:-(\d+))?", commit.metadata or ""):
            self.mark_resolved(int(first_offset), int(last_offset or first_offset))


class DlqCursors(dict[int, DlqCursor]):
    """Cursors by partition number. They exclude dead letters written after `fetch_committed`."""

    @classmethod
    async def fetch_committed(cls, settings: Settings) -> Self:
        topic = Topics.of(settings).dead_letters
        group = ConsumerGroups.from_settings(settings).dead_letters
        cursors = cls()
        async with clients.admin(settings) as admin, clients.consumer(settings) as consumer:
            if topic not in await admin.list_topics():
                print(f"note: this cluster has no topic {topic}", file=sys.stderr)
                return cursors
            partitions = await partitions_of(admin, topic)
            commits = await fetch_group_commits(admin, group, partitions)
            for topic_partition, (start, end) in (await spans(consumer, partitions)).items():
                cursor = DlqCursor(topic_partition, end, [range(start, end)])
                commit = commits.get(topic_partition)
                if commit is not None and 0 <= commit.offset <= end:
                    cursor.apply_commit(commit)
                cursors[topic_partition.partition] = cursor
        return cursors

    @property
    def pending_count(self) -> int:
        return sum(cursor.pending_count for cursor in self.values())

    def require_pending(self, dead_letter_id: DeadLetterId) -> DlqCursor:
        """Return the cursor in which `dead_letter_id` is pending, or raise `TurnoutError`."""
        cursor = self.get(dead_letter_id.partition)
        if cursor is None or not cursor.is_pending(dead_letter_id.offset):
            raise TurnoutError(
                f"no pending dead letter has id {dead_letter_id}; see `turnout dead-letters list`"
            )
        return cursor

    def require_capacity(self, dead_letter_id: DeadLetterId) -> int:
        return self.require_pending(dead_letter_id).require_capacity(dead_letter_id.offset)

    def mark_resolved(self, dead_letter_id: DeadLetterId) -> None:
        self.require_pending(dead_letter_id).mark_resolved(dead_letter_id.offset, dead_letter_id.offset)

    async def commit_offsets(self, settings: Settings) -> None:
        if commits := {cursor.topic_partition: cursor.to_commit() for cursor in self.values()}:
            group = ConsumerGroups.from_settings(settings).dead_letters
            async with clients.consumer(settings, group_id=group) as consumer:
                consumer.assign(list(commits))
                await consumer.commit(commits)


async def dismiss_dead_letters(settings: Settings, ids: Sequence[DeadLetterId]) -> int:
    """Resolve `ids`, or every pending dead letter if `ids` is empty, and return how many were resolved."""
    cursors = await DlqCursors.fetch_committed(settings)
    initial_count = cursors.pending_count
    if ids:
        for dead_letter_id in sorted(ids):
            cursors.require_capacity(dead_letter_id)
            cursors.mark_resolved(dead_letter_id)
    else:
        for cursor in cursors.values():
            cursor.pending_ranges = []
    await cursors.commit_offsets(settings)
    return initial_count - cursors.pending_count
