"""The Python API, against NumPy and against the command line."""

import copy
import itertools
import logging
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from experiment import CONFIG, LABELS

import returnn_tf
from returnn_tf.base import Config
from returnn_tf.check import check_config
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.model import ModelRuntime

RF = """
import returnn.frontend as rf
from returnn.tensor import Dim, batch_dim
del network
time, features, classes = Dim(None, name="time"), Dim(3, name="features"), Dim(4, name="classes")
extern_data = {"data": {"dims": [batch_dim, time, features]}}
extern_data["classes"] = {"dims": [batch_dim, time], "sparse_dim": classes}
def get_model(**_):
    return rf.Linear(features, classes)
def train_step(*, model, extern_data, **_):
    logits, target = model(extern_data["data"]), extern_data["classes"]
    rf.cross_entropy(estimated=logits, target=target, axis=classes, estimated_type="logits").mark_as_loss("ce")
def forward_step(*, model, extern_data, **_):
    logits = model(extern_data["data"])
    rf.softmax(logits, axis=classes).mark_as_default_output()
    rf.reduce_argmax(logits, axis=classes).mark_as_output("best")
"""
BEST = "network['best'] = {'class': 'reduce', 'from': 'output', 'mode': 'argmax', 'axis': 'F'}\n"
STEPS = {
    "probs": {"class": "activation", "from": "data:source", "activation": "identity"},
    "output": {"class": "choice", "from": "probs", "target": "classes", "beam_size": 6, "length_normalization": False},
}
SEARCHING = {
    "extern_data": {"data": {"dim": 2}, "classes": {"dim": 2, "sparse": True, "available_for_inference": False}},
    "network": {
        "output": {"class": "rec", "from": "data", "unit": STEPS},
        "decision": {"class": "decide", "from": "output"},
    },
    "search_output_layer": "decision",
    "allow_random_model_init": True,
}


def inputs(*lengths):
    return [np.random.default_rng(length).normal(size=(length, 3)) for length in lengths]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("more", "names"), [(BEST, "output/W output/b"), (RF, "weight/param bias/param")], ids=["dict", "rf"]
)
def test_train_forward_and_search(experiment, monkeypatch, more, names):
    Path("my.config").write_text(CONFIG + more)
    model = returnn_tf.train("my.config", num_epochs=2, max_seqs=2)
    weights, bias = (experiment.weights("model.002")[name] for name in names.split())
    for path in [*Path().glob("model.*"), *Path().glob("*.hdf")]:
        path.unlink()
    traces, compile = [], ModelRuntime.compile
    monkeypatch.setattr(ModelRuntime, "compile", lambda *given, **more: traces.append(1) or compile(*given, **more))
    for sequences in inputs(2, 7, 0, 4, 7), inputs(3), []:
        for x, found in zip(sequences, model.forward(data=sequences), strict=True):
            np.testing.assert_allclose(found, softmax(x @ weights + bias), atol=1e-5)
    assert len(traces) == 1
    for x, (best,) in zip(inputs(1, 5), model.search("best", data=inputs(1, 5)), strict=True):
        assert best.labels == (x @ weights + bias).argmax(-1).tolist()
        assert best.text == " ".join(LABELS[label] for label in best.labels)
    np.testing.assert_equal(model.parameters, dict(zip(names.split(), (weights, bias), strict=True)))


def test_a_layer_that_rf_does_not_mark(experiment):
    more = RF + "allow_random_model_init = True"
    listed = experiment.run(more, "--search", command=["summary"]).out.splitlines()
    logits = listed[next(n for n, line in enumerate(listed) if line.startswith("softmax")) - 1].split()[0]
    (found,) = returnn_tf.load("my.config").forward([logits, "output"], data=inputs(3))
    assert found[logits].min() < 0
    np.testing.assert_allclose(softmax(found[logits]), found["output"], atol=1e-6)


def test_n_best_lists_are_the_most_probable_paths():
    model = returnn_tf.load(SEARCHING)
    sequences = [np.array([[0.3, 0.7], [0.6, 0.4]]), np.array([[0.9, 0.1], [0.2, 0.8], [0.45, 0.55]])]
    for probs, n_best in zip(sequences, model.search(data=sequences), strict=True):
        paths = map(list, itertools.product([0, 1], repeat=len(probs)))
        scored = sorted(((np.log(probs[range(len(probs)), path]).sum(), path) for path in paths), reverse=True)[:6]
        assert [(each.score, each.labels) for each in n_best] == [(pytest.approx(s, 1e-4), path) for s, path in scored]
    ((decided,),) = model.search("decision", data=sequences[:1])
    assert decided == returnn_tf.Hypothesis([1, 0], None, pytest.approx(np.log(0.42), 1e-4))


def test_n_best_lists_of_rf(tmp_path):
    (tmp_path / "rf.config").write_text("""#!rnn.py
import returnn.frontend as rf
from returnn.tensor import Dim, batch_dim
labels = Dim(3, name="labels")
extern_data, allow_random_model_init = {"data": {"dims": [batch_dim, labels]}}, True
get_model = lambda **_: rf.Module()
def forward_step(*, extern_data, **_):
    step = lambda label, state: (rf.combine_bc(rf.log(extern_data["data"]), "+", 0 * rf.cast(label, "float32")), state)
    options = {"beam_size": 2, "bos_label": 0, "eos_label": 0, "max_seq_len": 1, "initial_state": rf.State()}
    found, scores, time, beam = rf.beam_search(step, batch_dims=[batch_dim], vocab_dim=labels, **options)
    found.mark_as_default_output(shape=[batch_dim, beam, time])
    scores.mark_as_output("scores", shape=[batch_dim, beam])
""")
    found = returnn_tf.load(tmp_path / "rf.config").search(data=[[0.1, 0.2, 0.7], [0.6, 0.3, 0.1]])
    assert [[each.labels for each in n_best] for n_best in found] == [[[2], [1]], [[], [1]]]
    np.testing.assert_allclose(
        np.exp([[each.score for each in n_best] for n_best in found]), [[0.7, 0.2], [0.6, 0.3]], 1e-4
    )


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(returnn_tf.UserError, match="Did you mean 'load_epoch'"):
        returnn_tf.load(SEARCHING, load_epoc=3)


def test_two_models_and_their_datasets(experiment):
    experiment.run(BEST + "num_epochs = 2; dev['seq_ordering'] = 'random'")
    models = {"model.001": returnn_tf.load("my.config", load_epoch=1), "model.002": returnn_tf.load("my.config")}
    for prefix, model in models.items():
        found = model.forward_dataset("dev")
        assert list(found) == list(experiment.data["dev"])
        for tag, sequence in experiment.data["dev"].items():
            np.testing.assert_allclose(found[tag], experiment.posteriors(prefix, sequence["data"]), atol=1e-6)
    n_best = model.search_dataset({"class": "HDFDataset", "files": ["dev.hdf"]}, "best")
    assert [each[0].labels for each in n_best.values()] == [x.argmax(-1).tolist() for x in found.values()]


def test_calls_leave_the_process_and_the_config_alone(experiment, monkeypatch):
    Path("my.config").write_text(CONFIG + "model = learning_rate_file = None\ntf_amp = 'bfloat16'")
    config = Config.from_files(["my.config"])
    config.set("get_network", lambda epoch, **_: config.typed_dict["network"] | {"#config": {"batch_size": 20}})

    def state():
        logger = logging.getLogger("returnn_tf")
        keys = {key: value for key, value in config.typed_dict.items() if key not in ("config", "__builtins__")}
        return copy.deepcopy(keys), logger.level, logger.handlers[:], sys.meta_path[:], sorted(Path().iterdir())

    before = state()
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("a signal handler was set"))
    assert returnn_tf.train(config, tf_amp=None).forward(data=inputs(2))[0].shape == (2, 4)
    assert not check_config(config).exit_status
    assert state() == before


def test_a_failed_call_leaves_no_parameter_unloaded(experiment):
    Checkpoint("model.001").save({"output/W": tf.ones([3, 4])}, 0)
    Path("my.config").write_text(CONFIG)
    model = returnn_tf.load("my.config")
    for _ in range(2):
        with pytest.raises(returnn_tf.UserError, match="'output/b' is not in it"):
            model.forward(data=inputs(2))


@pytest.fixture(scope="module")
def searching():
    return returnn_tf.load(SEARCHING)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dta": [[[1, 0]]]}, "unknown data key 'dta'"),
        ({"classes": [[1]]}, "needs the data key 'data'"),
        ({"data": "text"}, "expected a list"),
        ({"data": ["clip.wav"]}, "sequence 0:\n  expected an array"),
        ({"data": [[[1, 0], [1]]]}, "no array"),
        ({"data": [[[1, 0]], [[1, 0, 0]]]}, r"'seq-1', key 'data':\n.* the shape \(3,\)"),
        ({"data": np.ones((4, 2))}, r"the shape \(2,\)"),
        ({"data": [[[1, 0]]], "classes": []}, "different numbers"),
        ({"data": [[[np.nan, np.nan]]]}, "NaN"),
    ],
)
def test_bad_input(searching, given, message):
    with pytest.raises(returnn_tf.UserError, match=message):
        searching.search(**given)


def test_importing_the_package_imports_no_tensorflow():
    code = "import sys, returnn_tf; returnn_tf.UserError; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_examples_of_the_guide(experiment):
    page = (Path(__file__).parents[2] / "docs/guide/python.md").read_text()
    examples = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "runs/" not in block]
    names = {}
    exec("\n".join(examples), names)
    assert names["n_best"][0].text == "H E L L O"
    assert Path("saved/saved_model.pb").exists()
