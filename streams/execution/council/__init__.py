"""Runs a council: members answer and review, then the chairman writes. Start in `deliberation.py`."""
