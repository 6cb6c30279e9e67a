"""The LSTM ops against NumPy in float64, one sequence at a time."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from returnn_tf.native_ops import lstm, lstm_layer, lstm_step


def reference_step(gates, c):
    cell, *rest = np.split(gates, 4, axis=-1)
    input_gate, forget_gate, output_gate = (0.5 + 0.5 * np.tanh(gate / 2) for gate in rest)
    c = forget_gate * c + input_gate * np.tanh(cell)
    return output_gate * np.tanh(c), c


def reference_layer(x, w_input, w_recurrent, bias, h0, c0, lengths, reverse):
    y, h, c = np.zeros((*x.shape[:2], len(w_recurrent))), h0.copy(), c0.copy()
    for b, length in enumerate(lengths):
        for t in range(length)[:: -1 if reverse else 1]:
            h[b], c[b] = reference_step(x[t, b] @ w_input + h[b] @ w_recurrent + bias, c[b])
            y[t, b] = h[b]
    return y, h, c


def make_arrays(rng, frames, lengths, features, units):
    """x, w_input, w_recurrent, bias, h0 and c0. The padding is NaN."""
    x = rng.normal(size=(frames, len(lengths), features))
    x[np.arange(frames)[:, None] >= lengths] = np.nan
    weights = [rng.normal(size=(rows, 4 * units)) / max(rows, 1) ** 0.5 for rows in (features, units)]
    return [x, *weights, rng.normal(size=4 * units), *rng.normal(size=(2, len(lengths), units))]


def layer(lengths, reverse=False):
    return lambda x, w_input, w, bias, h0, c0: lstm_layer(x, w_input, w, bias, lengths, h0, c0, reverse)


@pytest.fixture
def check(rng, value_and_gradients):
    """Compares the values, and each gradient with a finite difference along a random direction."""

    def run(function, reference, arrays):
        expected = reference(*arrays)
        weights = tuple(rng.normal(size=output.shape) for output in expected)
        outputs, gradients = value_and_gradients(function, arrays, weights)
        for output, wanted in zip(outputs, expected, strict=True):
            assert_allclose(output, wanted, atol=2e-5, equal_nan=False)

        def objective(index, change):
            moved = [array + change if i == index else array for i, array in enumerate(arrays)]
            return sum(np.sum(output * weight) for output, weight in zip(reference(*moved), weights, strict=True))

        for index, gradient in enumerate(gradients):
            direction = rng.normal(size=arrays[index].shape)
            slope = (objective(index, 1e-6 * direction) - objective(index, -1e-6 * direction)) / 2e-6
            assert_allclose(np.sum(gradient * direction), slope, atol=2e-5 * np.linalg.norm(gradient) + 1e-6)
            assert_array_equal(gradient[np.isnan(arrays[index])], 0)

    return run


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("frames", "lengths", "features", "units"),
    [(6, [3, 0, 5, 1, 5], 7, 19), (4, [4], 3, 1), (2, [0, 0], 3, 2), (0, [0], 3, 2), (3, [], 3, 2), (2, [2], 0, 2)],
)
def test_layer_values_and_gradients(variant, rng, check, frames, lengths, features, units, reverse):
    lengths = np.array(lengths, np.int32)
    arrays = make_arrays(rng, frames, lengths, features, units)
    check(layer(lengths, reverse), lambda *arrays: reference_layer(*arrays, lengths, reverse), arrays)


@pytest.mark.parametrize(
    ("frames", "batch", "features", "units"),
    [(3, 5, 1030, 261), (9, 250, 5, 17), (14, 26, 33, 40), (6, 1, 20, 520), (4, 2, 9, 300), (5, 9, 3, 330)],
    ids=["deep", "tall", "all tile heights", "one wide row", "two wide rows", "threads share the columns"],
)
def test_sizes_that_cross_blocks_and_threads(kernel, rng, check, frames, batch, features, units):
    lengths = (frames - np.arange(batch) % frames).astype(np.int32)
    arrays = make_arrays(rng, frames, lengths, features, units)
    check(layer(lengths, True), lambda *arrays: reference_layer(*arrays, lengths, True), arrays)


def test_projected_input_with_default_state_and_bias(variant, rng, check):
    lengths = np.array([2, 4, 0], np.int32)
    x, _, w, bias, h0, _ = make_arrays(rng, 4, lengths, 20, 5)
    check(
        lambda x, w: lstm(x, w, lengths),
        lambda x, w: reference_layer(x, np.eye(20), w, 0 * bias, 0 * h0, 0 * h0, lengths, False),
        [x, w],
    )


@pytest.mark.parametrize(("batch", "units"), [(3, 21), (0, 4), (130, 256)])
def test_step_values_and_gradients(variant, rng, check, batch, units):
    check(lstm_step, reference_step, [3 * rng.normal(size=(batch, 4 * units)), rng.normal(size=(batch, units))])


def test_activations_are_exact_from_tiny_to_infinite(variant):
    sizes = np.append(np.logspace(-12, 30, 2000), np.inf)
    values = np.concatenate([sizes, -sizes]).astype(np.float32)[None]
    wide_open, zeros = np.full_like(values, 100), np.zeros_like(values)
    _, tanh = lstm_step(np.hstack([values, wide_open, zeros, zeros]), zeros)
    _, sigmoid = lstm_step(np.hstack([zeros, zeros, values, zeros]), zeros + 1)
    assert_allclose(tanh, np.tanh(values.astype(float)), rtol=1e-6)
    assert_allclose(sigmoid, 0.5 + 0.5 * np.tanh(values.astype(float) / 2), atol=2e-7)


def test_nan_in_a_real_frame_spreads_through_its_own_sequence_only(variant):
    x = np.ones((3, 2, 8), np.float32)
    x[1, 0, 2] = np.nan
    y, _, _ = lstm(x, tf.ones([2, 8]), [3, 3])
    assert np.isnan(y).any(axis=2).tolist() == [[False, False], [True, False], [True, False]]


def test_a_sequence_gets_the_same_bits_alone_and_in_a_batch(kernel, rng):
    lengths = rng.integers(1, 9, 15, np.int32)
    x, *weights, _, _ = (array.astype(np.float32) for array in make_arrays(rng, 8, lengths, 30, 270))
    together, _, _ = lstm_layer(x, *weights, lengths)
    for b in (0, 7):
        assert_array_equal(lstm_layer(x[:, b : b + 1], *weights, lengths[b : b + 1])[0][:, 0], together[:, b])


def test_calls_from_several_threads_do_not_disturb_each_other(kernel, rng, value_and_gradients):
    lengths = rng.integers(0, 11, 12, np.int32)
    arrays = make_arrays(rng, 10, lengths, 40, 64)

    def run(reverse):
        return value_and_gradients(lambda *a: layer(lengths, reverse)(*a)[0], arrays, np.ones((10, 12, 64)))

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(run, [False, True] * 10)), [run(False), run(True)] * 10)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])
def test_buffers_that_others_still_need_are_not_overwritten(backend, rng, wrap):
    def run(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            doubled = 2 * x
            y, _, _ = lstm(doubled, tf.ones([2, 8]), [3])
        return doubled + 0 * y[0, 0, 0], tape.gradient(y, x), tape.gradient(y, x, 2 * tf.ones_like(y))

    x = rng.normal(size=(3, 1, 8)).astype(np.float32)
    doubled, gradient, twice = wrap(run)(tf.constant(x))
    assert_array_equal(doubled, 2 * x)
    assert_allclose(twice, 2 * gradient, rtol=1e-6)


def test_float64_is_served_in_float64(backend, rng):
    lengths = np.array([3, 2], np.int32)
    arrays = make_arrays(rng, 3, lengths, 4, 5)
    assert_allclose(layer(lengths)(*arrays)[0], reference_layer(*arrays, lengths, False)[0], atol=1e-12)
