from pathlib import Path

import numpy as np
import pytest

from returnn_tf.base import UserError
from returnn_tf.engine.checkpoints.conversions import overlaid
from returnn_tf.engine.optim.learning_rate_file import History
from returnn_tf.engine.pretraining import Pretrain, WrapEpochValue

DEEP = {
    "window": {"class": "copy", "from": ["data"], "trainable": False},
    **{f"{side}1": {"class": "linear", "from": ["window"], "n_out": 2} for side in "ab"},
    **{f"{side}2": {"class": "linear", "from": ["a1", "b1"], "n_out": 2} for side in "ab"},
    "c": {"class": "linear", "from": ["a2", "b2"], "dropout": WrapEpochValue(lambda epoch: epoch / 10)},
    "output": {"class": "softmax", "from": ["c"]},
}
GROWING = """
def layers(size):
    return {
        "fw": {"class": "rec", "unit": "nativelstm2", "from": "data", "n_out": size},
        "bw": {"class": "rec", "unit": "nativelstm2", "from": "data", "n_out": size, "direction": -1},
        "both": {"class": "copy", "from": ["fw", "bw"]},
        "output": {"class": "softmax", "from": "both", "loss": "ce", "target": "classes"},
    }
network = layers(3)
optimizer = {"class": "adam"}
"""


def networks(pretrain):
    return [pretrain.network(epoch) for epoch in range(1, pretrain.num_epochs + 1)]


@pytest.mark.parametrize("algo", ["from_output", "from_input"])
def test_built_in_construction(algo):
    steps = networks(Pretrain(DEEP, construction_algo=algo))
    assert [step["output"]["from"] for step in steps] == [["a1", "b1"], ["a2", "b2"], ["c"]]
    assert set(steps[0]) == {"window", "a1", "b1", "output"}
    assert Pretrain(DEEP).network(9)["c"]["dropout"] == 0.3


@pytest.mark.parametrize(
    ("repetitions", "expected"), [(2, "001122"), ([3, 1], "00012"), ({"default": 2, "final": 1, 0: 1}, "0112")]
)
def test_repetitions(repetitions, expected):
    def construct(idx, net_dict):
        return net_dict | {"#info": idx} if idx < 2 else None

    steps = networks(Pretrain({"#info": 2}, construction_algo=construct, repetitions=repetitions))
    assert "".join(str(step["#info"]) for step in steps) == expected


def test_mistakes():
    with pytest.raises(UserError, match="does not fit the 3 networks"):
        Pretrain(DEEP, repetitions=[1, 1, 1, 1])
    with pytest.raises(UserError, match="must return None"):
        Pretrain({"#info": 0}, construction_algo=lambda idx, net_dict: net_dict)


def test_overlap_of_unequal_sections():
    old = np.arange(1, 6)[:, None] * np.ones(2)
    assert overlaid(np.zeros((7, 4)), old, [[4, 3], [4]])[:, 0].tolist() == [1, 2, 0, 0, 3, 4, 5]


def test_growing_network_keeps_gates_and_sources_apart(experiment):
    experiment.run(
        GROWING
        + """
def construct(idx, net_dict):
    return layers(2) | {"#config": {"max_seqs": 1}} if idx == 0 else None
pretrain = {"construction_algo": construct, "copy_param_mode": "subset"}
max_seqs, num_epochs, learning_rate, pretrain_learning_rate = 5, 3, 0.01, 0.0
"""
    )
    old, new = experiment.weights("model.pretrain.001"), experiment.weights("model.pretrain.002")
    np.testing.assert_array_equal(new["fw/rec/W_re"].reshape(3, 4, 3)[:2, :, :2], old["fw/rec/W_re"].reshape(2, 4, 2))
    np.testing.assert_array_equal(new["output/W"][[0, 1, 3, 4]], old["output/W"])
    assert (old["global_step"], new["global_step"], experiment.weights("model.003")["global_step"]) == (5, 6, 7)
    assert [data.learning_rate for data in History("rates").values()] == [0, 0, 0.01]


def test_resuming_at_a_change_of_network_equals_going_on(experiment):
    config = GROWING + "get_network = lambda epoch: layers(min(epoch + 1, 3)) | {'#copy_param_mode': 'subset'}\n"
    experiment.run(config + "num_epochs = 3; model = 'whole'; learning_rate_file = 'whole-rates'")
    experiment.run(config + "dev = None")
    assert "another network" not in experiment.run(config + "num_epochs = 3").out
    np.testing.assert_equal(experiment.weights("model.003"), experiment.weights("whole.003"))
    assert experiment.scores(1) == experiment.scores(1, "whole-rates")
    assert Path("log.txt").read_text().count("another network") == 1
