"""Write what upstream's PyTorch back end gives for `rf_models.py`. Run it by hand, where upstream is installed."""

import json
import types
from pathlib import Path

import numpy as np
import returnn.frontend as upstream
import torch
from returnn import tensor
from returnn.frontend.decoder import transformer as decoder
from returnn.frontend.encoder import conformer, conformer_v2, e_branchformer, transformer
from returnn.util.basic import BehaviorVersion
from rf_models import MODELS, Inputs, as_array, parameter_value

RECORDING = Path(__file__).with_name("rf_models.json")


def record(rf, model):
    BehaviorVersion._reset()
    BehaviorVersion.set(model.version)
    rf.init_train_step_run_ctx(train_flag=model.train)
    inputs = Inputs(rf)
    module, call = model.make(rf, inputs, **model.options)
    shapes = {name: list(parameter.batch_shape) for name, parameter in module.named_parameters()}
    for name, parameter in module.named_parameters():
        parameter.raw_tensor.copy_(torch.tensor(parameter_value(name, shapes[name])))
    results = call(inputs)
    arrays = map(as_array, results if isinstance(results, list) else [results])
    return {"parameters": shapes, "results": [np.round(array.astype(float), 5).tolist() for array in arrays]}


if __name__ == "__main__":
    upstream.select_backend_torch()
    modules = decoder, transformer, conformer, conformer_v2, e_branchformer, tensor, upstream
    names = {name: value for module in modules for name, value in vars(module).items()}
    names["EBranchformerMerge"] = e_branchformer.Merge
    with torch.no_grad():
        found = {name: record(types.SimpleNamespace(**names), model) for name, model in MODELS.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(entry, separators=(',', ':'))}" for name, entry in found.items())
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")
