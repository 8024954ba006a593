"""An HTTP server that routes and executes the requests of OpenAI and Anthropic SDKs."""
