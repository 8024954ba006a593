"""The event store: Parquet files, deduplicated on write and queried through a DuckDB catalog of views."""
