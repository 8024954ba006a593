"""Workarounds for aiokafka bugs. They use its private API, so recheck each one when upgrading it."""

from typing import Any, Self

from aiokafka import AIOKafkaConsumer, ConsumerRecord
from aiokafka.conn import AIOKafkaConnection, CloseReason, OAuthAuthenticator
from aiokafka.consumer import fetcher
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.errors import SaslAuthenticationFailed, UnknownMemberIdError
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords, _MemoryRecordsPy

_original_send = AIOKafkaConnection.send
_original_commit_offsets = GroupCoordinator._do_commit_offsets
_original_oauth_step = OAuthAuthenticator.step


class FailFastConsumer(AIOKafkaConsumer):  # type: ignore[misc]
    """A consumer that reports the failure of its background fetch task."""

    async def getmany(self, *partitions: Any, **options: Any) -> Any:
        """Raise the error that ended the fetch task. aiokafka would return empty results indefinitely."""
        fetch_task = self._fetcher.error_future
        if fetch_task.done():
            fetch_task.result()
        return await super().getmany(*partitions, **options)


def patch_closed_socket_writes() -> None:
    """Make a write to a closed socket raise `KafkaConnectionError`, which aiokafka retries.

    uvloop raises `RuntimeError` instead, so a broker crash could stall a consumer permanently.
    """
    AIOKafkaConnection.send = _send_if_open


def _send_if_open(connection: AIOKafkaConnection, *args: Any, **kwargs: Any) -> Any:
    if connection._writer is not None and connection._writer.is_closing():
        connection.close(reason=CloseReason.CONNECTION_BROKEN)  # `send` now raises KafkaConnectionError
    return _original_send(connection, *args, **kwargs)


def patch_token_rejections() -> None:
    """Make a rejected OAUTHBEARER token fail the connection.

    Kafka reports it as a challenge without an error code (RFC 7628), which aiokafka takes for success.
    """
    OAuthAuthenticator.step = _step_unless_rejected


async def _step_unless_rejected(authenticator: OAuthAuthenticator, challenge: bytes | None) -> Any:
    if challenge:
        authenticator._sasl_oauth_token_provider.expire_token()
        raise SaslAuthenticationFailed(
            "the broker rejected the token; check its expiry, issuer, audience and scope"
        )
    return await _original_oauth_step(authenticator, challenge)


def patch_non_member_commits() -> None:
    """Stop a consumer that has lost its group membership from committing offsets.

    aiokafka would commit without a member id. Kafka accepts such a commit while the group is empty, which
    is exactly when an operator may have reset the group's offsets.
    """
    GroupCoordinator._do_commit_offsets = _commit_if_member


async def _commit_if_member(coordinator: GroupCoordinator, *args: Any) -> None:
    if coordinator.generation < 0 and coordinator._subscription.partitions_auto_assigned():
        raise UnknownMemberIdError
    await _original_commit_offsets(coordinator, *args)


def patch_header_name_decoding() -> None:
    """Replace invalid UTF-8 in record header names with U+FFFD, as the Java client does.

    Kafka stores such names, and aiokafka raises on every fetch of the record. It has no hook for this, so two
    of its classes are replaced: when its C parser fails, its Python parser reads the rest of that fetch.
    """
    fetcher.MemoryRecords = _RecordsWithRawData
    fetcher.PartitionRecords = _LenientPartitionRecords


class _RecordsWithRawData(MemoryRecords):  # type: ignore[misc]
    """Keeps the fetched bytes, so that they can be parsed a second time."""

    def __init__(self, raw_data: bytes) -> None:
        super().__init__(raw_data)
        self.raw_data = raw_data


class _LenientPartitionRecords(fetcher.PartitionRecords):  # type: ignore[misc]
    _records: Any
    _records_iterator: Any

    def __next__(self) -> ConsumerRecord:
        try:
            return next(self._records_iterator)
        except UnicodeDecodeError:
            self._records = _LenientRecords(self._records.raw_data, self.next_fetch_offset)
            self._records_iterator = self._unpack_records()
            return next(self._records_iterator)


class _LenientRecords(_MemoryRecordsPy):  # type: ignore[misc]
    """The batches in `raw_data`, beginning with the one that contains `start_offset`."""

    def __init__(self, raw_data: bytes, start_offset: int) -> None:
        super().__init__(raw_data)
        while _LenientBatch(self._next_slice).next_offset <= start_offset:
            self._cache_next()

    def next_batch(self) -> _LenientBatch:
        batch = _LenientBatch(self._next_slice)
        self._cache_next()
        return batch


class _LenientBatch(_DefaultRecordBatchPy):  # type: ignore[misc]
    _buffer: bytearray

    def __iter__(self) -> Self:
        super().__iter__()  # decompresses into `_buffer`
        self._buffer = _LenientBytes(self._buffer)
        return self


class _LenientBytes(bytearray):
    """A buffer whose slices decode with `errors="replace"`."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return _LenientBytes(item) if isinstance(index, slice) else item

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)
