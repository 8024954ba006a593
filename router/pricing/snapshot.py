"""A serializable copy of the price library's data, and the lookup of a model name in it."""

import re
from functools import cached_property
from typing import Literal

import msgspec

from router.model_names import ModelResolver, get_provider_key, normalize_provider_prefix, parse_model_name
from router.pricing.rates import ModelPrices

_NAME_TOKEN = re.compile(r"[a-z]+|\d+")


class Matcher(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A predicate on a lower-case name."""

    kind: Literal["equals", "starts_with", "ends_with", "contains", "regex", "or", "and"]
    text: str
    operands: list[Matcher]

    def matches(self, name: str) -> bool:
        match self.kind:
            case "equals":
                return name == self.text
            case "starts_with":
                return name.startswith(self.text)
            case "ends_with":
                return name.endswith(self.text)
            case "contains":
                return self.text in name
            case "regex":
                return re.search(self.text, name) is not None
            case "or":
                return any(operand.matches(name) for operand in self.operands)
            case "and":
                return all(operand.matches(name) for operand in self.operands)


class ListedModel(msgspec.Struct, frozen=True, array_like=True, gc=False):
    id: str
    matcher: Matcher
    context_window: int | None
    prices: ModelPrices

    def has_alias(self, name: str) -> bool:
        """Return whether `name`, which `matcher` accepts, is this model and not a variant at its price.

        `gemini-flash-latest` is an alias of `gemini-3.8-flash`; `gpt-5-codex` is not one of `gpt-5`.
        """
        return _get_name_tokens(name) <= _get_name_tokens(self.id)


class ListedProvider(msgspec.Struct, frozen=True, array_like=True, dict=True):
    id: str
    provider_matcher: Matcher | None  # accepts other names of the provider
    model_matcher: Matcher | None  # accepts the bare names that default to this provider
    fallback_providers: list[str]  # those whose models it resells at their standard rates
    models: list[ListedModel]

    def find_model(self, name: str) -> ListedModel | None:
        """Match `name` by the library's rules, then by any spelling of a model's id."""
        for model in self.models:
            if model.matcher.matches(name):
                return model
        model_id = self._resolver.resolve(name)
        return next((model for model in self.models if model.id == model_id), None)

    @cached_property
    def _resolver(self) -> ModelResolver:
        return ModelResolver(model.id for model in self.models)


class Snapshot(msgspec.Struct, frozen=True):
    source: str  # the library's name and version
    providers: list[ListedProvider]

    def find_model(self, name: str) -> ListedModel | None:
        """Look up `provider/model`, or a bare name at its default provider."""
        name = normalize_provider_prefix(name).lower().removeprefix("models/")
        prefix, slash, model_name = name.partition("/")
        provider = self._find_provider(get_provider_key(name) or prefix) if slash else None
        if provider is None:
            model_name = name
            provider = self.find_default_provider(name)
        if provider is None:
            return None
        if model := provider.find_model(model_name):
            return model
        for fallback in filter(None, map(self._find_provider, provider.fallback_providers)):
            if model := fallback.find_model(model_name):
                return msgspec.structs.replace(model, prices=_drop_service_tiers(model.prices))
        return None

    def _find_provider(self, name: str) -> ListedProvider | None:
        for provider in self.providers:
            if provider.id == name:
                return provider
        for provider in self.providers:
            if provider.provider_matcher and provider.provider_matcher.matches(name):
                return provider
        return None

    def find_default_provider(self, name: str) -> ListedProvider | None:
        # `acme/claude-sonnet-5` has an unknown provider, whose prices can differ from Anthropic's.
        has_qualifier = "/" in name
        for provider in self.providers:
            matcher = provider.model_matcher
            if matcher and matcher.matches(name) and (not has_qualifier or "/" in matcher.text):
                return provider
        return None


def _drop_service_tiers(prices: ModelPrices) -> ModelPrices:
    return ModelPrices.build(
        prices.get_rates, (), prices.start_times, prices.day_seconds, prices.token_thresholds
    )


def _get_name_tokens(name: str) -> set[str]:
    return set(_NAME_TOKEN.findall(parse_model_name(name).key))
