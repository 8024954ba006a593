"""SQL for the two periods that drift compares, and the bucket sizes of the timeline.

Timestamps are microseconds since the Unix epoch, because integer arithmetic is faster than TIMESTAMPTZ.
"""

SECOND_US = 1_000_000
MINUTE_US = 60 * SECOND_US
HOUR_US = 60 * MINUTE_US
DAY_US = 24 * HOUR_US
WEEK_US = 7 * DAY_US

BUCKET_SIZES_US = {
    "second": SECOND_US,
    "10 seconds": 10 * SECOND_US,
    "minute": MINUTE_US,
    "10 minutes": 10 * MINUTE_US,
    "hour": HOUR_US,
    "6 hours": 6 * HOUR_US,
    "day": DAY_US,
    "week": WEEK_US,
    "4 weeks": 4 * WEEK_US,
}
# 1969-12-29, so that weekly buckets start on a Monday.
_BUCKET_ORIGIN_US = -3 * DAY_US

_AGE_STEPS_PER_DOUBLING = 4
# A row's age on a logarithmic scale: 0 at `range_start`, and negative for later rows. The bounds between
# steps are the times at which the report looks for a change, so the most recent ones are closest together.
# It needs `data_end`, the exclusive upper bound of the timestamps, in `period_bounds`.
AGE_STEP_SQL = f"""
    CASE WHEN epoch_us(ts) < data_end
         THEN ceil({_AGE_STEPS_PER_DOUBLING} * log2((data_end - epoch_us(ts)) / (data_end - range_start)))
    END::INTEGER"""


def build_age_step_start_sql(step: int) -> str:
    """Return an expression on `period_bounds` for the earliest timestamp whose AGE_STEP_SQL is `step`."""
    return f"data_end - ((data_end - range_start) * 2 ** ({step} / {_AGE_STEPS_PER_DOUBLING}))::BIGINT"


def build_period_bounds_sql(
    range_sql: str, bucket_size_us: int = HOUR_US, *, use_full_range: bool = False
) -> str:
    """Return a query for the single row of `period_bounds`.

    `range_sql` selects `range_start` and `range_end`; its other columns are passed through.
    If `use_full_range`, the current period is the entire range. Otherwise it is the last week or the last
    day, if the range holds two of them, or else the second half of the range. The previous period has the
    same duration and ends where the current one starts.
    """
    range_duration = "range_end - range_start"
    if use_full_range:
        duration = range_duration
    else:
        duration = f"""CASE WHEN {range_duration} >= {2 * WEEK_US} THEN {WEEK_US}
                            WHEN {range_duration} >= {2 * DAY_US} THEN {DAY_US}
                            ELSE ({range_duration} + 1) // 2 END"""
    return f"""
        SELECT range_end - 2 * ({duration}) AS previous_start, range_end - ({duration}) AS current_start,
               {bucket_size_us}::BIGINT AS bucket_size, {_BUCKET_ORIGIN_US} AS bucket_origin, *
        FROM ({range_sql})"""


def build_range_sql(relation: str) -> str:
    """Return a query for the `range_start` and `range_end` of the `ts` column of `relation`."""
    range_end = build_range_end_sql("epoch_us(ts)")
    return f"SELECT epoch_us(min(ts)) AS range_start, {range_end} AS range_end FROM {relation}"


def build_range_end_sql(timestamp_us: str) -> str:
    """Return an aggregate for the exclusive upper bound of the expression `timestamp_us`.

    Values more than an hour in the future are ignored, unless there are no others, so that a producer's
    clock error cannot shift the periods.
    """
    is_not_future = f"{timestamp_us} <= epoch_us(now()) + {HOUR_US}"
    return f"coalesce(max({timestamp_us}) FILTER ({is_not_future}), max({timestamp_us})) + 1"


def build_timestamp_sql(timestamp_us: str) -> str:
    """Return the expression `timestamp_us` as a TIMESTAMPTZ."""
    return f"(TIMESTAMPTZ 'epoch' + to_microseconds({timestamp_us}))"
