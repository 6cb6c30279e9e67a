"""The ops that the doctor runs, with inputs of the sizes that real models have."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from returnn_tf import native_ops

__all__ = ["Workload", "workloads"]


class Workload(NamedTuple):
    """`function(*inputs())` gives one tensor. `cuda_kernel` is its name in RETURNN_TF_CUDA, if it has one."""

    title: str
    function: Callable[..., tf.Tensor]
    inputs: Callable[[], list[np.ndarray]]
    cuda_kernel: str | None = None


def workloads(*, is_quick: bool) -> list[Workload]:
    """With `is_quick`, sizes are a sixteenth."""

    def workload(
        name: str, function: Callable[..., tf.Tensor], inputs: Callable[..., list[np.ndarray]], **sizes: int
    ) -> Workload:
        values = [max(size // 16, 2) if is_quick else size for size in sizes.values()]
        title = f"{name} ({', '.join(sizes)}) = ({', '.join(map(str, values))})"
        return Workload(title, function, functools.partial(inputs, *values), None if name == "attention" else name)

    return [
        workload("lstm", _lstm, _lstm_inputs, T=500, B=32, H=512),
        workload("lstm", _lstm, _lstm_inputs, T=500, B=32, H=1024),
        workload("ctc_loss", native_ops.ctc_loss, _ctc_inputs, T=183, B=90, V=10241, L=40),
        workload("rnnt_loss", native_ops.rnnt_loss, _rnnt_inputs, B=16, T=200, L=40, V=1024),
        workload("attention", _attention, _attention_inputs, B=32, T=400, D=64),
        workload("edit_distance", native_ops.edit_distance, _edit_inputs, B=256, L=200),
    ]


def _lstm(x: tf.Tensor, w_input: tf.Tensor, w_recurrent: tf.Tensor, bias: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    return native_ops.lstm_layer(x, w_input, w_recurrent, bias, lengths)[0]


def _lstm_inputs(frames: int, batch: int, units: int) -> list[np.ndarray]:
    x, weights, bias = _normal((frames, batch, units), (2, units, 4 * units), (4 * units,))
    return [x, *(weights * np.float32(units**-0.5)), bias, _lengths(batch, frames)]


def _ctc_inputs(frames: int, batch: int, classes: int, labels: int) -> list[np.ndarray]:
    targets = _labels(classes - 1, batch, labels)
    return [*_normal((frames, batch, classes)), _lengths(batch, frames), targets, _lengths(batch, labels)]


def _rnnt_inputs(batch: int, frames: int, labels: int, classes: int) -> list[np.ndarray]:
    targets = _labels(classes - 1, batch, labels)
    return [*_normal((batch, frames, labels + 1, classes)), _lengths(batch, frames), targets, _lengths(batch, labels)]


def _attention(query: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    return native_ops.attention(query, keys, values, lengths, lengths, scale=query.shape[-1] ** -0.5)


def _attention_inputs(batch: int, frames: int, size: int) -> list[np.ndarray]:
    return [*_normal(*[(batch, frames, 8, size)] * 3), _lengths(batch, frames)]


def _edit_inputs(batch: int, labels: int) -> list[np.ndarray]:
    a, b = _labels(4, 2, batch, labels)
    return [a, _lengths(batch, labels), b, _lengths(batch, labels)]


def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _labels(classes: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(classes, size=shape, dtype=np.int32)


def _lengths(batch: int, longest: int) -> np.ndarray:
    """Uneven, as in a batch of sorted sequences."""
    return np.linspace(longest, 0.9 * longest, batch).astype(np.int32)
