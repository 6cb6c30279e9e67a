"""compile_tf_graph.py and its kin: names, flags, files, and what they refuse."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from nets import Net, assert_close, sequences
from rasr_models import ACOUSTIC_MODELS, DECODERS, LANGUAGE_MODELS, Trained, cheap_checks, features
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from returnn_tf import native_ops
from returnn_tf.base import Config, UserError
from returnn_tf.cli.tools import compile_native_op, compile_tf_graph
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.stages import epoch_of_checkpoint
from returnn_tf.export.rasr import client, networks
from returnn_tf.export.rasr.compiling import model_to_compile

DATA = "extern_data/placeholders/data/data"
FEED_FORWARD = """
extern_data = {"data": {"dim": 4}, "classes": {"dim": 3, "sparse": True}}
network = {"output": {"class": "softmax", "from": "data", "loss": "ce", "target": "classes", "dropout": 0.5}}
"""


@pytest.fixture
def trained(tmp_path, monkeypatch):
    with cheap_checks(monkeypatch):
        yield lambda text: Trained(tmp_path, text)


def read_meta(path):
    return client.read_proto(path, tf.compat.v1.MetaGraphDef())


def loaded(model, path):
    model.save()
    return client.CompiledGraph(read_meta(path), model.prefix, [])


def feeds_of(x):
    return {f"{DATA}:0": x[None], f"{DATA}_dim0_size:0": [len(x)]}


def refusal(model, capfd, *flags):
    """The message of a compilation that must fail as a user's mistake does, and leave nothing behind."""
    folder = model.path.parent
    before = sorted(folder.iterdir())
    assert compile_tf_graph.main([str(model.path), f"--output_file={folder}/graph.meta", *flags]) == 2
    assert sorted(folder.iterdir()) == before
    return capfd.readouterr().err


def test_language_model_has_upstreams_names(trained, tmp_path):
    """The names are those in the graph that RETURNN compiles for this config."""
    lists = [f"--output_file_{kind}_list={tmp_path}/{kind}" for kind in ("model_params", "state_vars")]
    meta = read_meta(trained(LANGUAGE_MODELS["lstm"]).compile(*lists, name="graph.metatxt"))
    states = [f"{layer}/rec/keep_state_{part}" for layer in ("first", "second") for part in "ch"]
    params = ["embed/W", "embed/b", "first/rec/W", "first/rec/W_re", "first/rec/b", "output/W", "output/b"]
    params += ["second/rec/lstm_cell/bias", "second/rec/lstm_cell/kernel"]
    assert (tmp_path / "state_vars").read_text().split() == states
    assert (tmp_path / "model_params").read_text().split() == sorted(params + states)
    assert (meta.saver_def.restore_op_name, meta.saver_def.filename_tensor_name) == ("save/restore_all", "save/Const:0")
    names = {"post_control_dependencies", "output/W/Read/ReadVariableOp", DATA, f"{DATA}_dim0_size"}
    names |= {f"{scope}/output_batch_major" for scope in ("data", "data__delayed", "embed", "first/rec", "output")}
    names |= {f"{state}/{op}" for state in states for op in ("Assign", "Read/ReadVariableOp")}
    assert names - {node.name for node in meta.graph_def.node} == set()


def test_decoder_has_upstreams_names(trained, capfd):
    meta = read_meta(trained(DECODERS["attention"]).compile("--rec_step_by_step=output"))
    description, _ = json.JSONDecoder().raw_decode(capfd.readouterr().out)
    collections = {key: list(each.node_list.value) for key, each in meta.collection_def.items()}
    assert collections["encode_ops"] == [description["init_op"]] == ["rec_step_by_step_init_op"]
    assert collections["decoder_input_vars"] == ["IO/stochastic_var_choice_output:0"]
    assert collections["decoder_output_vars"] == ["IO/stochastic_var_scores_output:0"]
    assert collections["global_vars"] == ["IO/i:0"]
    assert {"IO/end_flag:0", "IO/dyn_seq_len:0"} < set(collections["_RETURNN_state_vars"])
    assert "encoder/output_batch_major" in {node.name for node in meta.graph_def.node}


@pytest.mark.parametrize(
    ("config", "flags"),
    [(LANGUAGE_MODELS["lstm"], []), (DECODERS["attention"], ["--rec_step_by_step=output"])],
    ids=["lm", "decoder"],
)
def test_int8_graphs_pass_the_check_against_the_model_and_pack_outside_the_steps(trained, config, flags):
    nodes = {
        node.name: node
        for node in read_meta(trained(config + "\nweights_dtype = 'int8'").compile(*flags)).graph_def.node
    }
    assert {node.attr["type"].i for node in nodes.values() if node.op == "ReturnnPackMatrix"} == {3}
    products = [node for node in nodes.values() if node.op in ("ReturnnMatrixProduct", "ReturnnPackedLstm")]
    in_steps = [node for node in products if not flags or node.name.startswith("network/score")]
    assert {nodes[node.input[1].partition(":")[0]].op for node in in_steps} == {"ReadVariableOp"}


def test_train_flag_losses_and_summaries(trained):
    model, [x] = trained(FEED_FORWARD), features(6)
    [wanted] = model.outputs([x])
    graph = loaded(model, model.compile("--train=-1", "--eval=1", "--summaries_tensor_name=summaries"))
    assert_close(graph.run("output/output_batch_major:0", feeds_of(x))[0], wanted)
    dropped = graph.run("output/output_batch_major:0", feeds_of(x) | {"global_tensor_train_flag/train_flag:0": True})[0]
    assert np.abs(dropped - wanted).max() > 0.01

    classes = DATA.replace("/data", "/classes")
    feeds = feeds_of(x) | {f"{classes}:0": [[2] * 6], f"{classes}_dim0_size:0": [6]}
    objective, summaries = graph.run(["objective/objective:0", "summaries:0"], feeds)
    assert objective == pytest.approx(-np.log(wanted[:, 2]).sum(), 1e-5)
    assert "rms/output/W" in [value.tag for value in tf.compat.v1.Summary.FromString(summaries).value]


def test_whole_search(trained):
    model, [x] = trained(DECODERS["transducer"]), features(4)
    [wanted] = model.n_best_lists([x])
    names = [f"output/rec/output_{kind}:0" for kind in ("batch_major", "lengths", "scores")]
    labels, lengths, scores = loaded(model, model.compile("--search=1")).run(names, feeds_of(x))
    assert [row[:length].tolist() for row, length in zip(labels, lengths, strict=True)] == [y for _, y in wanted]
    assert_close(list(scores), [score for score, _ in wanted])


def test_other_formats_and_epochs(trained, tmp_path):
    width = 'epoch + (config.value("task", "train") == "train")'
    layer = f'{{"output": {{"class": "linear", "from": "data", "n_out": {width}}}}}'
    model = trained(f'extern_data = {{"data": {{"dim": 4}}}}\nnum_epochs = 3\nget_network = lambda epoch: {layer}')
    for name, flags, size in [("graph.pb", [], 3), ("graph.pbtxt", ["--epoch=2"], 2)]:
        graph_def = client.read_proto(model.compile(*flags, name=name), tf.compat.v1.GraphDef())
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
        assert graph.get_tensor_by_name("output/output_batch_major:0").shape.as_list() == [None, None, size]
    [events] = Path(model.compile(name="graph.logdir")).iterdir()
    assert b"output/output_batch_major" in events.read_bytes()


def test_two_choices_and_a_first_state_that_training_saves_elsewhere(trained, tmp_path, monkeypatch, capfd):
    """The search runs with nothing but TensorFlow, on a checkpoint in which the cell was outside the loop."""
    unit = {
        "embed": {"class": "linear", "from": "prev:output", "n_out": 3},
        "cell": {"class": "rnn_cell", "unit": "gru", "from": ["embed", "data:source"], "n_out": 3},
        "kind_probs": {"class": "softmax", "from": "cell", "target": "frames", "loss": "ce"},
        "kind": {"class": "choice", "from": "kind_probs", "target": "frames", "beam_size": 4},
        "kind_embed": {"class": "linear", "from": "kind", "n_out": 2},
        "probs": {"class": "softmax", "from": ["cell", "kind_embed"], "target": "frames", "loss": "ce"},
        "output": {"class": "choice", "from": "probs", "target": "frames", "beam_size": 3, "initial_output": 0},
    }
    unit["cell"]["initial_state"] = "var"
    unit["kind"]["length_normalization"] = unit["output"]["length_normalization"] = False
    network = {"output": {"class": "rec", "from": "data", "unit": unit}}
    model = trained(f'extern_data = {{"data": {{"dim": 4}}, "frames": {{"dim": 3, "sparse": True}}}}\n{network = }')
    assert "output/rec/cell/rec/initial_var" in Net(network, store=model.store).params
    [x] = features(5)
    [wanted] = model.n_best_lists([x])
    model.save()
    model.compile("--rec_step_by_step=output", f"--rec_step_by_step_output_file={tmp_path}/graph.json")
    np.save(tmp_path / "x.npy", x)
    tool = Path(__file__).parents[2] / "tools" / "search_compiled_graph.py"
    script = "import runpy, sys; sys.modules['returnn_tf'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    flags = ["--graph=graph.meta", "--checkpoint=model.001", "--json=graph.json", "--input=x.npy"]
    done = subprocess.run([sys.executable, "-c", script, tool, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    n_best = json.loads(done.stdout)["n_best"]
    assert [[label for _, label in each["labels"]] for each in n_best] == [labels for _, labels in wanted]
    assert_close([each["score"] for each in n_best], [score for score, _ in wanted])

    description = json.loads((tmp_path / "graph.json").read_text())
    description["search"]["not_expressed"] = ["custom_score_combine"]
    (tmp_path / "graph.json").write_text(json.dumps(description))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(tool), *flags])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(tool), run_name="__main__")
    assert "has custom_score_combine" in capfd.readouterr().err


def test_a_graph_that_differs_from_the_model_is_not_written(tmp_path, monkeypatch, capfd):
    """This is the check in a really fresh process."""
    results_of = networks.results_of
    wrong = lambda *arguments: {name: x + 1 for name, x in results_of(*arguments).items()}  # noqa: E731
    monkeypatch.setattr(networks, "results_of", wrong)
    message = refusal(Trained(tmp_path, ACOUSTIC_MODELS["rf"]), capfd, f"--output_file_state_vars_list={tmp_path}/list")
    assert "'output/output_batch_major' is off by 1" in message


def test_a_language_model_that_would_lose_its_position_is_refused(trained, capfd):
    text = LANGUAGE_MODELS["transformer"].replace(', "offset": "base:data:known"', "")
    assert "needs an 'offset'" in refusal(trained(text), capfd)


def test_kept_keys_and_values_outside_an_export():
    attention = {"class": "self_attention", "n_out": 4, "num_heads": 2, "total_key_dim": 4, "attention_left_only": True}
    whole, batch = Net({"output": attention}), sequences((7, 5))
    wanted = whole(batch).output
    kept = Net({"output": attention | {"initial_state": "keep_over_epoch"}}, store=whole.store)
    for _ in range(2):
        kept.store.begin_epoch()
        first = kept([{"data": batch[0]["data"][:4]}, {"data": batch[1]["data"][:2]}]).output
        second = kept([{"data": batch[0]["data"][4:]}, {"data": batch[1]["data"][2:]}]).output
        assert_close([np.concatenate(pair) for pair in zip(first, second, strict=True)], wanted)


CALLBACK = """
import tensorflow as tf
def python(source, **_):
    return tf.ensure_shape(tf.numpy_function(abs, [source(0)], tf.float32), source(0).shape)
network["output"]["from"], network["outside"] = "outside", {"class": "eval", "from": "data", "eval": python}
"""


@pytest.mark.parametrize(
    ("text", "flags", "parts"),
    [
        (FEED_FORWARD + CALLBACK, [], ["layer 'outside'", "calls Python"]),
        (FEED_FORWARD, ["--rec_step_by_step=output"], ["layer 'output'", "no decoder"]),
        (ACOUSTIC_MODELS["rf"], ["--rec_step_by_step=output"], ["forward_step", "rf.beam_search"]),
        (FEED_FORWARD, ["--rec_step_by_step=output", "--search=1"], ["--search"]),
        (FEED_FORWARD, ["--update_i_in_graph"], ["needs --rec_step_by_step"]),
        (FEED_FORWARD, ["--output_file=graph.mta"], ["Did you mean '.meta'"]),
    ],
    ids=["callback", "no decoder", "no rf decoder", "search", "update_i", "ending"],
)
def test_refusals(text, flags, parts, trained, capfd):
    message = refusal(trained(text), capfd, *flags)
    assert [part for part in parts if part not in message] == []


def test_a_folder_for_tensorboard_that_cannot_be_made_leaves_no_other_output(trained, tmp_path, capfd):
    (tmp_path / "graph.logdir").write_text("a file")
    flags = [f"--output_file={tmp_path}/graph.logdir", f"--output_file_model_params_list={tmp_path}/params"]
    assert compile_tf_graph.main([str(trained(FEED_FORWARD).path), *flags]) == 2
    assert "graph.logdir" in capfd.readouterr().err
    assert not (tmp_path / "params").exists()


def test_a_graph_replaces_no_other_file(trained, tmp_path, capfd):
    (path := tmp_path / "graph.meta").write_text("precious")
    words = [str(trained(FEED_FORWARD).path), f"--output_file={path}"]
    assert compile_tf_graph.main(words) == 2
    assert "--overwrite" in capfd.readouterr().err and path.read_text() == "precious"
    assert compile_tf_graph.main([*words, "--overwrite"]) == 0
    assert read_meta(str(path)).graph_def.node


def test_without_num_epochs_the_network_is_still_the_last(tmp_path):
    def get_network(epoch, **_):
        return {"output": {"class": "linear", "from": "data", "n_out": epoch}}

    def size(**settings):
        config = Config({"extern_data": {"data": {"dim": 4}}, "get_network": get_network} | settings)
        return model_to_compile(config).stage.layers["output"]["n_out"]

    (tmp_path / "model.007.index").touch()
    (tmp_path / "best.index").symlink_to("model.007.index")
    assert [size(), size(num_epochs=3), size(model=tmp_path / "model"), size(load=tmp_path / "best")] == [5, 3, 7, 7]
    with pytest.raises(UserError, match="--epoch"):
        size(num_epochs=0)
    config = Config({"get_network": get_network, "num_epochs": 9})
    assert [epoch_of_checkpoint(config, Checkpoint(f"{tmp_path}/{name}")) for name in ("best", "mean")] == [7, 9]


@pytest.mark.skipif(not native_ops.library_path(), reason="the op library is not built")
def test_list_of_libraries(trained, tmp_path, capfd):
    def listed(*flags):
        assert compile_native_op.main([*flags, f"--output_file={tmp_path}/list"]) == 0
        return (tmp_path / "list").read_text().splitlines()

    assert listed(f"--config={trained(FEED_FORWARD).path}") == []
    for _ in range(2):  # as i6_core's job does, and again after an interruption
        copies = [Path(line) for line in listed("--native_op=NativeLstm2", "--blas_lib=libmkl.so")]
        assert [copy.name for copy in copies] == ["NativeLstm2.so", "GradOfNativeLstm2.so"]
        assert all(copy.read_bytes() == native_ops.library_path().read_bytes() for copy in copies)
        assert not any(copy.samefile(native_ops.library_path()) for copy in copies)
        copies[0].rename(tmp_path / "moved.so")
    assert "--blas_lib has no effect" in capfd.readouterr().err
    assert compile_native_op.main(["--native_op=NativeLstm3"]) == 2
    assert "Did you mean 'NativeLstm2'" in capfd.readouterr().err


@pytest.mark.skipif(not native_ops.library_path() or sys.platform != "linux", reason="needs the op library on Linux")
def test_a_second_copy_of_the_library_registers_no_second_kernel(tmp_path):
    assert native_ops.is_set_up()
    tf.load_op_library(str(shutil.copy(native_ops.library_path(), tmp_path / "GradOfNativeLstm2.so")))
    kernels = get_registered_kernels_for_op("ReturnnEditDistance").kernel
    assert [kernel.device_type for kernel in kernels].count("CPU") == 1


def test_the_config_reads_log_probabilities(trained, tmp_path):
    text = ACOUSTIC_MODELS["blstm"].replace('"loss": "ce", "target": "frames"', '"loss": "ctc", "target": "classes"')
    config = Path(trained(text).compile() + ".config").read_text()
    for line in ("output-map.info-0.tensor-name = rasr/log_probs", "blank-label-index = 5", "negate-input = true"):
        assert line in config.splitlines()
    assert (tmp_path / "graph.meta.labels.txt").read_text().split() == [*"01234", "<blank>"]


@pytest.mark.parametrize("name", ["transformer", "rf transformer"])
def test_the_config_maps_only_the_inputs_that_a_language_model_has(name, trained):
    config = Path(trained(LANGUAGE_MODELS[name]).compile() + ".config").read_text()
    assert "state-manager.type = transformer" in config
    assert ("state-lengths" in config) == (name == "transformer")
