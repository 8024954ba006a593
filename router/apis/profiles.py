"""What each model accepts, from the rules for model families in profiles.toml."""

import re
import tomllib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from router.events.types import Capability
from router.model_names import compute_model_key, get_provider_key

# A later rule adds to these keys, and replaces any other.
_SET_KEYS = frozenset({"capabilities", "unsupported", "dropped", "dropped_with_reasoning", "dropped_in_chat"})


@dataclass(frozen=True, slots=True)
class Profile:
    """The defaults describe an unknown model, which accepts everything. profiles.toml documents the keys."""

    provider: str | None = None  # the prefix of the model's name, else `vendor`
    vendor: str | None = None
    capabilities: tuple[Capability, ...] = ()
    unsupported: frozenset[str] = frozenset()
    dropped: tuple[str, ...] = ()
    dropped_with_reasoning: tuple[str, ...] = ()
    dropped_in_chat: tuple[str, ...] = ()
    default_effort: str | None = None
    efforts: tuple[str, ...] | None = None
    thinking_types: tuple[str, ...] | None = None
    thinking_budget_range: tuple[int, int] | None = None
    accepts_zero_thinking_budget: bool = True
    max_temperature: float | None = None
    accepts_temperature_with_top_p: bool = True
    output_limit_key: str | None = None
    default_output_limit: int = 4096
    verifies_reasoning: bool = False
    requires_signatures: bool = False


@lru_cache(maxsize=1024)
def get_profile(model: str) -> Profile:
    """Return the profile of `model`, which may have a provider prefix, a host's prefix or a date."""
    name = compute_model_key(model)
    fields: dict[str, Any] = {}
    for pattern, rule in _load_rules():
        if pattern.search(name):
            for key, value in rule.items():
                merged = [*fields.get(key, ()), *value] if key in _SET_KEYS else value
                fields[key] = tuple(dict.fromkeys(merged)) if type(merged) is list else merged
    prefix, slash, _ = model.partition("/")
    fields["provider"] = prefix if slash and prefix != "models" else fields.get("vendor")
    fields["unsupported"] = frozenset(fields.get("unsupported", ()))
    return Profile(**fields)


def get_capabilities(model: str, declared: Collection[Capability]) -> frozenset[Capability]:
    """Return `declared` plus the capabilities of the model's family. `video` also requires `vision`."""
    implied = [name for name in get_profile(model).capabilities if name != "video" or "vision" in declared]
    return frozenset((*declared, *implied))


def find_provider_models(provider: str, models: Iterable[str]) -> frozenset[str]:
    """Return the `models` of `provider`.

    If there are none, return that vendor's models on other hosts, or else those with an alias of `provider`.
    """
    profiles = {model: get_profile(model) for model in models}
    provider_key = get_provider_key(f"{provider}/")
    return frozenset(
        [model for model, profile in profiles.items() if profile.provider == provider]
        or [model for model, profile in profiles.items() if profile.vendor == provider]
        or [model for model in profiles if get_provider_key(model) == provider_key]
    )


@cache
def _load_rules() -> list[tuple[re.Pattern[str], dict[str, Any]]]:
    rules = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["families"]
    return [(re.compile(rule.pop("pattern")), rule) for rule in rules]
