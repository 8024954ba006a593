"""The records about prices on the policy topic."""

import zlib
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import AwareDatetime

from router.errors import BadPolicy
from router.events.types import Name
from router.pricing.table import PriceTable, SharedPrices, parse_price_table
from streams.policies.topic import ExtensionKey, PolicyRecord

_MAX_DECOMPRESSED_BYTES = 32 * 1024 * 1024


class PriceKey(ExtensionKey, frozen=True):
    """`prices` is the record's type.

    An announcement carries a worker's own `--prices`. A table carries all the prices that a worker routes
    with, so that the store can archive them.
    """

    prices: Literal["release", "rollback", "announcement", "table"]
    version: Name
    shared: Name | None = None  # of a table: the version of its shared prices
    at: AwareDatetime | None = None  # of a release and its rollback: the publication time

    @classmethod
    def from_table(cls, table: PriceTable) -> Self:
        return cls(prices="table", version=table.version, shared=table.shared.version)

    def replace_type(self, record_type: Literal["release", "rollback"]) -> Self:
        return self.model_copy(update={"prices": record_type})

    def build_record(self, value: bytes | None) -> PolicyRecord:
        return PolicyRecord(self.model_dump_json(exclude_none=True).encode(), value)


def build_price_release_record(shared: SharedPrices) -> PolicyRecord:
    key = PriceKey(prices="release", version=shared.version, at=datetime.now(UTC))
    return key.build_record(shared.to_json())


def build_price_announcement_record(shared: SharedPrices) -> PolicyRecord:
    return PriceKey(prices="announcement", version=shared.version).build_record(shared.to_json())


def build_price_table_record(table: PriceTable) -> PolicyRecord:
    return PriceKey.from_table(table).build_record(zlib.compress(table.to_json()))


def decode_price_table(value: bytes) -> PriceTable:
    """Parse the value of a table record. Raises `BadPolicy`."""
    try:
        return parse_price_table(zlib.decompressobj().decompress(value, _MAX_DECOMPRESSED_BYTES))
    except zlib.error as error:
        raise BadPolicy(f"price table: {error}") from None
