"""Renders the commented policy file of `turnout policy init`, optionally with prices from LiteLLM."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

lazy import tomlkit

from router.errors import BadPolicy
from router.policy.base import format_suggestion
from router.policy.catalog import build_model_spec
from router.policy.litellm import PriceFile
from router.policy.loading import list_preset_names, load_policy
from router.policy.prices import ModelPriceTable
from router.policy.schema import POLICY_FORMAT, Model, Policy
from router.pricing.overrides import apply_overrides
from router.pricing.table import build_price_table

_EXPLORATION_RATE = 0.05

_HEADER = """\
# A Turnout policy.
#   Test:     turnout explain --policy FILE "Why is this query slow?"
#   Publish:  turnout policy publish FILE

format = {format}

# Omitted keys are inherited from this preset. Tables merge; lists replace.
extends = "{preset}"

# The fraction of requests sent to a random eligible route. `turnout tune` and `turnout learn` need
# exploration to estimate the outcomes of other routes.
exploration = {exploration}

# The maximum cost of one request, in USD.
# budget_usd = 0.25
"""
_SCORING_SECTION = """\
# Never use a model that costs more than the one in the request's `model`. "ignore" allows upgrades.
requested_model = "ceiling"

# The score at which each tier above the first starts. `turnout tune` optimizes these.
boundaries = {boundaries}

# End users can force a tier with a prefix such as /max. Disable prefixes, or cap the tier.
# prefixes = false
# max_tier = "{max_tier}"

# Domain-specific keywords that increase the score.
# [signals.legal]
# keywords = ["indemnif*", "force majeure"]
# weight = 0.3
"""
_TIERS_COMMENT = "# From cheapest to most expensive. A tier's first eligible model serves the request.\n"
_PRICES_SECTION = """\
# Prices follow the built-in price list. Set your own, in USD per million tokens, where a contract differs.
# [models."{model}"]
# input_price = 1.0
# output_price = 4.0
"""


def render_template(
    preset: str, tier_models: Mapping[str, Sequence[str]], prices: PriceFile | None = None
) -> str:
    """Return the TOML text of a policy that extends `preset`.

    `tier_models` replaces the models of the named tiers. `prices` overrides the catalog and the price list.
    """
    if preset not in list_preset_names():
        raise BadPolicy(f"unknown preset `{preset}`; {format_suggestion(preset, list_preset_names())}")
    policy = load_policy(preset)
    tiers = _build_tiers(policy, tier_models)
    sections = [_HEADER.format(format=POLICY_FORMAT, preset=preset, exploration=_EXPLORATION_RATE)]
    if policy.council is None:
        max_tier = policy.tier_names[-2]
        sections.append(_SCORING_SECTION.format(boundaries=list(policy.boundaries), max_tier=max_tier))
        sections.append(_TIERS_COMMENT + tomlkit.dumps({"tiers": tiers}))
    names = dict.fromkeys(name for tier in tiers for name in tier["models"])
    tables = {name: table for name in names if (table := _build_model_table(name, policy, prices))}
    if example_name := next((name for name in names if name not in tables), None):
        sections.append(_PRICES_SECTION.format(model=example_name))
    if tables:
        sections.append(tomlkit.dumps({"models": tables}))
    return "\n".join(sections)


def _build_tiers(policy: Policy, tier_models: Mapping[str, Sequence[str]]) -> list[dict[str, Any]]:
    if tier_models and policy.council:
        raise BadPolicy(f"--tier does not apply to the council preset `{policy.name}`; set `council.lineups`")
    for name in tier_models:
        if name not in policy.tier_names:
            raise BadPolicy(f"unknown tier `{name}`; {format_suggestion(name, policy.tier_names)}")
    return [
        tier | {"models": tier_models.get(tier["name"], tier["models"])} for tier in policy.to_dict()["tiers"]
    ]


def _build_model_table(name: str, policy: Policy, prices: PriceFile | None) -> dict[str, Any]:
    """Return the `[models]` table of `name`: what `prices` adds to the preset and the price list."""
    price_table = build_price_table()
    listed_prices = price_table.find_prices(name)
    model = prices.find_model(name) if prices else None
    if model is None:
        if listed_prices is None and name not in policy.models:
            source = price_table.library.source
            sources = (
                f"the price file or {source}" if prices else f"{source}; check the name or pass --prices"
            )
            raise BadPolicy(f"model `{name}` is not in {sources}")
        return {}
    # Write an empty `capabilities` too: an omitted key would inherit the catalog's value.
    table = {"capabilities": [], **model.model_dump(mode="json", exclude_defaults=True)}
    inherited = build_model_spec(name, policy.models.get(name) or Model(), None, use_families=True)
    if inherited.apis:
        table["apis"] = list(inherited.apis)
    if inherited.max_input_tokens == model.context_window:
        del table["context_window"]  # LiteLLM lists the input limit; the catalog also has the total
    now = datetime.now(UTC)
    file_prices = apply_overrides(model, listed_prices)
    if listed_prices and file_prices and file_prices.get_rates(now) == listed_prices.get_rates(now):
        return {key: value for key, value in table.items() if key not in ModelPriceTable.model_fields}
    return table
