"""Every optimizer trains an embedding on GPUs as it does on the CPU."""

import numpy as np
import pytest
import tensorflow as tf
from experiment import Experiment

from returnn_tf.engine.optim import optimizers, torch_optimizers

pytestmark = pytest.mark.usefixtures("unoptimized")
OPTIMIZERS = [{"class": each.__name__} for each in optimizers._ALL if each is not optimizers.Momentum] + [
    {"class": "Momentum", "momentum": 0.5},
    {"class": "Momentum", "momentum": 0.5, "use_nesterov": True},
    {"class": "RMSProp", "momentum": 0.5, "centered": True},
]


def test_optimizers_of_layer_dicts(tmp_path, monkeypatch, capfd):
    """One network has an embedding for each. With `param_device`, TensorFlow's kernels for the CPU give the answer."""
    monkeypatch.chdir(tmp_path)
    experiment = Experiment(capfd)

    def trained(model, on_cpu, settings):
        embedding = {"class": "linear", "from": "data:classes", "n_out": 4, "with_bias": False}
        network = {
            f"e{index}": embedding
            | {"updater_opts": {"optimizer": optimizer}, "forward_weights_init": 0.0}
            | ({"param_device": "CPU"} if on_cpu(optimizer["class"]) else {})
            for index, optimizer in enumerate(OPTIMIZERS)
        }
        network["output"] = {"class": "combine", "kind": "add", "from": list(network), "target": "classes"}
        network["output"] |= {"loss": "ce", "loss_opts": {"input_type": "logits"}}
        more = f"{network = }\n{model = }\ndev, learning_rate_file, optimizer_epsilon = None, None, 1e-3\n"
        experiment.run(more + settings)
        return [experiment.weights(f"{model}.001")[f"e{index}/W"] for index in range(len(OPTIMIZERS))]

    wanted = trained("cpu", lambda name: True, "max_seqs = 3")
    assert all((np.diag(weights)[1:] > 0).all() for weights in wanted)
    np.testing.assert_allclose(trained("one", lambda name: False, "max_seqs = 3"), wanted, atol=1e-5)
    # A batch of frames takes one sequence more than `max_seqs`, so two of these hold what one of those does.
    found = trained("two", lambda name: name == "AdamW", "max_seqs, tf_distribute = 1, {'nccl': False}")
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("kind", torch_optimizers._ALL, ids=lambda kind: kind.__name__)
def test_optimizers_of_pytorch(kind):
    """They take dense gradients. Without soft placement, an op that has no GPU kernel is an error."""
    optimizer, results = kind(weight_decay=0.1), []
    for device in ("CPU:0", "GPU:1"):
        tf.config.set_soft_device_placement(False)
        try:
            with tf.device(device):
                param = tf.Variable([1.0, -2.0])
                slots = {name: tf.Variable([value] * 2) for name, value in optimizer.slots.items()}
                target = torch_optimizers.Target(param, tf.constant([0.5, 0.25]), slots)
                optimizer.apply([target], tf.constant(0.1, tf.float64), tf.constant(7.0, tf.float64))
        finally:
            tf.config.set_soft_device_placement(True)
        results.append(param.numpy())
    assert (results[1] != [1.0, -2.0]).all()
    np.testing.assert_allclose(*results, rtol=1e-6)
