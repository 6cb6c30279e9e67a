import re
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from processes import in_process

from returnn_tf.base.log import log
from returnn_tf.datasets.batching.feed import Feed

# The root of the first feature, which is NaN where that is negative, and has an infinite gradient at 0.
ROOT = """
network = {
    "scaled": {"class": "linear", "from": "data", "n_out": 3, "forward_weights_init": 1.0, "with_bias": False},
    "root": {"class": "activation", "activation": "sqrt", "from": "scaled"},
    "norm": {"class": "batch_norm", "from": "root", "masked_time": True},
    "output": network["output"] | {"from": "norm"},
}
behavior_version, batch_size, max_seqs, adam, learning_rate = 21, 4, 1, True, 1e-3
"""


def write_with_second(experiment, value):
    features = np.random.default_rng(0).uniform(1, 2, size=(3, 4, 3)).astype("float32")
    features[1, 2] = value
    sequences = [{"data": x, "classes": np.int32([0, 1, 2, 3])} for x in features]
    experiment.write("train", sequences)
    experiment.write("dev", sequences[:1])
    return sequences


def test_a_nan_is_saved_with_the_parameters_before_it_and_replayed(experiment):
    sequences = write_with_second(experiment, -1)
    assert "no saved step" in experiment.attempt(ROOT, command=["replay"]).err
    assert "saved as model.001.nan" in experiment.error(ROOT)
    status, out, _ = experiment.attempt(ROOT, command=["replay"])
    assert (status, "Step 2 of epoch 1" in out, "layer 'root'" in out, "for 'train-1'" in out) == (
        1,
        True,
        True,
        True,
    ), out
    assert "finite this time" in experiment.run(ROOT + "network['root']['activation'] = 'abs'", command=["replay"]).out
    experiment.write("train", sequences[:1])
    experiment.run(ROOT)
    np.testing.assert_equal(experiment.weights("model.001.nan"), experiment.weights("model.001"))


def test_a_gradient_that_is_not_finite(experiment):
    write_with_second(experiment, 0)
    assert "in step 3" in experiment.error(ROOT)
    assert "'scaled/W' was not finite before" in experiment.attempt(ROOT, command=["replay"]).out
    message = experiment.error(ROOT + "debug_add_check_numerics_ops = True")
    assert "the gradient of 'scaled/W' is nan in step 2" in message
    assert "arose in layer 'scaled'" in experiment.attempt(ROOT, command=["replay"]).out


def test_a_stalled_step_says_what_it_waits_for(experiment, monkeypatch):
    noticed, load = threading.Event(), Feed._load

    def notice(record):
        if "waiting for the next batch of the dataset 'train'" in record.getMessage():
            noticed.set()
        return True

    monkeypatch.setattr(log, "filters", [notice])
    monkeypatch.setattr(Feed, "_load", lambda *arguments: noticed.wait(60) and load(*arguments))
    assert "stalled for" in experiment.run("stall_warning_seconds = 0.05").err
    assert noticed.is_set()
    assert "thread 'MainThread'" in Path("log.txt").read_text()


@pytest.mark.parametrize(("number", "task"), [(signal.SIGSEGV, "train"), (signal.SIGTERM, "eval")])
def test_a_fatal_signal_and_sigquit_write_all_stacks_to_the_log(experiment, number, task):
    status, _, _ = in_process(f"""
import os, resource, signal
task = {task!r}
def dev():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGQUIT)
    signal.raise_signal({int(number)})
""")
    stacks = Path("log.txt").read_text()
    assert (status, stacks.count(" in dev\n"), stacks.count(" in watch\n")) == (-number, 2, 2)


def test_a_profile_names_the_layers(experiment):
    out = experiment.run("store_tf_profile = True; batch_size = 5").out
    assert re.search(r"by layer:(\n.*%.*)*?\n.*%  output\n", out), out
    assert len(list(Path("profile").rglob("*.xplane.pb"))) >= 1
    assert re.search(r"waited for data \d+\.\d% of the time", out)


def test_a_divergence_in_the_last_update_is_not_taken_for_a_model(experiment):
    config = """
network["hidden"] = {"class": "linear", "from": "data", "n_out": 5}
network["output"] |= {"from": "hidden", "loss": "ctc", "n_out": 5}
network["best"] = {"class": "reduce", "from": "output", "mode": "argmax", "axes": "F"}
learning_rate, forward_data, search_data, search_output_layer = 1e25, "dev", "dev", "best"
"""
    for name in "train", "dev":
        experiment.write(name, [each | {"classes": each["classes"][:1]} for each in experiment.data[name].values()])
    assert "dev_score is nan after epoch 1" in experiment.error(config)
    assert not list(Path().glob("*.index"))
    config += "load, output_file, search_output_file = 'model.abandoned-1/model.001', 'out', 'out'"
    for task in "forward", "search", "compute_priors":
        assert "layer 'output':\n  it computes NaN" in experiment.error(config, "++task", task)
    assert not Path("out").exists()


def test_a_step_that_a_stop_signal_breaks_ends_with_a_save(experiment):
    status, _, err = experiment.attempt("""
import os, signal, tensorflow as tf
max_seqs, calls = 1, []
def child():
    calls.append(1)
    if len(calls) == 3:
        os.kill(os.getpid(), signal.SIGUSR2)
    return len(calls) != 3
def needing_child(source, **_):
    with tf.control_dependencies([tf.debugging.Assert(tf.numpy_function(child, [], tf.bool), ["it died"])]):
        return tf.identity(source(0))
network["asked"] = {"class": "eval", "from": "data", "eval": needing_child}
network["output"]["from"] = "asked"
""")
    assert status == 75, err
    assert Path("model.001.step2.index").exists()
