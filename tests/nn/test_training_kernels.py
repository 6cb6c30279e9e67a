"""Whole networks train the same on the native ops, which skip padded frames, as on stock ops, which compute them."""

import sys

import numpy as np
import pytest
import tensorflow as tf
from nets import Net, RandomStore, all_nodes, assert_close, sequences

import returnn_tf.frontend as rf
from returnn_tf import native_ops
from returnn_tf import tensor as core
from returnn_tf.base import Config
from returnn_tf.frontend.lowering.backend import LayerGraph
from returnn_tf.frontend.run_context import RunCtx, running
from returnn_tf.tensor import Target

pytestmark = pytest.mark.skipif(not native_ops.is_enabled(), reason="needs the native ops")

FEATURES, MODEL, VOCAB, TIME = rf.Dim(6, name="in"), rf.Dim(4, name="model"), rf.Dim(5, name="vocab"), rf.Dim(name="t")
LENGTHS = np.int32([9, 4, 0, 6])
VALUES = np.random.default_rng(0).normal(size=(4, 9, 6)).astype("float32")
FUSED = {f"Returnn{name}" for name in ("Affine", "Conv", "MaxPool", "FrameNorm", "BatchNorm", "Pointwise", "Gate")}


@pytest.fixture(autouse=True)
def all_matrices_are_large(monkeypatch):
    monkeypatch.setattr(sys.modules["returnn_tf.nn.linear"], "_LARGE", 1)


@pytest.fixture(autouse=True, scope="module")
def no_graph_optimizer():
    """It would take longer than all else here."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def train_step(model, function, ops, **settings):
    """The total of `function(x)`, its gradients and the new running statistics, and the types of the graph's ops."""
    store, config = RandomStore(), Config({"behavior_version": 24, **settings})

    def trace(values, lengths):
        options = {"exact_dims": True, "mask_padding": False, "config": config, "target": Target(ops=ops)}
        with core.RunContext(store, train=True, **options) as run, rf.use_config(config):
            run.bind(rf.batch_dim, core.Tensor(tf.size(lengths)))
            run.bind(TIME, core.Tensor(lengths, [rf.batch_dim]))
            inputs = {"x": core.Tensor(values, [rf.batch_dim, TIME, FEATURES])}
            graph = LayerGraph(model, inputs, inputs.__getitem__)
            with graph.active(), running(RunCtx(stage="train_step", train_flag=True)):
                y = function(graph.input("x"))
                total = graph.value(rf.reduce_sum(rf.sin(y), axis=y.dims)).raw
            return [total, *tf.gradients(total, list(store.trainable.values())), *(new for _, new in run.updates)]

    specs = tf.TensorSpec([None, None, 6]), tf.TensorSpec([None], tf.int32)
    step = tf.function(trace, autograph=False).get_concrete_function(*specs)
    return [each.numpy() for each in step(VALUES, LENGTHS)], {node.op for node in all_nodes(step.graph)}


@pytest.mark.parametrize(
    "settings", [{}, {"mask_padding": False, "behavior_version": 21, "rf_dropout_broadcast": False}]
)
def test_a_conformer(settings):
    model = rf.Module()
    with rf.use_config(settings):
        front = rf.ConformerConvSubsample(
            FEATURES, out_dims=[3, 2], filter_sizes=[3, 3], strides=[1, 2], pool_sizes=[(1, 2)]
        )
        model.encoder = rf.ConformerEncoder(
            FEATURES, MODEL, num_layers=1, input_layer=front, num_heads=2, conv_kernel_size=4, att_dropout=0
        )
    model.logits = rf.Linear(MODEL, VOCAB)

    def function(x):
        y, time = model.encoder(x, in_spatial_dim=TIME)
        labels = rf.set_sparse_dim(rf.zeros([rf.batch_dim, time], dtype="int32"), VOCAB)
        return rf.cross_entropy(estimated=model.logits(y), target=labels, axis=VOCAB, estimated_type="logits")

    (found, types), (wanted, stock_types) = (
        train_step(model, function, ops, **settings) for ops in ("native", "stock")
    )
    assert_close(found, wanted, 1e-3)
    assert types >= {*FUSED, "ReturnnResidual", "ReturnnCrossEntropy", "ReturnnConvInputGrad"}
    assert not [name for name in stock_types if name.startswith("Returnn")]


READERS = {
    "reduce": lambda y: rf.reduce_sum(y, axis=TIME, use_mask=False),
    "matmul": lambda y: rf.matmul(y, y, reduce=TIME, use_mask=False),
    "softmax": lambda y: rf.softmax(y, axis=TIME, use_mask=False),
    "pool": lambda y: rf.pool1d(y, mode="max", pool_size=3, padding="same", in_spatial_dim=TIME, use_mask=False)[0],
    "reverse": lambda y: rf.reverse_sequence(y, axis=TIME, handle_dynamic_dims=False),
    "pad": lambda y: rf.pad(y, axes=[TIME], padding=[(0, 1)], handle_dynamic_dims=False)[0],
    "concat": lambda y: rf.concat((y, TIME), (y, TIME), handle_dynamic_dims=False)[0],
    "array": lambda y: rf.TensorArray.unstack(y, axis=TIME)[7],
    "scatter": lambda y: rf.scatter(
        y, indices=rf.range_over_dim(TIME) % 5, indices_dim=TIME, out_dim=VOCAB, use_mask=False
    ),
    "merge": lambda y: rf.merge_dims(y, dims=[rf.batch_dim, TIME])[0],
    "replace": lambda y: rf.replace_dim(y, in_dim=TIME, out_dim=rf.Dim(TIME.get_dim_value_tensor(), name="all"))[0],
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_code_that_reads_the_padding_on_purpose_finds_it_computed(read):
    model = rf.Linear(FEATURES, MODEL)
    found, wanted = (train_step(model, lambda x: read(rf.swish(model(x))), ops)[0] for ops in ("native", "stock"))
    assert_close(found, wanted)


@pytest.mark.parametrize("order", [1, -1])
def test_gradients_for_layers_that_a_fused_op_computes_again(order):
    model = rf.Linear(FEATURES, MODEL)

    def function(x):
        hidden = rf.swish(model(x))
        dropped = rf.dropout(hidden, 0.5)
        y = rf.square(hidden + dropped)
        with rf.stop_gradient_scope():
            constants = rf.relu(y), rf.dropout(y, 0.5)
        slopes = [rf.gradient(y, each) for each in [hidden, dropped][::order]]
        return 0.1 * (slopes[0] - 2 * slopes[1] + rf.dropout(constants[0], 0.5) + constants[1])

    assert_close(*(train_step(model, function, ops)[0] for ops in ("native", "stock")))


def test_a_loop_has_a_new_mask_in_each_step_and_finds_it_again_for_the_gradient():
    model = rf.Linear(FEATURES, FEATURES)

    def function(x):
        def body(state):
            return state[0] + 1, rf.dropout(rf.gelu(model(state[1])), 0.3)

        return rf.while_loop(lambda state: state[0] < 3, body, (rf.convert_to_tensor(0), x))[1]

    (found, types), (wanted, _) = (train_step(model, function, ops) for ops in ("native", "stock"))
    assert_close(found, wanted, 1e-3)
    assert "ReturnnPointwiseGrad" in types


@pytest.mark.parametrize("skips", [True, False])
def test_padded_frames_are_skipped_only_with_mask_padding(skips):
    class Padded(Net):
        def _fetch(self, run, names, with_gradients):
            return {}, {}, {}, self.network["output"].raw, {}, {}

    net = Padded({"output": {"class": "linear", "from": "data", "n_out": 3}}, mask_padding=skips)
    assert np.isfinite(net(sequences(), padding=np.nan).objective).all() == skips


def test_a_layer_dict():
    each_value = {"dropout": 0.3, "dropout_noise_shape": {"*": None}}
    layers = {
        "conv": {"class": "conv", "from": "data", "filter_size": [3], "padding": "same", "strides": 2, "n_out": 6},
        "pool": {"class": "pool", "from": "conv", "mode": "max", "pool_size": [2], "padding": "same"},
        "norm": {"class": "layer_norm", "from": "pool"},
        "hidden": {"class": "linear", "from": "norm", "activation": "gelu", "n_out": 8},
        "both": {"class": "linear", "from": "hidden", "n_out": 8, "batch_norm": True, **each_value},
        "gate": {"class": "gating", "from": "both", "activation": "swish"},
        "branch": {"class": "linear", "from": "gate", "n_out": 6, "activation": "relu"},
        "dropped": {"class": "dropout", "from": "branch", "dropout": 0.2},
        "sum": {"class": "combine", "kind": "add", "from": ["pool", "dropped"]},
        "slope": {"class": "gradient", "y": "sum", "x": "hidden"},
        "peek": {"class": "eval", "from": "slope", "eval": "source(0) - tf.reduce_mean(source(0))"},
        "output": {"class": "linear", "from": ["sum", "peek"], "activation": "tanh", "n_out": 2, "loss": "as_is"},
    }
    store, results = RandomStore(), []
    for ops in "stock", "native":
        net = Net(layers, gradients=True, train=True, store=store, target=Target(ops=ops))
        result = net(sequences((15, 6, 11)))
        results.append([result.output, result.gradients, result.updates])
    assert_close(*results, 1e-3)
    assert {node.op for node in all_nodes(net.function.graph)} >= {*FUSED, "ReturnnResidual"}


def slope_by_config_code(source, **_):
    return tf.gradients(source(1, auto_convert=False), source(0, auto_convert=False))[0]


SUBTLE_READERS = {
    "the gradient for an activation that a dropout computes again": {
        "dropped": {"class": "dropout", "from": "hidden", "dropout": 0.3},
        "sum": {"class": "combine", "kind": "add", "from": ["hidden", "dropped"]},
        "output": {"class": "eval", "from": ["hidden", "sum"], "eval": slope_by_config_code},
    },
    "a sum with a longer dim of the same origin": {
        "halved": {"class": "pool", "from": "data", "mode": "max", "pool_size": [2], "padding": "same"},
        "doubled": {"class": "resize", "from": "halved", "axis": "T", "factor": 2},
        "output": {"class": "combine", "kind": "add", "from": ["doubled", "hidden"]},
    },
}


@pytest.mark.parametrize("readers", SUBTLE_READERS.values(), ids=SUBTLE_READERS)
def test_dicts_that_read_what_a_kernel_would_leave_out(readers):
    layers = {"hidden": {"class": "linear", "from": "data", "activation": "swish", "n_out": 4}, **readers}
    store, batch = RandomStore(), sequences((8, 3, 5))
    nets = (Net(layers, train=True, store=store, target=Target(ops=ops)) for ops in ("native", "stock"))
    assert_close(*(net(batch).output for net in nets))
