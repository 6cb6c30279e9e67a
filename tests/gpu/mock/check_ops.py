"""The LSTM and the losses on a GPU, against the CPU kernels and the fallbacks."""

import numpy as np
import pytest
import tensorflow as tf
from mock_gpu import recording
from nets import Net, assert_close, sequences

from returnn_tf import native_ops
from returnn_tf.base.exporting import exporting
from returnn_tf.native_ops.gpu import stock_lstm

pytestmark = pytest.mark.usefixtures("unoptimized")
RNG = np.random.default_rng(0)
LABELS = [[6, 4, 0, 2], [[1, 1, 7], [30, 2, -5], [0, 0, 0], [3, 3, 3]], [3, 2, 0, 3]]  # The last has too few frames.


def normal(*shape):
    return tf.constant(RNG.normal(size=shape), tf.float32)


def with_gradients(function, floats):
    with tf.GradientTape() as tape:
        tape.watch(floats)
        results = tf.nest.flatten(function(*floats))
        total = sum(tf.reduce_sum(tf.sin(tf.cast(x, tf.float32))) for x in results)
    return [*results, *map(tf.convert_to_tensor, tape.gradient(total, floats, unconnected_gradients="zero"))]


def on_cpu(function, floats, monkeypatch):
    with monkeypatch.context() as patch, tf.device("CPU"):
        patch.setattr(tf.config, "get_visible_devices", lambda kind: [])
        return with_gradients(function, floats)


@pytest.mark.parametrize("lengths", [[5, 0, 3], [0, 0], []])
def test_block_lstm(lengths, monkeypatch):
    frames, rows = max(lengths, default=0), len(lengths)
    x = tf.where(
        tf.range(frames)[:, None, None] < tf.constant(lengths, tf.int32)[:, None], normal(frames, rows, 8), np.nan
    )
    floats = [x, normal(8, 8), normal(2, 8), normal(8), normal(rows, 2), normal(rows, 2)]

    def both(x, w_input, w, bias, *state):
        backward = native_ops.lstm_layer(x, w_input, w, bias, np.int32(lengths), *state, reverse=True)
        return backward, native_ops.lstm(x, w, np.int32(lengths), *state, bias=bias)

    assert stock_lstm.best_kernel() is stock_lstm.block_lstm  # The mock has no cuDNN.
    with recording() as journal:
        found = with_gradients(both, floats)
    assert journal.ops().count("BlockLSTM") == journal.ops().count("BlockLSTMGrad") == 2
    assert_close(found, on_cpu(both, floats, monkeypatch))


def cudnn_as_documented(order):
    """`CudnnRNNV3`, whose parameters have the gates in this `order`, as Keras lays them out for it."""

    def op(*, input, input_h, input_c, params, sequence_lengths):
        assert 1 <= min(sequence_lengths) <= max(sequence_lengths) <= len(input)
        h, c, inputs, units, outputs = input_h[0], input_c[0], input.shape[2], input_h.shape[2], []
        w, r, biases = tf.split(params, [4 * units * inputs, 4 * units * units, 8 * units])
        w, r, bias = tf.reshape(w, [-1, inputs]), tf.reshape(r, [-1, units]), sum(tf.split(biases, 2))
        for t, x in enumerate(input):
            gates = dict(zip(order, tf.split(x @ tf.transpose(w) + h @ tf.transpose(r) + bias, 4, 1), strict=True))
            real = (t < sequence_lengths)[:, None]
            c = tf.where(real, tf.sigmoid(gates["f"]) * c + tf.sigmoid(gates["i"]) * tf.tanh(gates["c"]), c)
            h = tf.where(real, tf.sigmoid(gates["o"]) * tf.tanh(c), h)
            outputs.append(tf.where(real, h, 0.0))
        return tf.stack(outputs), h[None], c[None], None, None

    return op


@pytest.mark.parametrize(("order", "kernel"), [("ifco", stock_lstm.cudnn_lstm), ("icfo", stock_lstm.block_lstm)])
def test_cudnn_serves_only_if_it_agrees_with_the_fallback(order, kernel, monkeypatch):
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", cudnn_as_documented(order))
    assert stock_lstm.best_kernel.__wrapped__() is kernel


def test_an_export_has_no_op_for_a_gpu_alone():
    with exporting():
        graph = tf.function(native_ops.lstm).get_concrete_function(normal(3, 1, 8), normal(2, 8), [3]).graph
    assert not {op.type for op in graph.get_operations() if "LSTM" in op.type or "Cudnn" in op.type or op.device}


def ctc(logits):
    path = native_ops.ctc_best_path(logits, *LABELS)
    return native_ops.ctc_loss(logits, *LABELS), native_ops.ctc_loss(logits, *LABELS, 4, label_loop=False), path


def transducer(logits):
    repeats = {"monotonic": True, "label_repeats": True}
    paths = [native_ops.rnnt_best_path(logits, *LABELS, **flags)[0] for flags in ({}, repeats)]
    return native_ops.rnnt_loss(logits, *LABELS), native_ops.rnnt_loss(logits, *LABELS, **repeats), paths


def full_sum(scores):
    automata = native_ops.ctc_automata(*LABELS[1:], blank_index=499)
    log_prob, shares = native_ops.baum_welch(scores, LABELS[0], automata)
    return tf.maximum(log_prob, -99.0), shares, native_ops.viterbi(scores, LABELS[0], automata)[0]


@pytest.mark.parametrize("function", [ctc, transducer, full_sum])
def test_losses_copy_only_the_columns_of_the_lattice(function, monkeypatch):
    logits = normal(*[4, 6, 4, 500] if function is transducer else [6, 4, 500]).numpy()
    logits[(1, 5) if function is transducer else (5, 1)] = np.nan  # padding
    logits[..., 9] = -np.inf
    logits = tf.identity(logits)
    with recording() as journal:
        found = tf.function(lambda x: with_gradients(function, [x]), autograph=False)(logits)
    large = [index for index, event in enumerate(journal) if event.size > logits.numpy().nbytes / 20]
    assert not large, str(journal[large[0] - 2 : large[0] + 2])
    assert_close(found, on_cpu(function, [logits], monkeypatch))


def failure(function):
    """The line of the error that says what is wrong. No GPU kernel may be the one to fail: a real one would not."""
    with recording() as journal, pytest.raises(tf.errors.InvalidArgumentError) as error:
        function()
    assert not journal.ops("failure")
    return next(line.split("}} ")[-1].split(" [Op:")[0] for line in error.value.message.splitlines() if " 77" in line)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"class": "linear", "from": "data:frames", "n_out": 2}, "indices[1,2] = 77 is not in [0, 3)"),
        (
            {"class": "softmax", "loss": "ce", "target": "frames"},
            "labels holds 77 for sequence 9, but must be between 0 and 2",
        ),
        ({"class": "softmax", "loss": "ctc", "target": "frames"}, "ctc_loss: targets holds 77"),
        (
            {
                "class": "rec",
                "from": "data:frames",
                "unit": {"output": {"class": "linear", "from": "data:source", "n_out": 2}},
                "optimize_move_layers_out": False,
            },
            "= 77 is not in [0, 3)",
        ),
    ],
    ids=["embedding", "ce", "ctc", "embedding in a loop"],
)
def test_a_label_out_of_range_gives_the_error_of_a_cpu(layer, message):
    net, batch = Net({"output": layer}), sequences()
    net(batch)
    batch[1]["frames"][2] = 77
    assert message in failure(lambda: net(batch))


def test_a_grouped_convolution_is_one_op():
    net = Net({"output": {"class": "conv", "n_out": 6, "groups": 2, "filter_size": [1], "padding": "same"}})
    batch = sequences()
    with recording() as journal:
        found = net(batch).output
    assert journal.ops().count("Conv2D") == 1
    w, x = net.params["output/W"][0], batch[0]["data"]
    assert_close(found[0], np.concatenate([x[:, :2] @ w[:, :3], x[:, 2:] @ w[:, 3:]], 1))
