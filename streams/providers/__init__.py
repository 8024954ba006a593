"""Calls to LLM providers: configuration, HTTP, usage, errors, retries and concurrency limits."""
