"""Resolves a model name to a policy's model and its prices: the policy's own, then the table's."""

from typing import Literal

from router.model_names import ModelResolver
from router.policy.catalog import upgrade_model
from router.policy.schema import Model, Policy
from router.pricing.overrides import apply_overrides
from router.pricing.rates import ModelPrices
from router.pricing.table import PriceTable, get_format_1_price_table


class PriceResolver:
    """Lookups scan the price table, so callers cache the results."""

    def __init__(self, policy: Policy | None, table: PriceTable) -> None:
        self._table = table
        self._written_models: dict[str, Model] = policy.models if policy else {}
        self.is_format_1_replay = table.version == get_format_1_price_table().version
        # The policy's tables, without the values that a format 1 policy copied from its catalog.
        self.models = self._written_models
        if policy and policy.format == 1 and not self.is_format_1_replay:
            self.models = {name: upgrade_model(name, model) for name, model in policy.models.items()}
        tiers = policy.tiers if policy else ()
        # A model in a tier takes precedence over one that only the built-in catalog added.
        self._resolvers = [
            ModelResolver(name for tier in tiers for name in tier.models),
            ModelResolver(self.models),
        ]

    def resolve(self, name: str) -> str | None:
        """Return the policy's name for `name`, or None if `name` is unknown or ambiguous."""
        candidates = self._find_candidates(name)
        return candidates[0] if len(candidates) == 1 else None

    def find_prices(self, name: str) -> ModelPrices | None:
        """Return the prices of `name`, which need not be in the policy. None if unknown or ambiguous."""
        match self._find_candidates(name):
            case []:
                return self._table.find_prices(name)
            case [model]:
                if base := self._table.find_prices(model):
                    return apply_overrides(self.models[model], base)
                return apply_overrides(self._written_models[model], None)
            case _:
                return None

    def find_source(self, name: str) -> Literal["policy", "shared", "library"] | None:
        """Return the source of highest precedence that sets any price of `name`."""
        if self.find_prices(name) is None:
            return None
        model = self.resolve(name)
        if model and (self.models[model].has_prices or self._table.find_prices(model) is None):
            return "policy"
        return "shared" if self._table.find_shared_name(model or name) else "library"

    def _find_candidates(self, name: str) -> list[str]:
        return [name] if name in self.models else self._table.find_candidates(name, self._resolvers)
