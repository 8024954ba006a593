"""The versioned price table that all policies share: an operator's prices over the library's."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec
from pydantic import Field

from router.errors import BadPolicy
from router.events.types import Name
from router.model_names import ModelResolver, get_provider_key, normalize_provider_prefix, parse_model_name
from router.policy.base import PolicyTable
from router.policy.files import check_size, decode_document, read_document, validate_document
from router.policy.prices import ModelPriceTable
from router.pricing.cache import load_installed_snapshot
from router.pricing.overrides import apply_overrides
from router.pricing.rates import ModelPrices
from router.pricing.snapshot import Snapshot

_TABLE_FORMAT = 1
_MAX_SHARED_BYTES = 200_000
_MAX_TABLE_BYTES = 16_000_000
_LOOKUP_CACHE_SIZE = 1024
# The prefixes of the built-in catalog that differ from the library's provider ids.
_PROVIDER_PREFIXES = {"google": "gemini", "moonshotai": "moonshot"}


class SharedPrices(PolicyTable):
    """An operator's price file."""

    models: dict[Name, ModelPriceTable] = Field({}, description="Prices by model name.")

    @cached_property
    def version(self) -> str:
        return _compute_version("shared", self.to_json())

    def to_json(self) -> bytes:
        """Serialize with sorted keys, so that `version` does not depend on the order of the file."""
        return msgspec.json.encode(self.model_dump(mode="json", exclude_defaults=True), order="sorted")


class _TableDocument(msgspec.Struct):
    format: int
    shared: msgspec.Raw
    library: msgspec.Raw


class PriceTable:
    """All prices that are not a policy's own. `to_json` is self-contained, so a replay needs no library."""

    def __init__(self, library: Snapshot, shared: SharedPrices) -> None:
        self.library = library
        self.shared = shared
        self.version = _compute_version("prices", self.to_json())
        self.find_listed_model = lru_cache(maxsize=_LOOKUP_CACHE_SIZE)(library.find_model)
        self._shared_names = ModelResolver(shared.models)

    def to_json(self) -> bytes:
        shared = msgspec.Raw(self.shared.to_json())
        library = msgspec.Raw(msgspec.json.encode(self.library))
        return msgspec.json.encode(_TableDocument(_TABLE_FORMAT, shared, library))

    def find_prices(self, name: str) -> ModelPrices | None:
        shared_name = self.find_shared_name(name)
        listed = self.find_listed_model(name)
        if shared_name is None:
            return listed.prices if listed else None
        listed = listed or self.find_listed_model(shared_name)
        return apply_overrides(self.shared.models[shared_name], listed.prices if listed else None)

    def find_shared_name(self, name: str) -> str | None:
        """Return the key of `shared.models` that applies to `name`."""
        candidates = self.find_candidates(name, [self._shared_names])
        return candidates[0] if len(candidates) == 1 else None

    def find_candidates(self, name: str, resolvers: Sequence[ModelResolver]) -> list[str]:
        """Return the matches of the first resolver that knows `name` or, failing that, its library alias."""
        for spelling in self._iter_spellings(name):
            for resolver in resolvers:
                matches = resolver.find_candidates(spelling)
                if candidates := [
                    match for match in matches if not self._is_separate_snapshot(spelling, match)
                ]:
                    return candidates
        return []

    def qualify_name(self, name: str) -> str:
        """Prefix a bare `name` with the provider whose prices apply to it, if there is one."""
        if get_provider_key(name):
            return normalize_provider_prefix(name)
        shared_qualifier = (self.find_shared_name(name) or "").rpartition("/")[0]
        bare_name = name.strip().rpartition("/")[2]
        provider = self.library.find_default_provider(bare_name.lower())
        qualifier = shared_qualifier or (provider and _PROVIDER_PREFIXES.get(provider.id, provider.id))
        return f"{qualifier}/{bare_name}" if qualifier else name

    def _iter_spellings(self, name: str) -> Iterator[str]:
        yield name
        listed = self.find_listed_model(name)
        if listed and listed.has_alias(name):
            qualifier, slash, _ = normalize_provider_prefix(name).rpartition("/")
            yield qualifier + slash + listed.id

    def _is_separate_snapshot(self, name: str, known_name: str) -> bool:
        """Return whether the library prices the dated `name` apart from `known_name`, which it matches."""
        if parse_model_name(name).snapshot == parse_model_name(known_name).snapshot:
            return False
        qualifier, slash, _ = normalize_provider_prefix(known_name).rpartition("/")
        bare_name = normalize_provider_prefix(name).rpartition("/")[2]
        listed = self.find_listed_model(qualifier + slash + bare_name)
        known = self.find_listed_model(known_name)
        return listed is not None and known is not None and listed.prices != known.prices


def load_shared_prices(path: str | Path) -> SharedPrices:
    """Load a TOML or JSON price file. Raises `BadPolicy`, also for a model whose prices are incomplete."""
    shared = _build_shared_prices(read_document(Path(path)), str(path))
    table = build_price_table(shared)
    for name in shared.models:
        if table.find_prices(name) is None:
            raise BadPolicy(
                f'{path}: models."{name}": expected `input_price` and `output_price`, '
                f"because {table.library.source} does not list the model"
            )
    return shared


def parse_shared_prices(payload: bytes) -> SharedPrices:
    """Parse the output of `SharedPrices.to_json`. Raises `BadPolicy`."""
    return _build_shared_prices(decode_document(payload, _MAX_SHARED_BYTES, "prices"), "prices")


def build_price_table(shared: SharedPrices | None = None) -> PriceTable:
    """Return the installed library's prices, overridden by `shared`."""
    return PriceTable(load_installed_snapshot(), shared) if shared and shared.models else _get_library_table()


def parse_price_table(payload: bytes) -> PriceTable:
    """Parse the output of `PriceTable.to_json`. Raises `BadPolicy`."""
    check_size(len(payload), _MAX_TABLE_BYTES, "price table")
    try:
        document = msgspec.json.decode(payload, type=_TableDocument)
        if document.format != _TABLE_FORMAT:
            raise BadPolicy(
                f"price table: expected format {_TABLE_FORMAT}, got {document.format}; upgrade Turnout"
            )
        library = msgspec.json.decode(document.library, type=Snapshot)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadPolicy(f"price table: {error}") from None
    return PriceTable(library, parse_shared_prices(bytes(document.shared)))


@cache
def get_format_1_price_table() -> PriceTable:
    """Return the table for decisions without a `prices` version: only their policy's values applied."""
    return PriceTable(Snapshot("policy format 1", []), SharedPrices())


@cache
def _get_library_table() -> PriceTable:
    return PriceTable(load_installed_snapshot(), SharedPrices())


def _build_shared_prices(data: Any, source: str) -> SharedPrices:
    shared = validate_document(SharedPrices, data, source)
    check_size(len(shared.to_json()), _MAX_SHARED_BYTES, source)
    return shared


def _compute_version(kind: str, content: bytes) -> str:
    return f"{kind}@{hashlib.sha256(content).hexdigest()[:12]}"
