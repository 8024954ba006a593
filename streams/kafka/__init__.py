"""Kafka I/O shared by the worker and the commands."""
