"""What an export watches for while its ops are made: calls of Python, and which layer each op belongs to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.base.exporting import exporting
from returnn_tf.network.failures import node_in_progress
from returnn_tf.tensor import Target
from returnn_tf.tensor.tf_internals import note_of, op_callback, set_note

__all__ = ["layer_of", "ops_watched"]

_CALLS_PYTHON = "PyFunc", "PyFuncStateless", "EagerPyFunc"


@contextmanager
def ops_watched(target: Target) -> Iterator[None]:
    """In the block, making an op that would call back into Python is an error, to which the builder adds the layer.

    Whether ONNX can express an op shows only later. So for that target, each op gets a note for `layer_of`.
    """

    def watch(op_type: str | bytes, inputs: Any, attributes: Any, outputs: Any, *args: Any, **kwargs: Any) -> None:
        if (op_type.decode() if isinstance(op_type, bytes) else op_type) in _CALLS_PYTHON:
            hint = "Write it with TensorFlow ops, in place of tf.py_function or tf.numpy_function."
            raise Unavailable("it calls Python while it runs, and that cannot be exported.", hint)
        if target.ops == "onnx" and outputs and tf.is_symbolic_tensor(outputs[0]) and (node := node_in_progress()):
            set_note(outputs[0].op, "layer", node.where)

    with op_callback(watch), exporting():
        yield


def layer_of(op: tf.Operation) -> str | None:
    """The layer that has made `op`, as an error names it."""
    return note_of(op, "layer")
