"""Without `--chaos`, only the scenarios marked `quick` run."""

from contextlib import closing
from pathlib import Path

import pytest

from tests.chaos.harness import ChaosHarness
from tests.kafka.cluster import Cluster


def pytest_collection_modifyitems(config, items):
    scenarios = [item for item in items if item.path.parent == Path(__file__).parent]
    for item in scenarios:
        # Each wait has its own timeout, and on a loaded machine their sum exceeds the default test timeout.
        item.add_marker(pytest.mark.timeout(1800 + 60 * config.getoption("--soak-minutes")))
    deselected = [item for item in scenarios if not _is_selected(item, config)]
    config.hook.pytest_deselected(items=deselected)
    items[:] = [item for item in items if item not in deselected]


def _is_selected(item, config):
    if item.get_closest_marker("endurance"):
        return config.getoption("--endurance")
    return config.getoption("--chaos") or item.get_closest_marker("quick") is not None


@pytest.fixture
def cluster(request, tmp_path):
    """A dedicated cluster that the scenario may kill. The `own_kafka` marker's arguments configure it."""
    with Cluster(tmp_path / "kafka", **request.node.get_closest_marker("own_kafka").kwargs) as cluster:
        yield cluster


@pytest.fixture
def harness(request, topic_prefix, tmp_path):
    if request.node.get_closest_marker("own_kafka"):
        broker = request.getfixturevalue("cluster").address
    else:
        broker = request.getfixturevalue("broker")
    seed = f"{request.config.getoption('--chaos-seed')}:{request.node.name}"
    with closing(ChaosHarness(broker, topic_prefix, tmp_path, seed)) as harness:
        yield harness
