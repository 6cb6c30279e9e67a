import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from returnn_tf.base import UserError
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.epoch_runner import EpochRunner
from returnn_tf.engine.optim.learning_rate_file import History
from returnn_tf.engine.optim.train_step import TrainStep
from returnn_tf.engine.sharding import BatchSharding

# Three batches an epoch, so that updates straddle the ends of epochs.
FRAGILE = """
train["seq_ordering"] = "random"
network = {
    "lstm": {"class": "rec", "unit": "nativelstm2", "from": "data", "n_out": 4, "dropout": 0.3},
    "norm": {"class": "batch_norm", "from": "lstm", "masked_time": True},
    "output": {"class": "softmax", "from": "norm", "loss": "ce", "target": "classes"},
}
behavior_version = 21
max_seqs = 2
optimizer = {"class": "adam"}
accum_grad_multiple_step = 2
gradient_noise = 0.01
gradient_clip_global_norm = 1.0
learning_rate_control = "newbob"
newbob_relative_error_threshold = -10
num_epochs = 4
"""
CARRIES_STATE = """
network["output"]["from"] = "r"
network["r"] = {"class": "rec", "unit": "nativelstm2", "from": "data", "n_out": 2, "initial_state": %r}
max_seqs, num_epochs = 1, 2
"""
STAGES = """
def get_network(epoch, **kwargs):
    hidden = {"class": "linear", "from": "data", "n_out": 2 if epoch < 3 else 3, "activation": "tanh"}
    return {"h": hidden, "output": network["output"] | {"from": "h"}, "#copy_param_mode": "reset"}
batch_size, num_epochs, save_interval, adam = 9, 3, 5, True
"""


@pytest.fixture
def stop_after(monkeypatch):
    """Give it {step: signal}. The signal comes when that step ends."""
    plan, finish_step = {}, TrainStep.finish_step

    def finish_and_signal(self):
        finish_step(self)
        if number := plan.pop(self._model.steps_done, None):
            signal.raise_signal(number)

    monkeypatch.setattr(TrainStep, "finish_step", finish_and_signal)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts without it.
    yield plan.update
    signal.signal(signal.SIGINT, before)


def assert_like_a_straight_run(experiment, config, epoch):
    experiment.run(config, "++model", "straight", "++learning_rate_file", "straight-rates")
    np.testing.assert_equal(experiment.weights(f"model.00{epoch}"), experiment.weights(f"straight.00{epoch}"))
    ours, theirs = (
        [(data.learning_rate, data.scores) for data in History(path).values()] for path in ("rates", "straight-rates")
    )
    assert ours == theirs
    assert not list(Path().glob("*.step*"))


def test_a_run_with_stops_equals_a_straight_one_bit_for_bit(experiment, stop_after):
    stop_after({1: signal.SIGTERM, 6: signal.SIGUSR2, 8: signal.SIGINT})
    for name, saved in [("SIGTERM", "model.001.step1"), ("SIGUSR2", "model.002"), ("SIGINT", "model.003.step8")]:
        status, _, err = experiment.attempt(FRAGILE)
        assert (status, f"stopped by {name}" in err, Path(f"{saved}.index").exists()) == (75, True, True)
    assert "going on with epoch 3 after its step 2" in experiment.run(FRAGILE).out
    assert_like_a_straight_run(experiment, FRAGILE, 4)
    assert History("rates")[3].meta["global_train_step"] == 6
    assert [data.learning_rate for data in History("rates").values()] == [0.05, 0.05, 0.025, 0.0125]
    assert experiment.weights("model.004")["norm/batch_norm/v2_mean"].any()
    assert "in finish_and_signal" in Path("log.txt").read_text()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("config", "steps", "epoch"),
    [
        (CARRIES_STATE % "keep_over_epoch", [2], 2),
        (CARRIES_STATE % "keep_over_epoch_no_init", [5], 2),
        (STAGES, [3, 7], 3),
    ],
    ids=["state of an epoch", "lasting state", "stages"],
)
def test_what_else_comes_back(experiment, stop_after, config, steps, epoch):
    stop_after(dict.fromkeys(steps, signal.SIGTERM))
    assert [experiment.attempt(config).status for _ in range(len(steps) + 1)] == [75] * len(steps) + [0]
    assert_like_a_straight_run(experiment, config, epoch)


def test_saves_by_time_outlast_a_crash(experiment, monkeypatch):
    config, take_step = "batch_size = 9; adam = True; save_interval_seconds = 1e-9", EpochRunner._take_step
    with monkeypatch.context() as patch:
        patch.setattr(
            EpochRunner, "_take_step", lambda self, *more: take_step(self, *more) if self._steps < 2 else 1 / 0
        )
        assert experiment.attempt(config).status == 1
    assert [path.name for path in Path().glob("*.index")] == ["model.001.step2.index"]
    Path(".model.001.step3.abc.partial").mkdir()
    assert "after its step 2" in experiment.run(config).out
    assert_like_a_straight_run(experiment, config, 1)
    assert not list(Path().glob(".*.partial"))


def test_a_signal_that_also_ends_the_datasets_processes(experiment, monkeypatch):
    take = BatchSharding.take

    def take_or_die(self):
        if self._first:
            signal.raise_signal(signal.SIGTERM)
            raise UserError("its worker died of SIGTERM.")
        return take(self)

    monkeypatch.setattr(BatchSharding, "take", take_or_die)
    assert experiment.attempt("batch_size = 5").status == 75
    assert Path("model.001.step1.index").exists()


def test_other_batches_start_the_epoch_again(experiment, stop_after):
    stop_after({1: signal.SIGUSR1})
    experiment.attempt("batch_size = 9")
    assert "takes its data from the beginning" in experiment.run("batch_size = 5").err
    assert experiment.weights("model.001")["global_step"] == 1 + 5


@pytest.mark.parametrize("change", ["order", "a value"])
def test_other_data_starts_the_epoch_again(experiment, stop_after, change):
    stop_after({2: signal.SIGTERM})
    experiment.attempt("batch_size = 5")
    if change == "a value":
        experiment.data["train"]["train-1"]["data"][0, 0] += 1
        experiment.write("train", list(experiment.data["train"].values()))
    order = "reverse" if change == "order" else "default"
    assert "data or its order has changed" in experiment.run(f"batch_size = 5; batching = {order!r}").err
    assert experiment.weights("model.001")["global_step"] == 2 + 5


@pytest.mark.parametrize("file", [None, "lost"])
def test_the_control_of_the_rate_needs_no_file(experiment, file):
    config = f"learning_rate_control = 'newbob'; newbob_relative_error_threshold = -10; learning_rate_file = {file!r}"
    experiment.run(config, "++num_epochs", "2")
    Path("lost").unlink(missing_ok=True)
    assert "learning rate 0.025" in experiment.run(config, "++num_epochs", "3").out


def test_a_damaged_newest_checkpoint_is_passed_over(experiment):
    config = "num_epochs = 3; adam = True"
    experiment.run(config)
    expected, path = experiment.weights("model.003"), Path("model.003.data-00000-of-00001")
    content = bytearray(path.read_bytes())
    content[20] ^= 1
    path.write_bytes(content)
    _, out, err = experiment.run(config)
    assert ("model.003" in err, "damaged" in err, "loading model.002" in out) == (True, True, True)
    np.testing.assert_equal(experiment.weights("model.003"), expected)
    assert Path("model.abandoned-1", path).read_bytes() == content


def test_a_run_does_not_start_anew_if_all_checkpoints_are_damaged(experiment):
    experiment.run("num_epochs = 2")
    Checkpoint("model.001").delete()
    os.truncate("model.002.index", 5)
    assert "model.002" in experiment.error("num_epochs = 3")


def test_a_second_run_in_the_folder_refuses(experiment):
    hold = "import pathlib; from returnn_tf.base.locks import *\nwith folder_locked(pathlib.Path()): input('held\\n')"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline() == b"held\n"
        assert f"process {first.pid} on" in experiment.error()
        first.kill()
    experiment.run()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a full device")
def test_a_full_disk_costs_the_log_one_warning(experiment):
    assert experiment.run("log = '/dev/full'").err.count("No space left") == 1


def test_a_full_disk_under_the_learning_rate_file(experiment, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    experiment.run()
    before = Path("rates").read_text()
    monkeypatch.setattr(os, "fsync", fail)
    assert "No space left" in experiment.error("num_epochs = 2")
    assert Path("rates").read_text() == before
