"""The ops of kernels/training_api.h, against plain formulas in float64 on each sequence alone."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.native_ops import Windows

LENGTHS = [37, 0, 1, 22]
IS_REAL = np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]
REAL = IS_REAL.ravel().astype("int32")
SEED = tf.constant([2**55 + 3, -7], tf.int64)
FORMULAS = {
    "identity": lambda x: x,
    "relu": lambda x: tf.maximum(x, 0),
    "relu_square": lambda x: tf.maximum(x, 0) ** 2,
    "sigmoid": lambda x: 1 / (1 + tf.exp(-x)),
    "tanh": lambda x: 2 / (1 + tf.exp(-2 * x)) - 1,
    "swish": lambda x: x / (1 + tf.exp(-x)),
    "gelu": lambda x: x * (1 + tf.math.erf(x / 2**0.5)) / 2,
}


def derivatives(function, arrays, dtype, second):
    """The result, the gradients of a weighted sum of its squares and, if `second`, those of a sum over these."""
    tensors = [tf.constant(array, dtype) for array in arrays]

    def weighted(x):
        return tf.reduce_sum(x * np.random.default_rng(1).normal(size=x.shape))

    with tf.GradientTape() as outer:
        outer.watch(tensors if second else [])
        with tf.GradientTape() as inner:
            inner.watch(tensors)
            y = function(*tensors)
            total = weighted(y * y)
        gradients = [tf.convert_to_tensor(each) for each in inner.gradient(total, tensors)]
        total = sum(map(weighted, gradients))
    return [y, *gradients, *(map(tf.convert_to_tensor, outer.gradient(total, tensors)) if second else [])]


def check(function, reference, arrays, *, padding=None, second=False):
    """With a `padding` mask, the op finds NaN there in its first argument."""
    poisoned = arrays if padding is None else [np.where(padding, np.nan, arrays[0].T).T, *arrays[1:]]
    found, wanted = (
        derivatives(function, poisoned, tf.float32, second),
        derivatives(reference, arrays, tf.float64, second),
    )
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(one, other, atol=3e-5 * max(np.abs(other).max(initial=0), 1), rtol=0)


def check_rows(function, reference, arrays, second=False):
    """`function` takes the whole batch, and `reference` only its real rows."""
    check(
        lambda *inputs: function(*inputs)[IS_REAL],
        lambda x, *rest: reference(x[IS_REAL], *rest),
        arrays,
        padding=~IS_REAL.T,
        second=second,
    )


def frames(rng, size):
    return rng.normal(size=(*IS_REAL.shape, size))


def affine_case(rng, transposed=False):
    def function(x, w, bias):
        return native_ops.affine(x, tf.transpose(w) if transposed else w, bias, transposed=transposed, real=REAL)

    return function, lambda x, w, bias: x @ w + bias, [frames(rng, 19), rng.normal(size=(19, 35)), rng.normal(size=35)]


def pointwise_case(rng, name="swish", shares_mask=False):
    shape = [21] if shares_mask else [*IS_REAL.shape, 21]
    kept = np.broadcast_to(tf.random.stateless_uniform(shape, SEED) >= 0.3, [*IS_REAL.shape, 21])[IS_REAL]
    options = {"rate": 0.3, "seed": SEED, "shares_mask": shares_mask, "scale": 0.5, "real": REAL}
    return (
        lambda x: native_ops.pointwise(x, name, **options),
        lambda x: 0.5 * FORMULAS[name](x) * (kept / 0.7),
        [3 * frames(rng, 21)],
    )


def residual_case(rng):
    return (
        lambda x, residual: native_ops.pointwise(x, "relu", scale=0.5, residual=residual, real=REAL),
        lambda x, residual: residual[IS_REAL] + 0.5 * tf.maximum(x, 0),
        [frames(rng, 9), frames(rng, 9)],
    )


def gate_case(rng, names=("gelu", "sigmoid")):
    return (
        lambda x: native_ops.gate(x, *names, real=REAL),
        lambda x: FORMULAS[names[0]](x[:, :19]) * FORMULAS[names[1]](x[:, 19:]),
        [frames(rng, 38)],
    )


def normalized(x, axis, rms=False, over=None):
    over = x if over is None else over
    mean = 0 if rms else tf.reduce_mean(over, axis, keepdims=True)
    return (x - mean) / tf.sqrt(tf.reduce_mean((over - mean) ** 2, axis, keepdims=True) + 0.01)


def frame_norm_case(rng, rms=False):
    return (
        lambda x, scale, *bias: native_ops.frame_norm(x, scale, None if rms else bias[0], 0.01, rms=rms, real=REAL),
        lambda x, scale, *bias: normalized(x, 1, rms) * scale + sum(bias),
        [frames(rng, 23) + 1, *rng.normal(size=(1 if rms else 2, 23))],
    )


def batch_norm_case(rng, counts_all=True):
    counted = REAL * (counts_all or np.arange(len(REAL), dtype="int32") % 2)
    return (
        lambda x, scale, bias: native_ops.batch_norm(x, scale, bias, 0.01, counted=counted, real=REAL)[0],
        lambda x, scale, bias: normalized(x, 0, over=x[counted[REAL > 0] > 0]) * scale + bias,
        [frames(rng, 23) + 5, *rng.normal(size=(2, 23))],
    )


ROW_CASES = [affine_case, pointwise_case, residual_case, gate_case, frame_norm_case, batch_norm_case]


def test_the_ops_on_rows_and_their_gradients(variant, rng):
    cases = [case(rng) for case in ROW_CASES]
    cases += [affine_case(rng, True), gate_case(rng, ("swish", "identity")), frame_norm_case(rng, True)]
    cases += [batch_norm_case(rng, False), *(pointwise_case(rng, name, len(name) % 2 == 0) for name in FORMULAS)]
    for case in cases:
        check_rows(*case)


@pytest.mark.parametrize(
    "case", [*ROW_CASES, lambda rng: pointwise_case(rng, "relu"), lambda rng: pointwise_case(rng, "identity")]
)
def test_second_derivatives_on_rows(rng, case):
    check_rows(*case(rng), second=True)


def test_second_derivatives_of_the_cross_entropy(rng):
    check(
        lambda logits: native_ops.cross_entropy(logits, [2, 0]),
        lambda logits: tf.reduce_logsumexp(logits, 1) - tf.gather_nd(logits, [[0, 2], [1, 0]]),
        [rng.normal(size=(2, 5))],
        second=True,
    )


def test_padded_rows_repeat_real_ones_so_that_they_stay_finite_in_later_layers(kernel):
    x, real = tf.constant([[np.nan], [2.0], [np.nan], [3.0], [np.nan]]), [0, 1, 0, 1, 0]
    assert native_ops.affine(x, tf.ones([1, 1]), real=real).numpy().ravel().tolist() == [2, 2, 2, 3, 3]
    assert native_ops.pointwise(x, real=[0] * 5).numpy().ravel().tolist() == [0] * 5


def test_batch_norm_gives_its_moments_also_far_from_zero_and_for_no_rows(variant, rng):
    x, ones = (rng.normal(size=(3000, 5)) + 1000).astype("float32"), tf.ones([5])
    _, mean, variance = native_ops.batch_norm(x, ones, ones, 0.0)
    np.testing.assert_allclose([mean, variance], [x.mean(0, "float64"), x.var(0, "float64")], rtol=1e-4)
    for moment in native_ops.batch_norm(x[:2], ones, ones, 0.1, counted=[0, 0])[1:]:
        assert not np.any(moment)


def windows_of(x, time, width, fill):
    """[U, V, P, Q, C] for one sequence [T, F, C]."""
    for axis, slide in enumerate([time, width]):
        size, span = x.shape[2 * axis], (slide.taps - 1) * slide.dilation + 1
        same = max((-(-size // slide.stride) - 1) * slide.stride + span - size, 0) // 2
        amounts = [[0, 0]] * len(x.shape)
        amounts[2 * axis] = [same if slide.before < 0 else slide.before, slide.outputs * slide.stride + span]
        positions = np.arange(slide.outputs)[:, None] * slide.stride + np.arange(slide.taps) * slide.dilation
        x = tf.gather(tf.pad(x, amounts, constant_values=fill), positions, axis=2 * axis)
    return tf.transpose(x, [0, 2, 1, 3, 4])


def window_case(rng, kind, longest):
    """Random windows, over sequences of uneven lengths."""
    is_depthwise, lengths = kind == "depthwise", [longest, 0, 1, longest // 2 + 1]
    size, channels = (1, 41) if is_depthwise else (int(rng.integers(1, 8)), int(rng.choice([1, 3, 18])))

    def slide(inputs):
        taps, stride, dilation = (rng.integers(1, 12), 1, 1) if is_depthwise else rng.integers(1, 4, 3)
        before = rng.integers(-1, 1 if kind == "max" and dilation > 1 else taps)
        before = 0 if kind == "max" and dilation > 1 else before  # so that no window lies outside altogether
        return Windows(*map(int, (-(-inputs // stride), taps, stride, dilation, before)))

    time, width = slide(longest), Windows() if is_depthwise else slide(size)
    counts = [-(-length // time.stride) for length in lengths]
    is_real = np.arange(time.outputs) < np.array(counts)[:, None]
    options = {"lengths": lengths, "real": is_real.ravel().astype("int32")}
    arrays = [rng.normal(size=(4, longest, size, channels))]
    if kind != "max":
        shape = (1, channels) if is_depthwise else (channels, 19)
        arrays += [rng.normal(size=(time.taps, width.taps, *shape)), rng.normal(size=shape[1])]

    def function(x, *weights):
        return (native_ops.conv if weights else native_ops.max_pool)(x, *weights, time, width, **options)[is_real]

    def reference(x, *weights):
        sequences = zip(tf.unstack(x), lengths, counts, strict=True)
        fill = 0 if weights else -np.inf
        windows = tf.concat(
            [windows_of(one[:n], time._replace(outputs=u), width, fill) for one, n, u in sequences if n], 0
        )
        if not weights:
            return tf.reduce_max(windows, [2, 3])
        if is_depthwise:
            return tf.reduce_sum(windows * weights[0][:, :, 0], [2, 3]) + weights[1]
        return tf.tensordot(windows, weights[0], 3) + weights[1]

    return function, reference, arrays, (np.arange(longest) >= np.array(lengths)[:, None]).T


@pytest.mark.parametrize("kind", ["dense", "depthwise", "max"])
def test_the_ops_on_windows_and_their_gradients(variant, rng, kind):
    for longest in (2, 11, 23, 300):
        *case, padding = window_case(rng, kind, longest)
        check(*case, padding=padding)


@pytest.mark.parametrize("kind", ["dense", "depthwise", "max"])
def test_second_derivatives_on_windows(rng, kind):
    *case, padding = window_case(rng, kind, 9)
    check(*case, padding=padding, second=True)


def packed_conv_case(rng, longest, groups, dtype="float32"):
    taps, stride, inputs, outputs = map(int, rng.integers(1, [9, 4, 6, 40]))
    time, lengths = Windows(-(-longest // stride), taps, stride, 1, int(rng.integers(-1, taps))), [longest, 0, 1, 2]
    counts = [-(-length // stride) for length in lengths]
    is_real = np.arange(time.outputs) < np.array(counts)[:, None]
    filters = np.float32(rng.integers(-127, 128, (taps, inputs, groups * outputs)))
    filters[0, 0] = 127  # so that each type of weights holds them exactly
    if longest % 2:
        matrix = native_ops.PackedMatrix(tf.constant(filters.T), dtype, transposed=True)
    else:
        matrix = native_ops.PackedMatrix(filters.reshape(taps * inputs, -1), dtype)

    def function(x, bias):
        real = is_real.ravel().astype("int32")
        return native_ops.packed_conv(x, matrix, bias, time, groups=groups, lengths=lengths, real=real)[is_real]

    def reference(x, bias):
        sequences = zip(tf.unstack(x[:, :, None]), lengths, counts, strict=True)
        windows = [windows_of(one[:n], time._replace(outputs=u), Windows(), 0)[:, 0, :, 0] for one, n, u in sequences]
        parts = zip(tf.split(tf.concat(windows, 0), groups, -1), np.split(filters, groups, -1), strict=True)
        return tf.concat([tf.tensordot(part, np.float64(weights), 2) for part, weights in parts], -1) + bias

    arrays = [rng.normal(size=(4, longest, groups * inputs)), rng.normal(size=groups * outputs)]
    return function, reference, arrays, (np.arange(longest) >= np.array(lengths)[:, None]).T


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_convolutions_with_a_packed_filter(variant, rng, dtype):
    for longest, groups in [(2, 1), (23, 1), (24, 3), (401, 2), (700, 1)]:
        function, reference, (x, bias), padding = packed_conv_case(rng, longest, groups, dtype)
        found = function(np.float32(np.where(padding, np.nan, x.T).T), np.float32(bias))
        np.testing.assert_allclose(found, reference(x, bias), atol=0.1 if dtype == "int8" else 1e-3)


def test_gradients_pass_through_a_packed_filter(backend, rng):
    *case, padding = packed_conv_case(rng, 9, 2)
    check(*case, padding=padding)


def test_a_packed_filter_must_fit_its_input(kernel):
    with pytest.raises(tf.errors.InvalidArgumentError, match="matrix"):
        native_ops.packed_conv(tf.ones([1, 4, 3]), native_ops.PackedMatrix(tf.ones([5, 2])), None, Windows(3, 2))


def test_max_pooling_passes_nan_on_and_gives_a_tie_to_the_first(kernel, value_and_gradients):
    def pool(x):
        return native_ops.max_pool(x, Windows(outputs=2, taps=2, stride=2), Windows())

    y, [d_x] = value_and_gradients(pool, [np.reshape([1, 1, np.nan, 2], (1, 4, 1, 1))], np.ones((1, 2, 1, 1)))
    np.testing.assert_array_equal(y.ravel(), [1, np.nan])
    assert d_x.ravel()[:2].tolist() == [1, 0]


def test_a_sequence_gets_the_same_bits_alone_and_in_a_batch(kernel, rng):
    x, w, taps = (tf.constant(rng.normal(size=shape), tf.float32) for shape in [(5, 60, 40), (40, 40), (7, 1, 1, 40)])

    def layers(x, lengths):
        real = tf.reshape(tf.sequence_mask(lengths, x.shape[1], tf.int32), [-1])
        x = native_ops.frame_norm(native_ops.affine(x, w, w[0], real=real), w[1], w[2], 1e-6, real=real)
        x = native_ops.pointwise(native_ops.gate(tf.concat([x, x], -1), "swish", "tanh", real=real), "gelu", real=real)
        options = {"width": Windows(), "lengths": lengths, "real": real}
        x = native_ops.conv(x[:, :, None], taps, None, Windows(x.shape[1], 7, before=3), **options)
        x = native_ops.conv(x, tf.stack([w, w])[:, None], w[3], Windows(x.shape[1], 2), **options)
        return native_ops.max_pool(x, Windows(x.shape[1], 3, before=1), **options)

    np.testing.assert_array_equal(layers(x, [60, 0, 31, 7, 59])[2, :31], layers(x[2:3, :31], [31])[0])


def test_empty_batches(backend, value_and_gradients):
    def layers(x, w):
        x = native_ops.batch_norm(native_ops.frame_norm(native_ops.affine(x, w, w[0]), w[0], None, 0.1), *w[:2], 0.1)[0]
        x = native_ops.gate(tf.concat([native_ops.pointwise(x, "gelu", rate=0.5, seed=SEED), x], -1), "relu", "tanh")
        windows = Windows(x.shape[1], 2), Windows()
        x = native_ops.conv(x[:, :, None], w[:2, None, None], w[0], *windows)
        return native_ops.max_pool(native_ops.conv(x, tf.stack([w, w])[:, None], w[0], *windows), *windows)

    for shape in (0, 3), (2, 0):
        y, (_, d_w) = value_and_gradients(layers, [np.ones([*shape, 4]), np.ones([4, 4])], np.ones([*shape, 1, 4]))
        assert y.shape == (*shape, 1, 4)
        assert not d_w.any()


@pytest.mark.parametrize("num_slots", range(4))
def test_an_update_follows_its_formulas(variant, rng, num_slots):
    rule = native_ops.UpdateRule(1.5, tf.constant(0.7), True, 0.1, 0.01, 0.9, 0.2, 0.8, 0.3, 0.05, 0.02, 1.1, 0.01)
    shapes = [(), (0,), (3, 7), (70_001,)]
    w, g = ([rng.normal(size=shape) for shape in shapes] for _ in range(2))
    g[2][0, 0], states = np.nan, [rng.uniform(size=(num_slots, *shape)) for shape in shapes]
    params = [tf.Variable(each, dtype=tf.float32) for each in w]
    slots = [[tf.Variable(each, dtype=tf.float32) for each in own] for own in states]
    native_ops.update_parameters(params, [tf.constant(each, tf.float32) for each in g], slots, rule)
    for param, own, old, gradient, state in zip(params, slots, w, g, states, strict=True):
        gradient = np.nan_to_num(0.7 * np.clip(gradient, -1.5, 1.5)) + 0.1 * old
        m, v, v_max = [*state, 0, 0, 0][:3]
        m, v = 0.9 * m + 0.2 * gradient, 0.8 * v + 0.3 * gradient**2
        v_max = np.maximum(v_max, v)
        change = (0.05 * m * (num_slots > 0) + 0.02 * gradient) / (1.1 * np.sqrt(v_max) + 0.01 if num_slots > 1 else 1)
        for found, wanted in zip([param, *own], [0.99 * old - change, m, v, v_max], strict=False):
            np.testing.assert_allclose(found.numpy(), wanted, atol=1e-5)


def test_an_update_leaves_a_value_that_was_read_before_and_comes_before_later_reads(backend):
    w = tf.Variable(tf.ones([100]))

    def step():
        before = w.read_value()
        native_ops.update_parameters([w], [before], [[]], native_ops.UpdateRule(g_rate=0.5))
        return before, w.read_value()

    assert [float(each[0]) for run in (step, tf.function(step, autograph=False)) for each in run()] == [
        1,
        0.5,
        0.5,
        0.25,
    ]


def test_the_global_norm(variant, rng):
    arrays = [rng.normal(size=shape).astype("float32") for shape in [(), (0,), (3, 7), (70_001,)]]
    tensors = [*map(tf.constant, arrays), tf.IndexedSlices(tf.constant(arrays[2]), tf.range(3))]
    wanted = np.linalg.norm(np.float64([*itertools.chain(*map(np.ravel, [*arrays, arrays[2]]))]))
    np.testing.assert_allclose(native_ops.global_norm(tensors), wanted, rtol=1e-5)


def test_arguments_that_do_not_fit_are_refused(kernel):
    x, one = tf.ones([1, 2, 1, 3]), tf.Variable([1.0])
    for call, message in [
        (
            lambda: native_ops.affine(x, tf.ones([3, 2]), real=[1, 1, 1]),
            r"affine: real has shape \[3\], but must be \[2\]",
        ),
        (lambda: native_ops.max_pool(x, Windows(), Windows(), lengths=[3]), "max_pool: lengths"),
        (lambda: native_ops.max_pool(x, Windows(stride=0), Windows()), "must be positive"),
        (lambda: native_ops.conv(x, tf.ones([1, 1, 2, 3]), None, Windows(), Windows()), "w reads 2 channels"),
        (lambda: native_ops.conv(x, tf.ones([1, 1, 1, 3]), None, Windows(stride=2), Windows()), "no stride"),
        (lambda: native_ops.update_parameters([one], [x], [[]], native_ops.UpdateRule()), "has 1 values"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            call()
    with pytest.raises(ValueError, match="the activation is 'elu'"):
        native_ops.pointwise(x, "elu")
