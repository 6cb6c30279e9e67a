"""What users stored with a release opens whole. Each folder `format_N` is what `record.py` wrote with that release.

`format_1` is from b9f2fa5. Never record such a folder again: a new format gets a new one.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.cli import main
from returnn_tf.datasets import init_dataset
from returnn_tf.engine.optim.learning_rate_file import History
from returnn_tf.export.rasr import client

needs_ops = pytest.mark.skipif(not native_ops.library_path(), reason="there is no compiler")


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format_*")), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    """Enters a copy of the folder. Gives `expected[kind][name]`: the data, and what the release computed."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "run"))
    kinds = {}
    with np.load("expected.npz") as file:
        for key in file:
            kind, name = key.split("/", 1)
            kinds.setdefault(kind, {})[name] = file[key]
    return kinds


def read_hdf(path, key):
    dataset = init_dataset(path)
    dataset.init_seq_order(1)
    return {sequence.seq_tag: sequence.features[key] for sequence in dataset.sequences()}


def assert_close(found, wanted, tolerance=1e-5):
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], atol=tolerance, err_msg=name)


def test_hdf_file(expected):
    for key in ("data", "classes"):
        np.testing.assert_equal(read_hdf("data.hdf", key), expected[key])
    assert init_dataset("data.hdf").labels["classes"] == ["</s>", "a", "é", "c"]


def test_checkpoint(expected):
    assert main(["run.config", "++task", "forward", "++forward_data", "dev", "++output_file", "out.hdf"]) == 0
    assert_close(read_hdf("out.hdf", "data"), expected["posteriors"])


def test_mid_epoch_save_with_its_optimizer_state_and_learning_rate_file(expected, capfd):
    first_epoch = History("rates")[1]
    assert (first_epoch.learning_rate, first_epoch.scores["dev_error"]) == (0.05, pytest.approx(16 / 36))
    assert main(["run.config"]) == 0
    assert "going on with epoch 2 after its step 1" in capfd.readouterr().out
    final = tf.train.load_checkpoint("./model.003")
    assert_close({name: final.get_tensor(name) for name in expected["final"]}, expected["final"], 1e-4)
    ours, theirs = History("rates"), History("final-rates")
    assert list(ours) == [1, 2, 3]
    for epoch, data in theirs.items():
        assert ours[epoch].learning_rate == data.learning_rate
        assert ours[epoch].scores == pytest.approx(data.scores, abs=1e-4)


@needs_ops
def test_graph_for_rasr(expected):
    meta = client.read_proto("graph.meta", tf.compat.v1.MetaGraphDef())
    assert any(node.op.startswith("Returnn") for node in meta.graph_def.node)
    graph = client.CompiledGraph(meta, "./model.001", [str(native_ops.library_path())])
    data = "extern_data/placeholders/data/data"
    posteriors = {
        tag: graph.run("output/output_batch_major:0", {f"{data}:0": x[None], f"{data}_dim0_size:0": [len(x)]})[0]
        for tag, x in expected["data"].items()
    }
    assert_close(posteriors, expected["posteriors"])


@needs_ops
def test_saved_model_with_native_ops(expected):
    tf.load_op_library(str(native_ops.library_path()))
    model = tf.saved_model.load("saved")
    forward = model.signatures["serving_default"]
    posteriors = {
        tag: forward(data=tf.constant(x[None]), data_lengths=tf.constant([len(x)]))["output"][0]
        for tag, x in expected["data"].items()
    }
    assert_close(posteriors, expected["posteriors"])
