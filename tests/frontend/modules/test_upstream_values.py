"""The modules have upstream's parameters and give its recorded values."""

import json
from pathlib import Path

import numpy as np
import pytest
import rf_models
import tree
from rf_models import MODELS, Inputs, as_array, parameter_value

import returnn_tf.frontend as rf

RECORDED = json.loads(Path(rf_models.__file__).with_suffix(".json").read_text())


@pytest.mark.parametrize("name", MODELS)
def test_parameters_and_values(name):
    model, recorded = MODELS[name], RECORDED[name]
    with (
        rf.use_config({"behavior_version": model.version, "mask_padding": False}),
        rf.get_run_ctx().train_flag_ctx(model.train),
    ):
        inputs = Inputs(rf)
        module, call = model.make(rf, inputs, **model.options)
        assert {path: list(p.batch_shape) for path, p in module.named_parameters()} == recorded["parameters"]
        for path, parameter in module.named_parameters():
            parameter.assign(parameter_value(path, parameter.batch_shape))
        results = tree.flatten(call(inputs))
    for result, expected in zip(results, recorded["results"], strict=True):
        np.testing.assert_allclose(as_array(result), expected, atol=5e-5, rtol=1e-5)
