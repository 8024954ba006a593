import pytest

from tests.support.execution import Harness


@pytest.fixture
def harness(simulator, tmp_path):
    return Harness(simulator, tmp_path)
