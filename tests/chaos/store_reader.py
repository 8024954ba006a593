"""Query a store with plain DuckDB until SIGTERM. Exit 1 on a duplicate row or a decreasing row count.

Usage: python store_reader.py STORE_DIRECTORY INTERVAL_S. This script imports no Turnout code.
"""

import signal
import sys
import threading
import time
from pathlib import Path

import duckdb

QUERIES = [
    "SELECT count(*), count(DISTINCT decision_id) FROM decisions",
    "SELECT count(*), count(DISTINCT (decision_id, model, attempt, shadow)) FROM outcomes",
    "SELECT count(*), count(DISTINCT decision_id), avg(quality), sum(cost_usd) FROM routed",
]


def main(store_directory, interval_s):
    catalog_path = store_directory / "turnout.duckdb"
    previous_counts = dict.fromkeys(QUERIES, 0)
    query_count = 0
    stop_requested = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
    while not catalog_path.exists() and not stop_requested.is_set():
        time.sleep(0.1)
    while not stop_requested.is_set():
        with duckdb.connect(catalog_path, read_only=True, config={"threads": 1}) as db:
            for query in QUERIES:
                row_count, distinct_count, *_ = db.execute(query).fetchone()
                if row_count != distinct_count:
                    sys.exit(f"{query}: expected {distinct_count} distinct rows, got {row_count} rows")
                if row_count < previous_counts[query]:
                    sys.exit(f"{query}: expected at least {previous_counts[query]} rows, got {row_count}")
                previous_counts[query] = row_count
                query_count += 1
                print(f"query {query_count}: {row_count} rows", flush=True)
                time.sleep(interval_s)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
