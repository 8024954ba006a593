"""Reads `[models]` tables from LiteLLM's `model_prices_and_context_window.json`."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import from_json

from router.errors import BadPolicy, format_validation_error
from router.policy.schema import Model

_PRICE_KEYS = {
    "input_cost_per_token": "input_price",
    "output_cost_per_token": "output_price",
    "cache_read_input_token_cost": "cached_input_price",
    "cache_creation_input_token_cost": "cache_write_price",
    "cache_creation_input_token_cost_above_1hr": "cache_write_1h_price",
    "output_cost_per_reasoning_token": "reasoning_price",
}
# A price key, then an optional long-context threshold and an optional service tier.
_PRICE_KEY = re.compile(rf"({'|'.join(_PRICE_KEYS)})(?:_above_(\d+)k_tokens)?(?:_(batches|flex|priority))?")
_CAPABILITY_KEYS = {
    "tools": "supports_function_calling",
    "json": "supports_response_schema",
    "vision": "supports_vision",
    "audio": "supports_audio_input",
    "video": "supports_video_input",
    "audio_output": "supports_audio_output",
}


class _RequiredFields(BaseModel):
    input_cost_per_token: float
    output_cost_per_token: float
    max_input_tokens: int


class PriceFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            entries = from_json(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise BadPolicy(f"{path}: not valid UTF-8 JSON: {error}") from None
        if not isinstance(entries, dict):
            raise BadPolicy(f"{path}: expected a JSON object keyed by model, got {type(entries).__name__}")
        self._entries: dict[str, Any] = entries

    def find_model(self, name: str) -> Model | None:
        """Look up `provider/model`. LiteLLM lists some models with the provider prefix and some without."""
        provider, _, short_name = name.partition("/")
        entry = self._entries.get(name)
        if entry is None:
            entry = self._entries.get(short_name)
            if not isinstance(entry, dict) or entry.get("litellm_provider") != provider:
                return None
        try:
            required = _RequiredFields.model_validate(entry)
            limits = {
                "context_window": required.max_input_tokens,
                "max_output_tokens": entry.get("max_output_tokens") or None,
                "capabilities": [
                    capability for capability, key in _CAPABILITY_KEYS.items() if entry.get(key)
                ],
            }
            return Model.model_validate(limits | _convert_prices(entry))
        except ValidationError as error:
            raise BadPolicy(f"{self._path}: {name}: {format_validation_error(error)}") from None


def _convert_prices(entry: dict[str, Any]) -> dict[str, Any]:
    prices_by_condition: dict[tuple[str, int], dict[str, float]] = {}
    token_prices = {key: price for key, price in entry.items() if _PRICE_KEY.fullmatch(key)}
    for key, price in TypeAdapter(dict[str, float | None]).validate_python(token_prices).items():
        if price is not None and (match := _PRICE_KEY.fullmatch(key)):
            condition = ((match[3] or "").replace("batches", "batch"), int(match[2] or 0) * 1000)
            prices_by_condition.setdefault(condition, {})[_PRICE_KEYS[match[1]]] = round(price * 1e6, 6)
    standard_prices = prices_by_condition.pop(("", 0))
    rules = [
        {"service_tier": service_tier or None, "input_tokens_over": threshold or None, **prices}
        for (service_tier, threshold), prices in sorted(prices_by_condition.items())
    ]
    return {**standard_prices, "price_rules": rules}
