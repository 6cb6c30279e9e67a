from pathlib import Path

import numpy as np
import pytest
from nets import assert_close, assert_gradients_match_differences, sequences

from returnn_tf.base import UserError
from returnn_tf.network import VariableStore
from returnn_tf.network.spec import LAYERS, LOSSES

BATCH = sequences()
CLASSES = """
    import tensorflow as tf
    from TFNetworkLayer import CopyLayer, LayerBase, Loss, _ConcatInputLayer, auto_register_layer_classes
    from TFUtil import dot, get_initializer

    class Project(_ConcatInputLayer):
        layer_class = "test_project"

        def __init__(self, offset, gain=1.0, **kwargs):
            super().__init__(**kwargs)
            self.gain = gain
            with self.var_creation_scope():
                shape = self.input_data.dim, self.output.dim
                w = self.add_param(tf.get_variable("W", shape, initializer=get_initializer("glorot_uniform")))
            assert list(self.params) == ["W"]
            shift = offset.output.copy_compatible_to(self.output).placeholder
            self.output.placeholder = gain * dot(self.input_data.placeholder, w) + shift

        @classmethod
        def transform_config_dict(cls, d, network, get_layer):
            super().transform_config_dict(d, network=network, get_layer=get_layer)
            d["offset"] = get_layer(d["offset"])

    class DropFirst(CopyLayer):
        layer_class = "test_drop_first"

        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            assert isinstance(self.sources[0], Project)
            self.output.placeholder = self.output.placeholder[:, 1:] / self.sources[0].gain
            self.output.size_placeholder[0] = self.input_data.get_sequence_lengths() - 1

    class RunningSum(LayerBase):
        layer_class = "test_running_sum"

        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            old, x = self._rec_previous_layer.rec_vars_outputs, self.sources[0].output.placeholder
            new = self.rec_vars_outputs = {"total": old["total"] + x, "all": tf.concat([old["all"], x[:, None]], 1)}
            self.output.placeholder = (new["total"] + tf.reduce_sum(new["all"], 1) + 1) / 2

        @classmethod
        def get_rec_initial_extra_outputs(cls, batch_dim, output, **kwargs):
            return {"total": tf.ones([batch_dim, output.dim]), "all": tf.zeros([batch_dim, 0, output.dim])}

        @classmethod
        def get_rec_initial_extra_outputs_shape_invariants(cls, output, **kwargs):
            return {"all": tf.TensorShape([None, None, output.dim])}

    class Tempered(Loss):
        class_name = "test_tempered"

        def __init__(self, temperature, **kwargs):
            super().__init__(**kwargs)
            self.temperature = temperature

        def get_value(self):
            logits = self.output_before_softmax_flat / self.temperature
            return self.reduce_func(tf.nn.sparse_softmax_cross_entropy_with_logits(self.target_flat, logits))

    auto_register_layer_classes(globals().values())
    project = {"class": "test_project", "from": ["data", "data"], "offset": "data:speaker", "n_out": 2, "gain": 3.0}
"""


def test_layer_classes_with_parameters_other_layers_and_new_lengths(build):
    layers = "network = {'p': project, 'output': {'class': 'test_drop_first', 'from': 'p', 'loss': 'as_is'}}"
    net = build(CLASSES, layers, gradients=True)
    wanted = [(np.tile(s["data"], 2) @ net.params["p/W"] + s["speaker"] / 3)[1:] for s in BATCH]
    assert_close(net(BATCH, padding=9).output, wanted)
    assert_gradients_match_differences(net, BATCH)
    assert "test_project" not in list(LAYERS)


@pytest.mark.parametrize(
    ("change", "message"), [("gian=2", "unknown option 'gian'"), ("offset='nowhere'", "unknown layer 'nowhere'")]
)
def test_a_wrong_option_of_such_a_class_is_an_error(build, change, message):
    with pytest.raises(UserError, match=rf"(?s)layer 'output' \(test_project\).*{message}"):
        build(CLASSES, f"network = {{'output': dict(project, {change})}}")


def test_the_state_of_a_layer_class_follows_the_beam(build):
    layers = """
        unit = {
            "embed": {"class": "linear", "from": "prev:output", "n_out": 3, "with_bias": False},
            "total": {"class": "test_running_sum", "from": "embed"},
            "output": {
                "class": "choice", "from": "total", "input_type": "log_prob", "beam_size": 27, "target": "classes",
                "initial_output": 0, "length_normalization": False,
            },
        }
        network = {"output": {"class": "rec", "unit": unit}}
    """
    net = build(CLASSES, layers, search=True)
    result, table = net(sequences((3, 3))), net.params["output/rec/embed/W"]
    paths = np.stack(result.output[1])
    assert len({tuple(path) for path in paths}) == 27
    wanted = [(1 + table[[0, *path[:-1]]].cumsum(0))[range(3), path].sum() for path in paths]
    assert_close(result.scores["output"][1], np.array(wanted))


def test_a_loss_class(build):
    layers = """
        options = {"temperature": 2.0, "scale": 0.5}
        network = {"output": {"class": "softmax", "loss": "test_tempered", "loss_opts": options, "target": "frames"}}
    """
    net = build(CLASSES, layers)
    features, labels = (np.concatenate([s[key] for s in BATCH]) for key in ("data", "frames"))
    logits = (features @ net.params["output/W"] + net.params["output/b"]) / 2
    score = (np.log(np.exp(logits).sum(1)) - logits[range(14), labels]).sum()
    result = net(BATCH, padding=9)
    assert_close(result.losses["output"], {"score": score, "error": (logits.argmax(1) != labels).sum(), "count": 14})
    assert_close(result.objective, score / 2)
    assert "test_tempered" not in list(LOSSES)


def test_the_example_in_the_manual(build):
    page = (Path(__file__).parents[2] / "docs/guide/config-code.md").read_text()
    found = build(page.split("```python")[1].split("```")[0], store=VariableStore())(BATCH).output
    assert_close(found, [s["data"] / 2 for s in BATCH])
