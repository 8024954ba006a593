import pytest

from tests.support.topics import TopicClient
lazy from tests.support.executors import ExecutorHarness


@pytest.fixture
def topics(broker, topic_prefix):
    with TopicClient(broker, topic_prefix) as client:
        yield client


@pytest.fixture
def executors(broker, topic_prefix, tmp_path, monkeypatch, simulator):
    for name, value in simulator.environ.items():
        monkeypatch.setenv(name, value)
    with ExecutorHarness(broker, topic_prefix, tmp_path, simulator) as harness:
        yield harness
