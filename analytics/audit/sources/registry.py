"""The reader of each log format, and the matching of a table's headings to its columns."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from analytics.audit.sources import langfuse, litellm, openai_batch, opentelemetry
from router.log_formats import LogFormat, detect_log_format

SOURCES = {
    LogFormat.LITELLM: litellm.SOURCE,
    LogFormat.OPENAI_BATCH: openai_batch.SOURCE,
    LogFormat.OPENTELEMETRY: opentelemetry.SOURCE,
    LogFormat.LANGFUSE: langfuse.SOURCE,
}
EXPECTED_FORMATS = "LiteLLM spend logs, OpenTelemetry GenAI spans, a Langfuse export or an OpenAI batch file"


class Columns(NamedTuple):
    names: list[str]
    number_names: list[str]


def resolve_columns(headings: Sequence[str]) -> Columns | None:
    """Return `headings` as their tool spells them, or None if they are not those of a known log."""
    for log_format, source in SOURCES.items():
        known_names = {_normalize_heading(name): name for name in source.columns}
        names = [
            heading if heading in source.columns else known_names.get(_normalize_heading(heading), heading)
            for heading in map(str.strip, headings)
        ]
        if detect_log_format(names) is log_format:
            numbers = [name for name in names if name.removeprefix("attributes.") in source.number_columns]
            return Columns(names, numbers)
    return None


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())
