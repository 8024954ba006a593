"""Reads outcomes from JSON Lines, or from CSV as spreadsheets save it."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from router.errors import BadEvent, TurnoutError, format_keys
from router.events.codec import decode_event, encode_json, validate_outcome
from router.events.outcome import Outcome
from router.jsonl import CSV_SUFFIX, JsonlReader
from router.lines import limit_empty_lines
from router.spreadsheet_numbers import infer_decimal_mark, parse_number

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_SAMPLE_CHARS = 1024 * 1024
_JSON_LINE = re.compile(r"^\s*[{\[]", re.MULTILINE)
_NULL_CELLS = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"})
_ROUNDED_ID = re.compile(r"\d(?:[.,]\d+)?E\+\d+")
_SUMMARY_LABEL = re.compile(r"(?:grand |sub-?)?totals?:?|(?:sum|average|mean):?", re.IGNORECASE)
_TEXT_FIELDS = (
    *("decision_id", "model", "error", "shadow", "service_tier", "is_usage_estimated"),
    *("failed_check", "council_role", "rater", "rating_call_id"),
)
_FIELDS_BY_HEADING = {name.replace("_", ""): name for name in Outcome.__annotations__ if name != "council"}
_NUMBER_FIELDS = frozenset(_FIELDS_BY_HEADING.values()).difference(_TEXT_FIELDS)


class OutcomeFileReader[Event](JsonlReader[Event]):
    """Like `JsonlReader`, but passes each row of a CSV file to `parse` as a JSON outcome."""

    _convert_row: Callable[[bytes], bytes] | None = None

    def _parse_payload(self, payload: bytes, position: str, start_time: datetime) -> Event:
        converted = self._convert_row(payload) if self._convert_row else payload
        return super()._parse_payload(converted, position, start_time)

    def _split_lines(self, file: io.BufferedIOBase) -> Iterator[tuple[int, bytes]]:
        head: bytes = file.peek(io.DEFAULT_BUFFER_SIZE)  # type: ignore[attr-defined]
        if head.startswith(b"PK\x03\x04"):
            raise TurnoutError(f"{self._path}: expected CSV or JSON Lines, got a workbook; save it as CSV")
        encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        text = head.decode(encoding, "replace")
        first_line = text.lstrip()[:1]
        is_csv = CSV_SUFFIX.search(self._path) or (
            "decisionid" in _normalize_heading(text) and not _JSON_LINE.search(text)
        )
        if not is_csv or first_line in ("", "{"):
            yield from super()._split_lines(file)
            return
        # Field values are ASCII, so a legacy code page affects only the columns that are ignored.
        with io.TextIOWrapper(file, encoding, errors="replace", newline="") as text_file:  # type: ignore[type-var]
            yield from self._split_rows(limit_empty_lines(self._read_text_lines(text_file), self._path))

    def _read_text_lines(self, file: io.TextIOBase) -> Iterator[str]:
        while line := file.readline(self._max_bytes + 1):
            if len(line) > self._max_bytes:
                raise TurnoutError(f"{self._path}: a line exceeds the limit of {self._max_bytes} characters")
            yield line

    def _split_rows(self, lines: Iterator[str]) -> Iterator[tuple[int, bytes]]:
        """Yield the cells of each row as a JSON object, with the number of the row's first line."""
        csv.field_size_limit(max(csv.field_size_limit(), self._max_bytes))
        sample = _read_sample(lines)
        delimiter, header_index, names = self._find_header(sample)
        sample_rows = _parse_rows(sample[header_index + 1 :], delimiter)
        number_cells = (
            cell
            for row in sample_rows
            for name, cell in zip(names, row, strict=False)
            if name in _NUMBER_FIELDS
        )
        self._convert_row = partial(_convert_row, names, infer_decimal_mark(number_cells, delimiter))
        rows = _parse_rows(chain(sample[header_index:], lines), delimiter, strict=True)
        line_number = header_index + 1
        try:
            header = next(rows)
            line_number = header_index + rows.line_num + 1
            for row in rows:
                if row != header and any(map(str.strip, row)):
                    yield line_number, encode_json({"cells": row})
                line_number = header_index + rows.line_num + 1
        except csv.Error as error:
            raise TurnoutError(f"{self._path}, line {line_number}: invalid CSV quoting: {error}") from None

    def _find_header(self, lines: list[str]) -> tuple[str, int, list[str]]:
        """Return the delimiter, the index of the header line, and the field or heading of each column."""
        for index in range(len(lines)):
            for delimiter in _DELIMITERS:
                headings: list[str] = next(_parse_rows(lines[index:], delimiter), [])
                names = [_FIELDS_BY_HEADING.get(_normalize_heading(cell), cell.strip()) for cell in headings]
                if "decision_id" not in names or len(names) == 1:
                    continue
                if repeated := {name for name in _FIELDS_BY_HEADING.values() if names.count(name) > 1}:
                    raise TurnoutError(f"{self._path}: expected one column for {min(repeated)}, got several")
                return delimiter, index, names
        headings = re.split(f"[{_DELIMITERS}]", lines[0])
        raise TurnoutError(
            f"{self._path}: expected a header row with decision_id and a measurement such as quality, "
            f"got the keys {format_keys([heading.strip() for heading in headings])}"
        )


def _read_sample(lines: Iterator[str]) -> list[str]:
    sample = []
    char_count = 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        char_count += len(line)
        if char_count > _SAMPLE_CHARS:
            break
    return sample


def _parse_rows(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Reader:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _convert_row(names: list[str], decimal_mark: str | None, payload: bytes) -> bytes:
    cells = [cell.strip() for cell in decode_event(payload)["cells"]]
    if any(cells[len(names) :]):
        raise BadEvent(f"expected {len(names)} cells, got {len(cells)}; quote a value that has a delimiter")
    fields: dict[str, Any] = dict.fromkeys(filter(None, names))
    for name, cell in zip(names, cells, strict=False):
        if cell.lower() in _NULL_CELLS:
            continue
        if name in _NUMBER_FIELDS:
            fields[name] = parse_number(name, cell, decimal_mark)
        elif name in _TEXT_FIELDS:
            fields[name] = cell
    if _ROUNDED_ID.fullmatch(fields["decision_id"] or ""):
        raise BadEvent(
            f"decision_id: expected an id, got the rounded number {fields['decision_id']}; "
            "format the column as text"
        )
    if _SUMMARY_LABEL.fullmatch(fields["decision_id"] or ""):
        raise BadEvent(f"decision_id: expected an id, got {fields['decision_id']!r}; delete the summary row")
    outcome = validate_outcome(fields)
    return encode_json({name: value for name, value in outcome.items() if value is not None})
