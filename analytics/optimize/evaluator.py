"""Posterior draws of the mean quality and cost of a policy, on all requests or on some of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from analytics.estimators.arrays import BoolArray, FloatArray, IntArray
from analytics.optimize.estimates import Estimates


@dataclass(frozen=True)
class Draws:
    """The last axis of both arrays is the posterior draw. Draws of different policies are paired."""

    quality: FloatArray
    cost: FloatArray  # USD per request

    def __getitem__(self, index: int) -> Self:
        return type(self)(self.quality[index], self.cost[index])


@dataclass(frozen=True, eq=False)
class Exploration:
    rate: float
    probabilities: FloatArray  # of each arm, by request, given that the request is explored


@dataclass(frozen=True)
class Routing:
    """A policy's behavior on every request."""

    choices: IntArray  # the arm before exploration
    exploration: Exploration

    def compute_probabilities(self) -> FloatArray:
        """Return each arm's probability by request, exploration included."""
        probabilities = self.exploration.rate * self.exploration.probabilities
        probabilities[np.arange(len(self.choices)), self.choices] += 1 - probabilities.sum(axis=1)
        return probabilities


class Evaluator:
    """Evaluates choices, which hold an arm for each request, on the requests in `row_mask`."""

    def __init__(self, estimates: Estimates, row_mask: BoolArray | bool = True) -> None:
        self._posteriors = (estimates.quality, estimates.cost)
        shares = estimates.examples.requests.shares
        self.rows = np.flatnonzero((shares > 0) & row_mask)
        self.traffic_share = float(shares[self.rows].sum())
        self.weights = shares[self.rows] / self.traffic_share
        self._exploration_sums: dict[Exploration, FloatArray] = {}

    def evaluate_choices(
        self, choice_sets: Iterable[IntArray], exploration: Exploration | None = None
    ) -> Draws:
        """Return draws of shape (choice sets, draws). Each choice set has an arm for each of `rows`.

        Only the requests that differ from the previous set are summed, so similar sets should be adjacent.
        """
        weights = self.weights
        total = np.zeros(())
        if exploration and exploration.rate:
            explored = exploration.rate * exploration.probabilities[self.rows]
            if exploration not in self._exploration_sums:
                self._exploration_sums[exploration] = np.sum(self._sum_by_arm(explored), axis=0)
            total = self._exploration_sums[exploration]
            weights = weights * (1 - explored.sum(axis=1))
        totals = []
        previous = None
        for choices in choice_sets:
            changed = np.arange(len(choices)) if previous is None else np.flatnonzero(choices != previous)
            total = total + self._sum_features(changed, choices[changed], weights[changed])
            if previous is not None:
                total -= self._sum_features(changed, previous[changed], weights[changed])
            totals.append(total)
            previous = choices
        return self._sample_totals(np.array(totals))

    def evaluate_routing(self, routing: Routing, *, with_exploration: bool = True) -> Draws:
        exploration = routing.exploration if with_exploration else None
        return self.evaluate_choices([routing.choices[self.rows]], exploration)[0]

    def evaluate_arm_terms(self, coefficients: FloatArray) -> Draws:
        """Return each arm's term of the mean of `coefficients * values`, of shape (arms, draws)."""
        return self._sample_totals(np.array(self._sum_by_arm(coefficients[self.rows])))

    def _sum_by_arm(self, coefficients: FloatArray) -> list[FloatArray]:
        sums = []
        for arm, arm_coefficients in enumerate(coefficients.T):
            positions = np.flatnonzero(arm_coefficients)
            weights = (self.weights * arm_coefficients)[positions]
            sums.append(self._sum_features(positions, np.full(len(positions), arm), weights))
        return sums

    def _sum_features(self, positions: IntArray, arms: IntArray, weights: FloatArray) -> FloatArray:
        rows = self.rows[positions]
        return np.array([posterior.sum_features(rows, arms, weights) for posterior in self._posteriors])

    def _sample_totals(self, totals: FloatArray) -> Draws:
        quality, cost = self._posteriors
        return Draws(quality.sample_sums(totals[:, 0]), cost.sample_sums(totals[:, 1]))
