"""Policy releases, distributed to workers over a compacted Kafka topic."""
