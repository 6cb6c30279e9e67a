"""Steps whose Python code reads values: they run eagerly, and give what a graph gives."""

import functools
import gc
import logging
import weakref

import numpy as np
import pytest
import tensorflow as tf

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf import tensor as core
from returnn_tf.base import UserError
from returnn_tf.cli import main
from returnn_tf.datasets import init_dataset
from returnn_tf.engine.optim.learning_rate_file import History
from returnn_tf.frontend.eager.values import HostArray, Value

CONFIG = """
import numpy as np
import returnn.frontend as rf
from returnn.tensor import Dim, batch_dim

time, out_time = Dim(None, name="time"), Dim(None, name="out")
features, labels = Dim(3, name="in"), Dim(4, name="labels")
extern_data = {
    "data": {"dims": [batch_dim, time, features]},
    "classes": {"dims": [batch_dim, out_time], "sparse_dim": labels},
}
random = np.random.RandomState(0)
rows = [
    {"data": random.randn(frames, 3).astype("float32"), "classes": random.randint(1, 4, count).astype("int32")}
    for frames, count in [(5, 2), (2, 4), (7, 3), (4, 1)]  # CTC cannot align the second.
]
train = dev = {"class": "StaticDataset", "data": rows, "output_dim": {"data": (3, 2), "classes": (4, 1)}}
forward_data = search_data = {"class": "StaticDataset", "data": [{"data": row["data"]} for row in rows]}
batch_size, max_seqs, learning_rate, optimizer, behavior_version = 100, 2, 0.05, {"class": "adam"}, 24


class Model(rf.Module):
    def __init__(self):
        self.linear, self.norm = rf.Linear(features, labels), rf.BatchNorm(features, use_mask=True)
        self.linear.weight.weight_decay = 0.1
        self.unused = rf.Linear(features, labels)

    def __call__(self, x):
        return self.linear(self.norm(x))


def get_model(**_):
    return Model()


def train_step(*, model, extern_data):
    logits = model(extern_data["data"])
    if config.bool("reads", False):
        assert float(logits.raw_tensor.abs().max()) < 100 and rf.get_run_ctx().epoch in (1, 2)
    dims = {"input_spatial_dim": time, "targets_spatial_dim": out_time}
    loss = rf.ctc_loss(logits=logits, targets=extern_data["classes"], blank_index=0, **dims)
    loss.mark_as_loss("ctc", custom_inv_norm_factor=out_time.get_size_tensor(), use_normalized_loss=True)
    rf.square(logits).mark_as_loss("small", scale=0.01)


def forward_step(*, model, extern_data):
    frames, best = rf.TensorArray.unstack(model(extern_data["data"]), axis=time), []
    for t in range(time.get_dim_value()):
        best.append(rf.reduce_argmax(frames[t], axis=labels))
    array = rf.TensorArray(best[0])
    for label in best:
        array = array.push_back(label)
    array.stack(axis=Dim(time.get_size_tensor() - 1, name="shorter")).mark_as_default_output()
"""
LOOP_LINE = CONFIG.splitlines().index("    for t in range(time.get_dim_value()):") + 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with the config, and the model that two epochs in a graph give."""
    folder = tmp_path_factory.mktemp("eager")
    (folder / "my.config").write_text(CONFIG + f"model, learning_rate_file = '{folder}/model', '{folder}/rates'")
    return folder, returnn_tf.train(folder / "my.config", num_epochs=2)


def best_labels(model, x):
    p = {name.removesuffix("/param"): value for name, value in model.parameters.items()}
    normalized = (x - p["norm/running_mean"]) / np.sqrt(p["norm/running_variance"] + 1e-3)
    return ((normalized * p["norm/gamma"] + p["norm/beta"]) @ p["linear/weight"] + p["linear/bias"]).argmax(-1)[:-1]


def test_python_loop_runs_through_the_api_and_is_logged(trained, caplog):
    model, inputs = trained[1], [np.random.RandomState(n).randn(n, 3).astype("float32") * 3 for n in (6, 1, 4)]
    with caplog.at_level(logging.WARNING, "returnn_tf"):
        found = model.forward(data=inputs)
    assert [x.tolist() for x in found] == [best_labels(model, x).tolist() for x in inputs]
    assert [n_best[0].labels for n_best in model.search(data=inputs)] == [x.tolist() for x in found]
    assert f"line {LOOP_LINE}: for t in range(time.get_dim_value()):" in caplog.text


def test_python_loop_runs_in_the_tasks(trained, monkeypatch):
    folder, model = trained
    monkeypatch.chdir(folder)
    expected = list(model.forward_dataset().values())
    assert main(["my.config", "++task", "forward", "++output_file", "out.hdf"]) == 0
    dataset = init_dataset({"class": "HDFDataset", "files": ["out.hdf"]})
    dataset.init_seq_order(1)
    assert [seq.features["data"].tolist() for seq in dataset.sequences()] == [x.tolist() for x in expected]
    assert main(["my.config", "++task", "search", "++search_output_file", "out.txt"]) == 0
    assert (folder / "out.txt").read_text().splitlines() == [" ".join(map(str, x)) for x in expected]


def test_export_refuses_it_by_its_line(trained, tmp_path):
    with pytest.raises(UserError, match=rf"(?s)line {LOOP_LINE}.*rf.while_loop or rf.beam_search"):
        trained[1].export(tmp_path / "saved")


def test_eager_training_resumes_and_equals_that_in_a_graph(trained, tmp_path):
    folder, in_graph = trained
    files = {"model": f"{tmp_path}/model", "learning_rate_file": f"{tmp_path}/rates"}
    for num_epochs in 1, 2:
        eager = returnn_tf.train(folder / "my.config", num_epochs=num_epochs, reads=True, **files)
    for name, value in in_graph.parameters.items():
        np.testing.assert_allclose(eager.parameters[name], value, atol=1e-5, err_msg=name)
    assert History(f"{tmp_path}/rates")[2].scores == pytest.approx(History(f"{folder}/rates")[2].scores, rel=1e-4)


def model_with(step, **config):
    """A model whose `forward_step` gives `step(x, module)` for `x` [batch, time, 2]."""
    features = rf.Dim(2, name="features")
    return returnn_tf.load(
        {
            "extern_data": {"data": {"dims": [rf.batch_dim, rf.Dim(None, name="time"), features]}},
            "get_model": lambda **_: rf.Linear(features, features),
            "forward_step": lambda model, extern_data: step(extern_data["data"], model).mark_as_default_output(),
            "allow_random_model_init": True,
            **config,
        }
    )


X = np.float32([[1, 2], [3, 4], [5, 6]])


def swallowed(x):
    try:
        return x.raw_tensor.max().item()
    except Exception:
        return -1


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda x: x.raw_tensor.sum().cpu().item(), 21),
        (lambda x: x.raw_tensor.detach().cpu().numpy()[0, 1, 0], 3),
        (lambda x: len(f"{x.raw_tensor[0, 0, 0]:.2f}"), 4),
        (lambda x: str(x.raw_tensor).count("."), 6),
        (lambda x: float((2 * x.raw_tensor > 5).long().sum()), 4),
        (lambda x: x.raw_tensor.shape[1], 3),
        (lambda x: x.dims[1].dyn_size_ext.raw_tensor.tolist()[0], 3),
        (lambda x: x.dims[1].get_dim_value().item(), 3),
        (lambda x: 7 if x.dims[1].get_dim_value() > 3 else 8, 8),
        (lambda x: float(rf.reduce_max(x, axis=x.dims)), 6),
        (swallowed, 6),
    ],
)
def test_ways_to_read_a_value(read, expected):
    assert model_with(lambda x, _: x * 0 + read(x)).forward(data=[X])[0][0, 0] == expected


def test_writing_to_a_raw_tensor_reaches_the_next_layer():
    def step(x, _):
        y = x * 2
        y.raw_tensor[:, :, 0] -= 1
        array = y.raw_tensor.cpu().numpy()
        y + x
        array[0][2][1] = 0
        return y + x

    assert model_with(step).forward(data=[X])[0].tolist() == [[2, 6], [8, 12], [14, 6]]
    with pytest.raises(UserError, match="cannot be changed in place"):
        model_with(lambda x, module: module.bias.raw_tensor.fill_(1)).forward(data=[X])


def test_a_gradient_is_not_lost_in_silence():
    raw = Value(core.Tensor(tf.constant(2.0)), needs_gradient=True)
    with pytest.raises(UserError, match="loses the gradient"):
        rf.convert_to_tensor(HostArray(np.float32(3)) * raw)
    assert rf.convert_to_tensor(3 * raw.detach()).item() == 6


def test_a_long_loop_keeps_neither_its_values_nor_its_dims():
    def step(x, _):
        seen = []
        for _ in range(400 + int(rf.batch_dim.get_dim_value())):
            x, dim = rf.replace_dim(x + 1, in_dim=x.dims[1])
            x = x.copy_masked(0)
            seen.append((weakref.ref(dim), weakref.ref(x.raw_tensor.tensor)))
        gc.collect()
        assert [ref() for pair in seen[:100] for ref in pair] == [None] * 200
        return x

    assert model_with(step).forward(data=[X])[0].tolist() == (X + 401).tolist()


def test_a_parameter_that_the_checkpoint_lacks_is_an_error_when_it_is_used(trained):
    def forward_step(*, model, extern_data):
        if int(rf.batch_dim.get_dim_value()):
            model.unused(extern_data["data"]).mark_as_default_output()

    with pytest.raises(UserError, match="no parameter 'unused/"):
        returnn_tf.load(trained[0] / "my.config", forward_step=forward_step).forward(data=[np.zeros((2, 3), "float32")])


@pytest.mark.parametrize("reads", [False, True])
def test_gradients_as_values(reads):
    def step(x, _):
        if reads:
            x.raw_tensor.tolist()
        rf.set_requires_gradient(x)
        with rf.stop_gradient_scope():
            factor = x * x
        return rf.gradient(factor * x + x * x, x)

    assert model_with(step).forward(data=[X, X[:1]])[0].tolist() == (X * X + 2 * X).tolist()


def test_replayed_calls_serve_other_lengths_and_draw_anew():
    def step(x, _):
        time, total = x.dims[1], rf.zeros_like(x)
        for _ in range(5):
            positive, dim = rf.masked_select(x, mask=rf.reduce_sum(x, axis=x.dims[2]) > 0, dims=[time])
            total += rf.reduce_mean(positive, axis=dim)
        assert len({rf.random_uniform([]).item() for _ in range(6)}) == 6
        return total / 5

    model = model_with(step)
    for inputs in [X], [X[:2], np.float32([[-9, 1], [2, 2], [4, 0], [-1, 0]])]:
        for x, y in zip(inputs, model.forward(data=inputs), strict=True):
            np.testing.assert_allclose(y, np.broadcast_to(x[x.sum(-1) > 0].mean(0), x.shape), rtol=1e-6)


def test_beam_search_is_the_same_in_an_eager_step():
    def search(x, module, reads):
        def step(label, total):
            total = rf.tanh(module(total)) + rf.one_hot(label)
            return rf.log_softmax(total, axis=module.out_dim), total

        start, limit = rf.reduce_mean(x, axis=x.dims[1]), int(x.dims[1].get_dim_value()) if reads else 3
        options = {"vocab_dim": module.out_dim, "beam_size": 2, "bos_label": 0, "eos_label": 0, "max_seq_len": limit}
        return rf.beam_search(step, initial_state=start, batch_dims=[rf.batch_dim], **options).scores

    in_graph, eager = (model_with(functools.partial(search, reads=reads)).forward(data=[X, -X[:2]]) for reads in (0, 1))
    np.testing.assert_allclose(eager, in_graph, atol=1e-5)
