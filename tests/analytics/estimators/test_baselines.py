import numpy as np
import pytest
from scipy.optimize import linprog

from analytics.estimators.baselines import find_best_arm, find_mixture_at_cost, find_mixture_at_quality


def test_the_best_arm_has_the_highest_quality_and_ties_go_to_the_cheaper_arm():
    assert find_best_arm(np.array([3.0, 2.0, 9.0]), np.array([0.8, 0.8, 0.7])) == 1


def assert_solves_linear_program(mixture, objective, constraint, limit):
    solution = linprog(objective, [constraint], [limit], A_eq=[np.ones(len(objective))], b_eq=[1])
    if solution.success:
        assert mixture @ objective == pytest.approx(solution.fun)
    else:
        assert mixture is None


@pytest.mark.parametrize("seed", range(25))
def test_mixtures_match_a_linear_program(seed):
    rng = np.random.default_rng(seed)
    costs = rng.random(4)
    qualities = rng.random(4)
    limit = rng.random()
    assert_solves_linear_program(find_mixture_at_cost(costs, qualities, limit), -qualities, costs, limit)
    assert_solves_linear_program(find_mixture_at_quality(costs, qualities, limit), costs, -qualities, -limit)
