"""Importers that backfill the store from files, one module per log format."""
