"""The parity cases in tests/parity/: how each task of a case is run, and how its results are read.

Both the test and `tests/parity/record.py` use this. It imports neither returnn_tf nor upstream.
"""

import ast
import re
from pathlib import Path

import h5py
import numpy as np
import tensorflow as tf

FOLDER = Path(__file__).parents[1] / "parity"
CASES = {"encoder": "forward", "decoder": "search", "rf-encoder": "forward"}
"""Each case is trained, and then has this task."""

START = ["model.001.index", "model.001.data-00000-of-00001"]
"""Upstream's checkpoint after its first epoch. Both sides go on from it."""

_SETTINGS = {
    # Upstream trains on whole batches, whose padding the convolutions read.
    "train": {"num_epochs": 2, "mask_padding": False},
    "forward": {"load_epoch": 1, "forward_batch_size": 1000, "output_file": "output.hdf"},
    "search": {
        "load_epoch": 1,
        "search_do_eval": False,
        "search_output_file": "output.py",
        "search_output_file_format": "py",
    },
}


def write_config(case, task, folder, **settings):
    """The config of one task, as a file in `folder`."""
    parts = ["#!rnn.py", (FOLDER / "common.config").read_text(), (FOLDER / "cases" / f"{case}.config").read_text()]
    parts += [] if task == "train" else ["eval = search_data = dev"]
    parts += [f"{key} = {value!r}" for key, value in {"task": task, **_SETTINGS[task], **settings}.items()]
    (folder / f"{task}.config").write_text("\n".join(parts) + "\n")
    return f"{task}.config"


def read_results(task, folder):
    """What the task has left in `folder`, as arrays by name."""
    return {"train": _trained, "forward": _forwarded, "search": _found}[task](folder)


def _trained(folder):
    checkpoint = tf.train.load_checkpoint(str(folder / "model.002"))
    results = {name: checkpoint.get_tensor(name) for name in checkpoint.get_variable_to_shape_map()}
    second_epoch = (folder / "scores").read_text().partition("\n2: ")[2]
    scores = re.findall(r"'((?:train|dev)_[^']+)': (?:np.float\d+\()?([-+.e\d]+)", second_epoch)
    assert scores, "the second epoch has no scores"
    return results | {name: np.array(float(value)) for name, value in scores}


def _forwarded(folder):
    with h5py.File(folder / "output.hdf") as file:
        ends = np.cumsum(file["seqLengths"][:, 0])
        return dict(zip(file["seqTags"].asstr()[:], np.split(file["inputs"][:], ends[:-1]), strict=True))


def _found(folder):
    results = {}
    text = re.sub(r"np.float\d+", "", (folder / "output.py").read_text())  # Upstream writes NumPy's reprs.
    for tag, hypotheses in ast.literal_eval(text).items():
        results[f"{tag} scores"], results[f"{tag} texts"] = map(np.array, zip(*hypotheses, strict=True))
    return results
