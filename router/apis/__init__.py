"""Adapters for the four LLM APIs, and what each model family accepts."""
