"""Runs a real LiteLLM proxy on loopback, with the provider simulator as its only upstream."""

import json
import os
from contextlib import contextmanager

from tests.support.processes import Process, is_listening, reserve_port
from tests.support.provider_simulator import API_KEY

PROXY_KEY = "sk-litellm-proxy-test-0123456789abcdef"
# Without these, LiteLLM downloads its data files when it starts.
_LOCAL_DATA_NAMES = ("ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "MODEL_COST_MAP")
_ENVIRONMENT = {f"LITELLM_LOCAL_{name}": "True" for name in (*_LOCAL_DATA_NAMES, "POLICY_TEMPLATES")}
_BASE_PATHS = {"openai": "/v1", "anthropic": "", "gemini": "/v1beta"}


@contextmanager
def start_litellm_proxy(executable, simulator_url, directory):
    """Yield the process and base URL of a proxy that serves `openai/*`, `anthropic/*` and `gemini/*`."""
    config = {
        "model_list": [
            {
                "model_name": f"{name}/*",
                "litellm_params": {
                    "model": f"{name}/*",
                    "api_base": simulator_url + path,
                    "api_key": API_KEY,
                },
            }
            for name, path in _BASE_PATHS.items()
        ],
        "router_settings": {"num_retries": 0, "disable_cooldowns": True},
        "general_settings": {"master_key": PROXY_KEY},
    }
    config_file = directory / "litellm.yaml"
    config_file.write_text(json.dumps(config))
    port = reserve_port()
    command = [executable, "--config", config_file, "--host", "127.0.0.1", "--port", str(port)]
    # The user's provider keys and base URLs are not inherited.
    environment = _ENVIRONMENT | {"PATH": os.environ["PATH"], "HOME": str(directory)}
    process = Process(command, directory / "litellm.log", environment, directory).start()
    try:
        process.wait_until(lambda: is_listening(port), "the LiteLLM proxy to listen", timeout_s=280)
        yield process, f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
