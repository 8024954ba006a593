"""OpenAI batch files. An input line has the prompt, and the output line with its `custom_id` the usage."""

import sqlite3
from collections.abc import Iterator
from datetime import datetime

from analytics.audit.calls import LoggedCall, select_body
from analytics.audit.sources.base import TENANT_KEYS, WORKLOAD_KEY, Source
from analytics.audit.values import Row, read_count, read_name, read_object, read_timestamp
from router.apis.usage import convert_usage
from router.errors import BadEvent
from router.events.codec import encode_json
from router.events.validation import decode_json
from router.pricing.rates import Usage

BATCH_TIER = "batch"
_GENERATION_URLS = ("/chat/completions", "/responses", "/completions")
_GENERATION_OBJECTS = (None, "chat.completion", "response", "text_completion")

_SCHEMA = """
CREATE TABLE inputs (custom_id TEXT, file_name TEXT, position TEXT, line BLOB);
CREATE TABLE outputs (custom_id TEXT, file_name TEXT, position TEXT, line BLOB);
"""
# Batches often reuse ids such as `request-1`, so an id's nth input is paired with its nth output.
_JOIN_SCRIPT = """
CREATE TABLE input_ranks AS
    SELECT custom_id, row_number() OVER (PARTITION BY custom_id ORDER BY rowid) AS rank, rowid AS id
    FROM inputs;
CREATE TABLE output_ranks AS
    SELECT custom_id, row_number() OVER (PARTITION BY custom_id ORDER BY rowid) AS rank, rowid AS id
    FROM outputs;
CREATE INDEX output_rank_index ON output_ranks (custom_id, rank);
"""
_JOIN_QUERY = """
SELECT coalesce(outputs.file_name, inputs.file_name), coalesce(outputs.position, inputs.position),
    inputs.line, outputs.line, input_ranks.rank > 1
FROM input_ranks FULL JOIN output_ranks USING (custom_id, rank)
LEFT JOIN inputs ON inputs.rowid = input_ranks.id
LEFT JOIN outputs ON outputs.rowid = output_ranks.id
"""


class BatchJoiner:
    """Pairs input and output lines from any files, in a temporary database on disk."""

    def __init__(self) -> None:
        self.reused_id_count = 0
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)

    def add_line(self, row: Row, file_name: str, position: str) -> None:
        if (custom_id := read_name(row, "custom_id")) is None:
            raise BadEvent("custom_id: expected a string, got none")
        body = read_object(row, "body")
        response = read_object(row, "response")
        if body:
            self._insert("inputs", custom_id, file_name, position, row | {"body": body, "response": None})
        if response or row.get("error"):
            answer = read_object(response, "body")
            kept = {
                key: answer.get(key) for key in ("id", "object", "model", "created", "created_at", "usage")
            }
            fields = {"custom_id": custom_id, "id": row.get("id"), "has_error": bool(row.get("error"))}
            self._insert(
                "outputs", custom_id, file_name, position, fields | {"response": response | {"body": kept}}
            )
        elif not body:
            raise BadEvent("expected `body`, `response` or `error`, got none")

    def iter_rows(self) -> Iterator[tuple[str, str, Row]]:
        """Yield the file name, the position and the merged fields of each request."""
        self._db.executescript(_JOIN_SCRIPT)
        for file_name, position, input_line, output_line, is_reused in self._db.execute(_JOIN_QUERY):
            self.reused_id_count += bool(is_reused)
            yield file_name, position, decode_json(input_line or b"{}") | decode_json(output_line or b"{}")

    def close(self) -> None:
        self._db.close()

    def _insert(self, table: str, custom_id: str, file_name: str, position: str, fields: Row) -> None:
        values = (custom_id, file_name, position, encode_json(fields))
        self._db.execute(f"INSERT INTO {table} VALUES (?, ?, ?, ?)", values)


def read_call(row: Row, default_ts: datetime) -> LoggedCall:
    """Read a row of `BatchJoiner.iter_rows`."""
    request = read_object(row, "body")
    response = read_object(row, "response")
    answer = read_object(response, "body")
    usage = read_object(answer, "usage")
    counts = convert_usage("responses" if "input_tokens" in usage else "chat", _read_counts(usage))
    counts = {"input_tokens": 0, "output_tokens": 0} | counts | {"service_tier": BATCH_TIER}
    metadata = read_object(request, "metadata")
    url = read_name(row, "url") or _GENERATION_URLS[0]
    is_generation = url.endswith(_GENERATION_URLS) and answer.get("object") in _GENERATION_OBJECTS
    response_id = read_name(answer, "id") or read_name(row, "id")
    return LoggedCall(
        response_id and f"{row['custom_id']}/{response_id}",
        read_name(answer, "model") or read_name(request, "model"),
        Usage(read_timestamp(answer, default_ts, "created", "created_at"), **counts),
        body=select_body(request) if is_generation else None,
        tenant=read_name(metadata, *TENANT_KEYS),
        workload=read_name(metadata, WORKLOAD_KEY),
        is_generation=is_generation,
        is_failed=bool(row.get("has_error")) or read_count(response, "status_code") >= 400,
    )


def _read_counts(usage: Row) -> Row:
    """Parse the token counts in `usage` and its details, because `convert_usage` reads text as 0."""
    counts = dict(usage)
    for key in usage:
        if key.endswith("_tokens"):
            counts[key] = read_count(usage, key)
        elif key.endswith("_tokens_details"):
            counts[key] = _read_counts(read_object(usage, key))
    return counts


SOURCE = Source(read_call, ("custom_id", "id", "method", "url", "body", "response", "error"))
