"""The manifest lists a store's files. Replacing it atomically commits a change.

`field(name=...)` gives the JSON key, which is part of the stored format, where the attribute differs.
"""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from msgspec import DecodeError, Struct, field, json

from analytics.store.errors import StoreError, StoreNotFoundError

STORE_FORMAT = 2

type TimeRange = tuple[datetime, datetime]


class Segment(Struct, frozen=True):
    """An immutable Parquet file."""

    name: str
    schema_id: str = field(name="schema")
    row_count: int = field(name="rows")
    byte_count: int = field(name="bytes")
    # The earliest retention time of any row. For decisions, also a lower bound on `ts`.
    min_time: datetime = field(name="first")
    max_time: datetime = field(name="last")
    min_prompt_time: datetime | None = field(default=None, name="first_prompt")
    gaps: tuple[TimeRange, ...] = ()  # open intervals that contain no row's `ts`
    # Merged segments only: the policies and price tables of its decisions that were not stored at the merge.
    missing_versions: tuple[str, ...] = ()

    def iter_time_ranges(self) -> Iterator[TimeRange]:
        """Yield the closed intervals from `min_time` to `max_time` that lie between `gaps`."""
        bounds = [self.min_time, *(bound for gap in self.gaps for bound in gap), self.max_time]
        return zip(bounds[::2], bounds[1::2], strict=True)


class TableManifest(Struct):
    """A table's rows are those of its segments and of its hot files numbered above `watermark`."""

    schema_id: str = field(name="schema")
    watermark: int = 0
    segments: list[Segment] = []
    # Outcomes only: segments that also have a file of merged attempts. No decision spans two of them.
    merged_segments: list[Segment] = field(default_factory=list, name="settled")
    # The modification time of the hot file numbered `watermark`.
    watermark_time: datetime | None = field(default=None, name="packed_write")
    # Outcomes only, as of the last merge: the parts that had no decision, and the number of decisions.
    orphan_row_count: int = 0
    decision_count: int = 0

    @property
    def all_segments(self) -> list[Segment]:
        return [*self.segments, *self.merged_segments]


class TombstoneFile(Struct, frozen=True):
    name: str
    key_count: int
    created_at: datetime
    expiry_cutoff: datetime | None  # None for erased rows


class Manifest(Struct):
    format: int = STORE_FORMAT
    snapshot_number: int = field(default=0, name="snapshot")
    # The catalog contains absolute paths, so it is valid only while the store is in this directory.
    directory: str = field(default="", name="folder")
    views_hash: str = field(default="", name="views")
    tables: dict[str, TableManifest] = {}
    tombstones: list[TombstoneFile] = []
    expired_before: datetime | None = None  # decisions with an earlier `ts` are not stored


class _FormatHeader(Struct):
    format: int


def read_manifest(path: Path) -> Manifest:
    """Raise `StoreNotFoundError` if `path` is missing, and `StoreError` if it is invalid or too new."""
    try:
        content = path.read_bytes()
        stored_format = json.decode(content, type=_FormatHeader).format
        if stored_format > STORE_FORMAT:
            raise StoreError(
                f"the store at {path.parent} has format {stored_format}, "
                f"expected at most {STORE_FORMAT}; upgrade Turnout"
            )
        return json.decode(content, type=Manifest)
    except FileNotFoundError, NotADirectoryError:
        raise StoreNotFoundError(path.parent) from None
    except DecodeError as error:
        raise StoreError(f"{path} is damaged; restore a backup: {error}") from None
