"""An rf config written as a config with layer dicts."""

from pathlib import Path

from returnn_tf.cli import main

MODEL = """
import returnn.frontend as rf

def get_model(**_):
    model = rf.Module()
    model.scale = rf.Parameter([])
    return model

def train_step(*, model, extern_data):
    (extern_data["data"] * model.scale).mark_as_loss("sum")

def dynamic_learning_rate(*, learning_rate, **_):
    return 0.1 * learning_rate

network = None
"""


def test_a_setting_that_holds_code_does_not_give_way_to_its_default(experiment, capfd):
    Path("dumped.config").write_text(experiment.run(MODEL, "--net-dict", command=["summary"]).out)
    assert main(["dumped.config"]) == 2
    assert "dynamic_learning_rate holds code" in capfd.readouterr().err
