"""The event store, and the offline jobs that analyze it and generate policies."""
