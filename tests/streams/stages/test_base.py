import gc
import weakref
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.errors import BadEvent
from streams.stages.base import CHUNK_BYTES, split_into_chunks


@dataclass
class FakeRecord:
    offset: int
    value: bytes


def apply_steps(records, steps):
    """Apply `steps` to each chunk of `records`, and return all rejections."""
    rejections = []
    for chunk in split_into_chunks(records):
        for step in steps:
            chunk = chunk.apply_step(step)
        rejections += chunk.get_rejections()
    return rejections


@given(st.lists(st.tuples(st.sampled_from([0, 10, CHUNK_BYTES // 3, CHUNK_BYTES]), st.integers(0, 4))))
def test_each_record_is_completed_or_rejected_exactly_once_and_in_order(cases):
    """Each case is a record's size and the index of the step that rejects it. There are three steps."""
    records = [FakeRecord(offset, bytes(size)) for offset, (size, _) in enumerate(cases)]
    results = []

    def inject_failure(step_index, step):
        def run_step(record, value):
            if cases[record.offset][1] == step_index:
                raise BadEvent(step_index)
            return step(record, value)

        return run_step

    steps = [
        inject_failure(0, lambda _, value: len(value)),
        inject_failure(1, lambda record, size: (record.offset, size)),
        inject_failure(2, lambda _, result: results.append(result)),
    ]
    rejections = apply_steps(records, steps)
    assert results == [
        (offset, size) for offset, (size, failing_step) in enumerate(cases) if failing_step > 2
    ]
    assert [(rejection.record.offset, int(rejection.reason)) for rejection in rejections] == [
        (offset, failing_step) for offset, (_, failing_step) in enumerate(cases) if failing_step <= 2
    ]


@pytest.mark.parametrize("error_type", [BadEvent, KeyError])
def test_batch_with_a_rejected_record_is_freed_by_reference_counting(error_type):
    def reject_last_record(record, _):
        if record.offset == 2:
            raise error_type

    records = [FakeRecord(offset, b"{}") for offset in range(3)]
    references = [weakref.ref(record) for record in records]
    gc.disable()
    try:
        assert len(apply_steps(records, [reject_last_record])) == 1
        del records
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
