"""Each translation in ONNX Runtime, against TensorFlow's own kernels."""

import numpy as np
import pytest
import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base.errors import Unavailable
from returnn_tf.export.onnx.files import write_onnx
from returnn_tf.export.onnx.replay import Session
from returnn_tf.export.signatures.signature import traced
from returnn_tf.nn.conv import _conv_in_windows
from returnn_tf.nn.kernels import marked

RANDOM = np.random.default_rng(0)
SPECS = {"x": tf.TensorSpec([None, None, 4]), "n": tf.TensorSpec([None], tf.int32)}
BATCHES = [{"x": RANDOM.normal(size=(len(n), max(n), 4)).astype("float32"), "n": np.int32(n)} for n in ([7, 0, 4], [6])]


def weights(*shape):
    return tf.constant(np.random.default_rng(shape).normal(size=shape), tf.float32)


def attention(x, n, **options):
    heads = tf.reshape(x, [-1, tf.shape(x)[1], 2, 2])
    return marked(native_ops.attention)(heads, heads[:, :, :1] + 1, heads[:, :, 1:], key_lengths=n + 1, **options)


def lstm(x, n, reverse):
    frames = tf.transpose(x, [1, 0, 2])
    arguments = weights(4, 12), weights(3, 12), weights(12), n, x[:, 0, :3], x[:, 1, :3], reverse
    y, h, c = marked(native_ops.lstm_layer)(frames, *arguments)
    return tf.concat([y, h[None], c[None]], 0)


def conv(x, n, filters, time, width):
    """With a stride of 7, one batch has no window."""
    count = tf.shape(x)[1] // time[1]
    y = marked(_conv_in_windows)(x, filters, count, time, width, weights(filters.shape[-1]), n)
    return y * tf.sequence_mask(n // time[1], count, tf.float32)[..., None, None]


def ids(x):
    return tf.cast(x * 3, tf.int32)


GROUPS = {
    "arithmetic": [
        lambda x, n: ids(x) // -2 + ids(x) % 3,
        lambda x, n: x // 0.3 + x % 0.3,
        lambda x, n: tf.nn.gelu(x) + tf.nn.softplus(x) + tf.nn.leaky_relu(x) + tf.math.rsqrt(tf.square(x) + 1),
        lambda x, n: tf.math.divide_no_nan(x, tf.round(x)) + tf.clip_by_value(x, -0.5, 0.5),
        lambda x, n: tf.math.is_finite(tf.math.log(x)) | tf.where(x > 1, x > 2, x < 0),
        lambda x, n: tf.stack([tf.reduce_all(x[:, :0] > 0, 1), tf.reduce_any(x > 1, 1), tf.reduce_all(x > -1, 1)]),
        lambda x, n: tf.reduce_logsumexp(x, [0, 2]) + tf.reduce_sum(tf.reduce_mean(x, [])),
        lambda x, n: tf.math.log(tf.math.expm1(x**2 * 1e-9) * tf.math.log1p(x**8)),
        lambda x, n: tf.cumsum(x, 1, exclusive=True, reverse=True),
        lambda x, n: tf.cast(tf.math.cumulative_logsumexp(tf.cast(300 * x, tf.float64), 1), tf.float32),
        lambda x, n: tf.exp(tf.math.cumulative_logsumexp(x, -2, exclusive=True, reverse=True)),
        lambda x, n: tf.argsort(ids(x), 1) + tf.argmin(ids(x), 1, tf.int32)[:, None],
        lambda x, n: tf.searchsorted(tf.sort(ids(x)[:, 0]), ids(x)[:, 1], "right"),
        lambda x, n: tf.abs(tf.signal.stft(x[..., 0], 4, 2, 6)[:, ::-1]),
    ],
    "shapes and indices": [
        lambda x, n: x[-1, None, n[0] - 5 :: 2, ..., None, 1],
        lambda x, n: x[..., ::-1, 3:0:-2],
        lambda x, n: tf.roll(tf.reverse_sequence(x, n, 1), [n[0], -1], [1, 2]),
        lambda x, n: tf.gather(x, ids(x)[:, :2, :3] % 4, axis=2, batch_dims=1),
        lambda x, n: tf.gather(x, ids(x)[..., 0] % 4, axis=2, batch_dims=2),
        lambda x, n: tf.boolean_mask(x, x[..., 0] > 0),
        lambda x, n: tf.math.unsorted_segment_sum(x, ids(x)[..., 0] % 4 - 1, 3),
        lambda x, n: tf.tensor_scatter_nd_add(x, [[0, 1], [0, 3], [0, 1]], x[0, :3]),
        lambda x, n: tf.one_hot(ids(x), 3, axis=1),
        lambda x, n: tf.pad(x, [[0, 0], [2, 3], [1, 0]], "SYMMETRIC") + tf.pad(x, [[0, 0], [4, 1], [0, 1]], "REFLECT"),
        lambda x, n: tf.split(x, [2, -1], 1)[1],
        lambda x, n: tf.repeat(x, n, 0),
    ],
    "products and windows": [
        lambda x, n: tf.einsum("btf,gfh->hbgt", x, weights(2, 4, 3)),
        lambda x, n: tf.einsum("...tf,...sf->...st", x, x[:1, :3]),
        lambda x, n: tf.einsum("btf,btf->b", x, x) + tf.einsum("btf->b", x),
        lambda x, n: tf.nn.conv1d(x, weights(4, 4, 3), 2, "SAME"),
        lambda x, n: tf.nn.convolution(x, weights(3, 4, 3), padding="SAME", dilations=2),
        lambda x, n: tf.nn.depthwise_conv2d(x[:, None], weights(1, 2, 4, 2), [1] * 4, "SAME"),
        lambda x, n: tf.nn.max_pool1d(x, 2, 3, "SAME") + tf.nn.avg_pool1d(x, 4, 3, "SAME"),
        lambda x, n: tf.nn.conv1d_transpose(x, weights(5, 3, 4), tf.shape(x) * [1, 2, 0] + [0, 0, 3], 2, "SAME"),
    ],
    "loops": [
        lambda x, n: tf.scan(lambda total, row: total * 0.5 + row, x, reverse=True),
        lambda x, n: tf.map_fn(lambda row: row[0] > 0, x, fn_output_signature=tf.bool),
        lambda x, n: tf.cond(tf.size(n) > 1, lambda: x[1:], lambda: -x),
        lambda x, n: tf.while_loop(lambda i, y: i < n[0] - 6, lambda i, y: (i + 1, y * 2), (0, x))[1],
    ],
    "composites": [
        lambda x, n: conv(x[..., None], n, weights(3, 2, 1, 3), [3, 2, 1, -1], [2, 2, 2, 1, -1]),
        lambda x, n: conv(x[:, :, None], n, weights(4, 1, 1, 4), [4, 1, 1, 1], [1, 1, 1, 1, 0]),
        lambda x, n: conv(x[:, :, None], n, weights(2, 1, 4, 2), [2, 7, 2, 0], [1, 1, 1, 1, 0]),
        lambda x, n: lstm(x, n, reverse=True),
        lambda x, n: lstm(x, n, reverse=False),
        lambda x, n: marked(native_ops.frame_norm)(x, weights(4), weights(4), 0.1, rms=True),
        lambda x, n: attention(x, n // 2, scale=0.3, causal=True, past=n % 3, frequencies=np.float32([0.4])),
        lambda x, n: attention(
            x, n // 2, distance_keys=weights(1, 5, 2, 2), zero_distance=2, content_bias=weights(2, 2)
        ),
    ],
}


def session_of(path, function, specs=SPECS, **options):
    concrete = traced("test", function, specs)
    write_onnx(path / "test.onnx", concrete, {}, **options)
    return Session(path / "test.onnx"), concrete


@pytest.mark.parametrize("group", GROUPS)
def test_like_tensorflow(group, tmp_path):
    def function(inputs):
        return {f"case_{number}": case(**inputs) for number, case in enumerate(GROUPS[group])}

    session, concrete = session_of(tmp_path, function)
    for batch in BATCHES:
        results = session(batch)
        for name, expected in concrete(tf.nest.map_structure(tf.constant, batch)).items():
            assert (results[name].shape, results[name].dtype) == (expected.shape, expected.numpy().dtype), name
            np.testing.assert_allclose(results[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)


def test_an_op_without_a_translation_counts_only_if_an_output_needs_it(tmp_path):
    def loop(x):
        return tf.while_loop(lambda a, b: tf.reduce_sum(a) < 0, lambda a, b: (tf.abs(a), tf.math.digamma(b)), (x, x))

    session, _ = session_of(tmp_path, lambda inputs: {"y": loop(inputs["x"])[0]})
    assert session({"x": -np.ones([1, 1, 4], "float32"), "n": np.int32([1])})["y"].sum() == 4
    with pytest.raises(Unavailable, match="ONNX cannot express the op Digamma"):
        session_of(tmp_path, lambda inputs: {"y": loop(inputs["x"])[1]})


def test_int8_weights_are_small_and_leave_rows_independent(tmp_path):
    matrix, x = weights(128, 128), np.float32(RANDOM.normal(size=(3, 128)) * [[1], [1000], [0]])
    specs = {"x": tf.TensorSpec([None, 128])}
    session, _ = session_of(tmp_path, lambda inputs: {"y": inputs["x"] @ matrix}, specs, int8=True)
    y, exact = session({"x": x})["y"], x @ matrix.numpy()
    assert (tmp_path / "test.onnx").stat().st_size < 1.2 * 128 * 128
    assert (np.abs(y - exact).max(1) <= 0.02 * np.abs(exact).max(1)).all()
    np.testing.assert_array_equal(session({"x": x[:1]})["y"], y[:1])
