"""The single models that a policy is compared with, and which of them is best in each posterior draw."""

import numpy as np

from analytics.estimators.arrays import FloatArray
from analytics.estimators.baselines import find_best_arm
from analytics.optimize.estimates import Estimates
from analytics.optimize.evaluator import Draws, Evaluator, Routing
from analytics.optimize.requirements import MIN_ARM_RATINGS, count_ratings
from analytics.optimize.space import Reference


class Baselines:
    """The single models that the quality target refers to: those that are rated or are being explored."""

    def __init__(self, estimates: Estimates, references: list[Reference], current: Routing) -> None:
        examples = estimates.examples
        known_mask = count_ratings(examples)[examples.requests.canonical_arms] >= MIN_ARM_RATINGS
        if examples.log and current.exploration.rate:
            known_mask |= current.exploration.probabilities.any(axis=0)
        self.references = [
            reference for reference in references if known_mask[reference.arms].any()
        ] or references
        self.evaluator = Evaluator(estimates)
        self.draws = self.evaluate_references(self.evaluator)
        self.best_indices = self.draws.quality.argmax(axis=0)
        self.costs = self.draws.cost.mean(axis=1)
        self.qualities = self.draws.quality.mean(axis=1)
        self.best_index = find_best_arm(self.costs, self.qualities.round(9))

    def evaluate_references(self, evaluator: Evaluator) -> Draws:
        return evaluator.evaluate_choices(reference.choices[evaluator.rows] for reference in self.references)

    def compute_best_quality(self, evaluator: Evaluator | None = None) -> FloatArray:
        """Return, by draw, the quality on `evaluator`'s requests of the model that is best overall."""
        draws = self.evaluate_references(evaluator) if evaluator else self.draws
        return draws.quality[self.best_indices, np.arange(len(self.best_indices))]
