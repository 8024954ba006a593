"""Builds request bodies with the vendors' SDKs, and checks bodies against the SDKs' request types."""

import collections.abc
import json
import types
import typing
from functools import cache

import anthropic
import httpx2
import openai
import typing_extensions
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from google import genai
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

BASE_URL = "http://127.0.0.1:1"  # never connected to: the transport is a mock

_REQUEST_TYPES = {
    "chat": CompletionCreateParamsNonStreaming,
    "responses": ResponseCreateParamsNonStreaming,
    "messages": MessageCreateParamsNonStreaming,
}


class RecordingServer:
    """A mock transport that records each request body, and answers with `responses` in order."""

    def __init__(self, *responses):
        self.bodies = []
        self._responses = list(responses)

    def create_openai_client(self):
        return openai.OpenAI(api_key="key", base_url=BASE_URL, http_client=self._create_http_client())

    def create_anthropic_client(self):
        return anthropic.Anthropic(api_key="key", base_url=BASE_URL, http_client=self._create_http_client())

    def create_gemini_client(self):
        options = {"base_url": BASE_URL, "httpx_client": self._create_http_client()}
        return genai.Client(api_key="key", vertexai=False, http_options=options)

    def _create_http_client(self):
        return httpx2.Client(transport=httpx2.MockTransport(self._handle_request), trust_env=False)

    def _handle_request(self, request):
        self.bodies.append(json.loads(request.content))
        return httpx2.Response(200, json=self._responses.pop(0) if self._responses else {})


def assert_valid_body(api, body):
    """Fail unless `body` has the request type of the SDK for `api`. An unknown key is an error."""
    if api == "gemini":
        _validate_gemini_body(body)
        return
    invalid_keys = _find_invalid_keys(body, _REQUEST_TYPES[api])
    assert not invalid_keys, f"invalid in {api}: {invalid_keys} of {body}"


def _validate_gemini_body(body):
    # The SDK takes the top-level settings and `generationConfig` as one object.
    config = {key: value for key, value in body.items() if key not in ("model", "contents")}
    generation_config = config.pop("generationConfig", None) or config.pop("generation_config", {})
    genai.types.GenerationConfig.model_validate_json(json.dumps(generation_config))
    genai.types.GenerateContentConfig.model_validate_json(json.dumps(config))
    for content in body["contents"]:
        assert genai.types.Content.model_validate_json(json.dumps(content)).parts


@cache
def _get_fields(typed_dict):
    return typing_extensions.get_type_hints(typed_dict, include_extras=True)


def _find_invalid_keys(value, typed_dict):
    fields = _get_fields(typed_dict)
    missing = [key for key, hint in fields.items() if typing.get_origin(hint) is typing.Required]
    invalid = [key for key, item in value.items() if key not in fields or not _has_type(item, fields[key])]
    return invalid + [key for key in missing if key not in value]


def _has_type(value, hint):
    """Check `value` eagerly. Pydantic checks the SDKs' `Iterable` fields only when they are iterated."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (typing.Required, typing.Annotated):
        return _has_type(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(_has_type(value, argument) for argument in arguments)
    if origin is typing.Literal:
        return any(value == argument and type(value) is type(argument) for argument in arguments)
    if origin in (dict, collections.abc.Mapping):
        return type(value) is dict and all(_has_type(item, arguments[1]) for item in value.values())
    if origin is not None:
        return type(value) is list and all(_has_type(item, arguments[0]) for item in value)
    if typing_extensions.is_typeddict(hint):
        return type(value) is dict and not _find_invalid_keys(value, hint)
    return hint is object or type(value) is hint or (hint is float and type(value) is int)
