"""A two-tier policy with predictable scores and costs, and helpers that build reports."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from itertools import count

from analytics.report.builder import build_report
from analytics.scope import Scope
from analytics.store.reader import connect
from tests.support.policies import get_router

START_TIME = datetime(2026, 3, 2, tzinfo=UTC)
# The estimated cost of one request, in USD.
SMALL_MODEL_COST = 0.0008
LARGE_MODEL_COST = 0.008

_request_ids = count()

# The score is the prompt's length in characters, divided by 100.
_LENGTH_POLICY = """
tiers = [{ name = "cheap", models = ["a/small"] }, { name = "expensive", models = ["a/large"] }]
[models]
"a/small" = { input_price = 0, output_price = 1, context_window = 9000 }
"a/large" = { input_price = 0, output_price = 10, context_window = 9000, capabilities = ["tools"] }
[signals]
length = { feature = "chars", steps = [[0, 0], [100, 1]], smooth = true, weight = 1 }
questions = { feature = "questions", weight = 0.001 }
"""


def make_length_router(boundary=0.5, settings=""):
    """Return a router that scores by prompt length. `settings` is extra top-level TOML."""
    return get_router(f"boundaries = [{boundary}]\n{settings}\n{_LENGTH_POLICY}")


def make_scored_request(score, hours=0.0, **fields):
    """Return a request that the length router scores at `score`, dated `hours` after `START_TIME`."""
    timestamp = (START_TIME + timedelta(hours=hours)).isoformat()
    return {"id": next(_request_ids), "ts": timestamp, "prompt": "x" * round(score * 100), **fields}


def build_store_report(store_directory, **scope):
    with connect(store_directory) as connection:
        return build_report(connection, Scope(**scope))


def run_turnout(*arguments):
    """Run the CLI in a subprocess, with warnings as errors, and return the `CompletedProcess`."""
    command = [sys.executable, "-W", "error", "-m", "streams", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
