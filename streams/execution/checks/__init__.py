"""Checks of an answer. Start in `runner.py`."""
