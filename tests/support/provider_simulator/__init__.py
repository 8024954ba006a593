"""A strict, scriptable LLM provider that serves Chat Completions, Responses, Messages and Gemini."""

from tests.support.provider_simulator.records import API_KEY, Call, Reply
from tests.support.provider_simulator.server import ProviderSimulator

__all__ = ["API_KEY", "Call", "ProviderSimulator", "Reply"]
