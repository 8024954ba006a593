"""Carries out a decision: attempts, fallbacks, checks and councils. Start in `executor.py`."""
