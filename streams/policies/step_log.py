"""Decides by the topic's order which of a tenant's rollout steps take effect.

A step names the tenant's latest record as its author saw it, and is void if another record came between.
Every reader therefore agrees on one winner, without a lock. An operator's record is never void.
"""

from xxhash import xxh3_64_hexdigest

from router.events.rollout_step import RolloutStep
from streams.policies.controls import NO_CONTROLS, Controls
from streams.policies.step_records import StepEntry, StepKey
from streams.policies.topic import PolicyKey


class StepLog:
    """One tenant's steps. Tombstones are applied, so it is the same before and after compaction."""

    def __init__(self) -> None:
        self.steps: dict[StepKey, RolloutStep] = {}  # oldest first
        self.void_keys: set[StepKey] = set()
        self.latest_entry: StepEntry | None = None
        self.controls: Controls = NO_CONTROLS  # replaced on each change, so that another thread can read it
        self._record_ids: dict[str, None] = {}  # an ordered set

    @property
    def head(self) -> str | None:
        """Identifies the latest record that took effect."""
        return next(reversed(self._record_ids), None)

    @property
    def is_overridden(self) -> bool:
        """Whether an operator has published or rolled back since the latest step."""
        return self.latest_entry is not None and self.head != self.latest_entry.step["step_id"]

    def add_manual_record(self, key: PolicyKey) -> None:
        self.remove_manual_record(key)
        self._record_ids[xxh3_64_hexdigest(key.to_bytes())] = None
        self.controls = NO_CONTROLS

    def remove_manual_record(self, key: PolicyKey) -> None:
        self._record_ids.pop(xxh3_64_hexdigest(key.to_bytes()), None)

    def add_step(self, entry: StepEntry) -> bool:
        """Return whether the step takes effect."""
        if entry.key in self.steps:
            return False
        is_expired = entry.after is not None and entry.after not in self._record_ids
        is_newest = self.latest_entry is None or entry.sequence > self.latest_entry.sequence
        if not is_newest or not (entry.after == self.head or is_expired):
            self.void_keys.add(entry.key)
            return False
        self.steps[entry.key] = entry.step
        self._record_ids[entry.key.step] = None
        self.latest_entry = entry
        self.controls = entry.state.controls
        return True

    def remove_step(self, key: StepKey) -> None:
        self.void_keys.discard(key)
        self.steps.pop(key, None)
        self._record_ids.pop(key.step, None)
