"""Comparative benchmarks. `make bench` runs them."""
