"""A model keeps its sample rate. Each clip lasts 0.1 s, and the model gives a frame for each sample."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorflow as tf
from audio_files import encoded, signal, write_files

from returnn_tf.base import Config
from returnn_tf.cli.tools import average_checkpoints
from returnn_tf.cli.tools.common import open_dataset
from returnn_tf.datasets import init_dataset
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.sample_rates import RECORD
from returnn_tf.export.signatures.selection import Contents

CONFIG = """
def clips(rate, **audio):
    return {"class": "AudioFileDataset", "path": str(rate), "audio": {"features": "raw", **audio}}
def counted(seq, **_):
    open("lengths", "a").write(f"{len(seq)} ")
    return seq
train, dev = clips(8000), clips(4000, post_process=counted)
forward_data = {"class": "MultiProcDataset", "dataset": clips(16000), "num_workers": 1, "buffer_size": 1}
extern_data = {"data": {"dim": 1}}
network = {"output": {"class": "linear", "activation": None, "from": "data", "loss": "mse", "target": "data"}}
"""
ELSEWHERE = "model, learning_rate_file = 'new/model', None\n"
PRELOAD = "preload_from_files = {'all': {'filename': 'model.001', 'init_for_train': True}}\n"


@pytest.fixture
def trained(experiment):
    write_files(Path(), {f"{rate}/x.wav": encoded(signal(rate // 10), rate=rate) for rate in (4000, 8000, 16000)})
    experiment.run(CONFIG)
    return experiment


def forwarded_rate(experiment, more=""):
    experiment.run(CONFIG + more + "task, output_file = 'forward', 'out.hdf'")
    with h5py.File("out.hdf", locking=False) as file:
        rate = 10 * len(file["inputs"])
    Path("out.hdf").unlink()
    return rate


def rewrite(experiment, prefix, new_prefix, rate=None):
    weights = {name: x for name, x in experiment.weights(prefix).items() if name.startswith("output/")}
    Checkpoint(new_prefix).save(weights | ({RECORD: np.int64([rate])} if rate else {}), 1)


def test_all_later_use_obeys_the_record(trained):
    assert set(Path("lengths").read_text().split()) == {"800"}
    shutil.rmtree("8000")
    assert forwarded_rate(trained) == 8000
    dataset = open_dataset("my.config", "dev")
    dataset.init_seq_order(1)
    assert len(next(dataset.sequences()).features["data"]) == 800
    message = trained.error(CONFIG + "task, dev = 'eval', clips(4000, sample_rate=4000)")
    assert "'sample_rate' is 4000, but the checkpoint 'model.001' has 8000 Hz" in message


@pytest.mark.parametrize(
    ("more", "prefix", "rate"),
    [
        ("train, num_epochs = clips(16000), 2", "model.002", 8000),
        (ELSEWHERE + PRELOAD + "train = clips(16000)", "new/model.001", 8000),
        (ELSEWHERE + "import_model_train_epoch1, train = 'model.001', clips(16000)", "new/model.001", 8000),
        (ELSEWHERE + PRELOAD + "train = clips(16000, sample_rate=4000)", "new/model.001", 4000),
    ],
    ids=["resumed", "preloaded", "imported", "stated anew"],
)
def test_more_training_keeps_the_rate(trained, more, prefix, rate):
    trained.run(CONFIG + more)
    assert trained.weights(prefix)[RECORD].tolist() == [rate]
    assert Path("lengths").read_text().split()[-1] == str(rate // 10)


def test_without_a_record_the_training_set_tells_if_it_is_there(trained):
    rewrite(trained, "model.001", "old.001")
    assert forwarded_rate(trained, "load = 'old.001'\n") == 8000
    shutil.rmtree("8000")
    assert forwarded_rate(trained, "load = 'old.001'\n") == 16000


def test_an_average_keeps_the_record_and_mixes_no_rates(trained, capfd):
    rewrite(trained, "model.001", "old")
    rewrite(trained, "model.001", "other", rate=4000)
    assert average_checkpoints.main(["--checkpoints=model.001,old", "--output_path=mean"]) == 0
    assert trained.weights("mean")[RECORD].tolist() == [8000]
    assert average_checkpoints.main(["--checkpoints=model.001,other", "--output_path=mixed"]) == 2
    assert "at 8000 Hz, but the checkpoint 'other' at 4000 Hz" in capfd.readouterr().err


def test_an_export_takes_samples_at_the_models_rate(trained):
    audio = {"features": "linear_spectrogram", "num_feature_filters": 100}
    network = {"output": {"class": "copy", "from": "data"}}
    model = ModelRuntime(Config({"network": network, "extern_data": {"data": {"dim": 100}}}), Checkpoint("model.001"))
    dataset = init_dataset({"class": "AudioFileDataset", "path": "4000", "audio": audio})
    signature = Contents(model, dataset, None, "stock", from_audio=True).signatures["forward"]
    frames = signature.function({"data": tf.ones([1, 800]), "data_lengths": tf.constant([800])})["output"]
    assert frames.shape[1] == 11  # 0.1 s in steps of 10 ms
