"""The learned policy's input encoding and regression model. Training uses the same encoders."""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from operator import itemgetter
from struct import Struct
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from router.features.extractor import RequestFeatures
from router.policy.learned import Inputs, Learned, LearnedSegment, Matrix

type Float32Array = NDArray[np.float32]

_NGRAM_WINDOW_BYTES = 256  # from each end of the text; a larger window did not improve predictions
# All digits map to 0: the presence of a number is more predictive than its value.
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_MAX_Z_SCORE = 4


def quantize_matrix(array: NDArray[Any], bits: Literal[8, 16] = 16) -> Matrix:
    """Convert the 2-D `array` to signed integers of width `bits`, with one scale per column."""
    scales = np.abs(array).max(axis=0).astype(float) / (2 ** (bits - 1) - 1)
    integers = np.rint(array / np.where(scales > 0, scales, 1)).astype(f"<i{bits // 8}")
    return Matrix(bits=bits, scales=tuple(scales.tolist()), data=b64encode(integers.tobytes()).decode())


def dequantize_matrix(matrix: Matrix) -> Float32Array:
    integers = np.frombuffer(b64decode(matrix.data), f"<i{matrix.bits // 8}")
    return integers.reshape(-1, len(matrix.scales)).astype(np.float32) * np.array(matrix.scales, np.float32)


def _resolve_feature(name: str) -> str:
    """As an input, `input_tokens` keeps its version 1 definition, which does not grow in a tool loop."""
    return "request_tokens" if name == "input_tokens" else name


class InputEncoder:
    """Encodes the inputs that do not require the prompt text."""

    def __init__(self, inputs: Inputs) -> None:
        self._get_feature_values = itemgetter(*map(_resolve_feature, inputs.features))
        self._get_density_counts = itemgetter(*map(_resolve_feature, inputs.densities))
        first_index = len(inputs.features) + len(inputs.densities)
        self._index_by_word_list = {name: index for index, name in enumerate(inputs.word_lists, first_index)}
        self._zero_counts = [0] * len(inputs.word_lists)

    def encode_inputs(self, features: RequestFeatures, score: float | None) -> list[float]:
        """Return one value for each of `Inputs.names`. `score` is the rule-based score."""
        numeric = features.numeric
        density_scale = 100 / (numeric["words"] or 1)
        densities = [count * density_scale for count in self._get_density_counts(numeric)]
        values = [*self._get_feature_values(numeric), *densities, *self._zero_counts, max(score or 0, 0)]
        for name, match_count in features.matches.items():
            if name in self._index_by_word_list:
                values[self._index_by_word_list[name]] = match_count
        return values


class BasisExpansion:
    """Adds random Fourier features to the inputs, so that a linear model can fit nonlinear effects."""

    def __init__(self, scaling: Matrix, mixing: Matrix) -> None:
        self._means, self._multipliers = dequantize_matrix(scaling).T.copy()
        mixing_rows = dequantize_matrix(mixing)
        self._projection = mixing_rows[:-1]
        self._phases = mixing_rows[-1]
        self._upper_bounds = np.full_like(self._means, _MAX_Z_SCORE)
        self._lower_bounds = -self._upper_bounds

    def standardize_inputs(self, inputs: Float32Array) -> Float32Array:
        standardized = (np.log1p(inputs) - self._means) * self._multipliers
        clipped: Float32Array = np.maximum(np.minimum(standardized, self._upper_bounds), self._lower_bounds)
        return clipped

    def expand_inputs(self, inputs: Float32Array) -> tuple[Float32Array, Float32Array]:
        """Return the standardized inputs and their interactions. `inputs` is a vector or a matrix of rows.

        Both results are bounded, which limits the prediction for an out-of-distribution request.
        """
        standardized = self.standardize_inputs(inputs)
        return standardized, np.cos(standardized.dot(self._projection) + self._phases)


class NgramHasher:
    """Hashes the byte 4-grams of a text into `bucket_count` buckets, which must be a power of two."""

    def __init__(self, bucket_count: int) -> None:
        self._multiplier = np.array(0x9E3779B1, np.uint32)
        self._shift = np.array(33 - bucket_count.bit_length(), np.uint32)

    def hash_text(self, text: str) -> NDArray[np.uint32]:
        """Return the distinct bucket indices of `text`, in ascending order."""
        data = f" {text} \0\0".encode()
        if len(data) > 2 * _NGRAM_WINDOW_BYTES:
            data = data[:_NGRAM_WINDOW_BYTES] + data[-_NGRAM_WINDOW_BYTES:]
        data = data.translate(_DIGITS_TO_ZERO)
        # A 32-bit view with a stride of one byte yields every 4-gram without a Python loop.
        hashes: NDArray[np.uint32] = np.ndarray(len(data) - 3, "<u4", data, 0, (1,)) * self._multiplier
        hashes >>= self._shift
        hashes.sort()
        is_distinct = np.empty(len(hashes), np.bool_)
        is_distinct[0] = True
        np.not_equal(hashes[1:], hashes[:-1], is_distinct[1:])
        return hashes[is_distinct]


@dataclass(slots=True)
class Prediction:
    heads: list[float]  # in the order that `Learned` documents
    inputs: list[float]
    standardized_inputs: Float32Array
    text_contribution: Float32Array | None  # per head; None if the text was not used


def _collect_offsets(segments: dict[str, LearnedSegment]) -> dict[str | None, Float32Array]:
    return {name: np.array(table.offsets, np.float32) for name, table in segments.items() if table.offsets}


class Predictor:
    """Evaluates a learned policy's heads for one request."""

    def __init__(self, learned: Learned) -> None:
        input_count = len(learned.inputs.names)
        self._encoder = InputEncoder(learned.inputs)
        self._pack_float32 = Struct(f"{input_count}f").pack
        self._basis = BasisExpansion(learned.scaling, learned.mixing)
        weights = dequantize_matrix(learned.weights)
        self.input_weights = weights[:input_count]
        self._interaction_weights = weights[input_count:-2]
        self.intercepts = weights[-2]
        self._text_intercepts = weights[-1]
        self._ngram_weights = dequantize_matrix(learned.wording) if learned.wording else None
        self._hasher = NgramHasher(learned.wording.shape[0] if learned.wording else 2)
        self._workload_offsets = _collect_offsets(learned.workloads)
        self._tenant_offsets = _collect_offsets(learned.tenants)
        self._ones = np.ones(2 * _NGRAM_WINDOW_BYTES, np.float32)

    def predict_heads(self, features: RequestFeatures, score: float | None) -> Prediction:
        inputs = self._encoder.encode_inputs(features, score)
        input_array = np.frombuffer(self._pack_float32(*inputs), np.float32)
        standardized, interactions = self._basis.expand_inputs(input_array)
        heads = (
            standardized.dot(self.input_weights)
            + interactions.dot(self._interaction_weights)
            + self.intercepts
        )
        if features.workload in self._workload_offsets:
            heads += self._workload_offsets[features.workload]
        if features.tenant in self._tenant_offsets:
            heads += self._tenant_offsets[features.tenant]
        if self._ngram_weights is None or features.text is None:
            return Prediction(heads.tolist(), inputs, standardized, None)
        buckets = self._hasher.hash_text(features.text)
        # For a narrow array, a dot product with ones is several times faster than `sum(axis=0)`.
        weight_sums = self._ones[: len(buckets)].dot(self._ngram_weights.take(buckets, 0))
        text_contribution = weight_sums * len(buckets) ** -0.5 + self._text_intercepts
        return Prediction((heads + text_contribution).tolist(), inputs, standardized, text_contribution)
