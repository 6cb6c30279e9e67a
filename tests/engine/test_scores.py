"""What training reports and saves if sequences cannot be aligned."""

import math
from pathlib import Path

import numpy as np
import pytest

CTC = """
network["output"] |= {"loss": "ctc", "loss_opts": {"beam_width": 3}}
eval_datasets = {"mixed": "mixed.hdf", "bad": "bad.hdf"}
"""
RF = """
import returnn.frontend as rf
from returnn.tensor import Dim, batch_dim

del network
time, label_time, features, labels = Dim(None), Dim(None), Dim(3), Dim(4)
extern_data = {
    "data": {"dims": [batch_dim, time, features], "dtype": "float32"},
    "classes": {"dims": [batch_dim, label_time], "sparse_dim": labels, "dtype": "int32"},
}
eval_datasets = {"mixed": "mixed.hdf", "bad": "bad.hdf"}

def get_model(**_):
    return rf.Linear(features, labels + 1)

def train_step(*, model, extern_data, **_):
    dims = {"input_spatial_dim": time, "targets_spatial_dim": label_time}
    ctc = lambda: rf.ctc_loss(logits=model(extern_data["data"]), targets=extern_data["classes"], blank_index=4, **dims)
    loss = ctc()
    rf.cond(rf.get_run_ctx().step > 0, ctc, lambda: rf.ones([batch_dim])).mark_as_loss("branch")
    loss.mark_as_loss("sequences")
    (2 * loss).mark_as_loss("labels", custom_inv_norm_factor=label_time.get_size_tensor(), use_normalized_loss=True)
    loss.mark_as_loss("total", custom_inv_norm_factor=extern_data["classes"].num_elements())
    rf.reduce_mean(loss, axis=batch_dim).mark_as_loss("mean")
"""


@pytest.fixture
def experiment(experiment):
    rng = np.random.default_rng(0)
    good, bad = (
        [{"data": np.float32(rng.normal(size=(frames, 3))), "classes": np.int32(labels)} for _ in range(3)]
        for frames, labels in [(9, [1, 2]), (3, [1, 2, 3, 1, 2])]
    )
    for name, sequences in {"train": good, "dev": good, "mixed": good + bad, "bad": bad}.items():
        experiment.write(name, sequences)
    return experiment


@pytest.mark.parametrize(("config", "count"), [(CTC, 2), (RF, 5)], ids=["dict", "rf"])
def test_unalignable_sequences_change_no_score_and_alone_have_the_worst(experiment, config, count):
    experiment.run(config)
    scores = experiment.scores(1)
    names = [key.removeprefix("dev") for key in scores if key.startswith("dev")]
    assert len(names) == count
    for name in names:
        assert 0 < scores[f"mixed{name}"] == pytest.approx(scores[f"dev{name}"], rel=1e-5)
        assert scores[f"bad{name}"] == math.inf


def test_an_epoch_that_learnt_from_nothing_is_not_saved(experiment):
    message = experiment.error(CTC + "train = 'bad.hdf'")
    assert "epoch 1 learnt from no sequence" in message
    assert "unalignable sequences in 'output': 3" in message
    assert not list(Path().glob("model.0*"))
