"""An rf Conformer in ONNX Runtime: our export beside upstream RETURNN's from PyTorch, with the same parameters."""

from __future__ import annotations

import argparse
import copy
import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from timing import best_times, format_ms, print_table, run_process

# The front end has strides and no pooling, on which the export from PyTorch fails.
CONFIG = """#!rnn.py
import returnn.frontend as rf
from returnn.frontend.encoder.conformer import ConformerConvSubsample, ConformerEncoder
from returnn.tensor import Dim, Tensor, batch_dim

backend, behavior_version, load = "torch", 21, "model.pt"
time = Dim(Tensor("time", [batch_dim], dtype="int32"))
features, labels = Dim(80, name="features"), Dim(1025, name="labels")
extern_data = {{"data": {{"dims": [batch_dim, time, features], "dtype": "float32"}}}}

class Model(rf.Module):
    def __init__(self):
        channels = [Dim(32, name="conv1"), Dim(64, name="conv2"), Dim(64, name="conv3")]
        front = ConformerConvSubsample(
            features, out_dims=channels, filter_sizes=[(3, 3)] * 3, strides=[(1, 2), (3, 1), (2, 1)]
        )
        self.encoder = ConformerEncoder(
            features, Dim({size}, name="model"), ff_dim=Dim(4 * {size}, name="ff"), input_layer=front,
            num_layers={layers}, num_heads={size} // 64, conv_kernel_size=31, conv_norm=rf.LayerNorm,
        )
        self.logits = rf.Linear(self.encoder.out_dim, labels)

def get_model(**_):
    return Model()

def forward_step(*, model, extern_data, **_):
    encoded, out_time = model.encoder(extern_data["data"], in_spatial_dim=time)
    rf.log_softmax(model.logits(encoded), axis=labels).mark_as_default_output(shape=[batch_dim, out_time, labels])
"""

# RETURNN's package lacks its export tool. This hands the same step to the exporter that the tool uses.
UPSTREAM = """
import runpy, torch
import returnn.frontend as rf
from returnn.tensor import TensorDict
from returnn.torch.frontend.bridge import rf_module_to_pt_module
from returnn.util.basic import BehaviorVersion

rf.select_backend_torch()
config = runpy.run_path("model.config")
BehaviorVersion.set(config["behavior_version"])
model = config["get_model"]()

class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = rf_module_to_pt_module(model)

    def forward(self, data, lengths):
        inputs = TensorDict()
        inputs.update(config["extern_data"], auto_convert=True)
        sizes = {"data:size0": (torch.tensor(0) + data.shape[0]).int(), "data:size1": lengths}
        inputs.assign_from_raw_tensor_dict_({"data": data, **sizes})
        rf.init_forward_step_run_ctx()
        config["forward_step"](model=model, extern_data=inputs)
        return rf.get_run_ctx().outputs["output"].raw_tensor

step = Step().eval()
torch.save({"model": step.model.state_dict(), "epoch": 1, "step": 1}, "model.pt")
with torch.no_grad():
    torch.onnx.export(
        step, (torch.randn(3, 61, 80), torch.tensor([61, 40, 52], dtype=torch.int32)), "upstream.onnx",
        input_names=["data", "data_lengths"], output_names=["output"], opset_version=17, dynamo=False,
        dynamic_axes={"data": [0, 1], "data_lengths": [0], "output": [0, 1]},
    )
"""
# Upstream's file fails unless the front end's strides divide the number of frames.
BATCHES = {"1 x 3 s": [300], "1 x 15 s": [1500], "8 x 4 to 8 s": list(range(840, 400, -60))}


def mend_shapes(path: Path) -> None:
    """PyTorch's exporter joins RETURNN's int32 sizes with its own int64 ones, and ONNX Runtime refuses such a file."""
    model = onnx.load(path)
    types = {x.name: x.type.tensor_type.elem_type for x in onnx.shape_inference.infer_shapes(model).graph.value_info}
    nodes = []
    for node in model.graph.node:
        is_shape = node.op_type == "Concat" and onnx.TensorProto.INT64 in map(types.get, node.input)
        for index, name in enumerate(node.input):
            if (is_shape or (node.op_type == "Slice" and index)) and types.get(name) != onnx.TensorProto.INT64:
                node.input[index] = f"{name}/as_int64_{len(nodes)}"
                nodes.append(onnx.helper.make_node("Cast", [name], [node.input[index]], to=onnx.TensorProto.INT64))
        nodes.append(copy.deepcopy(node))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    onnx.save(model, path)


def export_all(folder: Path, size: int, layers: int) -> None:
    (folder / "model.config").write_text(CONFIG.format(size=size, layers=layers))
    run_process([sys.executable, "-c", UPSTREAM], cwd=folder)
    mend_shapes(folder / "upstream.onnx")
    ours = """import returnn_tf
model = returnn_tf.load("model.config")
for weights in ("float32", "int8"):
    model.export(weights, format="onnx", weights=weights, rasr=False, overwrite=True)"""
    run_process([sys.executable, "-c", ours], cwd=folder)


def compare(folder: Path, threads: int, rounds: int) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    files = {"upstream": "upstream.onnx", "ours": "float32/model.onnx", "ours, int8": "int8/model.onnx"}
    sessions = {name: onnxruntime.InferenceSession(folder / file, options) for name, file in files.items()}
    rows = []
    for title, lengths in BATCHES.items():
        data = np.random.default_rng(0).normal(size=(len(lengths), max(lengths), 80)).astype("float32")
        inputs = {"data": data, "data_lengths": np.array(lengths, np.int32)}
        calls = {name: functools.partial(each.run, ["output"], inputs) for name, each in sessions.items()}
        difference = np.abs(calls["ours"]()[0][0] - calls["upstream"]()[0][0]).max()
        if not difference < 1e-3:
            sys.exit(f"{title}: the two exports differ by {difference:.2g}.")
        times = best_times(calls, rounds=rounds)
        ratios = [f"{times['upstream'] / times[name]:.2f}" for name in ("ours", "ours, int8")]
        rows.append([title, *map(format_ms, times.values()), *ratios])
    print_table(["Batch", *(f"{name}, ms" for name in files), "Speed-up", "With int8"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256, help="of the model's frames")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--threads", type=int, default=1, help="of ONNX Runtime; 1 is RASR's default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the files here, and time those that it has")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        if not (folder / "int8").exists():
            folder.mkdir(exist_ok=True)
            export_all(folder, arguments.size, arguments.layers)
        compare(folder, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
