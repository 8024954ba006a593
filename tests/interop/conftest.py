from contextlib import closing

import pytest

from tests.chaos.harness import ChaosHarness
from tests.interop.secure_cluster import create_secure_cluster


@pytest.fixture(scope="package")
def cluster_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("secure-cluster")


@pytest.fixture(scope="package")
def cluster(cluster_directory):
    with create_secure_cluster(cluster_directory) as cluster:
        yield cluster


@pytest.fixture
def harness(cluster, topic_prefix, tmp_path):
    with closing(ChaosHarness(cluster.address, topic_prefix, tmp_path, seed=0)) as harness:
        yield harness
