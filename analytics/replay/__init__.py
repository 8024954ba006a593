"""Replay logged decisions under another policy, using the router's own route selection."""
