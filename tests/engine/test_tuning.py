import re

import numpy as np
import pytest

from returnn_tf.base import UserError
from returnn_tf.engine.tasks.tuning import HyperParam

TUNED = """
from HyperParamTuning import HyperParam
task, max_seqs = "hyper_param_tuning", 1
learning_rate = HyperParam([1e-9, 0.1], default=1e-9)
network["output"]["L2"] = HyperParam(float, [0, 1e-6], log=True, default=0)
train["repeat_epoch"] = 4
hyper_param_tuning = {"num_tune_iterations": 2, "num_individuals": 2, "num_train_steps": 20}
"""


def test_the_rate_that_learns_wins_and_nothing_is_saved(experiment, tmp_path):
    ranking = re.findall(r"(?m)^score (\S+): (.*)", experiment.run(TUNED).out)
    assert "learning_rate = 0.1" in ranking[0][1]
    assert "network['output']['L2'] = 0.0, learning_rate = 1e-09" in [setting for _, setting in ranking]
    assert not [*tmp_path.glob("model*"), *tmp_path.glob("rates")]


def test_ranges():
    rate = HyperParam(float, [1e-4, 1], log=True, default=0.1)
    assert [rate.at(x) for x in (0, 0.5, 1, rate.first_position)] == [1e-4, 0.01, 1, 0.1]
    assert [HyperParam(int, [1, 5]).at(x) for x in (0, 0.5, 1)] == [1, 3, 5]
    assert [HyperParam(bool).at(x) for x in (0, 1)] == [False, True]
    with pytest.raises(UserError, match="bounds"):
        HyperParam(float)


def test_maximize_grad_norm_follows_the_second_derivative(experiment):
    """With plain SGD at the rate 1, a step is the gradient. Its extra part is that of the norm, by differences."""
    config = """
network["lstm"] = {"class": "rec", "unit": "BasicLSTM", "from": "data", "n_out": 2, "unroll": True, "max_seq_len": 9}
network["output"] |= {"from": "lstm", "bias_init": config.float("bias", 0.0) * __import__("numpy").eye(4)[0]}
optimizer, learning_rate, dev, learning_rate_file, save_epoch1_initial_model = {"class": "sgd"}, 1.0, None, None, True
"""

    def gradient(name, *words):
        experiment.run(config, "++model", name, *words)
        old, new = experiment.weights(f"{name}.000"), experiment.weights(f"{name}.001")
        return {key: old[key] - new[key] for key in old if key != "global_step"}

    below, above = gradient("below", "++bias", "-0.01"), gradient("above", "++bias", "0.01")
    norms = [np.sqrt(sum(np.square(each).sum() for each in found.values())) for found in (below, above)]
    extra = gradient("bonus", "++maximize_grad_norm", "1")["output/b"] - (below["output/b"] + above["output/b"]) / 2
    assert extra[0] == pytest.approx(-(norms[1] - norms[0]) / 0.02, rel=0.01)
