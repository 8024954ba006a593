"""A streamed answer."""

from collections.abc import AsyncIterator, Callable

from streams.execution.answers import Answer
from streams.execution.attempt import CANCELED, Attempt
from streams.execution.attempt_tracker import Target
from streams.execution.result import Result
from streams.execution.stream_answers import StreamAnswerReader
from streams.providers.errors import ProviderError


class AnswerStream:
    """If the status of `result` is `ok`, the first output has arrived and `read_chunks` relays it.

    `result` describes the start of the stream: its cost excludes the attempt that is being relayed.
    """

    def __init__(self, result: Result, attempt: Attempt | None = None) -> None:
        self.result = result
        self._attempt = attempt
        self._receive_answer: Callable[[Target, Answer], None] | None = None

    def collect_answer(self, receive_answer: Callable[[Target, Answer], None]) -> None:
        """Call `receive_answer` with the whole answer, if the stream completes."""
        self._receive_answer = receive_answer

    async def read_chunks(self) -> AsyncIterator[bytes]:
        """Yield whole server-sent events. Raises `ProviderError` if the stream breaks."""
        if (attempt := self._attempt) is None:
            return
        reader = StreamAnswerReader(attempt.target.api) if self._receive_answer else None
        try:
            async for chunk in attempt.call.read_chunks():
                if reader:
                    reader.read_events(chunk)
                yield chunk
        except ProviderError as error:
            self._finish_attempt(error.error_class)
            raise
        self._finish_attempt(None)
        if reader and self._receive_answer:
            self._receive_answer(attempt.target, reader.build_answer())

    def close(self) -> None:
        """Cancel the call unless it has ended, and report what it cost."""
        self._finish_attempt(CANCELED)

    def _finish_attempt(self, error_class: str | None) -> None:
        if attempt := self._attempt:
            self._attempt = None
            attempt.finish(error_class)
