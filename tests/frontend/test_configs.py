"""rf configs through the command line."""

import json
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from returnn_tf.cli import main

MODEL = """
import returnn.frontend as rf
from returnn.frontend.cond import cond
from returnn.tensor import Dim, Tensor, batch_dim

network, optimizer = None, {"class": "GradientDescent"}
time, features, labels = Dim(Tensor("time", [batch_dim], dtype="int32")), Dim(3, name="in"), Dim(4, name="labels")
extern_data = {
    "data": {"dims": [batch_dim, time, features]},
    "classes": {"dims": [batch_dim, time], "sparse_dim": labels},
    "unused": {"dim": 7},
}


class Model(rf.Module):
    def __init__(self):
        self.weight = rf.Parameter([features, labels], initial=rf.init.Glorot(), weight_decay=0.1)
        self.frames_seen = rf.Parameter([], auxiliary=True)

    def __call__(self, x):
        return rf.matmul(x, self.weight, reduce=features)


def get_model(*, epoch, step):
    return Model()


def train_step(*, model, extern_data):
    logits, targets = model(extern_data["data"]), extern_data["classes"]
    loss = rf.cross_entropy(estimated=logits, target=targets, axis=labels, estimated_type="logits")
    loss.mark_as_loss("ce", scale=0.5)
    (rf.reduce_argmax(logits, axis=labels) != targets).mark_as_loss("wrong", as_error=True)
    if rf.get_run_ctx().train_flag:
        model.frames_seen.assign_add(targets.num_elements())


def forward_step(*, model, extern_data):
    logits = model(extern_data["data"])
    logits.mark_as_default_output()
"""
BEAM = """
def forward_step(*, model, extern_data):
    values, best, beam = rf.top_k(model(extern_data["data"]), axis=labels, k=2)
    hypotheses, dim = rf.masked_select(best, mask=best != 0, dims=[time])
    hypotheses.mark_as_default_output(shape=[batch_dim, beam, dim])
    rf.reduce_sum(values, axis=time).mark_as_output("scores")
"""
SEARCH = """
task, search_data, search_output_file_format, allow_random_model_init = "search", dev, "py", True

def forward_step(*, model, extern_data):
    def step(label, total):
        total = total + rf.gather(model.weight, indices=rf.set_sparse_dim(label % 3, features), axis=features)
        return rf.log_softmax(total, axis=labels), total

    start = rf.reduce_mean(model(extern_data["data"]), axis=time)
    found = rf.beam_search(
        step, initial_state=start, batch_dims=[batch_dim], vocab_dim=labels, beam_size=2, bos_label=0, eos_label=0,
        max_seq_len=3,
    )
    found.labels.mark_as_default_output()
    found.scores.mark_as_output("scores")
"""
CALLBACK = """
from returnn.forward_iface import ForwardCallbackIface

model_outputs = {
    "output": {"dims": [batch_dim, Dim(2), Dim(None)], "sparse_dim": labels},
    "scores": {"dims": [batch_dim, Dim(2)]},
}


class Callback(ForwardCallbackIface):
    def init(self, *, model):
        self.found = {"weight": model.weight.raw_tensor.tolist()}

    def process_seq(self, *, seq_tag, outputs):
        rows, lengths = outputs["output"].raw_tensor, outputs["output"].dims[1].dyn_size_ext.raw_tensor
        self.found[seq_tag] = [row[:length].tolist() for row, length in zip(rows, lengths)]

    def finish(self):
        with open("found.py", "w") as file:
            file.write(repr(self.found))


forward_callback = Callback
"""
CONTROL = """
def encode(model, x):
    def step(frame, state):
        state = rf.tanh(state + rf.dropout(frame, 0.3))
        return state, state

    frame = Tensor("frame", [batch_dim, labels], "float32")
    y, _, _ = rf.scan(spatial_dim=time, xs=model(x), initial=rf.zeros([labels]), ys=frame, body=step)
    y, pooled = rf.max_pool1d(y, pool_size=2, padding="same", in_spatial_dim=time)
    y, dim = rf.repeat(y, in_spatial_dim=pooled, repeats=rf.range_over_dim(pooled) % 2 + 1)
    rf.assert_(rf.is_finite(x), "the features are broken")
    return cond(rf.get_run_ctx().step > 0, lambda: y * 2, lambda: y) + rf.range_over_dim(dim, dtype="float32")


def train_step(*, model, extern_data):
    rf.square(encode(model, extern_data["data"])).mark_as_loss("size", use_normalized_loss=True)


def forward_step(*, model, extern_data):
    encode(model, extern_data["data"]).mark_as_default_output()
"""
FORWARD = ["++task", "forward", "++forward_data", "dev", "++output_file"]


def forwarded(path):
    with h5py.File(path) as file:
        return dict(
            zip(
                file["seqTags"].asstr()[:],
                np.split(file["inputs"][:], np.cumsum(file["seqLengths"][:-1, 0])),
                strict=True,
            )
        )


def test_training_evaluation_and_forwarding(experiment):
    experiment.run(MODEL + "save_epoch1_initial_model = True")
    before, after = experiment.weights("model.000"), experiment.weights("model.001")
    x, y, weight = experiment.joined("train", "data"), experiment.joined("train", "classes"), before["weight/param"]
    probs = np.exp(x @ weight) / np.exp(x @ weight).sum(1, keepdims=True)
    gradient = 0.5 * x.T @ (probs - np.eye(4)[y]) + 0.1 * weight
    np.testing.assert_allclose(after["weight/param"], weight - 0.05 * gradient, atol=1e-5)
    assert after["frames_seen/param"] == len(x)
    scores = experiment.scores(1)
    assert scores["train_score"] == pytest.approx(-np.log(probs[range(len(y)), y]).mean(), rel=1e-5)
    assert scores["train_error"] == pytest.approx((probs.argmax(1) != y).mean())

    experiment.run(MODEL, "++task", "eval", "++eval_output_file", "scores.py")
    assert eval(Path("scores.py").read_text())["dev"]["score"]["cost:ce"] == pytest.approx(scores["dev_score"])
    experiment.run(MODEL, *FORWARD, "out.hdf")
    for tag, sequence in experiment.data["dev"].items():
        np.testing.assert_allclose(forwarded("out.hdf")[tag], sequence["data"] @ after["weight/param"], atol=1e-5)
    summary = json.loads(experiment.run(MODEL, "--json", command=["summary"]).out)
    assert summary["params"] == {"weight/param": [3, 4], "frames_seen/param": []}


def test_search_and_callback(experiment):
    experiment.run(MODEL)
    weight = experiment.weights("model.001")["weight/param"]
    experiment.run(
        MODEL
        + BEAM
        + "task, search_data, search_output_file, search_output_file_format = 'search', dev, 'n-best.py', 'py'"
    )
    experiment.run(MODEL + BEAM + CALLBACK, *FORWARD[:-1])
    n_best, found = (eval(Path(name).read_text()) for name in ("n-best.py", "found.py"))
    assert found["weight"] == weight.tolist()
    for tag, sequence in experiment.data["dev"].items():
        logits = sequence["data"] @ weight
        wanted = [[label for label in row if label] for row in np.argsort(-logits).T[:2].tolist()]
        assert found[tag] == wanted
        assert [text for _, text in n_best[tag]] == [" ".join(["", "a@@", "b", "c"][n] for n in row) for row in wanted]
        assert n_best[tag][0][0] == pytest.approx(logits.max(1).sum(), abs=1e-5)


def test_a_search_is_one_node_also_in_a_dumped_dict(experiment):
    layers = json.loads(experiment.run(MODEL + SEARCH, "--json", "--search", command=["summary"]).out)["layers"]
    places = {(layer["class"], layer["loop"]) for layer in layers.values()}
    assert {("beam_search", None), ("dot", None), ("gather", "inside")} <= places

    Path("dumped.config").write_text(experiment.run(MODEL + SEARCH, "--net-dict", command=["summary"]).out)
    for name in ("my", "dumped"):
        assert main([f"{name}.config", "++search_output_file", f"{name}.py"]) == 0
    assert Path("dumped.py").read_text() == Path("my.py").read_text()


def test_the_dumped_dicts_give_the_same_results(experiment):
    experiment.run(MODEL + CONTROL)
    dumped = experiment.run(MODEL + CONTROL, "--net-dict", command=["summary"]).out
    assert "frontend" not in dumped and "'class': 'while_loop'" in dumped
    Path("dumped.config").write_text(dumped)
    for name in ("my", "dumped"):
        start = ["++load", "model.001", "++start_epoch", "2", "++num_epochs", "2"]
        assert main([f"{name}.config", *start, "++model", name, "++learning_rate_file", f"{name}.rates"]) == 0
        assert main([f"{name}.config", *FORWARD, f"{name}.hdf"]) == 0
    assert experiment.scores(2, "dumped.rates") == pytest.approx(experiment.scores(2, "my.rates"))
    trained, start = (experiment.weights(prefix)["weight/param"] for prefix in ("my.002", "model.001"))
    assert (trained != start).all()
    np.testing.assert_allclose(experiment.weights("dumped.002")["weight/param"], trained, atol=1e-6)
    np.testing.assert_equal(forwarded("dumped.hdf"), forwarded("my.hdf"))

    experiment.write("dev", [{"data": np.full([2, 3], np.inf, "float32"), "classes": np.int32([1, 2])}])
    assert main(["dumped.config", *FORWARD, "broken.hdf"]) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("def train_step(*, model, extern_data):\n  model(extern_data['dat'])", "line LAST"),
        ("def train_step(**_): pass", "marks no loss"),
        ("train_step = None", "config key 'train_step'"),
        ("behavior_version = 12", "at least 16"),
        ("def get_model(**_): return 3", "must return an rf.Module"),
        ("def train_step(*, model, extern_data): rf.conversions.hf_llama", "does not offer 'conversions'"),
        (
            "def train_step(*, model, extern_data):\n"
            "  rf.combine_bc(model.weight, '*', extern_data['unused']).mark_as_loss('x')",
            "'unused'",
        ),
    ],
)
def test_mistakes(experiment, change, message):
    error = experiment.error(MODEL + change)
    lines = Path("my.config").read_text().splitlines()
    assert message.replace("line LAST", f"line {len(lines)}") in error


def test_the_examples_of_the_manual(experiment):
    page = Path(__file__).parents[2] / "docs/guide/rf.md"
    config, script, checkpointed = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec(f"{script}\n{checkpointed}\nassert Checkpointed(rf.square)(x).raw_tensor[0, 1] == 4", {})
    experiment.run(f"{config}network = None")
    assert set(experiment.weights("model.001")) >= {"weight/param", "bias/param"}
