"""Store errors. Only `StoreBusyError` and `StoreUnwritableError` are retryable."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from router.errors import TurnoutError


class StoreError(TurnoutError):
    """Base class of store errors. Not retryable unless a subclass says so."""


class StoreNotFoundError(StoreError):
    def __init__(self, directory: Path) -> None:
        if directory.is_file():
            hint = "expected a store directory, got a file"
        else:
            hint = (
                "pass a store directory with --store, "
                "or create one with `turnout worker`, `turnout load` or `turnout demo`"
            )
        super().__init__(f"no store at {directory}; {hint}")


class StoreCorruptedError(StoreError):
    def __init__(self, directory: Path, cause: Exception | str) -> None:
        super().__init__(f"the store at {directory} is damaged; restore a backup: {cause}")


class StoreBusyError(StoreError):
    """Another process holds a lock. No data was lost, so the operation can be retried."""


class StoreUnwritableError(StoreError):
    """The disk is full or failing. No data was lost, so the operation can be retried."""


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Re-raise I/O errors as `StoreUnwritableError`, and invalid Parquet as `StoreCorruptedError`."""
    try:
        yield
    except (OSError, duckdb.OperationalError, duckdb.FatalException) as error:
        raise StoreUnwritableError(f"cannot write to the store at {directory}: {error}") from error
    except (pa.ArrowInvalid, duckdb.InvalidInputException) as error:
        raise StoreCorruptedError(directory, error) from error


@contextmanager
def translate_read_errors(directory: Path) -> Iterator[None]:
    """Raise `StoreCorruptedError` if a file that the manifest lists is missing or invalid."""
    try:
        yield
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise StoreCorruptedError(directory, error) from error
