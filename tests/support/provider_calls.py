"""Request bodies in each API, and a synchronous way to make one call with the provider client."""

import asyncio
from dataclasses import dataclass

from streams.providers.call import ProviderCall
from streams.providers.client import ProviderClient
from streams.providers.errors import ProviderError

PROMPT = "What is the capital of France?"
MODELS = {
    "chat": "openai/gpt-6-luna",
    "responses": "openai/gpt-6-luna",
    "messages": "anthropic/claude-sonnet-5",
    "gemini": "gemini/gemini-3.8-flash",
}
BODIES = {
    "chat": {"messages": [{"role": "user", "content": PROMPT}]},
    "responses": {"input": PROMPT},
    "messages": {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 100},
    "gemini": {"contents": [{"role": "user", "parts": [{"text": PROMPT}]}]},
}
APIS = list(BODIES)


@dataclass
class CallResult:
    call: ProviderCall
    payload: bytes = b""  # all that the caller received
    error: ProviderError | None = None

    @property
    def error_class(self):
        return self.error and self.error.error_class


async def make_call(client, api="chat", is_stream=False, model=None, body=None, **options):
    with client.create_call(model or MODELS[api], api, body or BODIES[api], **options) as call:
        result = CallResult(call)
        try:
            if is_stream:
                await call.open_stream()
                async for chunk in call.read_chunks():
                    result.payload += chunk
            else:
                result.payload = await call.fetch_response()
        except ProviderError as error:
            result.error = error
    return result


def run_with_client(providers, scenario):
    """Return the result of `await scenario(client)`, and check that it left no call in flight."""

    async def run_scenario():
        async with ProviderClient(providers) as client:
            result = await scenario(client)
            assert not any(client.count_in_flight().values())
            return result

    return asyncio.run(run_scenario())


def run_call(providers, *arguments, **options):
    return run_with_client(providers, lambda client: make_call(client, *arguments, **options))


async def wait_for_condition(condition, timeout_s=120):
    async with asyncio.timeout(timeout_s):
        while not condition():  # noqa: ASYNC110 (another thread changes it)
            await asyncio.sleep(0.005)
