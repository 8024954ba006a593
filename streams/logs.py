"""Structured logging to standard error. No log line contains a prompt or a secret."""

import logging
import os
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import structlog
from structlog.typing import Processor

from streams.settings import Settings

_STDERR_FD = 2
_LIBRARY_LOG_INTERVAL_S = 30


def configure_logging(settings: Settings) -> None:
    is_terminal = sys.stderr.isatty()
    processors: list[Processor] = [structlog.processors.add_log_level]
    if settings.log_format == "text" or (settings.log_format == "auto" and is_terminal):
        processors.append(structlog.processors.TimeStamper("iso", key="timestamp"))
        processors.append(structlog.dev.ConsoleRenderer(colors=is_terminal))
    else:
        processors.append(structlog.processors.TimeStamper("iso", key="ts"))
        processors.append(structlog.processors.JSONRenderer())
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=_StderrLogger,
    )
    # Libraries log at WARNING regardless of `log_level`: aiokafka's debug messages include record values.
    logging.basicConfig(level=logging.WARNING, handlers=[_RateLimitedHandler()], force=True)


def format_error_location(error: BaseException, max_frames: int = 20) -> str:
    """Return the type and innermost frames of `error`. Its message is omitted: it may contain a prompt."""
    frames = reversed(traceback.extract_tb(error.__traceback__)[-max_frames:])
    locations = (f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}" for frame in frames)
    return f"{type(error).__name__} at {', from '.join(locations)}"


class _StderrLogger:
    """Discards a line that cannot be written, so that a full log disk does not stop routing."""

    def write_line(self, line: str) -> None:
        # Unbuffered: a failed line left in a buffer would fail the flush at exit and change the exit status.
        with suppress(OSError):
            os.write(_STDERR_FD, f"{line}\n".encode(errors="replace"))

    debug = info = warning = error = write_line


class _RateLimitedHandler(logging.Handler):
    """Forwards library logs to structlog, at most once per `_LIBRARY_LOG_INTERVAL_S` per call site.

    aiokafka logs every retry, ten times a second.
    """

    def __init__(self) -> None:
        super().__init__()
        self._last_emit_times: dict[tuple[str, int], float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        call_site = (record.pathname, record.lineno)
        now = time.monotonic()
        last_emit_time = self._last_emit_times.get(call_site)
        if last_emit_time is not None and now - last_emit_time < _LIBRARY_LOG_INTERVAL_S:
            return
        self._last_emit_times[call_site] = now
        error = record.exc_info[1] if record.exc_info else None
        fields = {"error": format_error_location(error)} if error else {}
        # First line only: asyncio appends object reprs, which may contain record values.
        message = record.getMessage().partition("\n")[0]
        structlog.get_logger().warning(message, logger=record.name, **fields)
