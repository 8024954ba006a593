"""Builds the URL, headers and payload of a call in each API."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from pydantic.alias_generators import to_camel
from yarl import URL

from router.apis.reading import ADAPTERS
from router.events.codec import encode_json
from router.events.types import Api
from streams.providers.config import Provider

_PATHS = {"chat": "chat/completions", "responses": "responses", "messages": "messages"}
_GEMINI_VERSION = "/v1beta"
_ANTHROPIC_VERSION = "2023-06-01"
# Keys of the Gemini SDKs' `config` that the REST API takes at the top level.
_GEMINI_TOP_LEVEL_KEYS = frozenset(
    {"systemInstruction", "tools", "toolConfig", "safetySettings", "cachedContent", "serviceTier", "labels"}
)


@lru_cache(maxsize=1024)
def build_url(base_url: str, api: Api, model_id: str, is_stream: bool) -> URL:
    if api == "gemini":
        root = base_url.removesuffix("/v1").removesuffix(_GEMINI_VERSION)
        method = "streamGenerateContent?alt=sse" if is_stream else "generateContent"
        # A model's name comes from a policy, so it must not be able to select another path.
        name = quote(model_id.removeprefix("models/"), safe="")
        return URL(f"{root}{_GEMINI_VERSION}/models/{name}:{method}", encoded=True)
    if api == "chat" and base_url.endswith(_GEMINI_VERSION):
        return URL(f"{base_url}/openai/{_PATHS[api]}")
    return URL(f"{base_url}/{_PATHS[api]}")


def build_headers(provider: Provider, api: Api) -> dict[str, str]:
    """Return the headers of every call to `provider` in `api`, with lower-case names."""
    headers = {"content-type": "application/json", "user-agent": "turnout"}
    if api == "messages":
        headers["anthropic-version"] = _ANTHROPIC_VERSION
    if api_key := provider.api_key.get_secret_value():
        headers |= {"x-goog-api-key": api_key} if api == "gemini" else {"authorization": f"Bearer {api_key}"}
        # Anthropic's SDK sends a bearer token, but other servers of Messages may read only the older header.
        if api == "messages" and provider.name != "anthropic":
            headers["x-api-key"] = api_key
    extra_headers = provider.settings.headers
    return headers | {name.lower(): value.get_secret_value() for name, value in extra_headers.items()}


def build_payload(
    api: Api, body: Mapping[str, Any], model_id: str, *, is_stream: bool, include_usage: bool
) -> bytes:
    """Serialize `body` for `model_id`. `include_usage` requests the usage chunk of a chat stream."""
    payload = {**body, "model": model_id, "stream": True}
    if api == "gemini" or not is_stream:
        del payload["stream"]
        payload.pop("stream_options", None)
    if api == "gemini":
        del payload["model"]
        _convert_gemini_shorthands(payload)
    elif api == "chat" and is_stream and include_usage:
        payload["stream_options"] = _get_stream_options(body) | {"include_usage": True}
    return encode_json(payload)


def is_usage_requested(body: Mapping[str, Any]) -> bool:
    return _get_stream_options(body).get("include_usage") is True


def _get_stream_options(body: Mapping[str, Any]) -> dict[str, Any]:
    options = body.get("stream_options")
    return options if type(options) is dict else {}


def _convert_gemini_shorthands(payload: dict[str, Any]) -> None:
    """Rewrite the forms that only Gemini's SDKs accept: `config`, and strings in place of contents."""
    if type(config := payload.pop("config", None)) is dict:
        for key, value in config.items():
            if to_camel(key) in _GEMINI_TOP_LEVEL_KEYS or key in _GEMINI_TOP_LEVEL_KEYS:
                payload.setdefault(key, value)
            else:
                payload["generationConfig"] = {key: value} | payload.get("generationConfig", {})
    adapter = ADAPTERS["gemini"]
    payload["contents"] = adapter.list_messages(payload)
    for key in ("systemInstruction", "system_instruction"):
        if payload.get(key) and (contents := adapter.list_messages({"contents": payload[key]})):
            payload[key] = contents[0]
