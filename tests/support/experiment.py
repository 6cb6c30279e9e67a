"""A tiny experiment in a folder, run in this process through the real command line."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from returnn_tf.cli import main
from returnn_tf.datasets import HDFWriter
from returnn_tf.engine.optim.learning_rate_file import History

LABELS = ["</s>", "a@@", "b", "c"]
CONFIG = """#!rnn.py
train = {"class": "HDFDataset", "files": ["train.hdf"]}
dev = {"class": "HDFDataset", "files": ["dev.hdf"]}
extern_data = {"data": {"dim": 3}, "classes": {"dim": 4, "sparse": True, "available_for_inference": False}}
network = {"output": {"class": "softmax", "from": "data", "loss": "ce", "target": "classes"}}
batch_size = 1000
learning_rate = 0.05
num_epochs = 1
model = "model"
learning_rate_file = "rates"
log = "log.txt"
"""


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Experiment:
    """Works in the current folder. `data[name][tag]` has the arrays of each sequence of "train" and "dev"."""

    def __init__(self, capture):
        self._capture = capture
        self.data = {}
        rng = np.random.default_rng(0)
        for name, lengths in {"train": [5, 3, 7, 4, 6], "dev": [4, 6, 2]}.items():
            features = [rng.normal(size=(length, 3)).astype("float32") for length in lengths]
            self.write(name, [{"data": x, "classes": np.int32(x.argmax(1) + 1)} for x in features])

    def write(self, name, sequences, labels=LABELS):
        self.data[name] = {f"{name}-{index}": sequence for index, sequence in enumerate(sequences)}
        with HDFWriter(f"{name}.hdf", labels={"classes": labels}) as writer:
            for tag, sequence in self.data[name].items():
                writer.add(tag, sequence)

    def attempt(self, more_config="", *words, command=()):
        Path("my.config").write_text(CONFIG + more_config)
        status = main([*command, "my.config", *words])
        return Outcome(status, *self._capture.readouterr())

    def run(self, more_config="", *words, command=()):
        outcome = self.attempt(more_config, *words, command=command)
        assert outcome.status == 0, Path("log.txt").read_text() if Path("log.txt").exists() else outcome.err
        return outcome

    def error(self, more_config="", *words):
        """The message of a run that must end as a user's mistake does."""
        status, _, err = self.attempt(more_config, *words)
        assert status == 2, err
        assert "Traceback" not in err
        assert len(err.splitlines()) <= 5, err
        return err

    def joined(self, name, key):
        return np.concatenate([sequence[key] for sequence in self.data[name].values()])

    def weights(self, prefix):
        reader = tf.train.load_checkpoint(f"./{prefix}")
        return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}

    def posteriors(self, prefix, features):
        weights = self.weights(prefix)
        exp = np.exp(features @ weights["output/W"] + weights["output/b"])
        return exp / exp.sum(-1, keepdims=True)

    def scores(self, epoch, path="rates"):
        return History(path)[epoch].scores
