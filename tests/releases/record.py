"""Stores what a user of a release would, for test_stored_files.py: `python record.py FOLDER`, with that release.

It uses only what the manual shows. The folder gets a run that has stopped in its second epoch, the exports of the
first epoch, and in `expected.npz` the data and what that release computes from it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import returnn_tf
from returnn_tf.datasets import HDFWriter, init_dataset

CONFIG = """#!rnn.py
import os
import signal

import tensorflow as tf

train = {"class": "HDFDataset", "files": ["data.hdf"], "seq_ordering": "random"}
dev = {"class": "HDFDataset", "files": ["data.hdf"]}
extern_data = {"data": {"dim": 3}, "classes": {"dim": 4, "sparse": True, "available_for_inference": False}}
network = {
    "lstm": {"class": "rec", "unit": "nativelstm2", "from": "data", "n_out": 4, "dropout": 0.3},
    "norm": {"class": "batch_norm", "from": "lstm", "masked_time": True},
    "scaled": {"class": "layer_norm", "from": "norm"},
    "output": {"class": "softmax", "from": "scaled", "loss": "ce", "target": "classes"},
}
behavior_version, batch_size, max_seqs, num_epochs = 21, 100, 2, 3
optimizer, accum_grad_multiple_step = {"class": "adam", "epsilon": 1e-3}, 2
learning_rate, learning_rate_control, newbob_relative_error_threshold = 0.05, "newbob", -10
model, learning_rate_file = "model", "rates"


def stop_at(step):
    if step == int(os.environ.get("STOP_AT_STEP", -1)):
        os.kill(os.getpid(), signal.SIGTERM)
    return True


def dynamic_learning_rate(*, global_train_step, learning_rate, **_):
    with tf.control_dependencies([tf.numpy_function(stop_at, [global_train_step], tf.bool)]):
        return tf.identity(learning_rate)
"""


def run(*words, status=0, **environment):
    done = subprocess.run([sys.executable, "-m", "returnn_tf", *words], env=os.environ | environment)
    assert done.returncode == status


def record(folder):
    rng, expected = np.random.default_rng(0), {}
    with HDFWriter("data.hdf", labels={"classes": ["</s>", "a", "é", "c"]}) as writer:
        for index, length in enumerate([5, 3, 7, 4, 6, 2, 5, 4]):
            data = rng.normal(size=(length, 3)).astype("float32")
            sequence = {"data": data, "classes": np.int32(data.argmax(1) + 1)}
            writer.add(f"seq-{index}", sequence)
            expected |= {f"{key}/seq-{index}": value for key, value in sequence.items()}
    Path("run.config").write_text(CONFIG)
    run("run.config", status=75, STOP_AT_STEP="4")
    run("export", "run.config", "--output", "saved", "--native-ops")
    tool = Path(returnn_tf.__file__).parents[1] / "tools/compile_tf_graph.py"
    subprocess.run([sys.executable, tool, "run.config", "--output_file", "graph.meta"], check=True)
    shutil.copytree(".", folder, ignore=shutil.ignore_patterns(".*", "*.so"))

    run("run.config", "++task", "forward", "++forward_data", "dev", "++output_file", "forward.hdf")
    posteriors = init_dataset("forward.hdf")
    posteriors.init_seq_order(1)
    expected |= {f"posteriors/{each.seq_tag}": each.features["data"] for each in posteriors.sequences()}
    run("run.config")
    final = tf.train.load_checkpoint("./model.003")
    expected |= {f"final/{name}": final.get_tensor(name) for name in final.get_variable_to_shape_map()}
    np.savez_compressed(folder / "expected.npz", **expected)
    shutil.copy("rates", folder / "final-rates")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record(target)
