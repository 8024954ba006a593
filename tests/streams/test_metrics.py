import time

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from streams.metrics import MAX_SERIES, Metrics


def collect_samples(metrics, name):
    families = text_string_to_metric_families(generate_latest(metrics).decode())
    return [sample for family in families for sample in family.samples if sample.name == name]


def test_cardinality_limit_preserves_the_total():
    metrics = Metrics()
    metrics.decisions[None, "score", "refused"] += 1
    for tier_number in range(1000):
        metrics.decisions[f'"tier"\n{tier_number}', "score", "routed"] += 2
    samples = collect_samples(metrics, "turnout_decisions_total")
    assert len(samples) == MAX_SERIES + 1
    assert sum(sample.value for sample in samples) == 2001
    assert [samples[index].labels["tier"] for index in (0, 1, -1)] == ["none", '"tier"\n0', "other"]


def test_latencies_are_bucketed_and_a_future_timestamp_counts_as_zero(monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 10**15)
    metrics = Metrics()
    latencies_ms = (10, 11, -86_400_000, 4_000_000, 0)
    metrics.route_latency.observe_timestamps([10**9 - latency_ms for latency_ms in latencies_ms])
    samples = collect_samples(metrics, "turnout_route_latency_seconds_bucket")
    buckets = {sample.labels["le"]: sample.value for sample in samples}
    assert [buckets[bound] for bound in ("0.002", "0.01", "0.025", "3600.0", "+Inf")] == [2, 3, 4, 4, 5]
    assert collect_samples(metrics, "turnout_route_latency_seconds_sum")[0].value == 4000.021
