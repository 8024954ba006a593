"""Run the real worker with injected faults: `python -m tests.chaos.fault_injector FAULTS worker ...`.

FAULTS is a comma-separated list of keys of `FAULTS` and `CRASH_POINTS`. A crash point may end in `=N`, to
crash on its Nth occurrence.
"""

import inspect
import os
import resource
import signal
import sys
from collections.abc import Callable
from functools import partialmethod
from itertools import count
from typing import Literal, NamedTuple
from unittest.mock import patch

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from streams.cli.main import main
lazy from analytics.store.maintenance import StoreMaintenance

# Hot file 0 has no rows and is written when a table is created, so it is not a crash point.
_INITIAL_FILE_STEM = "0" * 12


class CrashPoint(NamedTuple):
    """Crash before or after a call to `target.attribute` for which `predicate(args, result)` is true."""

    target: object
    attribute: str
    phase: Literal["before", "after"]
    predicate: Callable[[tuple, object], bool]


def _match_fetch(topic):
    return lambda _args, batches: any(partition.topic.endswith(topic) for partition in batches)


def _match_commit(topic):
    return lambda args, _result: any(partition.topic.endswith(topic) for partition in args[1])


def _match_send(topic):
    return lambda args, _result: args[2].endswith(topic)


def _match_path(argument_index, substring):
    def is_match(args, _result):
        path = str(args[argument_index])
        return substring in path and _INITIAL_FILE_STEM not in path

    return is_match


CRASH_POINTS = {
    "after-requests-fetch": CrashPoint(AIOKafkaConsumer, "getmany", "after", _match_fetch("requests")),
    "after-decisions-fetch": CrashPoint(AIOKafkaConsumer, "getmany", "after", _match_fetch("decisions")),
    "before-decisions-send": CrashPoint(AIOKafkaProducer, "send_batch", "before", _match_send("decisions")),
    "before-dlq-send": CrashPoint(AIOKafkaProducer, "send_batch", "before", _match_send("dead-letters")),
    "before-requests-commit": CrashPoint(AIOKafkaConsumer, "commit", "before", _match_commit("requests")),
    "after-requests-commit": CrashPoint(AIOKafkaConsumer, "commit", "after", _match_commit("requests")),
    "before-decisions-commit": CrashPoint(AIOKafkaConsumer, "commit", "before", _match_commit("decisions")),
    "before-decisions-rename": CrashPoint(os, "replace", "before", _match_path(1, "decisions/hot/")),
    "after-decisions-rename": CrashPoint(os, "replace", "after", _match_path(1, "decisions/hot/")),
    "before-outcomes-rename": CrashPoint(os, "replace", "before", _match_path(1, "outcomes/hot/")),
    "after-lookups-rename": CrashPoint(os, "replace", "after", _match_path(1, "lookups/hot/")),
    "before-manifest-rename": CrashPoint(os, "replace", "before", _match_path(1, "manifest.json")),
    "after-manifest-rename": CrashPoint(os, "replace", "after", _match_path(1, "manifest.json")),
    "after-hot-file-unlink": CrashPoint(os, "unlink", "after", _match_path(0, "/hot/0")),
}


def install_crash_point(point, occurrence):
    """Send SIGKILL to this process when it reaches `point` for the `occurrence`th time."""
    original = getattr(point.target, point.attribute)
    occurrences = count(1)

    def crash_if_reached(phase, args, result=None):
        if phase == point.phase and point.predicate(args, result) and next(occurrences) == occurrence:
            os.kill(os.getpid(), signal.SIGKILL)

    def call_sync(*args, **kwargs):
        crash_if_reached("before", args)
        result = original(*args, **kwargs)
        crash_if_reached("after", args, result)
        return result

    async def call_async(*args, **kwargs):
        crash_if_reached("before", args)
        result = await original(*args, **kwargs)
        crash_if_reached("after", args, result)
        return result

    setattr(point.target, point.attribute, call_async if inspect.iscoroutinefunction(original) else call_sync)


def install_commit_on_fetch():
    """Introduce a bug: commit offsets as soon as their records are fetched."""
    original_getmany = AIOKafkaConsumer.getmany

    async def fetch_and_commit(consumer, **options):
        batches = await original_getmany(consumer, **options)
        offsets = {
            partition: records[-1].offset + 1
            for partition, records in batches.items()
            if "policies" not in partition.topic
        }
        if offsets:
            await consumer.commit(offsets)
        return batches

    AIOKafkaConsumer.getmany = fetch_and_commit


def accelerate_maintenance():
    """Compact, merge outcomes and delete obsolete files every few writes, so short tests cover them."""
    os.environ["TURNOUT_STORE_HOT_FILES"] = "2"
    StoreMaintenance.run_due_tasks = partialmethod(StoreMaintenance.run_due_tasks, grace_s=2)
    patch("analytics.store.merging._MIN_UNMERGED_ROWS", 100).start()
    patch("streams.stages.record.MAINTENANCE_INTERVAL_S", 0.5).start()


def install_disk_full_signals():
    """SIGUSR1 limits the size of every file, including the log, to 1 KiB. SIGUSR2 restores the limit."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    reduced_limits = (1024, original_limits[1])
    signal.signal(signal.SIGUSR1, lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, reduced_limits))
    signal.signal(signal.SIGUSR2, lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, original_limits))


FAULTS = {
    "commit-on-fetch": install_commit_on_fetch,
    "fast-maintenance": accelerate_maintenance,
    "disk-full": install_disk_full_signals,
}

if __name__ == "__main__":
    for fault_spec in sys.argv.pop(1).split(","):
        name, _, occurrence = fault_spec.partition("=")
        if name in FAULTS:
            FAULTS[name]()
        else:
            install_crash_point(CRASH_POINTS[name], int(occurrence or 1))
    main()
