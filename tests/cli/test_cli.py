import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from experiment import CONFIG

from returnn_tf.cli import main

RNN_PY = Path(__file__).parents[2] / "rnn.py"


@pytest.mark.parametrize(
    ("mistake", "parts"),
    [
        ("network['output']['from'] = 'hiden'; network['hidden'] = {'class': 'copy'}", ["'output'", "mean 'hidden'"]),
        ("network['output']['class'] = 'sofmax'", ["'output'", "Did you mean 'softmax'"]),
        ("network['output']['dropuot'] = 0.1", ["'output'", "Did you mean 'dropout'"]),
        ("network['output']['target'] = 'clases'", ["'output'", "Did you mean 'classes'"]),
        (
            "network['output']['from'] = 'a'; network['a'] = {'class': 'copy', 'from': 'output'}",
            ["need each other", "a -> output"],
        ),
        ("train['files'] = ['trian.hdf']", ["dataset 'train'", "Did you mean 'train.hdf'"]),
        ("extern_data['data']['dim'] = 5", ["dataset 'train'", "extern_data", "5", "3"]),
        ("extern_data['classes']['dim'] = 2", ["dataset 'train'", "'classes'"]),
        ("task = 'trian'", ["config key 'task'", "Did you mean 'train'"]),
        ("del train", ["dataset 'train'", "does not define"]),
        ("del network", ["config key 'network'"]),
        ("del network['output']['loss']", ["no loss"]),
        ("extra_updates = {'a': 1}; seq_drop = 0.1", ["'extra_updates', 'seq_drop'"]),
        ("backend = 'jax'", ["config key 'backend'"]),
        ("window = 5", ["dataset 'train'", "15"]),
        ("num_epochs = 'many'", ["config key 'num_epochs'"]),
        ("device = 'tpu'", ["config key 'device'"]),
        ("learning_rate_control = 'newbo'", ["Did you mean 'newbob'"]),
        ("x = undefined", ["my.config', line 12", "NameError"]),
        ("train = lambda: {}['oops']", ["my.config', line 12", "KeyError: 'oops'"]),
    ],
)
def test_a_mistake_gives_a_few_lines_and_status_2(experiment, mistake, parts):
    message = experiment.error(mistake)
    assert [part for part in parts if part not in message] == [], message


@pytest.mark.parametrize(
    ("words", "part"),
    [
        ([], "CONFIG"),
        (["a.config", "++key"], "++key needs a key and a value"),
        (["a.config", "--epochs", "train"], "++key value"),
        (["absent.config"], "does not exist"),
        (["demo", "g2q"], "Did you mean 'g2p'"),
    ],
)
def test_a_wrong_command_line(capsys, words, part):
    assert main(words) == 2
    assert part in capsys.readouterr().err


def test_the_traceback_is_in_the_log(experiment):
    experiment.error("train['files'] = ['absent.hdf']")
    assert "Traceback" in Path("log.txt").read_text()


def test_harmless_keys_get_a_warning_at_most(experiment):
    habits = "window = 1; batching = 'random'; cache_size = '0'; truncation = -1; pretrain = None; adam = True\n"
    err = experiment.run(habits + "tf_log_memory_usage = True", "++num_epoch", "2").err
    assert err.splitlines() == [
        "warning: these keys for debugging or resources have no effect: tf_log_memory_usage.",
        "warning: nothing reads the key 'num_epoch'. Did you mean 'num_epochs'?",
    ]


def test_an_exception_in_a_thread_ends_the_run(experiment):
    status, _, err = experiment.attempt("""
import json, threading
def train():
    threading.Thread(target=json.loads, args=["{"]).start()
    threading.Event().wait(20)
""")
    assert status != 0
    assert "JSONDecodeError" in err
    assert "Traceback" not in err
    assert "Traceback" in Path("log.txt").read_text()


def test_summary_needs_no_data_and_its_json_stands_alone(experiment):
    noisy = "import os; print('from Python'); os.system('echo from a child'); train['files'] = ['absent.hdf']"
    _, out, err = experiment.run(noisy, "--json", "--epoch", "1", command=["summary"])
    summary = json.loads(out)
    assert summary["params"] == {"output/W": [3, 4], "output/b": [4]}
    assert summary["layers"]["output"]["class"] == "softmax"
    assert "from Python" in err
    assert "from a child" in err
    assert not Path("log.txt").exists()


def test_summary_as_a_table_keeps_names_as_they_are(experiment):
    out = experiment.run("network = {'[red]': network['output']}", command=["summary"]).out
    assert "[red]" in out
    assert "16 parameters" in out


def test_a_chain_of_2000_layers(experiment):
    chain = """
network |= {f"l{i}": {"class": "copy", "from": f"l{i - 1}" if i else "data"} for i in range(2000)}
network["output"]["from"] = "l1999"
"""
    assert "l1999" in json.loads(experiment.run(chain, "--json", command=["summary"]).out)["layers"]


@pytest.mark.parametrize(("word", "status", "part"), [("--help", 0, "summary"), ("bad.config", 2, "line 2")])
def test_quick_answers_need_no_tensorflow(tmp_path, word, status, part):
    (tmp_path / "bad.config").write_text("import tensorflow\nx = (")
    command = [sys.executable, "-X", "importtime", "-m", "returnn_tf", word]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status
    assert part in done.stdout + done.stderr
    assert "returnn_tf.cli" in done.stderr
    assert "tensorflow" not in done.stderr


def test_a_terminal_gets_a_bar_and_no_noise_from_tensorflow(experiment):
    Path("my.config").write_text(CONFIG + "import tensorflow; eval_datasets = {'[/odd]': dev}")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")} | {"TERM": "xterm"}
    ours, terminal = pty.openpty()
    command = [sys.executable, RNN_PY, "my.config"]
    with subprocess.Popen(command, stdout=terminal, stderr=subprocess.PIPE, env=environment, text=True) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how Linux reports the end
            while chunk := os.read(ours, 4096):
                shown += chunk
        os.close(ours)
        assert [line for line in process.stderr if "native ops" not in line] == []
    assert process.returncode == 0
    assert "━" in shown.decode()
    assert "[/odd]_score" in shown.decode()
    assert "━" not in Path("log.txt").read_text()
