"""Relays a provider's stream to the caller."""

import asyncio
from contextlib import aclosing

from aiohttp import web

from router.events.types import Api
from streams.execution.stream import AnswerStream
from streams.gateway.errors import convert_failure
from streams.providers.errors import ProviderError

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_END_MARKERS = {
    "chat": (b"data: [DONE]",),
    "responses": (b'"response.completed"', b'"response.incomplete"'),
    "messages": (b'"message_stop"',),
}


async def relay_stream(
    request: web.BaseRequest, stream: AnswerStream, api: Api, headers: dict[str, str], timeout_s: float
) -> web.StreamResponse:
    """Write `stream` as the response. A caller that reads nothing for `timeout_s` is disconnected."""
    response = web.StreamResponse(headers=headers | _STREAM_HEADERS)
    try:
        await response.prepare(request)
        last_chunk = await _write_chunks(response, stream, api, timeout_s)
        async with asyncio.timeout(timeout_s):
            await response.write_eof(last_chunk)
    except TimeoutError, ConnectionError:
        if request.transport:
            request.transport.abort()
    return response


async def _write_chunks(
    response: web.StreamResponse, stream: AnswerStream, api: Api, timeout_s: float
) -> bytes:
    """Write all of `stream` but its last chunk, which is returned once the call has ended.

    An SDK disconnects at the last event. Written any earlier, it could cancel a call that is complete.
    """
    markers = _END_MARKERS[api]
    pending = b""
    event_count = 0
    try:
        async with aclosing(stream.read_chunks()) as chunks:  # type: ignore[type-var]
            async for chunk in chunks:
                event_count += chunk.count(b"\ndata:")
                pending += chunk
                if not any(marker in chunk for marker in markers):
                    async with asyncio.timeout(timeout_s):
                        await response.write(pending)
                    pending = b""
    except ProviderError as error:
        failure = convert_failure(error.error_class, stream.result.event["model"], error)
        return pending + failure.encode_event(api, event_count)
    return pending
