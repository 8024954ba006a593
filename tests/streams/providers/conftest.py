import pytest

from streams.providers.config import load_providers


def pytest_addoption(parser):
    parser.addoption("--litellm", metavar="PATH", help="also test through this `litellm` executable")


def pytest_ignore_collect(collection_path, config):
    is_unselected = collection_path.name == "test_litellm.py" and not config.getoption("--litellm", None)
    return is_unselected or None


@pytest.fixture
def build_providers(simulator, tmp_path):
    """Return a function from provider keys to providers that point at the simulator."""

    def build(**keys):
        path = simulator.write_providers_file(
            tmp_path / "providers.toml", **{"max_retry_delay_s": 0.01} | keys
        )
        return load_providers(path, simulator.environ)

    return build
