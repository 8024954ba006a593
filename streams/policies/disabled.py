"""The records on the policy topic that disable a model or a provider for all tenants."""

from typing import Literal

from router.events.types import Name
from streams.policies.topic import ExtensionKey, PolicyRecord


class _DisabledKey(ExtensionKey, frozen=True):
    version: Literal["disabled"] = "disabled"
    disabled: Name


class DisabledModels:
    """`names` is sorted, and is replaced on each change, so that another thread can read it."""

    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()

    def apply_record(self, record: PolicyRecord) -> bool:
        """Update `names`, or return False if `record` is of another type."""
        if not (key := _DisabledKey.from_bytes(record.key)):
            return False
        names = {*self.names, key.disabled} if record.value else set(self.names) - {key.disabled}
        self.names = tuple(sorted(names))
        return True


def build_disabled_record(name: str, *, is_disabled: bool) -> PolicyRecord:
    """Return the record that disables `name`, or the tombstone that enables it."""
    return PolicyRecord(
        _DisabledKey(disabled=name).model_dump_json().encode(), b"{}" if is_disabled else None
    )
