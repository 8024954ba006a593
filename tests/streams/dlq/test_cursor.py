import random
from itertools import islice

import pytest
from aiokafka import TopicPartition
from aiokafka.structs import OffsetAndMetadata

from router import TurnoutError
from streams.dlq.cursor import DlqCursor


def make_cursor(start_offset, end_offset):
    """Return a cursor in which every offset is pending."""
    return DlqCursor(TopicPartition("t", 0), end_offset, [range(start_offset, end_offset)])


@pytest.mark.parametrize("seed", range(5))
def test_cursor_and_its_commit_track_exactly_the_unresolved_offsets(seed):
    cursor = make_cursor(10, 60)
    expected_offsets = list(range(10, 60))
    rng = random.Random(seed)
    while expected_offsets:
        first_offset = rng.randrange(70)
        last_offset = first_offset + rng.randrange(-1, 4)
        cursor.mark_resolved(first_offset, last_offset)
        expected_offsets = [
            offset for offset in expected_offsets if not first_offset <= offset <= last_offset
        ]
        restored_cursor = make_cursor(10, 60)
        restored_cursor.apply_commit(cursor.to_commit())
        for actual in (cursor, restored_cursor):
            assert actual.pending_count == len(expected_offsets)
            assert list(filter(actual.is_pending, range(70))) == expected_offsets
            assert actual.get_newest_range(3).start == min(expected_offsets[-3:], default=60)
    assert cursor.to_commit() == (60, "")


def test_commit_metadata_may_list_consecutive_offsets_individually():
    cursor = make_cursor(0, 10)
    cursor.apply_commit(OffsetAndMetadata(2, "4,5,6,9"))
    assert list(filter(cursor.is_pending, range(10))) == [2, 3, 7, 8]


def test_require_capacity_raises_when_the_commit_metadata_is_full():
    cursor = make_cursor(0, 10_000)
    odd_offsets = iter(range(1, 10_000, 2))
    with pytest.raises(TurnoutError, match="4096 bytes"):
        while capacity := cursor.require_capacity(9999):
            for offset in islice(odd_offsets, capacity):
                cursor.mark_resolved(offset, offset)
    assert 4000 < len(cursor.to_commit().metadata) <= 4096
    assert cursor.require_capacity(0) == 1
