import h5py
import numpy as np
import pytest
import tensorflow as tf

from returnn_tf.engine.checkpoints.conversions import find_value
from returnn_tf.engine.checkpoints.files import Checkpoint

TWO = """
network = {
    "lm_hidden": {"class": "linear", "from": "data", "n_out": 2, "activation": None},
    "output": {"class": "softmax", "from": "lm_hidden", "loss": "ce", "target": "classes"},
}
learning_rate = 0
"""
W = np.arange(6, dtype="float32").reshape(3, 2)


def save(prefix, **arrays):
    Checkpoint(prefix).save({name.replace("__", "/"): tf.Variable(x) for name, x in arrays.items()}, 0)


def test_preload_applies_to_a_fresh_run_only(experiment):
    save("lm", hidden__W=W, other=np.float32([7, 8]))
    entry = {"filename": "lm", "prefix": "lm_", "init_for_train": True, "var_name_mapping": {"hidden/b": "other"}}
    config = TWO + f"preload_from_files = {{'lm': {entry}, 'search only': {{'filename': 'absent'}}}}\n"
    experiment.run(config)
    save("lm", hidden__W=-W, other=np.float32([0, 0]))
    experiment.run(config + "num_epochs = 2")
    weights = experiment.weights("model.002")
    assert (weights["lm_hidden/W"].tolist(), weights["lm_hidden/b"].tolist()) == (W.tolist(), [7, 8])


def test_preload_beats_the_checkpoint_and_the_first_entry_wins(experiment):
    save("model.001", lm_hidden__W=W * 0, output__W=np.ones((2, 4), "float32"), output__b=np.zeros(4, "float32"))
    save("a", lm_hidden__W=W)
    save("b", hidden__W=-W, hidden__b=np.float32([1, 2]))
    entries = {"2": {"filename": "b", "prefix": "lm_"}, "1": {"filename": "a.index", "ignore_missing": True}}
    words = (
        "++task",
        "forward",
        "++forward_data",
        "dev",
        "++forward_output_layer",
        "lm_hidden",
        "++output_file",
        "o.hdf",
    )
    experiment.run(TWO + f"preload_from_files = {entries}", *words)
    with h5py.File("o.hdf") as file:
        data = np.concatenate([experiment.data["dev"][tag.decode()]["data"] for tag in file["seqTags"]])
        np.testing.assert_allclose(file["inputs"][:], data @ W + [1, 2], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": "lm_hiden"}, "by the prefix 'lm_hiden'.\n  Did you mean 'lm_hidden'"),
        ({"prefix": "lm_"}, "'hidden/b' is not in it"),
        ({"prefix": "out", "ignore_missing": True}, "has none of the parameters"),
        ({"prefixx": ""}, "unknown option 'prefixx'"),
    ],
)
def test_preload_mistakes(experiment, options, message):
    save("lm", hidden__W=W)
    error = experiment.error(
        TWO + f"preload_from_files = {{'lm': { {'filename': 'lm', 'init_for_train': True} | options }}}"
    )
    assert "preload_from_files['lm']" in error
    assert message in error


@pytest.mark.parametrize(
    "importer", ["'subset'", "lambda layer, values_dict, session: layer.params['W'][:2].assign(values_dict['W'])"]
)
def test_import_with_a_custom_importer(experiment, importer):
    save("old", lm_hidden__W=W[:2], output__W=np.ones((2, 4), "float32"), output__b=np.zeros(4, "float32"))
    config = TWO + "import_model_train_epoch1 = 'old'\n"
    assert "checkpoint 'old'" in experiment.error(config)
    experiment.run(config + f"network['lm_hidden']['custom_param_importer'] = {importer}")
    weights = experiment.weights("model.001")
    assert (weights["lm_hidden/W"][:2].tolist(), weights["output/W"].min()) == (W[:2].tolist(), 1)


@pytest.mark.parametrize("units", [("nativelstm2", "standardlstm"), ("basiclstm", "nativelstm2")])
def test_checkpoint_of_one_lstm_unit_loads_into_another(experiment, units):
    config = """
network["output"]["from"] = "lstm"
network["lstm"] = {"class": "rec", "unit": %r, "unit_opts": {"forget_bias": 0.0}, "from": "data", "n_out": 2}
"""
    experiment.run(config % units[0])
    trained = experiment.scores(1)["dev_score"]
    experiment.run(config % units[1] + "task = 'eval'")
    assert experiment.scores(1)["dev_score"] == pytest.approx(trained, rel=1e-6)


def test_batch_norm_of_another_version():
    stored = {"bn/batch_norm/bn_bn_output_mean": np.ones((1, 1, 3)), "bn/batch_norm/bn_bn_output_beta": np.zeros(3)}
    assert find_value("bn/batch_norm/v2_mean", [3], stored).tolist() == [1, 1, 1]
    assert find_value("bn/batch_norm/v2_gamma", [3], stored) is None
