"""The one op that updates all parameters on a CPU, against the stock ops that a GPU takes for each parameter."""

import numpy as np
import pytest
import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base import Config
from returnn_tf.engine.optim.torch_optimizers import Target, torch_optimizer
from returnn_tf.engine.optim.updater import Updater
from returnn_tf.tensor import RunContext

pytestmark = pytest.mark.skipif(not native_ops.is_enabled(), reason="needs the native ops")

SHAPES = {"bias": (5,), "matrix": (3, 5), "table": (4, 2)}


def both_ways(train):
    """Check that `train(params, the gradients of each step)` changes the parameters alike."""
    results = []
    for uses_stock_ops in False, True:
        rng = np.random.default_rng(0)
        params = {name: tf.Variable(rng.normal(size=shape), dtype=tf.float32) for name, shape in SHAPES.items()}
        steps = [{name: rng.normal(size=shape).astype("float32") for name, shape in SHAPES.items()} for _ in range(8)]
        with native_ops.twins_only(uses_stock_ops):
            train(params, steps)
        results.append(np.concatenate([each.numpy().ravel() for each in params.values()]))
    np.testing.assert_allclose(*results, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": {"class": "adamw", "weight_decay": 0.5}, "gradient_clip": 1.0, "gradient_clip_global_norm": 2.0},
        {"optimizer": {"class": "amsgrad", "decay": True}, "gradient_noise": 0.5, "gradient_clip_norm": 1.0},
        {"optimizer": {"class": "nadam", "learning_rate_multiplier": 2}, "grad_norm_to_clip_to_zero": 5.0},
        {"momentum": 0.5, "accum_grad_multiple_step": 2, "gradient_nan_inf_filter": True},
    ],
)
def test_tensorflows_rules(settings):
    def train(params, steps):
        updater = Updater(Config(settings))

        def step(number, gradients):
            rows = tf.IndexedSlices(gradients["table"], tf.constant([0, 2, 2, 1]), tf.constant(SHAPES["table"]))
            with RunContext(None, train=True, step=number) as run:
                updater.apply(run, params, gradients | {"table": rows})

        traced = tf.function(step, autograph=False).get_concrete_function(tf.constant(0), steps[0])
        assert ("ReturnnUpdate" in {op.type for op in traced.graph.get_operations()}) == native_ops.is_enabled()
        updater.set_learning_rate(0.1)
        for number, gradients in enumerate(steps):
            if "gradient_nan_inf_filter" in settings or "grad_norm_to_clip_to_zero" in settings:
                gradients["bias"][0] = np.inf if number == 2 else 1
            traced(tf.constant(number), gradients)
            updater.finish_step(number + 1)

    both_ways(train)


@pytest.mark.parametrize(
    "options",
    [
        {"class": "sgd", "weight_decay": 0.1, "maximize": True},
        {"class": "sgd", "momentum": 0.9, "dampening": 0.2},
        {"class": "sgd", "momentum": 0.9, "nesterov": True},
        {"class": "adam", "amsgrad": True, "weight_decay": 0.1, "betas": (0.8, 0.5)},
        {"class": "adamw", "weight_decay": 0.3, "eps": 0.1},
        {"class": "radam", "betas": (0.9, 0.99)},
        {"class": "nadam"},
    ],
)
def test_pytorchs_rules(options):
    optimizer = torch_optimizer(options, 1.0)

    def train(params, steps):
        slots = {name: {kind: tf.Variable(tf.zeros(SHAPES[name])) for kind in optimizer.slots} for name in params}
        for count, gradients in enumerate(steps, start=1):
            targets = [Target(params[name], tf.constant(gradients[name]), slots[name]) for name in params]
            optimizer.apply(targets, *(tf.constant(each, tf.float64) for each in (0.1, count)), tf.constant(0.7))

    both_ways(train)
