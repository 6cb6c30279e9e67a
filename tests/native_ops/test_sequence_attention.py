"""Attention over whole sequences, against its formula in float64."""

import numpy as np
import pytest
import tensorflow as tf

from returnn_tf import native_ops

FLOATS = ["query", "keys", "values", "distance_keys", "content_bias", "distance_bias"]
CASES = {
    "plain": {},
    "causal, grouped": {"causal": True, "kv_heads": 2},
    "cross": {"num_keys": 150, "kv_heads": 1},
    "rotary after a past": {"causal": True, "rotary": True, "num_keys": 70, "past": [17, 3, 0, 5], "kv_heads": 2},
    "relative": {"table": (1, 105, 4), "zero": 52, "biases": True},
    "relative for each sequence": {
        "table": (4, 122, 1),
        "zero": 52,
        "causal": True,
        "num_keys": 70,
        "past": [17, 3, 0, 5],
    },
    "clipped": {"table": (1, 7, 1), "zero": 3},
    "chunks": {"chunks": (8, None), "rotary": True},
    "chunks with a left context": {"chunks": (5, 7), "table": (1, 105, 4), "zero": 52, "biases": True},
    "a sliding window after a past": {"chunks": (1, 4), "num_keys": 70, "past": [17, 3, 0, 5]},
    "all at once": {"table": (1, 40, 4), "zero": 30, "biases": True, "rotary": True, "causal": True, "kv_heads": 1},
}


def arguments(
    rng, *, kv_heads=4, num_keys=53, table=None, zero=0, biases=False, rotary=False, causal=False, past=None, chunks=()
):
    shapes = {"query": (4, 53, 4, 6), "keys": (4, num_keys, kv_heads, 6), "values": (4, num_keys, kv_heads, 19)}
    shapes |= {"distance_keys": (*table, 6)} if table else {}
    shapes |= {"content_bias": (4, 6), "distance_bias": (4, 6)} if biases else {}
    floats = {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    options = {"query_lengths": [53, 25, 0, 2], "key_lengths": [num_keys, 28, 4, 0], "scale": 0.4, "causal": causal}
    options |= dict(zip(["chunk_size", "left_context"], chunks, strict=False))
    return floats, options | {"past": past, "zero_distance": zero, "frequencies": [1, 0.3, 0.01] if rotary else None}


def rotated(x, first, frequencies):
    angles = (first + np.arange(len(x)))[:, None] * np.array(frequencies)
    return np.ascontiguousarray((x[:, ::2] + 1j * x[:, 1::2]) * np.exp(1j * angles)).view("float64")


def formula(floats, options, kept=1.0):
    floats = {name: x.astype("float64") for name, x in floats.items()}
    query, keys, values = (floats[name] for name in FLOATS[:3])
    y = np.zeros([*query.shape[:3], values.shape[3]])
    kept = np.broadcast_to(kept, [*query.shape[:3], keys.shape[1]])
    for b, h in np.ndindex(len(query), query.shape[2]):
        n, m, g = options["query_lengths"][b], options["key_lengths"][b], h // (query.shape[2] // keys.shape[2])
        q, k, past = query[b, :n, h], keys[b, :m, g], options["past"][b] if options["past"] else 0
        if options["frequencies"]:
            q, k = rotated(q, past, options["frequencies"]), rotated(k, 0, options["frequencies"])
        u, v = (floats[name][h] if name in floats else 0 for name in FLOATS[4:])
        energy, distances = (q + u) @ k.T, np.arange(m) - np.arange(n)[:, None]
        if (table := floats.get("distance_keys")) is not None:
            table = table[b % len(table), :, h % table.shape[2]]
            energy += np.einsum(
                "id,ijd->ij", q + v, table[np.clip(distances + options["zero_distance"], 0, len(table) - 1)]
            )
        weights = np.exp(options["scale"] * energy) * (distances <= past if options["causal"] else 1)
        for i in range(n if "chunk_size" in options else 0):
            start = past + i - (past + i) % options["chunk_size"]
            weights[i, start + options["chunk_size"] :] = 0
            if options["left_context"] is not None:
                weights[i, : max(start - options["left_context"], 0)] = 0
        y[b, :n, h] = weights / weights.sum(1, keepdims=True) * kept[b, :n, h, :m] @ values[b, :m, g]
    return y


def with_nan_in_padding(floats, options):
    floats = {name: x.copy() for name, x in floats.items()}
    for name, lengths in [("query", "query_lengths"), ("keys", "key_lengths"), ("values", "key_lengths")]:
        for b, length in enumerate(options[lengths]):
            floats[name][b, length:] = np.nan
    return floats


@pytest.fixture
def run(value_and_gradients):
    def run(floats, options, d_y):
        def function(*tensors):
            return native_ops.attention(**dict(zip(floats, tensors, strict=True)), **options)

        y, gradients = value_and_gradients(function, floats.values(), d_y)
        return y, dict(zip(floats, gradients, strict=True))

    return run


def check(run, rng, floats, options, kept=1.0):
    """The values, and each gradient along a random direction."""
    wanted = formula(floats, options, kept)
    d_y = rng.normal(size=wanted.shape)
    y, gradients = run(with_nan_in_padding(floats, options), options, d_y)
    np.testing.assert_allclose(y, wanted, atol=2e-5)
    for name, x in floats.items():
        step = rng.normal(size=x.shape)
        after, before = (formula(floats | {name: x + sign * 1e-6 * step}, options, kept) for sign in (1, -1))
        slope = np.sum((after - before) * d_y) / 2e-6
        assert np.sum(gradients[name] * step) == pytest.approx(slope, abs=2e-3), name


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(variant, run, rng, case):
    check(run, rng, *arguments(rng, **CASES[case]))


def dropout_factors(options, keys=53):
    """[B, T, H, S], from uniform weights on one-hot values."""
    zeros, values = tf.zeros([4, 53, 4, 2]), tf.tile(tf.eye(keys)[None, :, None], [4, 1, 4, 1])
    return native_ops.attention(zeros, tf.zeros([4, keys, 4, 2]), values, **options).numpy() * keys


@pytest.mark.parametrize("shared", [False, True])
def test_dropout_has_one_mask_on_all_variants_and_in_the_gradient(variant, run, rng, shared):
    dropout = {"drop_rate": 0.25, "seed": [3, 4], "shared_drops": shared}
    with native_ops.twins_only():
        kept = dropout_factors(dropout)
    np.testing.assert_allclose(kept[kept != 0], 1 / 0.75, rtol=1e-5)
    assert (kept == 0).any() and ((kept == 0) == (kept[0, 0, 0] == 0)).all() == shared
    floats, options = arguments(rng, **CASES["all at once"])
    check(run, rng, floats, options | dropout, kept)


def test_drops_are_independent(backend):
    dropped = np.stack([dropout_factors({"drop_rate": 0.3, "seed": [1, step]}, 200) == 0 for step in range(2)])
    assert dropped.mean() == pytest.approx(0.3, abs=0.004)
    for axis in range(dropped.ndim):
        assert (dropped & np.roll(dropped, 1, axis)).mean() == pytest.approx(0.09, abs=0.003)
    pairs = dropped & np.roll(dropped, 1, 2)
    assert (pairs & np.roll(pairs, 1, 4)).mean() == pytest.approx(0.3**4, abs=0.001)


def test_a_sequence_gets_the_same_bits_alone(kernel, run, rng):
    floats, options = arguments(rng, **CASES["all at once"])
    d_y = rng.normal(size=(4, 53, 4, 19))
    y, gradients = run(floats, options, d_y)
    cuts = {"query": np.s_[1:2, :25], "keys": np.s_[1:2, :28], "values": np.s_[1:2, :28]}
    alone = floats | {name: floats[name][cut] for name, cut in cuts.items()}
    own_y, own = run(alone, options | {"query_lengths": None, "key_lengths": None}, d_y[1:2, :25])
    np.testing.assert_array_equal(own_y, y[1:2, :25])
    for name, cut in cuts.items():
        np.testing.assert_array_equal(own[name], gradients[name][cut])


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 0), (2, 0, 3), (2, 3, 0)])
def test_empty_inputs(backend, run, batch, queries, keys):
    shapes = (batch, queries, 2, 4), (batch, keys, 2, 4), (batch, keys, 2, 5), (1, max(queries + keys - 1, 0), 2, 4)
    floats = {name: np.ones(shape) for name, shape in zip(FLOATS, shapes, strict=False)}
    y, gradients = run(floats, {"zero_distance": queries - 1}, np.ones([batch, queries, 2, 5]))
    assert y.shape == (batch, queries, 2, 5) and not y.any()
    assert not any(gradient.any() for gradient in gradients.values())


def test_second_derivatives(rng):
    floats, options = arguments(rng, **CASES["relative"])

    def second(dtype):
        tensors = {name: tf.constant(x, dtype) for name, x in floats.items()}
        with tf.GradientTape() as outer:
            outer.watch(tensors)
            with tf.GradientTape() as inner:
                inner.watch(tensors)
                loss = tf.nn.l2_loss(native_ops.attention(**tensors, **options))
            penalty = tf.nn.l2_loss(inner.gradient(loss, tensors["keys"]))
        return outer.gradient(penalty, tensors)

    for found, wanted in zip(second(tf.float32).values(), second(tf.float64).values(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_lengths": [4]}, "key_lengths"),
        ({"past": [-1]}, "past"),
        ({"frequencies": [1.0]}, "frequencies has 1 rows, not 2"),
        ({"distance_keys": np.ones([1, 5, 3, 4], "float32")}, "3 heads, but must be for 1 or all"),
        ({"query": np.ones([1, 3, 3, 4], "float32")}, "no multiple of the 2 heads"),
    ],
)
def test_errors(kernel, options, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        native_ops.attention(**dict.fromkeys(FLOATS[:3], tf.ones([1, 3, 2, 4])) | options)
