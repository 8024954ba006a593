"""Reads events from JSON Lines: a plain file, a gzip file, or `-` for standard input."""

import codecs
import gzip
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from io import BufferedIOBase
from itertools import islice
from pathlib import Path
from stat import S_ISDIR

from router.errors import BadEvent, TurnoutError
from router.events.codec import MAX_EVENT_BYTES
from router.lines import split_lines

CSV_SUFFIX = re.compile(r"\.[ct]sv(\.gz)?$", re.IGNORECASE)


def require_file(path: str) -> None:
    """Raise `OSError` if `path` does not exist, or `TurnoutError` if it is a directory.

    Commands call this before they create a topic or store, so that a mistyped path has no side effects.
    """
    if path != "-" and S_ISDIR(Path(path).stat().st_mode):
        raise TurnoutError(f"{path} is a directory; expected a file")


class JsonlReader[Event]:
    """Yields `parse(payload, position, start_time)` for each non-blank line of `path`.

    An invalid line is skipped and reported on standard error with its line number.
    Call `raise_if_invalid` after iterating to fail the command.
    """

    def __init__(
        self,
        path: str | Path,
        parse: Callable[[bytes, str, datetime], Event],
        max_bytes: int = MAX_EVENT_BYTES,
    ) -> None:
        self._path = str(path)
        self._parse = parse
        self._max_bytes = max_bytes
        self.valid_count = 0
        self.invalid_count = 0

    def __iter__(self) -> Iterator[Event]:
        start_time = datetime.now(UTC)
        for line_number, payload in self._read_lines():
            try:
                if len(payload) > self._max_bytes:
                    raise BadEvent(f"size exceeds the limit of {self._max_bytes} bytes")
                # The position excludes blank lines, so that they do not change derived ids.
                event = self._parse_payload(payload, str(self._total_count + 1), start_time)
            except BadEvent as error:
                self.invalid_count += 1
                cause = str(error).replace(" at line 1 column ", " at column ")
                print(f"{self._path}, line {line_number}: {cause}", file=sys.stderr)
            else:
                self.valid_count += 1
                yield event

    def raise_if_invalid(self) -> None:
        """Raise `TurnoutError` if any line was skipped."""
        if self.invalid_count:
            counts = f"{self.invalid_count} of {self._total_count}"
            raise TurnoutError(f"{self._path}: {counts} lines were skipped")

    @property
    def _total_count(self) -> int:
        return self.valid_count + self.invalid_count

    def _parse_payload(self, payload: bytes, position: str, start_time: datetime) -> Event:
        return self._parse(payload, position, start_time)

    def _read_lines(self) -> Iterator[tuple[int, bytes]]:
        try:
            with self._open_file() as file:
                yield from self._split_lines(file)
        except (OSError, EOFError, zlib.error) as error:
            raise TurnoutError(f"{self._path}: {getattr(error, 'strerror', None) or error}") from None

    def _open_file(self) -> BufferedIOBase:
        if self._path == "-":
            # Not `sys.stdin.buffer`: Python aborts at exit if another thread is blocked reading it.
            return open(sys.stdin.fileno(), "rb", closefd=False)
        return gzip.open(self._path) if self._path.lower().endswith(".gz") else Path(self._path).open("rb")

    def _split_lines(self, file: BufferedIOBase) -> Iterator[tuple[int, bytes]]:
        lines = split_lines(file, self._max_bytes)
        for line_number, payload in islice(lines, 1):
            # Otherwise a pipe's writer may send nothing more until it has the result of this line.
            following = file.peek(1) if payload in (b"{", b"[", b"[{") else b""  # type: ignore[attr-defined]
            if cause := self._detect_format_error(payload, following):
                raise TurnoutError(f"{self._path}: {cause}")
            yield line_number, payload
        yield from lines

    def _detect_format_error(self, first_line: bytes, following: bytes) -> str | None:
        """Return one error message for a file in which every line would be invalid.

        `following` is the start of the text after `first_line`, if that line only opens a JSON value.
        """
        if first_line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "expected UTF-8, got UTF-16"
        if first_line.startswith(b"\x1f\x8b"):
            return "expected JSON Lines, got gzip data; name the file *.gz, or pipe it through zcat"
        if first_line.startswith(b"PAR1"):
            return "expected JSON Lines, got Parquet"
        if b"}\r{" in first_line:
            return "expected LF or CRLF line endings, got CR"
        if first_line == b"[" or (first_line.startswith(b"[{") and not first_line.endswith(b"]")):
            return "expected JSON Lines, got a JSON array; convert it with jq -c '.[]'"
        if first_line == b"{":
            return "expected JSON Lines, got indented JSON; convert it with jq -c ."
        if CSV_SUFFIX.search(self._path) and not first_line.startswith(b"{"):
            return "expected JSON Lines, got CSV"
        return None
