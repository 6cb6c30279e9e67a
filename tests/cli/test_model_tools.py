"""The tools for checkpoints, scores and attention weights."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from experiment import CONFIG

from returnn_tf.cli import main
from returnn_tf.cli.tools import (
    TOOLS,
    attention_weights,
    average_checkpoints,
    compile_tf_graph,
    inspect_checkpoint,
    plot_scores,
)
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.optim.learning_rate_file import EpochData, History


@pytest.fixture
def weights(experiment):
    """Those of the epochs 1 to 3 of "run/model"."""
    values = np.random.default_rng(0).normal(size=(3, 2, 4)).astype("float32")
    for epoch, value in enumerate(values, start=1):
        Checkpoint.of_epoch("run/model", epoch).save({"a/W": value, "count": np.int32(epoch)}, 10 * epoch)
    return values


def test_inspect(weights, capfd):
    assert inspect_checkpoint.main(["--file_name", "run/model.002.index"]) == 0
    lines = capfd.readouterr().out.splitlines()
    assert lines[0].startswith("a/W (DT_FLOAT) [2,4]")
    assert lines[3:] == ["8 parameters in 1 tensors"]
    words = ["--file_name=run/model.002", "--printoptions", "precision=2", "suppress=true", "--tensor_name"]
    assert inspect_checkpoint.main([*words, "a/W"]) == 0
    out = capfd.readouterr().out
    assert np.array2string(weights[1], precision=2, suppress_small=True) in out
    assert float(re.search("stddev: (.*)", out)[1]) == pytest.approx(weights[1].std())
    assert inspect_checkpoint.main([*words, "a/w"]) == 2
    assert "Did you mean 'a/W'" in capfd.readouterr().err
    assert inspect_checkpoint.main([words[0], "--all_tensors"]) == 0
    assert re.findall("tensor_name: +(.*)", capfd.readouterr().out) == ["a/W", "count", "global_step"]


@pytest.mark.parametrize(
    ("words", "epochs"),
    [
        ("--checkpoints run/model.003,run/model.001,run/model.002", [3, 1, 2]),
        ("--checkpoints 001,003 --prefix run/model.", [1, 3]),
        ("--num_last_checkpoints 2 --prefix run/model", [2, 3]),
        ("--num_last_checkpoints 1 --prefix run/", [3]),
    ],
)
def test_average(weights, experiment, words, epochs):
    assert average_checkpoints.main([*words.split(), "--output_path", "mean"]) == 0
    mean = experiment.weights("mean")
    np.testing.assert_allclose(mean["a/W"], weights[np.array(epochs) - 1].mean(0), atol=1e-6)
    assert (mean["a/W"].dtype, mean["count"], mean["global_step"]) == ("float32", epochs[-1], 10 * epochs[-1])


def test_average_refuses(weights, capfd):
    Checkpoint("other").save({"a/W": weights[0, :1], "count": np.int32(1)}, 0)
    for words, message in {
        "--checkpoints run/model.001,other --output_path mean": "'a/W' is of the shape [1, 4] here",
        "--checkpoints run/model.001,run/model.004 --output_path mean": "model.004.index' does not exist",
        "--num_last_checkpoints 4 --prefix run/model --output_path mean": "fewer than 4",
        "--checkpoints other --output_path ./other": "one of the checkpoints",
        "--output_path mean": "nothing to average",
    }.items():
        assert average_checkpoints.main(words.split()) == 2
        assert message in capfd.readouterr().err
    assert not list(Path().glob("mean*"))


def test_plot(experiment, monkeypatch, capfd):
    for path, scale in {"rates": 1, "$_other$": 2}.items():
        history = History(path)
        history.update({n: EpochData(0.1 / n, {"train_score": scale / n, "dev_score": 3.0 * n}) for n in (1, 2)})
        history[3] = EpochData(0.01)
        history.save()
    Path("my.config").write_text(CONFIG)
    drawn, draw = {}, plot_scores._draw
    monkeypatch.setattr(plot_scores, "_draw", lambda axes, *item: (drawn.update([item]), draw(axes, *item)))
    assert plot_scores.main(["my.config", "$_other$", "--output", "scores.svg", "--keys", "train_score"]) == 0
    assert drawn == {
        "score": {"my.config train": {1: 1, 2: 0.5}, "$_other$ train": {1: 2, 2: 1}},
        "learning rate": {"my.config": {1: 0.1, 2: 0.05}, "$_other$": {1: 0.1, 2: 0.05}},
    }
    assert "$_other$ train" in Path("scores.svg").read_text()
    assert plot_scores.main(["rates", "--keys", "dev_scor"]) == 2
    assert "Did you mean 'dev_score'" in capfd.readouterr().err


ATTENTION = """
allow_random_model_init = True
network = {"output": {"class": "rec", "from": [], "target": "classes", "max_seq_len": 3, "unit": {
    "query": {"class": "eval", "from": ["base:data", ":i"], "eval": "source(0) * tf.cast(source(1), tf.float32)"},
    "energy": {"class": "copy", "from": "query", "dropout": 0.0},
    "att_weights": {"class": "softmax_over_spatial", "from": "energy"},
    "best": {"class": "reduce", "from": "att_weights", "mode": "max", "axes": "T"},
    "probs": {"class": "softmax", "from": "best", "target": "classes"},
    "output": {"class": "choice", "from": "probs", "target": "classes", "beam_size": 2},
}}}
"""


def test_attention_weights(experiment):
    def expected(tag, steps=None):
        x = experiment.data["dev"][tag]["data"]
        exp = np.exp(np.arange(steps or len(x))[:, None, None] * x)
        return exp / exp.sum(1, keepdims=True)

    def dumped(folder, *words):
        assert attention_weights.main(["a.config", "--data", "dev", "--dump_dir", folder, *words]) == 0
        return [
            row
            for file in sorted(Path(folder).glob("*.npy"))
            for row in np.load(file, allow_pickle=True).item().values()
        ]

    Path("a.config").write_text(CONFIG + ATTENTION)
    rows = dumped("arrays")
    assert [path.name for path in Path("arrays").iterdir()] == ["a_ep001_data_0_2.npy"]
    assert [row["tag"] for row in rows] == ["dev-1", "dev-0", "dev-2"]
    for row in rows:
        np.testing.assert_allclose(row["rec_att_weights"], expected(row["tag"]), atol=1e-5)
        np.testing.assert_array_equal(row["classes"], experiment.data["dev"][row["tag"]]["classes"])
    [row] = dumped("search", "--do_search", "--beam_size", "3", "--seq_list", "dev-0")
    np.testing.assert_allclose(row["rec_att_weights"], expected("dev-0", 3), atol=1e-5)
    [row] = dumped("dropout", "--dropout", "0.9", "--min_seq_len", "5")
    assert np.abs(row["rec_att_weights"] - expected("dev-1")).max() > 0.1

    dumped("pictures", "--output_format", "png", "--num_seqs", "1")
    assert [path.name for path in Path("pictures").iterdir()] == ["a_ep001_plt_00000_att_weights.png"]
    dumped("none", "--output_format", "hdf", "--output_file", "weights.hdf", "--num_seqs", "2")
    with h5py.File("weights.hdf") as file:
        assert file["targets/data/sizes"][:].tolist() == [6, 6, 4, 4]
        np.testing.assert_allclose(file["inputs"][36:], expected("dev-0").reshape(-1, 3), atol=1e-5)


@pytest.mark.parametrize(("tool", "words"), [(attention_weights, ["--dump_dir", "out"]), (compile_tf_graph, [])])
def test_a_mistake_in_a_function_of_the_config_names_its_line(experiment, capfd, tool, words):
    Path("a.config").write_text(text := CONFIG + ATTENTION + "get_network = lambda epoch: {}['encoder']")
    assert tool.main(["a.config", *words]) == 2
    err = capfd.readouterr().err
    assert f"line {len(text.splitlines())}" in err
    assert "KeyError: 'encoder'" in err
    assert "Traceback" not in err


def test_attention_weights_of_a_batch_that_fails(experiment, capfd):
    broken = "network['output']['unit']['query']['eval'] += ' + tf.debugging.check_numerics(source(0) / 0., \"no\")'"
    Path("a.config").write_text(CONFIG + ATTENTION + broken)
    assert attention_weights.main(["a.config", "--data", "dev", "--dump_dir", "out"]) == 2
    err = capfd.readouterr().err
    assert "dev-1" in err
    assert "Tensor had" in err
    assert len(err.splitlines()) <= 5


@pytest.mark.parametrize("name", TOOLS)
def test_each_tool_is_a_subcommand(name, capsys):
    with pytest.raises(SystemExit) as ending:
        main([name, "--help"])
    assert ending.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: returnn-tf {name} ")
