"""`rf.gradient_checkpoint_scope` changes what the backward pass reads, and no result."""

import numpy as np
import pytest
import tensorflow as tf
from experiment import Experiment

from returnn_tf.network import ShapeStore
from returnn_tf.tensor import RunContext
from returnn_tf.tensor.recomputation import checkpoint_scope, with_recomputation

CONFORMER = """
import contextlib
import returnn.frontend as rf
from returnn.frontend.encoder.conformer import ConformerEncoderLayer
from returnn.tensor import Dim, batch_dim

network, dev, optimizer, max_seqs = None, None, {"class": "GradientDescent"}, 3
time, features, labels, width = Dim(None, name="time"), Dim(3), Dim(4), Dim(8)
frames = [batch_dim, time]
extern_data = {"data": {"dims": [*frames, features]}, "classes": {"dims": frames, "sparse_dim": labels}}


class Model(rf.Module):
    def __init__(self):
        self.first, self.last = rf.Linear(features, width), rf.Linear(width, labels)
        self.block = ConformerEncoderLayer(width, ff_dim=8, num_heads=2, conv_kernel_size=3, dropout=0.3)
        self.calls = rf.Parameter([], auxiliary=True)


def get_model(**_):
    return Model()


def train_step(*, model, extern_data):
    with scope():
        x = rf.dropout(rf.tanh(model.first(extern_data["data"])), 0.3)
    with scope():
        model.calls.assign_add(1)
        with scope():
            x = model.block(x, spatial_dim=time)
        x = rf.cond(model.calls > 1, lambda: rf.tanh(x), lambda: x * x)
    logits, targets = model.last(x), extern_data["classes"]
    rf.cross_entropy(estimated=logits, estimated_type="logits", target=targets, axis=labels).mark_as_loss("ce")
"""


def test_training_ends_with_the_same_weights_and_statistics(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    experiment = Experiment(capsys)
    for name, scope in [("kept", "contextlib.nullcontext"), ("again", "rf.gradient_checkpoint_scope")]:
        experiment.run(f"{CONFORMER}\nscope, model, learning_rate_file = {scope}, {name!r}, None")
    kept, again = experiment.weights("kept.001"), experiment.weights("again.001")
    assert again["calls/param"] == 2 and kept.keys() == again.keys()
    for name, wanted in kept.items():
        np.testing.assert_allclose(again[name], wanted, atol=1e-5, err_msg=name)


def test_each_scope_runs_again_just_before_its_own_gradient():
    """Through the graph optimizer and the executor. The host functions only note when they run."""
    events = []

    def noted(name, x):
        y = tf.numpy_function(lambda value: events.append(name) or value, [x], x.dtype, stateful=False)
        return tf.ensure_shape(y, x.shape)

    def layer(name, x):
        @tf.custom_gradient
        def sine(x):
            hidden = noted(name, x)
            return tf.sin(hidden), lambda d_y: noted(f"d_{name}", d_y * tf.cos(hidden))

        with checkpoint_scope():
            return sine(x)

    @tf.function(autograph=False)
    def gradient(x):
        with RunContext(ShapeStore()) as run:
            loss = layer("c", layer("b", layer("a", x)))
            return loss, with_recomputation(run, loss, lambda y: tf.gradients(y, x)[0])

    found = gradient(tf.constant(0.5))[1].numpy()
    assert found == pytest.approx(np.cos(0.5) * np.cos(np.sin(0.5)) * np.cos(np.sin(np.sin(0.5))))
    assert events == ["a", "b", "c", "c", "d_c", "b", "d_b", "a", "d_a"]
