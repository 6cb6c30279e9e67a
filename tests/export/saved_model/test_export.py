"""`returnn-tf export`: what it writes, and what it refuses."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from returnn_tf import native_ops
from returnn_tf.base import UserError
from returnn_tf.datasets import Vocabulary
from returnn_tf.export import verification
from returnn_tf.export.exporter import OutputFolder
from returnn_tf.export.verification import run_fresh

LSTM = """
network["lstm"] = {"class": "rec", "unit": "nativelstm2", "n_out": 5, "initial_state": "keep_over_epoch"}
network["output"]["from"] = "lstm"
"""


def _files():
    return sorted(path.name for path in Path().iterdir() if path.suffix not in (".hdf", ".config", ".txt"))


def test_trained_model_against_numpy(exporter):
    exporter.run()
    call = exporter.export()
    assert "largest difference" in exporter.outcome.out
    data = np.random.default_rng(0).normal(size=(2, 7, 3))
    data[1, 2:] = np.nan
    outputs = call("serving_default", data=data, data_lengths=[5, 2])
    expected = np.nan_to_num(exporter.posteriors("model.001", data[:, :5]))
    np.testing.assert_allclose(outputs.pop("output"), expected, atol=1e-6)
    assert {key: value.tolist() for key, value in outputs.items()} == {"output_lengths": [5, 2]}
    with pytest.raises(Exception, match="data_lengths needs"):
        call("serving_default", data=data, data_lengths=[8, 2])

    asset = Path("out/assets/classes.vocab.json")
    assert json.loads(asset.read_text()) == {"</s>": 0, "a@@": 1, "b": 2, "c": 3}
    assert Vocabulary(asset, unknown_label=None).labels == ["</s>", "a@@", "b", "c"]
    assert "exists already" in exporter.refusal()


def test_stock_ops_by_default_and_no_state_between_calls(exporter):
    call = exporter.export(LSTM + "dev = train = None")
    assert b"ReturnnLstm" not in Path("out/saved_model.pb").read_bytes()
    inputs = {"data": np.ones((1, 4, 3)), "data_lengths": [4]}
    np.testing.assert_array_equal(
        call("serving_default", **inputs)["output"], call("serving_default", **inputs)["output"]
    )


@pytest.mark.skipif(not native_ops.is_set_up(), reason="the native ops were not built")
def test_native_ops_are_shipped_and_load_in_a_fresh_process(exporter, monkeypatch):
    monkeypatch.setattr(verification, "run_fresh", run_fresh)
    Path("out").mkdir()
    exporter.export(LSTM, "--native-ops", "++weights_dtype", "int8")
    assert b"ReturnnPackedLstm" in Path("out/saved_model.pb").read_bytes()
    assert Path("out/assets.extra", native_ops.library_path().name).is_file()


@pytest.mark.parametrize("key", ["output", "output_lengths"])
def test_a_mismatch_leaves_nothing(exporter, monkeypatch, key):
    def spoilt(function, *arguments):
        return [outputs | {key: outputs[key] + 1} for outputs in function(*arguments)]

    monkeypatch.setattr(verification, "run_fresh", spoilt)
    monkeypatch.setattr(exporter, "command", ["export", "--output", "deep/out"])
    error = exporter.refusal()
    assert "signature 'serving_default'" in error
    assert repr(key) in error
    assert _files() == []


def test_python_callback_is_refused_with_its_layer(exporter):
    config = """
import numpy as np, tensorflow as tf
def in_numpy(source, **_):
    return tf.ensure_shape(tf.numpy_function(np.abs, [source(0)], tf.float32), source(0).shape)
inner = {"slow": {"class": "eval", "eval": in_numpy, "from": "data"}, "output": {"class": "copy", "from": "slow"}}
network["block"] = {"class": "subnetwork", "from": "data", "subnetwork": inner}
network["output"]["from"] = "block"
"""
    error = exporter.refusal(config)
    assert "layer 'block/slow'" in error
    assert "calls Python" in error
    assert _files() == []
    dump = "network['dump'] = {'class': 'hdf_dump', 'from': 'data', 'filename': 'x.hdf'}; forward_output_layer = 'dump'"
    assert "layer 'dump'" in exporter.refusal(dump)


def test_odd_keys_and_several_dynamic_axes(exporter):
    config = """
extern_data = {"Image-1": {"shape": (None, None, 2)}}
default_input = "Image-1"
network = {"output": {"class": "eval", "from": "data", "eval": "source(0) + 1"}}
dev = {"class": "HDFDataset", "files": ["missing.hdf"]}
"""
    inputs = {"Image-1": np.ones((2, 3, 2, 2)), "Image-1_lengths": [3, 1], "Image-1_lengths1": [1, 2]}
    outputs = exporter.export(config)("serving_default", **inputs)
    assert "going on without" in exporter.outcome.err
    assert outputs["output"][..., 0].tolist() == [[[2, 0], [2, 0], [2, 0]], [[2, 2], [0, 0], [0, 0]]]
    assert outputs["output_lengths1"].tolist() == [1, 2]


def test_overwriting_takes_only_an_earlier_export(tmp_path):
    def export(text, overwrite):
        output = OutputFolder(tmp_path / "saved", ["saved_model.pb"], overwrite)
        with output.reserve() as scratch:
            (scratch / "new").mkdir()
            (scratch / "new/saved_model.pb").write_text(text)
            output.publish(scratch / "new")

    export("old", overwrite=False)
    with pytest.raises(UserError, match="--overwrite"):
        export("new", overwrite=False)
    export("new", overwrite=True)
    (tmp_path / "saved/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="more than an export"):
        export("newer", overwrite=True)
    assert sorted(path.read_text() for path in tmp_path.rglob("*") if path.is_file()) == ["mine", "new"]


def test_other_converters_find_channel_sizes_and_no_reversed_scan(exporter):
    exporter.export("""train = dev = None
network = {
    "conv": {"class": "conv", "from": "data", "filter_size": [3], "strides": 2, "padding": "same", "n_out": 5},
    "pool": {"class": "pool", "from": "conv", "mode": "max", "pool_size": [2], "padding": "same"},
    "output": {"class": "rec", "unit": "nativelstm2", "from": "pool", "n_out": 2, "direction": -1},
}""")
    frozen = convert_variables_to_constants_v2(exporter.loaded.signatures["serving_default"], lower_control_flow=False)
    graph_def = frozen.graph.as_graph_def()
    for node in graph_def.node:
        node.attr.pop("_output_shapes", None)
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(graph_def)
    assert {op.inputs[0].shape[-1] is None for op in graph.get_operations() if op.type in ("Conv2D", "MaxPool")} == {
        False
    }
    bodies = [{node.op for node in function.node_def} for function in graph_def.library.function]
    assert {"Sub" in body for body in bodies if "TensorListSetItem" in body} == {False}  # No index counts down.


def test_bad_requests(exporter):
    assert "Did you mean 'search'" in exporter.refusal("", "--signatures", "serach")
    assert "--from-audio needs a dataset" in exporter.refusal("", "--from-audio")
    assert "no checkpoint" in exporter.refusal("allow_random_model_init = False")
    assert _files() == []
