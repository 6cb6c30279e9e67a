"""Batch norm outside training: it changes no model, and no sequence's result depends on its batch mates."""

import numpy as np
import pytest
from experiment import Experiment
from nets import Net, assert_close, sequences

BATCH = sequences()
INPUTS = [np.float64(sequence["data"]) for sequence in BATCH]
NORM = {"class": "batch_norm", "from": "data", "param_version": 2}


def normalized(net, x, share, sample=None, scope="output"):
    """By running statistics that have moved `share` of the way to those of `sample`, by default `x` itself."""
    p = {name.removeprefix(f"{scope}/batch_norm/v2_"): value for name, value in net.params.items()}
    sample = x if sample is None else sample
    mean = (1 - share) * p["mean"] + share * sample.mean(0)
    variance = (1 - share) * p["variance"] + share * sample.var(0)
    return (x - mean) / np.sqrt(variance + 1e-3) * p["gamma"] + p["beta"]


@pytest.mark.parametrize(
    ("version", "options", "share"),
    [
        (0, {}, 0.99),
        (0, {"delay_sample_update": True}, 0),
        (0, {"update_sample_only_in_training": True}, 0),
        (0, {"masked_time": False}, 0),
        (0, {"masked_time": False, "update_sample_only_in_training": False}, 0),
        (0, {"momentum": 0.5, "force_sample": True, "use_sample": 0.5}, 0.75),
        (12, {"force_sample": True}, 1),
        (12, {"force_sample": True, "use_sample": 1.0}, 0),
    ],
)
def test_each_sequence_has_its_own_statistics_and_none_is_stored(version, options, share):
    net = Net({"output": NORM | options}, behavior_version=version)
    result = net(BATCH, padding=30.0)
    assert_close(result.output, [normalized(net, x, share) for x in INPUTS])
    assert result.updates == {}


def test_without_mask_padding_the_statistics_are_the_batchs():
    net = Net({"output": NORM}, mask_padding=False)
    result = net(BATCH)
    assert_close(result.output, [normalized(net, x, 0.99, np.vstack(INPUTS)) for x in INPUTS])
    assert result.updates == {}


def test_sequences_are_told_apart_in_a_merged_batch():
    layers = {
        "frames": {"class": "merge_dims", "from": "data", "axes": ["B", "T"]},
        "norm": NORM | {"from": "frames"},
        "output": {"class": "split_batch_time", "from": "norm", "base": "data"},
    }
    net = Net(layers)
    assert_close(net(BATCH, padding=30.0).output, [normalized(net, x, 0.99, scope="norm") for x in INPUTS])


@pytest.mark.parametrize(("option", "learnt_from"), [("None", "train"), ("False", "dev")])
def test_the_dev_set_changes_the_statistics_only_if_the_layer_asks(option, learnt_from, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    experiment = Experiment(capfd)
    experiment.run(f"""
network["output"]["from"] = "n"
network["n"] = {{"class": "batch_norm", "momentum": 1.0, "param_version": 2}}
network["n"]["update_sample_only_in_training"] = {option}
""")
    mean = experiment.weights("model.001")["n/batch_norm/v2_mean"]
    np.testing.assert_allclose(mean, experiment.joined(learnt_from, "data").mean(0), atol=1e-6)
