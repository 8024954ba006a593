import json

import msgspec

from analytics.store.manifest import read_manifest


def test_every_stored_key_round_trips(tmp_path):
    segment = {
        "name": "a",
        "schema": "b",
        "rows": 2,
        "bytes": 100,
        "first": "2026-01-01T00:00:00Z",
        "last": "2026-01-02T00:00:00Z",
        "first_prompt": "2026-01-02T00:00:00Z",
        "gaps": [["2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z"]],
        "missing_versions": ["mine@1"],
    }
    table = {
        "schema": "b",
        "watermark": 3,
        "segments": [segment],
        "settled": [segment],
        "packed_write": "2026-01-03T00:00:00Z",
        "orphan_row_count": 1,
        "decision_count": 5,
    }
    expected = {"format": 2, "snapshot": 4, "folder": "/store", "views": "c", "tables": {"outcomes": table}}
    tombstones = {"name": "d", "key_count": 1, "created_at": "2026-01-03T00:00:00Z", "expiry_cutoff": None}
    expected |= {"tombstones": [tombstones], "expired_before": "2025-01-01T00:00:00Z"}
    path = tmp_path / "manifest.json"
    path.write_text(json.dumps(expected))
    assert json.loads(msgspec.json.encode(read_manifest(path))) == expected
