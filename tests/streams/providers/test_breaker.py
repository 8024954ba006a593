from streams.providers.breaker import CircuitBreaker


def test_only_consecutive_failures_open_the_circuit():
    breaker = CircuitBreaker(2, 10, clock=lambda: 0)
    breaker.record_failure("m", "timeout")
    breaker.record_success("m")
    breaker.record_failure("m", "timeout")
    assert breaker.is_available("m")
    breaker.record_failure("m", "timeout")
    assert not breaker.is_available("m")


def test_open_circuit_admits_one_probe_per_cooldown():
    now = 0
    breaker = CircuitBreaker(1, 10, clock=lambda: now)
    breaker.record_failure("m", "timeout")
    probe_times = []
    for now in range(35):
        if breaker.is_available("m"):
            breaker.start_probe("m")
            breaker.record_failure("m", "timeout")
            probe_times.append(now)
    assert probe_times == [10, 20, 30]
    breaker.record_success("m")
    assert breaker.is_available("m")
    assert breaker.list_open_circuits() == []
