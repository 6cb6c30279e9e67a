"""A checkout and the folder of `make-root`, as job managers use them."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from returnn_tf.base import UserError
from returnn_tf.cli import main
from returnn_tf.cli.arguments import parse_arguments
from returnn_tf.cli.tools import SCRIPTS

CHECKOUT = Path(__file__).parents[2]
JOB = """
import sys
sys.path = [entry for entry in sys.path if entry]
sys.modules["tensorflow"] = None
sys.path.insert(0, sys.argv[1])
from returnn.config import Config, set_global_config
from returnn.datasets import init_dataset
from returnn.datasets.hdf import SimpleHDFWriter
from returnn.log import log

with SimpleHDFWriter("out.hdf", dim=1) as writer:
    writer.insert_batch([[[0.5], [0.25]]], [2], ["one"])
config = Config()
config.load_file("job.config")
set_global_config(config)
log.init_by_config(config)
dataset = init_dataset(config.typed_value("dataset"))
dataset.init_seq_order(epoch=1)
print(dataset.get_tag(0), dataset.get_seq_length(0)["data"], sys.path[-1] == sys.argv[1], file=log.v3)
"""


@pytest.fixture(params=["checkout", "made"])
def root(request, tmp_path):
    if request.param == "checkout":
        return CHECKOUT
    assert main(["make-root", str(tmp_path / "root")]) == 0
    return tmp_path / "root"


def python(code, *words, cwd):
    done = subprocess.run([sys.executable, "-c", code, *map(str, words)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_job_imports_returnn_without_tensorflow(root, tmp_path):
    (tmp_path / "job.config").write_text("dataset = {'class': 'HDFDataset', 'files': ['out.hdf']}")
    assert python(JOB, root, cwd=tmp_path) == ["one", "2", "True"]


def test_an_installed_returnn_is_not_hidden(root, tmp_path):
    (package := tmp_path / "site/returnn").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "config.py").write_text("maker = 'upstream'")
    code = "import sys; sys.path[:0] = sys.argv[1:]; from returnn.config import maker; print(maker)"
    assert python(code, root, package.parent, cwd=tmp_path) == ["upstream"]


def test_both_roots_have_the_same_scripts(root):
    assert {path.name for path in root.glob("tools/*.py")} == {*SCRIPTS, "_setup_returnn_env.py"}


def test_a_made_script_runs_its_tool(tmp_path, monkeypatch):
    assert main(["make-root", str(tmp_path)]) == main(["make-root", str(tmp_path)]) == 0
    dataset = {"class": "DummyDataset", "input_dim": 2, "output_dim": 3, "num_seqs": 1}
    monkeypatch.setattr(sys, "argv", ["hdf_dump.py", repr(dataset), str(tmp_path / "out.hdf")])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(tmp_path / "tools/hdf_dump.py"))
    assert (tmp_path / "out.hdf").exists()


def test_make_root_replaces_no_other_file(tmp_path):
    (tmp_path / "rnn.py").write_text("mine")
    assert main(["make-root", str(tmp_path)]) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_flags_of_rnn_py_set_keys():
    arguments = parse_arguments(
        ["a", "--task=search", "-n3", "--config", "b", "-z", "7", "-r", "1", "++learning_rate", "2"]
    )
    assert arguments.configs == ["a", "b"]
    assert arguments.overrides == {"task": "search", "num_epochs": "3", "max_seqs": "7", "learning_rate": "2"}
    with pytest.raises(UserError, match="--task needs a value"):
        parse_arguments(["a", "--task"])
