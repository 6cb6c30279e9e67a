"""Dims, tensors that carry them, and the run context. The operations on them are in `returnn_tf.tensor.ops`."""

from returnn_tf.tensor.dim import Dim, DimKind, batch_dim
from returnn_tf.tensor.run import LossValue, RunContext, current_run
from returnn_tf.tensor.target import Target
from returnn_tf.tensor.template import Template, feed_spec, lengths_key
from returnn_tf.tensor.tensor import Tensor

__all__ = [
    "Dim",
    "DimKind",
    "LossValue",
    "RunContext",
    "Target",
    "Template",
    "Tensor",
    "batch_dim",
    "current_run",
    "feed_spec",
    "lengths_key",
]
