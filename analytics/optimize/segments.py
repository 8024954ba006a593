"""The workloads and tenants that get their own estimates, and the settings that apply to each request."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from analytics.datasets.examples import EncodedRequests, Examples, Labels
from analytics.estimators.arrays import BoolArray, IntArray
from analytics.estimators.clusters import factorize_keys
from analytics.scope import Scope
from router.policy.schema import Policy
from router.policy.segments import SegmentTable

MAX_GROUPS = 40
# Fewer groups are kept where there are many arms, to bound the size of the regression.
_MAX_GROUP_COEFFICIENTS = 400
_MIN_WORKLOAD_RATINGS = 20
_MIN_TENANT_RATINGS = 100

type SegmentKey = Literal["boundaries", "exploration_weights"]


@dataclass(frozen=True)
class Groups:
    """Request i is in group `indices[i]`. Group n is `names[n - 1]`, and group 0 pools all other labels."""

    names: list[str]
    indices: IntArray

    @classmethod
    def from_labels(cls, labels: Labels, rated_rows: IntArray, min_ratings: int, max_count: int) -> Self:
        counts = np.bincount(labels.indices[rated_rows], minlength=len(labels.names))
        ranked = [int(index) for index in np.argsort(-counts, kind="stable") if counts[index] >= min_ratings]
        named = [(index, name) for index in ranked if (name := labels.names[index]) is not None]
        selected = dict(named[:max_count])
        groups = np.zeros(len(labels.names), np.intp)
        groups[list(selected)] = np.arange(1, len(selected) + 1)
        return cls(list(selected.values()), groups[labels.indices])

    @property
    def count(self) -> int:
        return len(self.names) + 1


@dataclass(frozen=True)
class Segments:
    workloads: Groups
    tenants: Groups

    @classmethod
    def from_examples(cls, examples: Examples) -> Self:
        requests = examples.requests
        rated_rows = examples.ratings.requests
        max_count = min(MAX_GROUPS, _MAX_GROUP_COEFFICIENTS // len(requests.routes))
        max_workloads = max_count if examples.scope.workload is None else 0
        max_tenants = max_count if len(requests.tenants.names) > 1 else 0
        return cls(
            Groups.from_labels(requests.workloads, rated_rows, _MIN_WORKLOAD_RATINGS, max_workloads),
            Groups.from_labels(requests.tenants, rated_rows, _MIN_TENANT_RATINGS, max_tenants),
        )


def match_labels(labels: Labels, names: Collection[str]) -> BoolArray:
    """Return whether each request's label is one of `names`."""
    mask: BoolArray = np.array([name in names for name in labels.names])[labels.indices]
    return mask


def map_segments[T](
    requests: EncodedRequests, get_value: Callable[[str | None, str | None], T]
) -> tuple[list[T], IntArray]:
    """Return `get_value(tenant, workload)` for each distinct pair, and each request's index into those."""
    tenants = requests.tenants
    workloads = requests.workloads
    pairs = factorize_keys(tenants.indices, workloads.indices)
    values = [
        get_value(tenants.names[tenants.indices[row]], workloads.names[workloads.indices[row]])
        for row in np.unique(pairs, return_index=True)[1]
    ]
    return values, pairs


def resolve_setting(policy: Policy, key: SegmentKey, requests: EncodedRequests) -> tuple[list[Any], IntArray]:
    """Return the values of `key` that the router uses, and each request's index into them."""
    return map_segments(requests, SegmentTable(policy, key).get_value)


def find_scoped_table(
    scope: Scope, overriding_tenants: Collection[str]
) -> tuple[Literal["tenants", "workloads"], str] | None:
    """Return the kind and name of the table whose setting governs `scope`, or None for the top level."""
    if scope.tenant is not None and scope.tenant in overriding_tenants:
        return "tenants", scope.tenant
    return None if scope.workload is None else ("workloads", scope.workload)


def list_overrides(tables: dict[str, Any], key: str) -> list[str]:
    """Return the names of the segment `tables` that set `key`."""
    return [name for name, table in tables.items() if getattr(table, key) is not None]


def set_override(document: dict[str, Any], kind: str, name: str, key: str, value: object) -> None:
    """Set `document[kind][name][key]`. A `value` of None removes the key, and the table if that is empty."""
    tables = document.setdefault(kind, {})
    table = tables.setdefault(name, {})
    table[key] = value
    if value is None:
        del table[key]
    if not table:
        del tables[name]


def set_scoped_value(
    document: dict[str, Any], scope: Scope, overriding_tenants: Collection[str], key: str, value: object
) -> None:
    """Set `key` in the table of `document` that governs `scope`."""
    if table := find_scoped_table(scope, overriding_tenants):
        set_override(document, *table, key, value)
    else:
        document[key] = value


def find_fixed_requests(
    requests: EncodedRequests, scope: Scope, tenants: Collection[str], workloads: Collection[str]
) -> BoolArray:
    """Return the requests that the tables of `tenants` or `workloads` govern, except for `scope`'s."""
    if scope.tenant in tenants:
        return np.zeros(len(requests), bool)
    workload_mask = match_labels(requests.workloads, set(workloads) - {scope.workload})
    return match_labels(requests.tenants, set(tenants)) | workload_mask
