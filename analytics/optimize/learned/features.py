"""Choose a learned policy's inputs, and build the design matrix that its heads are trained on."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from analytics.datasets.examples import EncodedRequests
from analytics.estimators.arrays import BoolArray, FloatArray, IntArray
from analytics.optimize.learned.predictions import HeadWeights
from analytics.optimize.learned.ridge import FOLD_COUNT, DesignMatrix
from router.policy.learned import Inputs, Matrix
from router.policy.loading import revise, to_toml
from router.policy.schema import MAX_POLICY_BYTES, Policy
from router.strategies.predictor import BasisExpansion, Float32Array, quantize_matrix

# Further requests are still used to tune the cost weight and to narrow the confidence intervals.
MAX_TRAINING_ROWS = 60_000

_DENSITY_FEATURES = ("lines", "periods", "commas", "colons", "digits", "capitals", "operators", "quotes")
# Excludes `input_tokens` and `wrappers`: text that the user did not write must not raise the tier.
_INPUT_FEATURES = (
    *("chars", "tokens", "words", "word_length", "non_ascii_share", "questions", "code_blocks"),
    *("closing_digits", *_DENSITY_FEATURES, "messages", "tool_calls", "attachments"),
)

_FOURIER_FEATURE_COUNT = 192
_FOURIER_FREQUENCY = 1.25
_MIN_LOG_STD = 0.1  # keeps standardization from amplifying a nearly constant input
_MIN_BUCKETS = 256
_MAX_BUCKETS = 2**15
_RESERVED_POLICY_BYTES = 250_000  # for the other matrices, the segments' tables and later edits
_MIN_NGRAM_REQUESTS = 3  # a rarer n-gram gets weight 0, so that one request's text is not memorized

# The prior scale of each group of columns, chosen by cross-validation on public datasets.
_FEATURE_SCALE = 0.03
_RULE_SCALE = 0.04
_FOURIER_SCALE = 0.35
_FOURIER_SCALE_WITH_TEXT = 0.27
_NGRAM_SCALE = 0.4
# Prior mean: one standard deviation of the rule score increases each quality gap by this fraction.
_RULE_SCORE_PRIOR_SLOPE = 0.25


def list_required_inputs(policy: Policy) -> Inputs:
    """Return the inputs of a new learned policy, together with those of `policy`."""
    inputs = select_inputs(policy)
    if not policy.learned:
        return inputs
    current = dict(policy.learned.inputs)
    return Inputs(**{kind: tuple(dict.fromkeys(names + current[kind])) for kind, names in inputs})


def select_inputs(policy: Policy, excluded_word_lists: Collection[str] = ()) -> Inputs:
    word_lists = tuple(
        word_list.name for word_list in policy.build_word_lists() if word_list.name not in excluded_word_lists
    )
    return Inputs(features=_INPUT_FEATURES, densities=_DENSITY_FEATURES, word_lists=word_lists)


def compute_bucket_count(policy: Policy) -> int:
    """Return the largest power of two of n-gram buckets within `MAX_POLICY_BYTES`, or 0 if too few fit.

    A bucket takes one Base64-encoded byte per head, and each model has two heads.
    """
    used_bytes = len(to_toml(revise(policy, learned=None)).encode())
    available_bytes = MAX_POLICY_BYTES - _RESERVED_POLICY_BYTES - used_bytes
    head_count = 2 * len({model for tier in policy.tiers for model in tier.models})
    max_buckets = min(available_bytes * 3 // 4 // head_count, _MAX_BUCKETS)
    return 1 << (max_buckets.bit_length() - 1) if max_buckets >= _MIN_BUCKETS else 0


def assign_folds(fingerprints: NDArray[np.int64]) -> IntArray:
    """Return each request's fold. Duplicate prompts share a fold, which prevents leakage between folds.

    A prompt so frequent that it will recur in future traffic is spread over all the folds instead.
    """
    _, groups, group_sizes = np.unique(fingerprints, return_inverse=True, return_counts=True)
    rng = np.random.default_rng(0)
    frequent_mask = group_sizes[groups] > max(len(groups) / 100, 2 * FOLD_COUNT)
    row_permutation = rng.permutation(len(groups))
    group_permutation = rng.permutation(len(group_sizes))
    return np.where(frequent_mask, row_permutation, group_permutation[groups]) % FOLD_COUNT


def subsample_rows(rated_mask: BoolArray) -> IntArray:
    """Return at most about `MAX_TRAINING_ROWS` rated rows, downsampling only models with many ratings."""
    rating_counts = rated_mask.sum(axis=0)
    rated_row_mask = rated_mask.any(axis=1)
    if rated_row_mask.sum() <= MAX_TRAINING_ROWS:
        return np.flatnonzero(rated_row_mask)
    rows_per_model = MAX_TRAINING_ROWS * rating_counts.mean() / rated_row_mask.sum()
    probabilities = (rated_mask * (rows_per_model / rating_counts.clip(1))).max(axis=1)
    return np.flatnonzero(np.random.default_rng(0).random(len(rated_mask)) < probabilities)


class TrainingSet:
    """The subsampled `rows` of `requests` as a scaled `design` matrix.

    The dense columns are the standardized inputs (the rule score last), the random Fourier features and
    the intercept. The sparse columns are IDF-weighted n-grams; there are none if `bucket_count` is 0.
    """

    def __init__(
        self,
        requests: EncodedRequests,
        inputs: Inputs,
        bucket_count: int,
        rated_mask: BoolArray,
        folds: IntArray,
    ) -> None:
        rows = subsample_rows(rated_mask)
        self.rows = rows
        counts = requests.select_counts(inputs, rows)
        self._inputs = inputs
        self._scaling, self._mixing = _fit_basis(counts, inputs)
        input_count = len(inputs.names)
        rule_input_count = len(inputs.word_lists) + 1
        fourier_scale = _FOURIER_SCALE_WITH_TEXT if bucket_count else _FOURIER_SCALE
        self._dense_scales = np.repeat(
            [_FEATURE_SCALE, _RULE_SCALE, fourier_scale / _FOURIER_FEATURE_COUNT**0.5, 1],
            [input_count - rule_input_count, rule_input_count, _FOURIER_FEATURE_COUNT, 1],
        )
        expanded = BasisExpansion(self._scaling, self._mixing).expand_inputs(counts)
        dense = np.column_stack([*expanded, np.ones(len(rows))]) * self._dense_scales
        sparse = (
            requests.ngrams.build_matrix(rows, bucket_count)
            if bucket_count
            else csr_array((len(rows), 0), dtype=np.float32)
        )
        self._sparse_scales = _compute_idf_scales(sparse, requests.fingerprints[rows])
        sparse.data *= self._sparse_scales[sparse.indices]
        text_row_count = np.count_nonzero(np.diff(sparse.indptr))
        self._mean_ngrams = sparse.sum(axis=0) / max(text_row_count, 1)
        self.design = DesignMatrix(dense.astype(np.float32), sparse, folds[rows])
        self.prior_slopes = np.zeros(dense.shape[1])
        self.prior_slopes[input_count - 1] = _RULE_SCORE_PRIOR_SLOPE / _RULE_SCALE

    def build_head_weights(self, coefficients: FloatArray) -> HeadWeights:
        """Fold the column scales into `coefficients`.

        The mean n-gram contribution moves into the intercept, so that a request without text is
        predicted as if it had average text.
        """
        dense, sparse = np.split(coefficients, [len(self._dense_scales)])
        mean_contribution = self._mean_ngrams @ sparse
        dense_weights = np.vstack([dense * self._dense_scales[:, None], -mean_contribution])
        dense_weights[-2] += mean_contribution
        ngram_weights = sparse * self._sparse_scales[:, None] if len(sparse) else None
        return HeadWeights(self._inputs, self._scaling, self._mixing, dense_weights, ngram_weights)


def _fit_basis(counts: Float32Array, inputs: Inputs) -> tuple[Matrix, Matrix]:
    """Return a `BasisExpansion`'s scaling and mixing. They use no outcomes, so all folds can share them."""
    log_counts = np.log1p(counts, dtype=float)
    varying_mask = np.ptp(log_counts, axis=0) > 0
    multipliers = np.where(varying_mask, 1 / np.maximum(log_counts.std(axis=0), _MIN_LOG_STD), 0)
    scaling = np.column_stack([log_counts.mean(axis=0), multipliers])
    rng = np.random.default_rng(0)
    input_count = len(varying_mask)
    projected_mask = varying_mask & (np.arange(input_count) < len(inputs.features) + len(inputs.densities))
    projections = rng.normal(size=(input_count, _FOURIER_FEATURE_COUNT)) * projected_mask[:, None]
    projections *= _FOURIER_FREQUENCY / np.maximum(np.linalg.norm(projections, axis=0), 1e-9)
    phases = rng.uniform(0, 2 * np.pi, _FOURIER_FEATURE_COUNT)
    return quantize_matrix(scaling), quantize_matrix(np.vstack([projections, phases]))


def _compute_idf_scales(ngrams: csr_array, fingerprints: NDArray[np.int64]) -> FloatArray:
    """Return each bucket's inverse document frequency over the distinct prompts, scaled to `_NGRAM_SCALE`."""
    bucket_count = ngrams.shape[1]
    if not ngrams.nnz:
        return np.zeros(bucket_count)
    distinct_rows = ngrams[np.unique(fingerprints, return_index=True)[1]]
    document_counts = np.bincount(distinct_rows.indices, minlength=bucket_count)
    idf = np.log((1 + distinct_rows.shape[0]) / (1 + document_counts)) + 1
    frequent_mask = np.bincount(ngrams.indices, minlength=bucket_count) >= _MIN_NGRAM_REQUESTS
    rms_idf = np.sqrt(document_counts @ idf**2 / max(document_counts.sum(), 1))
    scales: FloatArray = np.where(frequent_mask, idf * _NGRAM_SCALE / rms_idf, 0)
    return scales
