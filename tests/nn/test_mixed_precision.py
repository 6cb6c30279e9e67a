"""With a 16-bit target, rf's convolutions, LSTM projections and loop bodies multiply in that type."""

import numpy as np
import pytest
import tensorflow as tf
from nets import all_nodes

import returnn_tf.frontend as rf
from returnn_tf import nn
from returnn_tf.frontend.lowering.backend import LayerGraph
from returnn_tf.frontend.run_context import RunCtx, running
from returnn_tf.network import VariableStore
from returnn_tf.tensor import Dim, RunContext, Target, Tensor

ROWS, TIME, INPUTS, OUTPUTS = (Dim(size, name=name) for name, size in zip("btio", (2, 5, 3, 4), strict=True))
FRAMES = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32")


def recurrent(module, x):
    return module(x, state=module.default_initial_state(batch_dims=[ROWS]), spatial_dim=TIME)[0]


def in_a_loop(module, x):
    frame = rf.Tensor("frame", dims=[ROWS, OUTPUTS], dtype="float32")
    return rf.scan(spatial_dim=TIME, xs=x, ys=frame, initial=(), body=lambda each, _: (module(each), ()))[0]


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: rf.Conv1d(INPUTS, OUTPUTS, 3, padding="same"), lambda conv, x: conv(x, in_spatial_dim=TIME)[0]),
        (lambda: rf.LSTM(INPUTS, OUTPUTS), recurrent),
        (lambda: rf.Linear(INPUTS, OUTPUTS), in_a_loop),
    ],
    ids=["conv", "lstm", "loop"],
)
def test_results_and_gradients_are_rounded(make, call):
    module, store = make(), VariableStore()

    def values(dtype):
        @tf.function(autograph=False)
        def step():
            with RunContext(store, train=True, exact_dims=True, target=Target(compute_dtype=dtype)):
                inputs = {"x": Tensor(tf.constant(FRAMES), [ROWS, TIME, INPUTS])}
                graph = LayerGraph(module, inputs, inputs.get)
                with graph.active(), running(RunCtx(stage="train_step", train_flag=True)):
                    y = graph.value(call(module, graph.input("x"))).raw
                gradients = tf.gradients(tf.sin(y), list(store.trainable.values()))
                return y, tf.concat([tf.reshape(each, [-1]) for each in gradients], 0)

        return step()

    for exact, rounded in zip(values(tf.float32), values(tf.bfloat16), strict=True):
        assert 1e-4 < np.linalg.norm(exact - rounded) / np.linalg.norm(exact) < 2e-2


def test_a_loop_adds_up_gradients_in_float32_and_stores_no_weights():
    @tf.function(autograph=False)
    def gradient(x, weights):
        def step(index, total):
            return index + 1, total + nn.linear(Tensor(x, [ROWS, INPUTS]), weights, OUTPUTS).raw

        with RunContext(None, train=True, target=Target(compute_dtype=tf.bfloat16)):
            _, total = tf.while_loop(lambda index, _: index < 301, step, (0, tf.zeros([2, 4])))
            return tf.gradients(total, weights)[0]

    traced = gradient.get_concrete_function(tf.TensorSpec([2, 3]), tf.TensorSpec([3, 4]))
    assert (traced(tf.ones([2, 3]), tf.ones([3, 4])).numpy() == 602).all()  # In bfloat16, 512 + 2 is 512.
    assert "TensorListPushBack" not in {node.op for node in all_nodes(traced.graph)}
