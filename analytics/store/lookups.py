"""Derives the `lookups` table, through which SQL resolves model names and prices tokens.

The resolver and the price tables run in Python, once for each new name, policy or price table. Their results
are written before the rows that need them, so the order in which those rows arrive does not matter.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_hexdigest

from analytics.store.io import read_columns, read_row_groups
from analytics.store.layout import StoreLayout
from analytics.store.manifest import Manifest
from analytics.store.schema import VERSION_COLUMN_BY_TABLE, LookupKind, get_row_type
from router.errors import BadPolicy
from router.model_names import ModelResolver, compute_model_key
from router.policy.loading import parse_policy
from router.policy.schema import Policy
from router.pricing.rates import ModelPrices
from router.pricing.resolver import PriceResolver
from router.pricing.table import PriceTable, build_price_table, parse_price_table

# The columns of each table from which `Mentions.from_rows` reads.
MENTION_COLUMNS = {
    "decisions": ("policy", "prices", "model", "fallbacks", "requested_model", "requested_cost"),
    "outcomes": ("model",),
}
_NO_PRICES_VERSION = ""  # of a decision that names no price table
_ANY_POLICY = ""

type DefinitionLoader = Callable[[str, str], str | None]  # the stored JSON, by table name and version


@dataclass
class Mentions:
    """What a set of rows refers to."""

    names: set[str] = field(default_factory=set)  # of models, as outcomes and requests spell them
    policy_models: set[tuple[str, str]] = field(default_factory=set)  # policy version and model
    contexts: set[tuple[str, str]] = field(default_factory=set)  # policy version and price table version

    @classmethod
    def from_rows(cls, table_name: str, rows: pa.Table) -> Self:
        if table_name == "outcomes":
            return cls(names=set(rows["model"].unique().drop_null().to_pylist()))
        rows = rows.select(MENTION_COLUMNS["decisions"]).combine_chunks()
        fallback_policies = rows["policy"].take(pc.list_parent_indices(rows["fallbacks"]))
        requested_models = rows["requested_model"].filter(pc.is_valid(rows["requested_cost"]))
        return cls(
            names=set(requested_models.unique().drop_null().to_pylist()),
            policy_models=_find_distinct_pairs(rows["policy"], rows["model"])
            | _find_distinct_pairs(fallback_policies, pc.list_flatten(rows["fallbacks"])),
            contexts=_find_distinct_pairs(rows["policy"], rows["prices"].fill_null(_NO_PRICES_VERSION)),
        )

    def is_subset(self, other: Mentions) -> bool:
        return (
            self.names <= other.names
            and self.policy_models <= other.policy_models
            and self.contexts <= other.contexts
        )


class LookupBuilder:
    """Derives the rows that `lookups` lacks. `stored_rows` are the chunks of that table."""

    def __init__(self, stored_rows: Iterable[pa.Table], load_definition: DefinitionLoader) -> None:
        self.mentions = Mentions()
        self._load_definition = load_definition
        self._names_by_key: dict[str, list[str]] = defaultdict(list)
        self._policy_models_by_key: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._rates_ids: set[str] = set()
        self._new_rows: list[dict[str, Any]] = []
        self._new_definitions: dict[tuple[str, str], str] = {}
        # Parsed definitions are large, so these caches last only until `pop_rows`.
        self._load_policy = cache(self._parse_policy)
        self._load_prices = cache(self._parse_prices)
        for chunk in stored_rows:
            for row in chunk.select(["kind", "policy", "prices", "name", "model", "rates_id"]).to_pylist():
                self._index_row(row)

    def add_mentions(self, mentions: Mentions) -> None:
        for policy_version, model in mentions.policy_models:
            self._add_policy_model(policy_version, model)
        for name in mentions.names - self.mentions.names:
            self._add_name(name)
        for policy_version, prices_version in mentions.contexts - self.mentions.contexts:
            if prices_version not in self._list_prices_versions():
                self._add_table_prices(prices_version, self.mentions.names)
            self._add_row(LookupKind.CONTEXT, policy=policy_version, prices=prices_version)
            self._add_policy_prices(policy_version, prices_version)

    def add_definition(self, table_name: str, version: str, definition: str) -> None:
        """Price the decisions that were stored before this row of `policies` or `prices`."""
        self._new_definitions[table_name, version] = definition
        if table_name == "prices" and version in self._list_prices_versions():
            self._add_table_prices(version, self.mentions.names)
        for policy_version, prices_version in self.mentions.contexts:
            if version == (prices_version if table_name == "prices" else policy_version):
                self._add_policy_prices(policy_version, prices_version)

    def pop_rows(self) -> pa.Table:
        """Return the rows that were derived since the last call."""
        structs = pa.array(self._new_rows, get_row_type("lookups"))
        self._new_rows = []
        self._new_definitions = {}
        self._load_policy.cache_clear()
        self._load_prices.cache_clear()
        return pa.Table.from_batches([pa.RecordBatch.from_struct_array(structs)])

    def _add_name(self, name: str) -> None:
        self._add_row(LookupKind.NAME, name=name)
        for key in _compute_keys(name):
            for policy_version, model in self._policy_models_by_key.get(key, ()):
                self._add_alias(policy_version, name, model)
        for prices_version in self._list_prices_versions():
            self._add_table_prices(prices_version, [name])

    def _add_policy_model(self, policy_version: str, model: str) -> None:
        if (policy_version, model) not in self.mentions.policy_models:
            self._add_row(LookupKind.ALIAS, policy=policy_version, name=model, model=model)
            for name in self._names_by_key.get(compute_model_key(model), ()):
                self._add_alias(policy_version, name, model)

    def _add_alias(self, policy_version: str, name: str, model: str) -> None:
        if name != model and build_price_table().find_candidates(name, [ModelResolver([model])]):
            self._add_row(LookupKind.ALIAS, policy=policy_version, name=name, model=model)

    def _add_table_prices(self, prices_version: str, names: Iterable[str]) -> None:
        if names and (table := self._load_prices(prices_version)):
            resolver = PriceResolver(None, table)
            for name in names:
                self._add_prices(_ANY_POLICY, prices_version, name, resolver.find_prices(name))

    def _add_policy_prices(self, policy_version: str, prices_version: str) -> None:
        """Without the policy nothing is priced, because its own prices would win."""
        policy = self._load_policy(policy_version)
        table = self._load_prices(prices_version)
        if policy is None or table is None:
            return
        resolver = PriceResolver(policy, table)
        for model in policy.models:
            self._add_policy_model(policy_version, model)
            self._add_prices(policy_version, prices_version, model, resolver.find_prices(model))
        top_model = policy.tiers[-1].models[0]
        self._add_row(LookupKind.TOP_MODEL, policy=policy_version, prices=prices_version, model=top_model)

    def _add_prices(
        self, policy_version: str, prices_version: str, name: str, prices: ModelPrices | None
    ) -> None:
        if prices is None:
            return
        rate_rows = prices.list_rows()
        rates_id = xxh3_128_hexdigest(repr(rate_rows).encode())
        if rates_id not in self._rates_ids:
            for rate_row in rate_rows:
                self._add_row(LookupKind.RATE, rates_id=rates_id, **rate_row._asdict())
        self._add_row(
            LookupKind.PRICE, policy=policy_version, prices=prices_version, name=name, rates_id=rates_id
        )

    def _add_row(self, kind: LookupKind, **columns: Any) -> None:
        row = columns | {"kind": kind.value, "ts": datetime.now(UTC)}
        self._new_rows.append(row)
        self._index_row(row)

    def _index_row(self, row: dict[str, Any]) -> None:
        match row["kind"]:
            case LookupKind.NAME:
                self.mentions.names.add(row["name"])
                for key in _compute_keys(row["name"]):
                    self._names_by_key[key].append(row["name"])
            case LookupKind.ALIAS if row["name"] == row["model"]:
                policy_model = (row["policy"], row["model"])
                self.mentions.policy_models.add(policy_model)
                self._policy_models_by_key[compute_model_key(row["model"])].append(policy_model)
            case LookupKind.CONTEXT:
                self.mentions.contexts.add((row["policy"], row["prices"]))
            case LookupKind.RATE:
                self._rates_ids.add(row["rates_id"])

    def _list_prices_versions(self) -> set[str]:
        return {prices_version for _, prices_version in self.mentions.contexts}

    def _parse_policy(self, version: str) -> Policy | None:
        return self._parse_definition("policies", version, parse_policy)

    def _parse_prices(self, version: str) -> PriceTable | None:
        if version == _NO_PRICES_VERSION:  # there were no shared prices, and the library has past rates
            return build_price_table()
        return self._parse_definition("prices", version, parse_price_table)

    def _parse_definition[Definition](
        self, table_name: str, version: str, parse: Callable[[bytes], Definition]
    ) -> Definition | None:
        text = self._new_definitions.get((table_name, version)) or self._load_definition(table_name, version)
        try:
            return parse(text.encode()) if text else None
        except BadPolicy:  # written by a newer release
            return None


def load_definition(layout: StoreLayout, manifest: Manifest, table_name: str, version: str) -> str | None:
    """Return the JSON of `version` from `policies` or `prices`. The caller must hold a store lock."""
    column = VERSION_COLUMN_BY_TABLE[table_name]
    for path in layout.list_row_paths(table_name, manifest.tables[table_name]):
        if version in read_columns(path, column)[column].to_pylist():
            for rows in read_row_groups(path, [column, "definition"]):
                if definitions := rows["definition"].filter(pc.equal(rows[column], version)):
                    return str(definitions[0].as_py())
    return None


def _compute_keys(name: str) -> set[str]:
    """Return the keys of the models that `name` may refer to, directly or as a listed alias."""
    listed = build_price_table().library.find_model(name)
    return {compute_model_key(name), compute_model_key(listed.id if listed else name)}


def _find_distinct_pairs(first: pa.ChunkedArray, second: pa.ChunkedArray) -> set[tuple[str, str]]:
    pairs = pa.table([first, second], ["first", "second"])
    distinct = pairs.group_by(pairs.column_names, use_threads=False).aggregate([]).drop_null()
    return set(zip(distinct["first"].to_pylist(), distinct["second"].to_pylist(), strict=True))
