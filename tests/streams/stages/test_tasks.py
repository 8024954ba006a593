import asyncio
from types import SimpleNamespace

import pytest

from streams.stages import tasks
from streams.stages.tasks import TaskStage


def test_records_run_within_the_limit_and_a_failed_one_stays_pending():
    async def run_scenario():
        results = [asyncio.Future() for _ in range(3)]
        stage = TaskStage(lambda record: results[record.offset], max_concurrency=2)
        await stage.process_batch([SimpleNamespace(partition=0, offset=offset) for offset in range(3)])
        assert (len(stage.tasks), stage.is_full) == (2, True)
        results[0].set_result(True)
        results[1].set_exception(LookupError())
        results[2].set_result(True)
        await stage.prepare_revocation()
        assert (stage.get_first_pending_offset(0), stage.is_full) == (1, False)
        await stage.tasks.raise_first_error()

    with pytest.raises(LookupError):
        asyncio.run(run_scenario())


def test_a_record_is_retried_and_stays_pending_through_a_pause(monkeypatch):
    monkeypatch.setattr(tasks, "RETRY_DELAY_S", 0)
    results = [False, False, True]

    async def process_record(record):
        return results.pop(0)

    async def run_scenario():
        stage = TaskStage(process_record, max_concurrency=1)
        await stage.process_batch([SimpleNamespace(partition=0, offset=0)])
        stage.is_paused = True
        await stage.prepare_revocation()
        assert (stage.get_first_pending_offset(0), results) == (0, [False, True])
        stage.is_paused = False
        await stage.process_batch([])
        await stage.tasks.wait_until_idle()
        assert (stage.get_first_pending_offset(0), results) == (None, [])

    asyncio.run(run_scenario())
