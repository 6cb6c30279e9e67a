"""What a graph is built for, and where in it a layer stands. `returnn_tf.nn` chooses its kernels by these two."""

from __future__ import annotations

import dataclasses
from typing import Literal

import tensorflow as tf

from returnn_tf.tensor.dim import Dim


def _visible_device() -> Literal["cpu", "gpu"]:
    return "gpu" if tf.config.get_visible_devices("GPU") else "cpu"


@dataclasses.dataclass(frozen=True)
class Target:
    """What a build is for. The default is to run in this process, as fast as possible and in float32.

    Args:
        device: Where the graph will run. By default on a GPU if TensorFlow sees one.
        ops: Which ops it may hold. "native" takes ours wherever they are faster, and "stock" none of them. "rasr"
            takes only those without which a layer would be far slower, so that most graphs need no library.
            "xla" takes the same ones, and leaves all else for XLA to fuse.
            "onnx" is "stock", with marks on the calls for which ONNX has an operator.
        compute_dtype: The type of matrix products and convolutions. All else stays float32.
        keeps_packed_weights: Whether what depends on parameters alone is computed once, and kept between calls.
        weights: The type of the weights in products without a gradient, on a CPU. "auto" is the smallest that loses
            nothing.

    Example:
        >>> from returnn_tf.tensor import Target
        >>> Target(device="cpu", ops="stock").compute_dtype
        tf.float32
    """

    device: Literal["cpu", "gpu"] = dataclasses.field(default_factory=_visible_device)
    ops: Literal["native", "rasr", "xla", "stock", "onnx"] = "native"
    compute_dtype: tf.DType = tf.float32
    keeps_packed_weights: bool = False
    weights: Literal["auto", "float32", "bfloat16", "int8"] = "auto"

    @property
    def rounds_weights(self) -> bool:
        """Whether the type of the weights may change results."""
        return self.weights in ("bfloat16", "int8")


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """The place in a graph that is being built. The default is outside all loops.

    Args:
        is_scratch: Whether the ops only serve to find shapes, and never run.
        step: In one step of a loop, the number of steps before it.
        num_steps: How many steps that loop takes, if that is known before it starts.
        is_search: Whether that loop is a search.
        beam_dim: The hypotheses of that search, where no dim says by its kind that it is a beam.
        context_frames: In a step of a stream, how many frames at the start are only there for later ones to read.
    """

    is_scratch: bool = False
    step: tf.Tensor | None = None
    num_steps: int | tf.Tensor | None = None
    is_search: bool = False
    beam_dim: Dim | None = None
    context_frames: tf.Tensor | None = None
