"""`use_last_best_model`."""

import numpy as np
import pytest

from returnn_tf.base import Config
from returnn_tf.engine.optim.best_model import LastBestModel
from returnn_tf.engine.optim.learning_rate import LearningRateControl


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (True, 1),
        ({"only_last_epochs": 3}, 4),
        ({"first_epoch": 2}, 2),
        ({"only_last_n": 1}, None),
        ({"only_last_n": 3, "filter_score": 2.5}, 1),
        ({"min_score_dist": 2.0}, None),
        ({"modulo": 4}, None),
        ({"modulo": 4, "filter_score": 2.5, "only_last_n": 1}, 4),
    ],
)
def test_the_epoch_to_go_back_to(options, expected):
    config = Config({"use_last_best_model": options})
    control = LearningRateControl(config)
    for epoch, score in enumerate([1.0, 1.5, 4.0, 2.0, 3.0], start=1):
        control.record(epoch, {"dev_score": score, "train_score": 1 / epoch})
    assert LastBestModel.from_config(config).better_epoch(control, 6, 0) == expected


def test_a_ruined_epoch_is_undone(experiment):
    experiment.run("use_last_best_model, learning_rates, num_epochs = True, [0.05, -0.05, 0.0], 3")
    assert experiment.scores(2)["dev_score"] > experiment.scores(1)["dev_score"]
    first, third = experiment.weights("model.001"), experiment.weights("model.003")
    np.testing.assert_equal(third["output/W"], first["output/W"])
    assert third["global_step"] == 2 * first["global_step"]
