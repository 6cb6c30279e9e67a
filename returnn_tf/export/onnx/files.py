"""A traced function as an ONNX file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import tensorflow as tf

import returnn_tf.export.onnx.operators  # noqa: F401 (registers the translations)
from returnn_tf.base.errors import Unavailable
from returnn_tf.base.memory import collector_paused
from returnn_tf.base.outputs import write_errors_reported
from returnn_tf.export.onnx.conversion import Refusal, Translator, shape_of
from returnn_tf.export.onnx.graph import Value

__all__ = ["write_onnx"]

_MAX_SIZE = 2**30  # Protocol buffers end at twice this. A larger model has its weights in a second file.


def write_onnx(path: Path, function: Any, metadata: Mapping[str, str], *, int8: bool = False) -> None:
    """Write a concrete `function` from a dict of tensors to another. An output named like an input gets "next_"."""
    graph, ([specs], _) = Translator(int8=int8), function.structured_input_signature
    with collector_paused():
        inputs = [_input(graph, name, spec) for name, spec in sorted(specs.items())]
        outputs = dict(sorted(function.structured_outputs.items()))
        results = graph.inline(function.graph, [*inputs, *map(graph.from_tensor, function.captured_inputs)])
        for (name, like), result in sorted(
            zip(outputs.items(), results, strict=True), key=lambda x: x[0][0] != "output"
        ):
            if isinstance(result, Refusal):
                raise result.as_error()
            if not isinstance(result, Value) or like.dtype == tf.variant:
                raise Unavailable(f"an ONNX file cannot give {name!r}, which is of the type {like.dtype.name}.")
            graph.add_output(result, shape_of(like), f"next_{name}" if name in specs else name)
        model = graph.as_model(path.stem, metadata)
    is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _MAX_SIZE
    with write_errors_reported(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save_model(model, path, save_as_external_data=is_large, location=f"{path.name}.data")


def _input(graph: Translator, name: str, spec: tf.TensorSpec) -> Value:
    if not (spec.dtype.is_floating or spec.dtype.is_integer or spec.dtype.is_bool):
        raise Unavailable(f"an ONNX file cannot take {name!r}, which is of the type {spec.dtype.name}.")
    return graph.add_input(spec.dtype.as_numpy_dtype, shape_of(spec), name)
