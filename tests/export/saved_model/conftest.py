import numpy as np
import pytest
import tensorflow as tf
from experiment import Experiment

from returnn_tf.export import verification
from returnn_tf.export.saved_model import replay


class Exporter(Experiment):
    """Exports to "out". To save the start of a process, the check of each export runs in this one."""

    def export(self, more_config="", *words):
        """A function that calls a signature, by its name, on arrays."""
        self.outcome = self.run("allow_random_model_init = True\n" + more_config, *words, command=self.command)
        return self.call

    command = "export", "--output", "out"

    def call(self, name, **inputs):
        arrays = {key: np.asarray(x) for key, x in inputs.items()}
        tensors = {key: tf.constant(x, {"f": tf.float32, "i": tf.int32}.get(x.dtype.kind)) for key, x in arrays.items()}
        outputs = self.loaded.signatures[name](**tensors)
        return {key: np.asarray(value) for key, value in outputs.items()}

    def refusal(self, more_config="", *words):
        status, _, err = self.attempt("allow_random_model_init = True\n" + more_config, *words, command=self.command)
        assert status == 2, err
        return err


@pytest.fixture
def exporter(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    exporter, load = Exporter(capfd), tf.saved_model.load

    def load_and_keep(folder):
        exporter.loaded = load(folder)
        return exporter.loaded

    monkeypatch.setattr(replay.tf.saved_model, "load", load_and_keep)
    monkeypatch.setattr(verification, "run_fresh", lambda function, *arguments: function(*arguments))
    return exporter
