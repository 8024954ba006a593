"""The built-in model catalog, and the values that older policies copied from it."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

from router.events.types import Api, Capability
from router.model_names import compute_model_key, get_provider_key
from router.policy.files import read_document
from router.policy.schema import Model

_DEFAULT_CONTEXT_WINDOW = 32_768  # if neither the policy nor the price table has one
_FORMAT_1_REQUIRED_KEYS = frozenset({"input_price", "output_price", "context_window"})


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """A model's effective limits and capabilities. The fields are described in `Model`."""

    context_window: int
    max_input_tokens: int | None
    max_output_tokens: int | None
    capabilities: tuple[Capability, ...]
    apis: tuple[Api, ...] | None
    token_factor: float


def add_catalog(policy_data: dict[str, Any]) -> dict[str, Any]:
    """Merge `policy_data["models"]` over the catalog of the policy's format."""
    tables = policy_data.get("models", {})
    if not isinstance(tables, dict):
        return policy_data  # validation reports it
    catalog = _read_catalog("catalog_format_1" if policy_data.get("format") == 1 else "catalog")["models"]
    merged_tables = {
        name: catalog.get(name, {}) | table if isinstance(table, dict) else table
        for name, table in tables.items()
    }
    return policy_data | {"models": catalog | merged_tables}


def remove_inherited_values(policy_data: dict[str, Any]) -> dict[str, Any]:
    """Remove the values that equal the format 1 catalog's, so that they follow the current sources."""
    tables = policy_data.get("models")
    if not isinstance(tables, dict):
        return policy_data
    return policy_data | {"models": {name: _get_own_values(name, table) for name, table in tables.items()}}


def upgrade_model(name: str, model: Model) -> Model:
    """Return a format 1 policy's `model` with its inherited values taken from the current catalog."""
    if name not in _read_catalog("catalog_format_1")["models"]:
        return model
    own_values = _get_own_values(name, model.model_dump(mode="json", exclude_none=True))
    return Model.model_validate(_read_catalog("catalog")["models"][name] | own_values)


def build_model_spec(name: str, model: Model, listed_window: int | None, *, use_families: bool) -> ModelSpec:
    """Complete `model` from its family and from `listed_window`, the price table's context window.

    A table with a `context_window` is a full declaration: it takes only `token_factor` from its family.
    """
    family = _get_family_defaults(name) if use_families else {}
    defaults = family if model.context_window is None else {}
    return ModelSpec(
        model.context_window or listed_window or defaults.get("context_window", _DEFAULT_CONTEXT_WINDOW),
        model.max_input_tokens or defaults.get("max_input_tokens"),
        model.max_output_tokens or defaults.get("max_output_tokens"),
        model.capabilities or tuple(defaults.get("capabilities", ())),
        model.apis or tuple(defaults.get("apis", ())) or None,
        model.token_factor or family.get("token_factor", 1.0),
    )


def _get_own_values(name: str, table: Any) -> Any:
    inherited = _read_catalog("catalog_format_1")["models"].get(name)
    if inherited is None or not isinstance(table, dict):
        return table
    own_values = {key: value for key, value in table.items() if value != inherited.get(key)}
    if table.keys() >= _FORMAT_1_REQUIRED_KEYS:
        # Such a policy's tiers may have no model for some APIs, so a constraint would downgrade requests.
        own_values.setdefault("apis", get_args(Api))
    return own_values


def _get_family_defaults(name: str) -> dict[str, Any]:
    canonical_name = f"{get_provider_key(name) or ''}/{compute_model_key(name)}"
    defaults: dict[str, Any] = {}
    for family in _read_catalog("catalog")["families"]:
        if re.search(family["pattern"], canonical_name):
            defaults |= family
    return defaults


@cache
def _read_catalog(stem: str) -> dict[str, Any]:
    return read_document(Path(__file__).with_name(f"{stem}.toml"))
