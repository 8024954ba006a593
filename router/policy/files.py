"""Reads and writes TOML and JSON configuration documents of a bounded size."""

import tomllib
from collections.abc import Hashable
from pathlib import Path
from typing import Any, cast
lazy import shutil

from pydantic import ValidationError
from pydantic_core import from_json

from router.errors import BadPolicy, format_validation_error
from router.events.validation import build_validator

# Comments and whitespace make a file larger than its serialized content.
_MAX_FILE_BYTES = 4_000_000


def is_json_path(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def read_document(path: Path) -> dict[str, Any]:
    """Read `path` as JSON if it ends in `.json`, and as TOML otherwise. Raises `BadPolicy`."""
    try:
        check_size(path.stat().st_size, _MAX_FILE_BYTES, str(path))
        text = path.read_text(encoding="utf-8-sig")
        if not text.strip():  # valid TOML, but it would silently select the built-in providers or prices
            raise BadPolicy(f"{path}: the file is empty")
        data = from_json(text, allow_inf_nan=False) if is_json_path(path) else tomllib.loads(text)
    except BadPolicy:
        raise  # a subclass of ValueError, which is caught below
    except UnicodeDecodeError as error:
        raise BadPolicy(f"{path}: expected UTF-8, got an invalid byte at offset {error.start}") from None
    except OSError as error:
        raise BadPolicy(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadPolicy(f"{path}: not valid {'JSON' if is_json_path(path) else 'TOML'}: {error}") from None
    if not isinstance(data, dict):
        raise BadPolicy(f"{path}: expected a JSON object, got {type(data).__name__}")
    return data


def write_document(content: bytes, path: Path) -> None:
    """Write `content` to `path`, following symlinks. An existing regular file is replaced atomically."""
    if not path.is_file():
        path.write_bytes(content)  # a new file, or a pipe or device, which a rename would replace
        return
    target_path = path.resolve()
    temporary_path = target_path.with_name(f".{target_path.name}.tmp")
    temporary_path.touch(0o600)  # the target may be private
    temporary_path.write_bytes(content)
    shutil.copymode(target_path, temporary_path)
    temporary_path.replace(target_path)


def decode_document(payload: bytes, max_bytes: int, source: str) -> Any:
    """Decode a JSON `payload`, or raise `BadPolicy` with a message that starts with `source`."""
    check_size(len(payload), max_bytes, source)
    try:
        return from_json(payload, allow_inf_nan=False)
    except ValueError as error:
        raise BadPolicy(f"{source}: not valid JSON: {error}") from None


def validate_document[T](schema: type[T], data: Any, source: str) -> T:
    """Validate `data` against `schema`, or raise `BadPolicy` with a message that starts with `source`."""
    validate = build_validator(cast(Hashable, schema))
    try:
        document: T = validate(data)
    except ValidationError as error:
        raise BadPolicy(f"{source}: {format_validation_error(error)}") from None
    return document


def check_size(size: int, max_bytes: int, source: str) -> None:
    if size > max_bytes:
        raise BadPolicy(f"{source}: size {size} bytes exceeds the limit of {max_bytes} bytes")
