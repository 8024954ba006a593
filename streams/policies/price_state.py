"""The state built from the policy topic's price records: the releases, and which of them is in force."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

from router.errors import BadPolicy
from router.pricing.table import PriceTable, SharedPrices, build_price_table, parse_shared_prices
from streams.policies.price_records import PriceKey


@dataclass(slots=True, eq=False)
class PriceRelease:
    key: PriceKey
    shared: SharedPrices | None  # None if the record is invalid
    is_rolled_back: bool = False


class PriceState:
    """`local_prices` apply while none are published. If None, the latest worker's announcement applies."""

    def __init__(self, local_prices: SharedPrices | None = None) -> None:
        self.table_keys: set[PriceKey] = set()
        self._local_prices = local_prices
        self._announced_prices = SharedPrices()
        self._releases: dict[PriceKey, PriceRelease] = {}
        self._tables_by_shared_version: WeakValueDictionary[str, PriceTable] = WeakValueDictionary()

    @property
    def history(self) -> list[PriceRelease]:
        """All releases, newest first."""
        return list(reversed(self._releases.values()))

    @property
    def stack(self) -> list[PriceRelease]:
        """The valid releases that are not rolled back, newest first. The first is in force."""
        return [release for release in self.history if release.shared and not release.is_rolled_back]

    def get_live_table(self) -> PriceTable:
        return next(self.iter_tables())

    def iter_tables(self) -> Iterator[PriceTable]:
        """Yield the table in force, then those that successive rollbacks would restore."""
        published = [release.shared for release in self.stack if release.shared]
        for shared in (*published, self._local_prices or self._announced_prices):
            table = self._tables_by_shared_version.get(shared.version) or build_price_table(shared)
            self._tables_by_shared_version[shared.version] = table
            yield table

    def apply_record(self, key: PriceKey, value: bytes | None) -> None:
        """Update the state. Raise `BadPolicy` for an invalid release, which is kept as history."""
        match key.prices, value:
            case "table", None:
                self.table_keys.discard(key)
            case "table", _:
                self.table_keys.add(key)
            case "announcement", bytes(payload):
                with suppress(BadPolicy):  # from a newer worker; it affects no other worker
                    self._announced_prices = parse_shared_prices(payload)
            case "rollback", bytes() if release := self._releases.get(key.replace_type("release")):
                release.is_rolled_back = True
            case "release", None:
                self._releases.pop(key, None)
            case "release", bytes(payload) if key not in self._releases:
                release = PriceRelease(key, None)
                self._releases[key] = release
                release.shared = parse_shared_prices(payload)
