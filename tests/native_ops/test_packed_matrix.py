import math

import numpy as np
import pytest
import tensorflow as tf

from returnn_tf.native_ops import EmbeddingTable, PackedMatrix, packed_lstm

DTYPES = ["float32", "bfloat16", "int8"]
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "relu_square": lambda x: np.maximum(x, 0) ** 2,
}


def normal(rng, *shape):
    return rng.normal(size=shape).astype("float32")


def rounded(weights, dtype):
    if dtype == "bfloat16":
        mantissa, exponent = np.frexp(np.float64(weights))
        return np.ldexp(np.round(mantissa * 256) / 256, exponent)
    if dtype == "int8":
        scales = np.abs(weights).max(0, initial=1e-30) / np.float32(127)
        return np.round(weights / scales) * np.float64(scales)
    return np.float64(weights)


def storable(weights, dtype):
    """With weights that bfloat16 holds exactly, no CPU rounds the inputs."""
    return np.float32(rounded(weights, dtype)) if dtype == "bfloat16" else weights


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_of_many_sizes_match_float64(variant, rng, dtype):
    sizes = [(0, 3, 4), (2, 0, 5), (3, 4, 0), (1, 1, 1), (1, 130, 600), (200, 1500, 40), (13, 64, 700)]
    sizes += [(rows, *rng.integers(1, 150, 2)) for rows in range(1, 15)]
    for index, (rows, inputs, outputs) in enumerate(sizes):
        x, bias = normal(rng, rows, inputs), normal(rng, outputs)
        weights = storable(normal(rng, inputs, outputs) / np.float32(max(inputs, 1) ** 0.5), dtype)
        matrix = PackedMatrix(weights.T, dtype, transposed=True) if index % 2 else PackedMatrix(weights, dtype)
        expected = np.float64(x) @ rounded(weights, dtype) + bias
        np.testing.assert_allclose(matrix.multiply(x, bias), expected, atol=3e-4 if dtype == "int8" else 2e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_are_rounded_to_the_nearest(variant, rng, dtype):
    weights, x = normal(rng, 37, 21) * np.float32(10.0 ** rng.integers(-5, 5, 21)), normal(rng, 9, 37)
    weights[:, 3] = 0
    matrix, expected = PackedMatrix(weights, dtype), rounded(weights, dtype)
    np.testing.assert_allclose(matrix.values(), expected, rtol=1e-6)
    assert np.all(np.abs(matrix.multiply(x) - x @ expected) <= 2**-8 * np.abs(x) @ np.abs(expected))


@pytest.mark.parametrize("gating", [None, "first", "second"])
def test_epilogues(variant, rng, gating):
    for index, (name, function) in enumerate(ACTIVATIONS.items()):
        dtype, width = DTYPES[index % 3], [7, 32, 300][index // 3]
        x, residual = normal(rng, 2, 4, 9), normal(rng, 2, 4, width)
        weights = storable(normal(rng, 9, width * (2 if gating else 1)) / 2, dtype)
        bias, is_real = normal(rng, weights.shape[1]), np.int32([[1, 1, 1, 1], [1, 0, 1, 1]])
        z = np.float64(x) @ rounded(weights, dtype) + bias
        first, second = z[..., :width], z[..., width:]
        y = function(z) if not gating else function(first) * second if gating == "first" else first * function(second)
        x[1, 1] = np.nan
        found = PackedMatrix(weights, dtype).multiply(
            x, bias, activation=name, gating=gating, residual=residual, is_real=is_real.ravel()
        )
        tolerance = 1e-3 if dtype == "int8" else 1e-5
        np.testing.assert_allclose(found[is_real > 0], (y + residual)[is_real > 0], atol=tolerance, rtol=tolerance)
        if variant != "fallback":
            np.testing.assert_array_equal(found[1, 1], found[0, 0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_has_the_same_bits_alone_and_beside_any_others(kernel, rng, dtype):
    matrix, bias, x = PackedMatrix(normal(rng, 301, 210), dtype), normal(rng, 210), normal(rng, 100, 301)
    x[1] *= 1e6
    x[2, 5], x[3, 7] = np.nan, np.inf
    together = matrix.multiply(x, bias, activation="silu", gating="first").numpy()
    assert not np.isfinite(together[2:4]).any()
    for rows in (1, 2, 3, 5, 6, 7, 20):
        np.testing.assert_array_equal(
            matrix.multiply(x[:rows], bias, activation="silu", gating="first"), together[:rows]
        )


def test_int8_neither_saturates_nor_overflows_and_bears_outliers(kernel, rng):
    signs = np.float32(rng.choice([-1, 1], (5000, 1)))
    for rows in (1, 8):
        y = PackedMatrix(np.hstack([signs, -signs]), "int8").multiply(np.tile(signs.T, (rows, 1)))
        np.testing.assert_allclose(y, [[5000, -5000]] * rows, rtol=2e-4)
    x, weights = normal(rng, 4, 256), normal(rng, 256, 32) / 16
    x[:, 0], weights[0] = 300, 0
    np.testing.assert_allclose(PackedMatrix(weights, "int8").multiply(x), x @ rounded(weights, "int8"), atol=0.02)


def test_auto_takes_bfloat16_only_where_it_loses_nothing(kernel, rng):
    weights, x = storable(normal(rng, 200, 64), "bfloat16"), normal(rng, 7, 200)
    small, large = PackedMatrix(weights), PackedMatrix(weights, "float32")
    assert len(small.words) < 0.51 * len(large.words)
    np.testing.assert_array_equal(small.multiply(x), large.multiply(x))
    weights[-1, -1] = 1.001
    np.testing.assert_array_equal(PackedMatrix(weights).values(), weights)


def test_auto_takes_float16_only_where_it_loses_nothing(kernel, rng):
    finite = np.arange(0x7C00, dtype="uint16").view("float16")
    weights = np.float32(rng.permutation(np.concatenate([finite, -finite, finite[:153]]))).reshape(-1, 23)
    small, large = PackedMatrix(weights), PackedMatrix(weights, "float32")
    assert kernel == "plain" or len(small.words) < 0.51 * len(large.words)
    np.testing.assert_array_equal(small.values(), weights)
    for x in (normal(rng, rows, len(weights)) for rows in (1, 5, 20)):
        np.testing.assert_array_equal(small.multiply(x), large.multiply(x))
    for misfit in (1.0001, 65536, 2**-25, np.inf, np.nan):
        weights[-1, -1] = misfit
        np.testing.assert_array_equal(PackedMatrix(weights).values(), weights)


def test_a_kept_matrix_follows_its_variable(backend, rng):
    variable, x = tf.Variable(normal(rng, 8, 5)), normal(rng, 3, 8)

    @tf.function
    def products():
        return [PackedMatrix(each, keep=True).multiply(x) for each in (variable.value(), 2 * variable)]

    changes = [
        lambda: None,
        lambda: None,
        lambda: variable.assign_add(tf.ones([8, 5])),
        lambda: variable.assign(normal(rng, 8, 5)),
        lambda: variable[7, 4].assign(9.0),
        lambda: variable.scatter_add(tf.IndexedSlices(tf.ones([1, 5]), [2])),
        lambda: variable.scatter_add(tf.IndexedSlices(tf.ones([1, 5]), [3])),
    ]
    for change in changes:
        change()
        expected = x @ variable.numpy().copy()
        np.testing.assert_allclose(products(), [expected, 2 * expected], atol=1e-4)


def test_mistakes_are_named(backend):
    matrix = PackedMatrix(tf.ones([3, 5]))
    with pytest.raises(ValueError, match=r"PackedMatrix: x has shape \[2, 4\], but must be \[\*, I\], I = 3"):
        matrix.multiply(tf.ones([2, 4]))
    with pytest.raises(ValueError, match="gating needs an even number of outputs, not 5"):
        matrix.multiply(tf.ones([2, 3]), gating="first")
    with pytest.raises(ValueError, match="dtype is 'int4', but must be one of"):
        PackedMatrix(tf.ones([3, 5]), "int4")


def test_the_gradient_reaches_the_input_and_the_bias(backend, rng, value_and_gradients):
    x, weights, bias, d_y = normal(rng, 2, 3, 5), normal(rng, 5, 4), normal(rng, 4), normal(rng, 2, 3, 4)
    matrix = PackedMatrix(weights)
    y, (d_x, d_bias) = value_and_gradients(lambda x, bias: matrix.multiply(x, bias, activation="relu"), [x, bias], d_y)
    np.testing.assert_allclose(d_x, (d_y * (y > 0)) @ weights.T, atol=1e-5)
    np.testing.assert_allclose(d_bias, (d_y * (y > 0)).sum((0, 1)), atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_lstm_matches_float64_and_alone_equals_batched(variant, rng, dtype):
    sigmoid = ACTIVATIONS["sigmoid"]
    for units, lengths, reverse in [(5, [3, 0, 6], True), (150, [6, 2, 5, 1, 6, 4, 3, 6], False), (330, [4], False)]:
        x, bias = normal(rng, 6, len(lengths), 4 * units), normal(rng, 4 * units)
        weights = storable(normal(rng, units, 4 * units) / np.float32(units**0.5), dtype)
        h0, c0, matrix = (
            normal(rng, len(lengths), units),
            normal(rng, len(lengths), units),
            PackedMatrix(weights, dtype),
        )
        y, last_h, last_c = map(np.asarray, packed_lstm(x, matrix, lengths, h0, c0, reverse, bias=bias))
        values = rounded(weights, dtype)
        for b, length in enumerate(lengths):
            h, c, expected = h0[b], c0[b], np.zeros([6, units])
            for t in range(length)[:: -1 if reverse else 1]:
                candidate, input_gate, forget_gate, output_gate = np.split(x[t, b] + bias + h @ values, 4)
                c = sigmoid(forget_gate) * c + sigmoid(input_gate) * np.tanh(candidate)
                expected[t] = h = sigmoid(output_gate) * np.tanh(c)
            found = np.vstack([y[:, b], last_h[b], last_c[b]])
            np.testing.assert_allclose(found, np.vstack([expected, h, c]), atol=3e-4 if dtype == "int8" else 1e-5)
        if variant != "fallback":
            alone = packed_lstm(x[:, :1], matrix, lengths[:1], h0[:1], c0[:1], reverse, bias=bias)[0]
            np.testing.assert_array_equal(alone, y[:, :1])


def test_rows_of_an_embedding_table_and_their_gradient():
    weights, labels = tf.constant(normal(np.random.default_rng(0), 19, 5)), np.int32([[18, 0, 3], [3, 3, 7]])
    with tf.GradientTape() as tape:
        tape.watch(weights)
        rows = EmbeddingTable(weights).rows(labels)
    np.testing.assert_array_equal(rows, weights.numpy()[labels])
    counts = tf.convert_to_tensor(tape.gradient(rows, weights))[:, 0]
    np.testing.assert_array_equal(counts, np.bincount(labels.ravel()))
    assert EmbeddingTable(weights).rows(np.zeros([2, 0], "int32")).shape == (2, 0, 5)
    for label in (-1, 19):
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{label} is not in \[0, 19\)"):
            EmbeddingTable(weights).rows([0, label])
