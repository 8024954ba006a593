"""The Kafka environment of the worker benchmarks, and the baseline programs that they measure."""
