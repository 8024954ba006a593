"""How fast the optimizer asks for more ratings, and of which models."""

import numpy as np

from router.policy.loading import revise
from tests.support.tuning import SimulatedLog, make_constant_quality, make_length_policy

SHADOW_TABLE = {"daily_usd": 1}


def tune_simulated_log(request_count, seed, qualities=(0.82, 0.85), **changes):
    policy = make_length_policy([0.0] * (len(qualities) - 1), exploration=0.3)
    log = SimulatedLog(seed, len(qualities))
    log.serve_requests(policy, make_constant_quality(*qualities), request_count)
    return log.tune_policy(revise(policy, **{"exploration": 0} | changes))


def test_sampling_slows_as_the_estimates_converge():
    early, late = (
        np.median([tune_simulated_log(count, seed).sampling_scale for seed in range(5)])
        for count in (1000, 200_000)
    )
    assert early == 1
    assert 0.1 <= late < 0.5


def test_sampling_slows_as_comparisons_accumulate_even_if_the_result_stays_uncertain():
    result = tune_simulated_log(40_000, 0, qualities=(0.833, 0.85))  # exactly at the quality target
    assert result.sampling_scale <= round(1500 / min(model.ratings for model in result.models), 2) < 0.3


def test_sampling_has_its_full_rate_while_a_model_is_new():
    log = SimulatedLog(0, 4)
    old_policy = make_length_policy([0.0] * 3, exploration=0.3, exploration_weights={"acme/m0": 0})
    log.serve_requests(old_policy, make_constant_quality(0.8, 0.8, 0.82, 0.85), 40_000)
    assert log.tune_policy(revise(old_policy, exploration_weights={})).sampling_scale == 1


def test_shadow_weights_favor_the_plausible_alternative_without_exploration():
    result = tune_simulated_log(3000, 0, qualities=(0.3, 0.4, 0.84, 0.85), shadow=SHADOW_TABLE)
    *bad, plausible, _ = result.shadow_weights[None].values()
    assert plausible > 5 * max(bad) > 0


def test_a_policy_without_shadows_has_no_shadow_weights():
    assert tune_simulated_log(1000, 0).shadow_weights == {}
