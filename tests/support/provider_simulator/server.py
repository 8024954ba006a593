"""The simulator's HTTP server. It runs in its own thread, so synchronous clients can call it."""

import asyncio
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from functools import partial

import msgspec
import tomli_w
import uvloop
from aiohttp import web

from tests.support.provider_simulator.billing import compute_call_cost, is_same_model
from tests.support.provider_simulator.formats import FORMATS
from tests.support.provider_simulator.records import API_KEY, Call, Reply
from tests.support.provider_simulator.validation import find_request_error, is_authenticated, load_validator

_API_KEY_VARIABLE = "SIMULATOR_API_KEY"
_API_PATHS = {
    "/v1/chat/completions": "chat",
    "/v1beta/openai/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/{version:v1|v1beta}/models/{model}:{method:generateContent|streamGenerateContent}": "gemini",
}


@dataclass
class _Script:
    replies: deque[Reply]
    model: str | None
    contains: str | None
    repeat: bool

    def matches(self, call):
        is_model = self.model is None or is_same_model(self.model, call.model)
        return bool(self.replies) and is_model and (self.contains is None or self.contains in call.prompt)

    def pop_reply(self):
        return self.replies[0] if self.repeat and len(self.replies) == 1 else self.replies.popleft()


class ProviderSimulator:
    """A context manager. A call is billed once it is accepted, and a stream for the output that it sent."""

    def __init__(self, port=0, delay_s=0, is_fast=False):
        self.port = port
        self.delay_s = delay_s
        self.default_reply = Reply()
        self.responder = None  # maps a `Call` that no script matches to a `Reply` or None
        self.calls = []
        self.in_flight_count = 0
        self.max_in_flight_count = 0
        self.environ = {_API_KEY_VARIABLE: API_KEY}
        self._is_fast = is_fast
        self._scripts = []

    def __enter__(self):
        if not self._is_fast:
            load_validator()
        started = Future()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve(started)), daemon=True)
        self._thread.start()
        self.port = started.result()
        return self

    def __exit__(self, *exception_info):
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def base_url(self):
        return f"{self.url}/v1"

    def write_providers_file(self, path, names=("openai", "anthropic", "gemini"), **keys):
        """Write a providers file that points `names` at the simulator. Return `path`."""
        table = {"base_url": self.base_url, "api_key_env": _API_KEY_VARIABLE, "apis": list(FORMATS), **keys}
        path.write_text(tomli_w.dumps({"providers": dict.fromkeys(names, table)}))
        return path

    def script(self, *replies, model=None, contains=None, repeat=False):
        """Answer the next matching calls with `replies`. With `repeat`, the last one is never used up."""
        self._scripts.append(_Script(deque(replies), model, contains, repeat))

    def clear_scripts(self):
        self._scripts = []

    def release(self):
        """Answer the calls that are waiting on `Reply.hold`. Later ones wait again."""
        self._loop.call_soon_threadsafe(self._release_calls)

    def compute_bill(self, prices=None):
        return sum(compute_call_cost(call, prices) for call in list(self.calls))

    def _release_calls(self):
        self._released.set()
        self._released = asyncio.Event()

    async def _serve(self, started):
        self._loop = asyncio.get_running_loop()
        self._stopped = asyncio.Event()
        self._released = asyncio.Event()
        runner = web.AppRunner(
            self._build_app(), access_log=None, handler_cancellation=True, shutdown_timeout=0.01
        )
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", self.port, backlog=4096).start()
        except OSError as error:
            started.set_exception(error)
        else:
            started.set_result(runner.addresses[0][1])
            await self._stopped.wait()
        await runner.cleanup()

    def _build_app(self):
        app = web.Application(client_max_size=2**26)
        for path, api in _API_PATHS.items():
            app.router.add_post(path, partial(self._handle_call, api))
        app.router.add_route("*", "/simulator/{name:calls|bill|script|release}", self._handle_control)
        return app

    async def _handle_control(self, request):
        match request.method, request.match_info["name"]:
            case "GET", "calls":
                return web.json_response([asdict(call) | {"prompt": call.prompt} for call in self.calls])
            case "GET", "bill":
                return web.json_response({"cost_usd": self.compute_bill()})
            case "POST", "script":
                options = await request.json()
                self.script(*(Reply(**fields) for fields in options.pop("replies")), **options)
            case "DELETE", "script":
                self.clear_scripts()
            case "POST", "release":
                self._release_calls()
            case _:
                raise web.HTTPNotFound
        return web.json_response({})

    async def _handle_call(self, api, request):
        call = await _read_call(api, request)
        reply = self._select_reply(call)
        call.status = reply.status
        usage = _build_usage(call, reply)
        # Messages reports the usage of the input before its error event.
        is_rejected = reply.fault == "error_event" and not (
            call.is_stream and (reply.fault_after or api == "messages")
        )
        if reply.status == 200 and not is_rejected:
            call.usage = usage | {"output_tokens": 0} if call.is_stream else usage
        if not self._is_fast:
            self.calls.append(call)
        self.in_flight_count += 1
        self.max_in_flight_count = max(self.max_in_flight_count, self.in_flight_count)
        try:
            if reply.hold:
                await self._released.wait()
            if delay_s := reply.delay_s or self.delay_s:
                await asyncio.sleep(delay_s)
            wire_format = FORMATS[api](call, reply, usage)
            if reply.status != 200:
                headers = {
                    **reply.headers,
                    **({"retry-after": reply.retry_after} if reply.retry_after else {}),
                }
                error = wire_format.build_error(reply.status)
                return web.json_response(error, status=reply.status, headers=headers)
            if call.is_stream:
                return await _write_stream(request, call, reply, wire_format, usage)
            return await _write_response(request, call, reply, wire_format)
        finally:
            self.in_flight_count -= 1
            call.end_time = time.time()

    def _select_reply(self, call):
        if not is_authenticated(call):
            return Reply(status=401, error_message="Incorrect API key provided.")
        if not self._is_fast and (message := find_request_error(call)):
            return Reply(status=400, error_message=message)
        for script in self._scripts:
            if script.matches(call):
                return script.pop_reply()
        return (self.responder and self.responder(call)) or self.default_reply


async def _read_call(api, request):
    try:
        body = msgspec.json.decode(await request.read(), type=dict)
    except ValueError:
        body = {}
    headers = {name.lower(): value for name, value in request.headers.items()}
    if api != "gemini":
        return Call(api, str(body.get("model") or ""), body, headers, body.get("stream") is True)
    is_stream = request.match_info["method"] == "streamGenerateContent"
    if is_stream and request.query.get("alt") != "sse":
        raise web.HTTPNotImplemented(text="expected alt=sse")
    return Call(api, request.match_info["model"], body, headers, is_stream)


def _build_usage(call, reply):
    """Return the usage of the whole answer. The default totals include any parts that `reply` sets."""
    parts = reply.usage
    cache_tokens = parts.get("cache_read_tokens", 0) + parts.get("cache_write_tokens", 0)
    return {
        "input_tokens": len(call.prompt) // 4 + 5 + cache_tokens,
        "output_tokens": reply.count_output_tokens() + parts.get("reasoning_tokens", 0),
        **parts,
    }


async def _write_response(request, call, reply, wire_format):
    document = wire_format.build_error(500) if reply.fault == "error_event" else wire_format.build_response()
    payload = b"<html>Not JSON</html>" if reply.fault == "garbage" else msgspec.json.encode(document)
    if reply.fault not in ("stall", "disconnect", "truncate"):
        call.is_complete = reply.fault is None
        return web.Response(body=payload, content_type="application/json", headers=reply.headers)
    response = web.StreamResponse(headers={"content-type": "application/json"})
    await response.prepare(request)
    await response.write(payload[: len(payload) // 2])
    await _interrupt_response(request, reply.fault)
    return response


async def _write_stream(request, call, reply, wire_format, usage):
    stream = wire_format.build_stream()
    response = web.StreamResponse(headers={"content-type": "text/event-stream", **reply.headers})
    try:
        await response.prepare(request)
        for event in stream.preamble:
            await response.write(event)
        for event in stream.deltas[: reply.fault_after] if reply.fault else stream.deltas:
            call.usage["output_tokens"] += 1
            await response.write(event)
            if reply.chunk_delay_s:
                await asyncio.sleep(reply.chunk_delay_s)
        if reply.fault == "error_event":
            await response.write(wire_format.build_error_event())
        elif reply.fault == "garbage":
            await response.write(b"data: {not JSON\n\n")
        elif reply.fault:
            await _interrupt_response(request, reply.fault)
        else:
            call.usage = usage
            call.is_complete = True
            for event in stream.ending:
                await response.write(event)
    except ConnectionError:
        call.is_complete = False
    return response


async def _interrupt_response(request, fault):
    """Stall or close the connection. For `truncate`, the HTTP response ends normally."""
    if fault == "stall":
        await asyncio.Event().wait()
    elif fault == "disconnect" and request.transport:
        request.transport.close()
