"""Gradients for the ops of kernels/training_api.h, which all follow one convention.

The op for a gradient takes the inputs and attributes of the op itself, and the gradient of the result last. The
fallback takes the same arguments as the op. Second derivatives are rare, so they are the fallback's.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import input_gradients

Gradients = list[tf.Tensor | None]


def register_gradients(
    op_type: str, fallback: Callable[..., Any], attributes: Sequence[str], gradient_ops: Mapping[str, Sequence[int]]
) -> None:
    """`gradient_ops` has, for the type of each op, the inputs whose gradients it gives."""

    @tf.RegisterGradient(op_type)
    def gradient(op: tf.Operation, d_y: tf.Tensor) -> Gradients:
        found: dict[int, tf.Tensor] = {}
        for gradient_type, indices in gradient_ops.items():
            wrapper = getattr(_library.ops(), re.sub(r"(?<=.)(?=[A-Z])", "_", gradient_type).lower())
            results = wrapper(*op.inputs, d_y, **attributes_of(op, attributes))
            found.update(zip(indices, tf.nest.flatten(results), strict=True))
        return input_gradients(op, *map(found.get, range(len(op.inputs))))

    for gradient_type, indices in gradient_ops.items():
        register_second_gradients(gradient_type, fallback, attributes, indices)


def register_second_gradients(
    gradient_type: str, fallback: Callable[..., Any], attributes: Sequence[str], indices: Sequence[int]
) -> None:
    """For the op that gives the gradients of `fallback` for its inputs at `indices`."""

    @tf.RegisterGradient(gradient_type)
    def second_gradient(op: tf.Operation, *ds: tf.Tensor | None) -> Gradients:
        # Copies, so that the tapes tell apart two inputs that are the same tensor.
        *inputs, d_y = copies = [tf.identity(x) if x.dtype.is_floating else x for x in op.inputs]
        floats = [x for x in copies if x.dtype.is_floating]
        with tf.GradientTape() as outer:
            outer.watch(floats)
            with tf.GradientTape() as inner:
                inner.watch(floats)
                y = fallback(*inputs, **attributes_of(op, attributes))
            first = inner.gradient(y, [inputs[index] for index in indices], d_y)
            pairs = [(a, d) for a, d in zip(first, ds, strict=True) if a is not None and d is not None]
            firsts = [tf.convert_to_tensor(a) for a, _ in pairs]
        found = iter(outer.gradient(firsts, floats, [d for _, d in pairs]) if pairs else [None] * len(floats))
        return [next(found) if x.dtype.is_floating else None for x in copies]


def attributes_of(op: tf.Operation, names: Sequence[str]) -> dict[str, Any]:
    return {name: op.get_attr(name) for name in names}
