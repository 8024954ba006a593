"""Everything that uses Kafka: the worker, the policy registry, the demo, settings and the CLI."""
