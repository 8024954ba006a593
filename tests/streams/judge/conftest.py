import asyncio

import pytest

from streams.providers.config import load_providers
from tests.support.sampling import PROVIDER_NAMES, MemoryPublisher, open_process


@pytest.fixture
def publisher():
    return MemoryPublisher()


@pytest.fixture
def providers(simulator, tmp_path):
    path = simulator.write_providers_file(tmp_path / "providers.toml", PROVIDER_NAMES, max_retries=0)
    return load_providers(path, simulator.environ)


@pytest.fixture
def run_scenario(providers, publisher):
    """Return a function that runs `await scenario(process)` in a new process's sampler and judge."""

    def run(router, scenario, own_providers=None):
        async def run_in_process():
            async with open_process(router, own_providers or providers, publisher) as process:
                return await scenario(process)

        return asyncio.run(run_in_process())

    return run
