"""Wall-clock time and peak memory of `turnout tune` on simulated stores."""

from collections.abc import Iterator

from benchmarks.harness import BenchmarkContext, Result
from benchmarks.scaling import compare_with_scan, write_simulated_policy

# The columns that an estimate from every row would need.
SCAN_COLUMNS = """decision_id ts policy status source score tier model proposed_tier proposed_model propensity
    eligible_tiers eligible_models features.input_tokens constraints.max_tokens constraints.answers
    constraints.cached_tokens constraints.current_model constraints.signed_thinking estimated_cost
    served_as_decided attempts quality cost_usd"""


def run_benchmark(context: BenchmarkContext) -> Iterator[Result]:
    policy_path = write_simulated_policy(context)
    # A goal that is clearly met, because `tune` exits with an error if it can confirm no policy.
    return compare_with_scan(context, SCAN_COLUMNS, "tune", "--policy", policy_path, "--keep-quality", "0.8")
