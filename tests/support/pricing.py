"""Random usage for the tests of the cost model."""

from datetime import UTC, datetime, timedelta

from router.pricing.rates import Usage

_SERVICE_TIERS = [None, None, "default", "batch", "flex", "priority", "fast", "ultrafast"]
_MICROSECOND = timedelta(microseconds=1)


def sample_usage(random, prices):
    """Return a consistent usage, often on either side of a point where `prices` change."""
    ts = datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=random.uniform(0, 1500))
    if prices.start_times and random.random() < 0.5:
        ts = random.choice(prices.start_times) - random.randint(0, 1) * _MICROSECOND
    if prices.day_seconds and random.random() < 0.5:
        midnight = ts.replace(hour=0, minute=0, second=0, microsecond=0)
        ts = (
            midnight
            + timedelta(seconds=random.choice(prices.day_seconds))
            - random.randint(0, 1) * _MICROSECOND
        )
    input_tokens = round(10 ** random.uniform(0, 6.2))
    if prices.token_thresholds and random.random() < 0.5:
        input_tokens = random.choice(prices.token_thresholds) + random.randint(0, 1)
    output_tokens = random.randint(0, 20_000)
    cache_read_tokens = random.choice([0, random.randint(0, input_tokens)])
    cache_write_tokens = random.choice([0, random.randint(0, input_tokens - cache_read_tokens)])
    return Usage(
        ts,
        input_tokens,
        output_tokens,
        cache_read_tokens,
        cache_write_tokens,
        random.randint(0, cache_write_tokens),
        random.choice([0, random.randint(0, output_tokens)]),
        random.choice(_SERVICE_TIERS),
    )
