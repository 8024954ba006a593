"""Loads the installed library's snapshot through a file cache: importing the library takes up to a second."""

import contextlib
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import msgspec
from platformdirs import user_cache_path
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from router.pricing.snapshot import Snapshot
lazy from router.pricing.conversion import convert_library

_PACKAGE_DIRECTORY = Path(__file__).parent
_CONVERTER_MODULES = ("conversion.py", "rates.py", "snapshot.py")


@cache
def load_installed_snapshot() -> Snapshot:
    return load_snapshot(user_cache_path("turnout", appauthor=False))


def load_snapshot(cache_directory: Path) -> Snapshot:
    """Read the snapshot from `cache_directory`, or rebuild it if the file is absent, stale or corrupt."""
    data_path = _find_library_data()
    path = cache_directory / f"prices-{xxh3_64_hexdigest(bytes(data_path) + bytes(_PACKAGE_DIRECTORY))}.cache"
    fingerprint = _compute_fingerprint(data_path)
    with contextlib.suppress(OSError):
        checksum, _, payload = path.read_bytes().partition(b"\n")
        if checksum == _compute_checksum(fingerprint, payload):
            return msgspec.json.decode(payload, type=Snapshot)
    snapshot = convert_library()
    payload = msgspec.json.encode(snapshot)
    with contextlib.suppress(OSError):  # a read-only file system only makes start-up slower
        cache_directory.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}.tmp")
        temporary_path.write_bytes(_compute_checksum(fingerprint, payload) + b"\n" + payload)
        temporary_path.replace(path)
    return snapshot


def _find_library_data() -> Path:
    spec = find_spec("genai_prices")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'genai_prices'", name="genai_prices")
    return Path(spec.origin).with_name("data.py")


def _compute_fingerprint(data_path: Path) -> bytes:
    """Identify the library's data and the code that converts it."""
    paths = [data_path, *(_PACKAGE_DIRECTORY / name for name in _CONVERTER_MODULES)]
    return b"".join(xxh3_64_digest(path.read_bytes()) for path in paths)


def _compute_checksum(fingerprint: bytes, payload: bytes) -> bytes:
    return xxh3_64_hexdigest(fingerprint + payload).encode()
