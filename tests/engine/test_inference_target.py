"""`weights_dtype`, and weights that are packed once for each model."""

import errno
import os

import numpy as np
import pytest
import tensorflow as tf

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf import native_ops
from returnn_tf.base import Config, UserError
from returnn_tf.check import check_config
from returnn_tf.engine.inference_target import inference_target
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.export.rasr.building import build_graph
from returnn_tf.export.rasr.options import GraphOptions
from returnn_tf.network import Mode

needs_library = pytest.mark.skipif(not native_ops.is_set_up(), reason="the native ops are not built")

CONFIG = {
    "extern_data": {"data": {"dim": 6}, "classes": {"dim": 4, "sparse": True}},
    "network": {
        "lstm": {"class": "rec", "unit": "nativelstm2", "from": "data", "n_out": 5},
        "output": {"class": "softmax", "from": "lstm", "loss": "ce", "bias_init": "random_normal"},
    },
    "allow_random_model_init": True,
}
INPUTS = [np.random.default_rng(length).normal(size=(length, 6)).astype("float32") for length in (7, 3)]
BATCH = {"data": tf.constant(INPUTS[0][None]), "data_lengths": tf.constant([7])}


def rounded(weights, dtype):
    if dtype == "int8":
        scales = np.abs(weights).max(0) / np.float32(127)
        return np.round(weights / scales) * scales
    return weights.astype(tf.bfloat16.as_numpy_dtype).astype(float) if dtype == "bfloat16" else weights


def by_hand(params, x, dtype="float32"):
    w, w_re, w_out = (rounded(params[name], dtype) for name in ("lstm/rec/W", "lstm/rec/W_re", "output/W"))
    h, c, logits = np.zeros(5), np.zeros(5), []
    for frame in np.float64(x):
        candidate, *gates = np.split(frame @ w + h @ w_re + params["lstm/rec/b"], 4)
        input_gate, forget_gate, output_gate = 1 / (1 + np.exp(-np.array(gates)))
        c = forget_gate * c + input_gate * np.tanh(candidate)
        h = output_gate * np.tanh(c)
        logits.append(h @ w_out + params["output/b"])
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def forward_step(model):
    graph = model.resolve(Mode(losses=False), ["output"])
    step = model.compile(graph, lambda run, net: net["output"].raw, target=inference_target(model.config))
    return lambda: model.run(step, BATCH)[1].numpy().reshape(7, 4)


def held_axes(variable):
    return len(tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=tf.float32).shape)


@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 1e-6), ("bfloat16", 1e-3), ("int8", 2e-5)])
def test_forwarding_computes_with_the_rounded_weights(dtype, tolerance):
    model = returnn_tf.load(CONFIG, weights_dtype=dtype)
    together, alone = model.forward(data=INPUTS), model.forward(data=INPUTS[1:])
    np.testing.assert_allclose(alone[0], together[1], atol=1e-6)
    for x, y in zip(INPUTS, together, strict=True):
        np.testing.assert_allclose(y, by_hand(model.parameters, x, dtype), atol=tolerance)
        assert (np.abs(y - by_hand(model.parameters, x)).max() > 4e-5) == (dtype != "auto")


@needs_library
def test_variables_hold_only_the_packed_form_until_their_values_are_needed_and_never_go_stale():
    model = ModelRuntime.trained(Config(CONFIG))
    forward = forward_step(model)
    before, variables = forward(), model.store.added_since(())
    assert [held_axes(variables[name]) for name in ("lstm/rec/W", "lstm/rec/W_re", "output/W")] == [1, 1, 1]

    def halve(run, network):
        run.updates.append((variables["output/W"], run.read("output/W", variables["output/W"]) / 2))
        return ()

    training = model.compile(model.resolve(Mode(losses=False), ["output"]), halve, train=True)
    assert held_axes(variables["output/W"]) == 2
    np.testing.assert_array_equal(forward(), before)
    for change in (lambda: model.run(training, BATCH), lambda: variables["lstm/rec/W_re"].assign_add(tf.ones([5, 20]))):
        change()
        params = {name: variable.numpy() for name, variable in model.store.variables.items()}
        assert np.abs(by_hand(params, INPUTS[0]) - before).max() > 1e-3
        np.testing.assert_allclose(before := forward(), by_hand(params, INPUTS[0]), atol=1e-6)


def test_config_code_differentiates_through_a_packed_lstm():
    def slope(source, **_):
        return tf.gradients(source(1, auto_convert=False)[..., 0], source(0, auto_convert=False))[0]

    layer = {"class": "eval", "from": ["data", "output"], "eval": slope, "out_type": {"dim": 6, "shape": (None, 6)}}
    model = returnn_tf.load(CONFIG | {"network": CONFIG["network"] | {"slope": layer}})
    (found,), params, x = model.forward("slope", data=INPUTS[1:]), model.parameters, INPUTS[1]
    steps = 1e-5 * np.eye(x.size).reshape(-1, *x.shape)
    wanted = [(by_hand(params, x + step) - by_hand(params, x - step))[:, 0].sum() / 2e-5 for step in steps]
    np.testing.assert_allclose(found.ravel(), wanted, atol=1e-5)


def test_config_code_gets_the_gradient_of_packed_weights(tmp_path):
    (tmp_path / "my.config").write_text("""#!rnn.py
import tensorflow as tf
def slope(self, source, **_):
    linear = self.sources[1]
    (found,) = tf.gradients(linear.output.placeholder, linear.params["W"])
    return 0 * source(0) + tf.reduce_mean(found, 1)
extern_data, allow_random_model_init = {"data": {"dim": 6}}, True
network = {
    "linear": {"class": "linear", "from": "data", "n_out": 6, "activation": None},
    "output": {"class": "eval", "from": ["data", "linear"], "eval": slope},
}""")
    (found,) = returnn_tf.load(tmp_path / "my.config").forward(data=INPUTS[:1])
    np.testing.assert_allclose(found[0], INPUTS[0].sum(0), atol=1e-5)


def test_a_forward_step_gets_the_whole_gradient_of_its_weights():
    features, time = rf.Dim(6, name="features"), rf.Dim(None, name="time")

    def forward_step(*, model, extern_data, **_):
        x = extern_data["data"]
        y = rf.reduce_sum(model(x), axis=[rf.batch_dim, time, model.out_dim])
        slope = rf.gradient(y + rf.reduce_sum(model.weight, axis=model.weight.dims), model.weight)
        rf.get_run_ctx().mark_as_default_output(0 * x + rf.reduce_mean(slope, axis=model.out_dim))

    config = {
        "extern_data": {"data": {"dims": [rf.batch_dim, time, features]}},
        "get_model": lambda **_: rf.Linear(features, rf.Dim(3)),
        "forward_step": forward_step,
        "allow_random_model_init": True,
    }
    (found,) = returnn_tf.load(config).forward(data=INPUTS[:1])
    np.testing.assert_allclose(found[0], INPUTS[0].sum(0) + 1, atol=1e-5)
    if native_ops.is_set_up():
        with pytest.raises(UserError, match=r"(?s)packed for inference have no gradient.*'weights_dtype'"):
            returnn_tf.load(config, weights_dtype="int8").forward(data=INPUTS)


@needs_library
@pytest.mark.parametrize("disk_is_full", [False, True])
def test_rounded_weights_are_held_alone_and_their_exact_values_come_back(monkeypatch, disk_is_full):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if disk_is_full:
        monkeypatch.setattr(os, "pwrite", no_room)
    weights = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
    network = CONFIG["network"] | {"output": CONFIG["network"]["output"] | {"forward_weights_init": weights}}
    model = ModelRuntime.trained(Config(CONFIG | {"network": network, "weights_dtype": "int8"}))
    forward = forward_step(model)
    before = forward()
    assert held_axes(model.store.added_since(())["output/W"]) == (2 if disk_is_full else 1)
    params = {name: variable.numpy() for name, variable in model.to_save().items() if "/" in name}
    np.testing.assert_array_equal(params["output/W"], weights)
    np.testing.assert_allclose(before, by_hand(params, INPUTS[0], "int8"), atol=2e-5)
    np.testing.assert_array_equal(forward(), before)


@needs_library
@pytest.mark.parametrize(
    ("dtype", "stored", "axes"), [("auto", "float32", 1), ("auto", "bfloat16", 1), ("int8", "float32", 2)]
)
def test_a_tied_embedding_is_held_once_and_never_rounded(dtype, stored, axes):
    time, vocab, width = rf.Dim(None, name="time"), rf.Dim(1001, name="vocab"), rf.Dim(67, name="width")
    weights = np.float32(rounded(np.random.default_rng(0).normal(size=(1001, 67)).astype("float32") / 8, stored))

    def get_model(**_):
        model = rf.Embedding(vocab, width)
        model.weight.initial = weights
        return model

    def forward_step(*, model, extern_data, **_):
        head = rf.Linear(width, vocab, with_bias=False)
        head.weight = model.weight
        embedded = model(extern_data["data"])
        embedded.mark_as_output("embedded", shape=[rf.batch_dim, time, width])
        head(embedded).mark_as_output("logits", shape=[rf.batch_dim, time, vocab])

    data = {"dims": [rf.batch_dim, time], "sparse_dim": vocab, "dtype": "int32"}
    config = {"extern_data": {"data": data}, "get_model": get_model, "forward_step": forward_step}
    model, labels = returnn_tf.load(config, allow_random_model_init=True, weights_dtype=dtype), [1000, 0, 17, 992]
    [packed] = model.forward(["embedded", "logits"], data=[labels])
    assert [held_axes(each) for each in model._runtime.store.added_since(()).values()] == [axes]
    np.testing.assert_array_equal(*model.parameters.values(), weights)
    for outputs in (packed, *model.forward(["embedded", "logits"], data=[labels])):
        np.testing.assert_array_equal(outputs["embedded"], weights[labels])
        np.testing.assert_allclose(outputs["logits"], weights[labels] @ rounded(weights.T, dtype), atol=1e-4)


@needs_library
def test_a_graph_for_rasr_packs_only_with_smaller_weights():
    def op_types(**keys):
        built = build_graph(ModelRuntime.trained(Config(CONFIG | keys)), GraphOptions())
        return {node.op for node in built.meta.graph_def.node}

    assert "ReturnnPackMatrix" not in op_types()
    assert {"ReturnnPackedLstm", "ReturnnMatrixProduct"} <= op_types(weights_dtype="int8")


def test_what_cannot_be_done_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match=r"(?s)'weights_dtype'.*'int4'"):
        returnn_tf.load(CONFIG, weights_dtype="int4").forward(data=INPUTS)
    with pytest.raises(UserError, match="'int8' needs the native ops"):
        returnn_tf.load(CONFIG, weights_dtype="int8").export(tmp_path / "saved")
    with pytest.raises(UserError, match="'int8' is only implemented for the CPU"):
        inference_target(Config({"weights_dtype": "int8"}), device="gpu")


def test_check_finds_weights_that_int8_ruins():
    weights = np.float32([[1000, 1000], *[[1, -2]] * 5])  # Beside the first row, all others round to 0.
    network = {
        "masked": {"class": "eval", "from": "data", "eval": "source(0) * [0, 1, 1, 1, 1, 1]"},
        "output": {"class": "linear", "from": "masked", "n_out": 2, "forward_weights_init": weights},
        "probs": {"class": "softmax", "from": "output", "loss": "ce", "target": "classes"},
    }
    outcome = check_config(Config(CONFIG | {"network": network, "weights_dtype": "int8"})).outcomes["smaller weights"]
    assert outcome.status.name == "FINDING"
    assert outcome.detail.startswith("int8 moves 'output' by 100% and the loss by")
