import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

lazy from tests.support.provider_simulator import ProviderSimulator

pytest_plugins = ["tests.kafka.fixtures", "tests.support.scheduling"]

# Without cached bytecode, every child process would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# The tests already use every core, and idle BLAS threads spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Imports and collection create millions of long-lived objects, which each full collection would traverse.
gc.set_threshold(50_000)


@pytest.fixture
def simulator():
    with ProviderSimulator() as simulator:
        yield simulator
