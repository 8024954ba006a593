import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.strategies.predictor import NgramHasher, dequantize_matrix, quantize_matrix

WINDOW_BYTES = 256


@given(st.text(max_size=700), st.integers(1, 15))
def test_hasher_matches_reference_implementation(text, bits):
    data = bytes(48 if 48 <= byte <= 57 else byte for byte in f" {text} \0\0".encode())
    if len(data) > 2 * WINDOW_BYTES:
        data = data[:WINDOW_BYTES] + data[-WINDOW_BYTES:]
    ngrams = (int.from_bytes(data[start : start + 4], "little") for start in range(len(data) - 3))
    expected = sorted({ngram * 0x9E3779B1 % 2**32 >> 32 - bits for ngram in ngrams})
    assert NgramHasher(2**bits).hash_text(text).tolist() == expected


@pytest.mark.parametrize("bits", [8, 16])
def test_quantization_error_is_relative_to_each_column(bits):
    column_scales = np.array([1e-6, 0, 100])
    array = np.random.default_rng(0).uniform(-1, 1, (50, 3)) * column_scales
    errors = np.abs(dequantize_matrix(quantize_matrix(array, bits)) - array)
    assert (errors <= column_scales / 2 ** (bits - 1)).all()
