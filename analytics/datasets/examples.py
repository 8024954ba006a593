"""The optimizer's dataset, as arrays with a row for each distinct request and a column for each arm.

An arm is a route: a model in a tier.
"""

from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from analytics.estimators.arrays import BoolArray, FloatArray, IntArray
from analytics.estimators.clusters import Observations
from analytics.scope import Scope
from router.policy.learned import Inputs
from router.routes import Route
from router.strategies.predictor import Float32Array

NO_ARM = -1
HASH_BUCKET_COUNT = 2**16

# A prompt is frequent if it has this share of the traffic and this many requests, so it will recur.
_FREQUENT_PROMPT_SHARE = 0.01
_FREQUENT_PROMPT_COUNT = 20


@dataclass(frozen=True)
class NgramFeatures:
    """Hashed n-grams of every request, concatenated: request i has `bucket_indices[starts[i]:ends[i]]`."""

    bucket_indices: NDArray[np.uint16]  # ascending within a request, from `HASH_BUCKET_COUNT` buckets
    starts: IntArray
    ends: IntArray

    @property
    def text_mask(self) -> BoolArray:
        """True for each request that has text."""
        return self.ends > self.starts

    def build_matrix(self, rows: IntArray, bucket_count: int) -> csr_array:
        """Return a sparse (rows, buckets) matrix with L2-normalized rows, as in the router's predictor."""
        starts = self.starts[rows]
        ends = self.ends[rows]
        row_buckets = (self.bucket_indices[start:end] for start, end in zip(starts, ends, strict=True))
        # The empty slice keeps `concatenate` valid when `rows` is empty.
        indices = np.concatenate([self.bucket_indices[:0], *row_buckets]).astype(np.int32)
        # A bucket is the high bits of a hash, so fewer buckets merge adjacent ones.
        indices //= HASH_BUCKET_COUNT // bucket_count
        row_offsets = np.concatenate([[0], (ends - starts).cumsum()]).astype(np.int32)
        values = np.ones(len(indices), np.float32)
        matrix = csr_array((values, indices, row_offsets), shape=(len(rows), bucket_count))
        matrix.sum_duplicates()
        row_lengths = np.diff(matrix.indptr)
        matrix.data = np.repeat(np.maximum(row_lengths, 1).astype(np.float32) ** -0.5, row_lengths)
        return matrix


@dataclass(frozen=True)
class Labels:
    """A categorical column: request i has the label `names[indices[i]]`."""

    names: list[str | None]
    indices: IntArray


@dataclass(frozen=True)
class RouteOptions:
    """What the router can do with each request, after eligibility, floors and continuity."""

    forced_mask: BoolArray  # by a pin, prefix, gate or tool loop
    arms_by_tier: IntArray  # the arm that serves if the score selects a tier
    proposals_by_model: IntArray  # the arm that a learned policy considers for a model, or NO_ARM
    arms_by_model: IntArray  # the arm that serves if a learned policy proposes a model, or NO_ARM
    score_explored_mask: BoolArray  # by arm: whether a score policy explores it
    learned_explored_mask: BoolArray


@dataclass(frozen=True)
class RoutePrices:
    """Each request's cost in USD at today's prices."""

    estimated_costs: FloatArray  # by arm: the router's estimate, with the prompt cache
    input_costs: FloatArray  # by arm, without the prompt cache
    turn_input_costs: FloatArray  # the same without a tool loop's tokens, which a learned choice ignores
    output_prices: FloatArray  # by arm: the cost of one more token in every answer
    output_tokens: FloatArray  # per answer, as the router assumes
    max_output_tokens: FloatArray  # infinite if the request has no `max_tokens`


@dataclass(frozen=True)
class EncodedRequests:
    """The distinct requests, as the current policy reads them. Refused requests are excluded."""

    routes: list[Route]  # one per arm
    models: list[str]  # those that the tiers list, in order
    inputs: Inputs
    counts: Float32Array  # the unscaled value of each of `inputs.names`
    ngrams: NgramFeatures
    fingerprints: NDArray[np.int64]  # equal for duplicate prompts
    scores: FloatArray  # by the policy's rules
    decision_counts: FloatArray  # how many decisions each row stands for
    workloads: Labels
    tenants: Labels
    options: RouteOptions
    prices: RoutePrices

    def __len__(self) -> int:
        return len(self.scores)

    @cached_property
    def shares(self) -> FloatArray:
        """Each row's fraction of the traffic."""
        shares: FloatArray = self.decision_counts / self.decision_counts.sum()
        return shares

    @cached_property
    def arm_models(self) -> IntArray:
        """Each arm's index in `models`, or `len(models)` for a pinned model that no tier lists."""
        indices = {model: index for index, model in enumerate(self.models)}
        return np.array([indices.get(route.model, len(indices)) for route in self.routes])

    @cached_property
    def canonical_arms(self) -> IntArray:
        """By arm, the first arm with the same model and settings. Observations use only those."""
        keys = [(route.model, route.options, route.cost_factor) for route in self.routes]
        return np.array([keys.index(key) for key in keys])

    def select_counts(self, inputs: Inputs, rows: IntArray) -> Float32Array:
        """Return the values of `inputs.names`, which must be among those of `self.inputs`."""
        columns = {key: column for column, key in enumerate(_list_input_keys(self.inputs))}
        counts: Float32Array = self.counts[np.ix_(rows, [columns[key] for key in _list_input_keys(inputs)])]
        return counts

    @cached_property
    def frequent_prompts(self) -> IntArray:
        """By row, a number from 1 that identifies a frequent prompt, or 0 for any other prompt."""
        _, prompts = np.unique(self.fingerprints, return_inverse=True)
        counts = np.bincount(prompts, self.decision_counts)
        frequent_mask = counts >= max(_FREQUENT_PROMPT_COUNT, _FREQUENT_PROMPT_SHARE * counts.sum())
        return (frequent_mask.cumsum() * frequent_mask)[prompts]

    @cached_property
    def independent_mask(self) -> BoolArray:
        """The rows whose repeats count as separate observations.

        A frequent prompt has its own effect. The forced steps of a tool loop are different calls.
        """
        return (self.frequent_prompts > 0) | self.options.forced_mask


def _list_input_keys(inputs: Inputs) -> list[tuple[str, str]]:
    return [*((kind, name) for kind, names in inputs for name in names), ("score", "")]


@dataclass(frozen=True)
class LogSummary:
    """What the store's decisions in `scope` add to the examples."""

    scope: Scope
    period: tuple[datetime, datetime]
    versions: list[str]
    rater: str  # of every rating
    rating_rate: float  # the fraction of the served answers that are rated
    is_rating_random: bool  # whether a draw selected the rated answers, or --random-ratings was passed
    rating_imbalance: str | None  # describes models whose rating rates differ widely
    off_policy_count: int  # ratings of an arm that the logging policy did not propose
    stale_word_lists: list[str]  # their logged match counts were made with other words
    trained_mask: BoolArray  # by rating: whether the current learned policy was trained on it
    predictions: FloatArray  # by row and learned model: what the current weights logged, or NaN


@dataclass(frozen=True)
class Examples:
    requests: EncodedRequests
    ratings: Observations  # the quality of the whole route that starts at an arm
    costs: Observations  # the cost of that route in USD, at today's prices
    sampled_counts: FloatArray  # by row: the decisions or prompts that were read, without sampling weights
    propensities: FloatArray  # by row and arm: the probability that the log observes the arm
    rated_count: int  # the decisions or prompts that have a rating
    use_text: bool  # whether a new learned policy may read the text
    log: LogSummary | None = None  # None for a labeled dataset
    excluded_counts: dict[str, int] = field(default_factory=dict)  # by reason
    notes: list[str] = field(default_factory=list)

    @property
    def scope(self) -> Scope:
        return self.log.scope if self.log else Scope()

    def select_ratings(self, mask: BoolArray) -> Self:
        log = replace(self.log, trained_mask=self.log.trained_mask[mask]) if self.log else None
        return replace(self, ratings=self.ratings.select_rows(mask), log=log)


def build_observations(
    requests: EncodedRequests,
    rows: IntArray,
    arms: IntArray,
    values: FloatArray,
    times: IntArray | None = None,
    sessions: IntArray | None = None,
) -> Observations:
    """Return the observations whose value is not NaN. `times` must be in ascending order.

    The repeats of a frequent prompt count as independent, because the estimator gives it its own effect.
    """
    positions = np.arange(len(rows))
    observations = Observations(
        requests=rows,
        arms=requests.canonical_arms[arms],
        values=values,
        times=np.zeros_like(positions) if times is None else times,
        prompts=np.where(requests.independent_mask[rows], positions, requests.fingerprints[rows]),
        sessions=positions if sessions is None else sessions,
        shared_mask=np.zeros(len(rows), bool),
    )
    return observations.select_rows(~np.isnan(values))
