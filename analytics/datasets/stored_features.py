"""Read stored decisions back as the `RequestFeatures` that the router selects a route from."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import repeat
from typing import Any, cast

import msgspec
import pyarrow as pa

from analytics.scope import Scope
from analytics.store.engine import Connection
from router import Router
from router.events.codec import parse_request
from router.events.decision import Constraints
from router.features.extractor import RequestFeatures
from router.features.versions import upgrade_features

type Row = dict[str, Any]

_BATCH_ROWS = 1024
# These depend on the policy's `reading` table.
_READING_CONSTRAINTS = frozenset({"tool_loop", "turn_hash", "loop_tokens"})
# Arrow converts maps and sparse structs to Python objects several times more slowly than a JSON decoder.
_FEATURE_COLUMNS_SQL = """features, to_json(matches) AS matches,
    json_merge_patch('{}', to_json(constraints)) AS constraints,
    workload AS feature_workload, tenant AS feature_tenant"""


def stream_stored_features(
    db: Connection, scope: Scope, view: str, columns: Sequence[str]
) -> Iterator[tuple[Row, RequestFeatures]]:
    """Yield the `columns` and the features of each row of `view` in `scope`.

    `db` cannot run another query until the iterator is exhausted.
    """
    query = f"SELECT {', '.join(columns)}, {_FEATURE_COLUMNS_SQL} FROM {view} WHERE {scope.where}"
    for batch in db.sql(query, params=scope.parameters).to_arrow_reader(_BATCH_ROWS):
        rows = _build_dicts(columns, [batch[name].to_pylist() for name in columns])
        numeric = batch["features"]
        # A feature that an older release did not log is null.
        numeric_columns = [column.fill_null(0).to_numpy().tolist() for column in numeric.flatten()]
        numeric_rows = _build_dicts(numeric.type.names, numeric_columns)
        for numeric_row in numeric_rows:
            upgrade_features(numeric_row)
        features = map(
            RequestFeatures,
            numeric_rows,
            _decode_json_column(batch["matches"]),
            _decode_json_column(batch["constraints"]),
            repeat(None),
            batch["feature_workload"].to_pylist(),
            batch["feature_tenant"].to_pylist(),
            strict=False,
        )
        yield from zip(rows, features, strict=True)


def reextract_features(
    stored: RequestFeatures, request_body: str, timestamp: datetime, router: Router
) -> RequestFeatures:
    """Extract features from a stored request with `router`'s policy.

    `request_body` is the forwarded body, so `stored` supplies what forwarding removed: the constraints,
    the tenant, the workload, the attachment count and a stripped prefix.
    """
    features = router.extract_features(parse_request(request_body.encode(), "", timestamp))
    features.numeric["attachments"] = stored.numeric["attachments"]
    features.tenant = stored.tenant
    features.workload = stored.workload
    extracted_constraints = features.constraints
    kept = {key: value for key, value in stored.constraints.items() if key not in _READING_CONSTRAINTS}
    reread = {key: value for key, value in extracted_constraints.items() if key in _READING_CONSTRAINTS}
    features.constraints = cast(Constraints, kept | reread)
    if "prefix" in stored.constraints:
        features.numeric["input_tokens"] = stored.numeric["input_tokens"]
        features.numeric["request_tokens"] = stored.numeric["request_tokens"]
    elif "prefix" in extracted_constraints:
        features.constraints["prefix"] = extracted_constraints["prefix"]
    return features


def _build_dicts(names: Sequence[str], columns: Sequence[Sequence[Any]]) -> list[Any]:
    """Transpose `columns` into one dict per row, keyed by `names`."""
    return [dict(zip(names, values, strict=False)) for values in zip(*columns, strict=True)]


def _decode_json_column(column: pa.Array) -> Any:
    return msgspec.json.decode(f"[{','.join(column.to_pylist())}]")
