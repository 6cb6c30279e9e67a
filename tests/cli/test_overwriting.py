"""Each command and tool leaves an existing file alone unless it is asked, and leaves no partial one."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from returnn_tf.cli import main
from returnn_tf.cli.tools import average_checkpoints, compile_tf_graph, dump_dataset, hdf_dump, plot_scores
from returnn_tf.engine.checkpoints.files import Checkpoint

DUMP = "network['dump'] = {'class': 'hdf_dump', 'from': 'data', 'filename': 'dumped', 'is_output_layer': True}"
COMMANDS = {
    "forwarded": (main, "my.config ++task forward ++forward_data dev ++output_file forwarded"),
    "searched": (
        main,
        "my.config ++task search ++search_data dev ++search_output_layer best ++search_output_file searched",
    ),
    "scores": (main, "my.config ++task eval ++eval_output_file scores"),
    "prior": (main, "my.config ++task compute_priors ++output_file prior"),
    "dumped": (main, "my.config dump.config ++task eval"),
    "net.svg": (main, "summary my.config --draw net.svg"),
    "copy.hdf": (hdf_dump.main, "dev.hdf copy.hdf"),
    "x.mean.txt": (dump_dataset.main, "dev.hdf --type null --dump_stats x"),
    "y.seq-tags.txt": (dump_dataset.main, "dev.hdf --type dump_tag --dump_prefix y."),
    "z.0.data.txt.gz": (dump_dataset.main, "dev.hdf --type numpy --dump_prefix z."),
    "scores.svg": (plot_scores.main, "rates --output scores.svg"),
    "mean.index": (average_checkpoints.main, "--checkpoints model.001 --output_path mean"),
}
WRITER = """
import signal, sys, time
from returnn_tf.base import process
from returnn_tf.base.outputs import atomic_path, claimed
process._PATIENCE_SECONDS = 0.1
with process.leftovers_removed_on_signals(), claimed("out"), atomic_path("out"):
    if sys.argv[1] == "stuck":  # As in native code, the main thread never gets to its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print(flush=True)
    time.sleep(100)
"""


def test_an_existing_file_is_replaced_only_on_request(experiment, capfd):
    experiment.run("network['best'] = {'class': 'reduce', 'mode': 'argmax', 'axis': 'F', 'from': 'output'}")
    Path("dump.config").write_text(f"#!rnn.py\n{DUMP}")
    for name, (command, words) in COMMANDS.items():
        Path(name).write_text("precious")
        assert command(words.split()) == 2, name
        assert "--overwrite" in capfd.readouterr().err and Path(name).read_text() == "precious"
        assert command([*words.split(), "--overwrite"]) == 0, name
        assert Path(name).read_bytes() != b"precious"
    assert not list(Path().glob(".*"))
    assert "model.001" in Path("checkpoint").read_text()

    inputs = {path: path.read_bytes() for path in Path().iterdir() if path.name != "log.txt"}
    for suffix in (".index", ".data-00000-of-00001"):
        os.symlink(f"model.001{suffix}", f"best{suffix}")
    forward = "my.config ++task forward ++forward_data dev ++output_file"
    for command, words in [
        (hdf_dump.main, "my.config ./train.hdf"),
        (compile_tf_graph.main, "my.config --output_file_model_params_list my.config"),
        (average_checkpoints.main, "--checkpoints best --output_path model.001"),
        (main, f"{forward} dev.hdf"),
        (main, f"{forward} model.001.data-00000-of-00001"),
        (main, "my.config ++log train.hdf"),
    ]:
        assert command([*words.split(), "--overwrite"]) == 2, words
        assert re.search("also an input|checkpoints to average", capfd.readouterr().err), words
    assert inputs == {path: path.read_bytes() for path in inputs}


def test_another_file_called_checkpoint_stays(tmp_path):
    (tmp_path / "checkpoint").write_text("my notes")
    (checkpoint := Checkpoint(str(tmp_path / "model.001"))).save({}, 0)
    checkpoint.mark_as_newest()
    assert (tmp_path / "checkpoint").read_text() == "my notes"


def test_a_demo_refuses_a_folder_with_the_users_data(experiment, capfd):
    assert main(["demo", "g2p", "--dir", "."]) == 2
    assert "would replace: dev.hdf, train.hdf" in capfd.readouterr().err


@pytest.mark.parametrize(("state", "status"), [("working", -signal.SIGTERM), ("stuck", 128 + signal.SIGTERM)])
def test_sigterm_removes_partial_files(tmp_path, state, status):
    with subprocess.Popen([sys.executable, "-c", WRITER, state], cwd=tmp_path, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert os.listdir(tmp_path)
        writer.terminate()
    assert (writer.returncode, os.listdir(tmp_path)) == (status, [])
