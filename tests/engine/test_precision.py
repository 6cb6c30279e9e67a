import numpy as np
import pytest
import tensorflow as tf

from returnn_tf.base import Config
from returnn_tf.engine.optim import mixed_precision as precision
from returnn_tf.engine.optim.updater import Updater
from returnn_tf.tensor import LossValue, RunContext, Target, ops

NETWORK = """
network = {
    "conv": {"class": "conv", "from": "data", "filter_size": [3], "padding": "same", "n_out": 4},
    "depthwise": {"class": "conv", "from": "conv", "filter_size": [3], "padding": "same", "n_out": 4, "groups": 4},
    "att": {"class": "self_attention", "from": "depthwise", "num_heads": 2, "total_key_dim": 4, "n_out": 4},
    "output": network["output"] | {"from": "att", "loss_opts": {"use_normalized_loss": True}},
}
save_epoch1_initial_model = True
"""


@pytest.fixture(autouse=True)
def cpu_has_bfloat16(monkeypatch):
    """TensorFlow emulates it where the CPU has none."""
    monkeypatch.setattr(precision, "_cpu_multiplies_bfloat16", lambda: True)


@pytest.mark.skipif(bool(tf.config.get_visible_devices("GPU")), reason="a GPU always takes bfloat16")
def test_a_cpu_without_bfloat16_stays_in_float32(monkeypatch):
    assert precision.fastest_dtype(Config({"tf_amp": "bfloat16"})) == tf.bfloat16
    monkeypatch.setattr(precision, "_cpu_multiplies_bfloat16", lambda: False)
    assert precision.fastest_dtype(Config({"tf_amp": "bfloat16"})) is None
    assert precision.fastest_dtype(Config({"tf_amp": "float16"})) == tf.float16


def test_gradients_have_the_precision_of_the_type(experiment):
    changes = {}
    for name in ("None", "bfloat16", "float16"):
        experiment.run(NETWORK, "++tf_amp", name, "++model", name, "++learning_rate_file", f"{name}.rates")
        before, after = (experiment.weights(f"{name}.00{epoch}") for epoch in (0, 1))
        assert after["conv/W"].dtype == np.float32
        changes[name] = after["conv/W"] - before["conv/W"]
    error = {name: np.linalg.norm(x - changes["None"]) / np.linalg.norm(x) for name, x in changes.items()}
    assert 1e-5 < error["float16"] < 3e-3
    assert 2 * error["float16"] < error["bfloat16"] < 3e-2


def test_large_products_are_lowered_too(experiment):
    wide = "network['output']['from'] = 'h'; network['h'] = {'class': 'linear', 'from': 'data', 'n_out': 8192}"
    for name in ("None", "bfloat16"):
        experiment.run(wide, "++tf_amp", name, "++model", name, "++learning_rate_file", f"{name}.rates")
    exact, lowered = (experiment.scores(1, f"{name}.rates")["train_score"] for name in ("None", "bfloat16"))
    assert 1e-6 < abs(exact - lowered) < 1e-2


def test_check_takes_an_overflow_under_the_loss_scale_for_no_fault(experiment):
    experiment.run("tf_amp = 'float16'", command=["check"])


def test_loss_scaling_saves_small_gradients_and_skips_overflows(monkeypatch):
    monkeypatch.setattr(precision, "_STEPS_TO_GROW", 2)
    updater, weights = Updater(Config({"tf_amp": {"dtype": "float16"}})), tf.Variable([[0.0]])

    def step(factor):
        with RunContext(None, train=True, target=Target(compute_dtype=tf.float16)) as run:
            product = ops.autocast(tf.matmul, tf.ones([1, 1]), weights.read_value())
            run.losses["loss"] = LossValue(factor * product[0, 0], None, tf.constant(1.0))
            updater.minimize(run, {"w": weights})

    traced = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec([]))
    updater.set_learning_rate(1.0)
    seen = []
    for factor in (2.0**-30, 2.0, 2.0, 0.0):  # float16 holds 2^-24 to just under 2^16
        traced(tf.constant(factor))
        seen.append((float(weights[0, 0]), float(np.log2(updater.state["loss_scale/value"]))))
    assert seen == [(-(2.0**-30), 15), (-(2.0**-30), 14), (-2, 14), (-2, 15)]
    assert updater.state["loss_scale/skipped_steps"] == 1


@pytest.mark.parametrize("value", ["'float8'", "{'dtype': 'float16', 'grad_scaler': None}", "True"])
def test_other_values_are_refused(experiment, value):
    assert "tf_amp" in experiment.error(f"tf_amp = {value}")
