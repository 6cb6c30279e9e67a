import math

import pytest

from returnn_tf.base import Config, UserError
from returnn_tf.engine.optim.learning_rate import LearningRateControl
from returnn_tf.engine.optim.learning_rate_file import EpochData, History

SCORES = [2.0, 1.5, 1.49, 1.3, 1.35, 1.34, 1.1, 1.095, 1.094, 1.2]
# The rates that RETURNN 1.20261022 gives for these dev scores.
RECORDED = [
    ({"learning_rates": [0.1, 0.4]}, [0.1, 0.4, 0.4, 0.4, 0.4, 0.4, 0.4, 0.4, 0.4, 0.4]),
    ({"learning_rate_control": "newbob"}, [1.0, 1.0, 1.0, 0.5, 0.5, 0.25, 0.125, 0.125, 0.0625, 0.03125]),
    (
        {"learning_rate_control": "newbob_rel", "min_learning_rate": 0.2, "newbob_learning_rate_growth": 1.25},
        [1.0, 1.0, 1.25, 0.625, 0.78125, 0.390625, 0.2, 0.25, 0.2, 0.2],
    ),
    (
        {"learning_rate_control": "newbob_abs", "newbob_error_threshold": -0.009},
        [1.0, 1.0, 1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.25, 0.125],
    ),
    (
        {"learning_rate_control": "newbob", "learning_rate_control_min_num_epochs_per_new_lr": 3},
        [1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.125],
    ),
    (
        {"learning_rate_control": "newbob", "learning_rate_control_relative_error_relative_lr": True},
        [1.0, 1.0, 1.0, 0.5, 0.5, 0.25, 0.25, 0.25, 0.25, 0.125],
    ),
    (
        {
            "learning_rate_control": "newbob",
            "newbob_relative_error_div_by_old": True,
            "newbob_relative_error_threshold": -0.3,
        },
        [1.0, 1.0, 0.5, 0.25, 0.125, 0.0625, 0.03125, 0.015625, 0.0078125, 0.00390625],
    ),
    (
        {
            "learning_rate_control": "newbob",
            "newbob_relative_error_threshold": -0.3,
            "learning_rates": {1: 0.25, 5: 2.0},
        },
        [0.25, 0.25, 0.25, 0.125, 2.0, 1.0, 0.5, 0.25, 0.125, 0.0625],
    ),
    (
        {
            "learning_rate_control": "newbob_multi_epoch",
            "newbob_multi_num_epochs": 3,
            "newbob_relative_error_threshold": -0.1,
        },
        [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.25],
    ),
    (
        {
            "learning_rate_control": "newbob_multi_epoch",
            "newbob_multi_num_epochs": 2,
            "newbob_multi_update_interval": 1,
            "learning_rate_growth": 2.0,
            "newbob_relative_error_grow_threshold": -0.1,
        },
        [1.0, 1.0, 2.0, 4.0, 4.0, 4.0, 2.0, 4.0, 8.0, 4.0],
    ),
]
FILE = """{
1: EpochData(learningRate=0.02, error={
':meta:effective_learning_rate': np.float32(0.02),
'dev_error': nan,
'dev_score': 0.5,
}),
2: EpochData(learningRate=0.01, error={}),
}
"""


def rates(settings, scores_by_epoch):
    control = LearningRateControl(Config(settings))
    for epoch, scores in enumerate(scores_by_epoch, start=1):
        yield control.rate(epoch)
        control.history[epoch].scores.update(scores)
        control.check_measure(epoch)


@pytest.mark.parametrize(("settings", "expected"), RECORDED)
def test_rates_are_upstreams(settings, expected):
    assert list(rates(settings, [{"dev_score": score} for score in SCORES])) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("measure", "stalled", "improving"),
    [
        ("dev_error", "dev_error_output", "dev_score"),
        (None, "dev_score_output", "dev_score_ctc"),
        (None, "dev_score_output/prob", "dev_error"),
        (None, "dev_error", "train_score"),
        (None, "train_score", "train_error"),
    ],
)
def test_the_right_score_is_followed(measure, stalled, improving):
    settings = {"learning_rate_control": "newbob", "learning_rate_control_error_measure": measure}
    assert list(rates(settings, [{stalled: 1.0, improving: 1 / epoch} for epoch in (1, 2, 3)])) == [1, 1, 0.5]


def test_a_missing_measure_is_reported(caplog):
    settings = {"learning_rate_control": "newbob", "learning_rate_control_error_measure": "dev_eror"}
    list(rates(settings, [{"dev_error": 1.0, "dev_score": 1.0}]))
    assert "follows 'dev_score'. Did you mean 'dev_error'?" in caplog.text


def test_the_rate_stays_when_the_key_changes():
    scores = [{"dev_score": 1.0}, {"dev_score_output": 2.0}, {}]
    assert list(rates({"learning_rate_control": "newbob"}, scores)) == [1, 1, 1]


def test_a_score_of_zero_is_an_improvement_and_then_a_stall():
    scores = [{"dev_score": score} for score in (1.0, 0.0, 0.0, 0.0)]
    assert list(rates({"learning_rate_control": "newbob"}, scores)) == [1, 1, 1, 0.5]


def test_decay_may_be_a_function():
    settings = {"learning_rate_control": "newbob", "learning_rate_decay": lambda rate: rate - 0.25}
    assert list(rates(settings, [{"dev_score": 1.0}] * 4)) == [1, 1, 0.75, 0.5]


def test_the_file_wins_over_the_config_with_a_warning(tmp_path, caplog):
    (tmp_path / "rates").write_text(FILE)
    config = Config({"learning_rate_file": tmp_path / "rates", "learning_rates": [0.5, 0.5, 0.5]})
    (control := LearningRateControl(config)).report_overruled(2)
    assert [control.rate(epoch) for epoch in (1, 2, 3)] == [0.02, 0.01, 0.5]
    assert "overrules the config's learning rate from epoch 2" in caplog.text


@pytest.mark.parametrize("text", [FILE, "\ufeff" + FILE.replace("\n", "\r\n").rstrip()])
def test_the_file_survives_reading_and_writing(tmp_path, text):
    path = tmp_path / "rates"
    path.write_bytes(text.encode())
    history = History(str(path))
    assert math.isnan(history[1].scores["dev_error"])
    assert history[2] == EpochData(0.01)
    history.save()
    assert path.read_text() == FILE.replace("np.float32(0.02)", "0.02").replace("error={})", "error={\n})")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{1: EpochData(learningRate=0.1, error={", "line 1"),
        ("{1: open('x', 'w')}", "expected plain data"),
        ("{1: EpochData(learningRate='fast')}", "learningRate is 'fast'"),
        ("{1: 0.1}", "expected {epoch: EpochData"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, text, message):
    (tmp_path / "rates").write_text(text)
    with pytest.raises(UserError, match="learning-rate file") as caught:
        History(str(tmp_path / "rates"))
    assert message in str(caught.value)
