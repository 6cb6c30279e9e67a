"""Activation functions, gates and dropout, each in one pass over the real frames."""

from __future__ import annotations

from collections.abc import Collection

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.nn.frames import has_kernels, needed_rows
from returnn_tf.tensor import Dim, Tensor, current_run, ops
from returnn_tf.tensor.tf_internals import replace_input, set_attribute

KERNEL_ACTIVATIONS: dict[str | None, str] = {
    **{name: name for name in ("identity", "relu", "relu_square", "sigmoid", "tanh", "swish", "gelu")},
    None: "identity",
    "silu": "swish",
    "gelu3": "gelu",
}
"""The activations that the native ops have, by the names that layers give them."""
_SEVERAL_STOCK_OPS = ("relu_square", "swish", "gelu")


def activate(x: Tensor, name: str | None) -> Tensor:
    """`ops.activate`, as one op where TensorFlow would take several."""
    if not name or KERNEL_ACTIVATIONS.get(name) not in _SEVERAL_STOCK_OPS or not _has_rows(x):
        return ops.activate(x, name)
    raw = native_ops.pointwise(x.raw, KERNEL_ACTIVATIONS[name], real=needed_rows(x.dims[:-1]))
    return x.with_raw(raw).with_activated(name, x)


def gate(x: Tensor, dim: Dim, out_dim: Dim, activation: str | None, gate_activation: str | None) -> Tensor:
    """A gated linear unit: the `activation` of the first half of `dim`, times the `gate_activation` of the second."""
    like = x.with_renamed({dim: out_dim})
    if dim is x.dims[-1] and {activation, gate_activation} <= KERNEL_ACTIVATIONS.keys() and _has_rows(x):
        names = KERNEL_ACTIVATIONS[activation], KERNEL_ACTIVATIONS[gate_activation]
        return Tensor.of(like, native_ops.gate(x.raw, *names, real=needed_rows(x.dims[:-1])))
    values, gates = (Tensor.of(like, half) for half in tf.split(x.raw, 2, x.axis(dim)))
    return values.with_raw(ops.activate(values, activation).raw * ops.activate(gates, gate_activation).raw)


def dropout(
    x: Tensor,
    rate: float,
    seed: tf.Tensor | None,
    dims: Collection[Dim] | None = None,
    *,
    scale: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + scale * ops.dropout(x, rate, seed, dims)`. The native op draws the same mask, but never stores it.

    If `x` came out of an activation function, that op computes the activation too. TensorFlow then drops the earlier
    one, unless something else reads it.

    Args:
        x: The input.
        rate: The share to drop.
        seed: For the mask. A rate of 0 needs none.
        dims: Those over which the mask varies; by default all.
        scale: A factor.
        residual: A tensor with the dims of `x`, whose order the result takes.
    """
    x = x.transposed(residual.dims) if residual else x
    varied = tuple(dim for dim in x.dims if dims is None or dim in dims)
    if not (0 <= rate < 1 and varied in (x.dims, x.dims[-1:]) and _has_rows(x)):
        y = (ops.dropout(x, rate, seed, dims) if rate else x).raw
        y = y if scale == 1 else y * scale
        return x.with_raw(residual.raw + y if residual else y)
    source, activation = _before_activation(x)
    raw = native_ops.pointwise(
        source,
        activation,
        rate=rate,
        seed=seed,
        shares_mask=varied != x.dims,
        scale=scale,
        residual=residual and residual.raw,
        real=needed_rows(x.dims[:-1]),
    )
    if source is not x.raw:
        _ops_reading_past(x).append((raw.op, source))
    if residual is None and tf.is_symbolic_tensor(raw):

        def with_residual(other: tf.Tensor) -> tf.Tensor:
            return dropout(x, rate, seed, dims, scale=scale, residual=x.with_raw(other)).raw

        current_run().memo(("dropout behind", raw.ref()), lambda: with_residual)
    return x.with_raw(raw)


def add(a: Tensor, b: Tensor) -> Tensor:
    """`a + b`. If either came out of the native dropout, one op computes that again, with the other as its residual."""
    for dropped, other in (b, a), (a, b):
        is_here = tf.is_symbolic_tensor(dropped.raw) and dropped.raw.graph is tf.compat.v1.get_default_graph()
        is_alike = is_here and (dropped.dims, dropped.dtype) == (other.dims, other.dtype) and has_kernels(dropped)
        if is_alike and (with_residual := current_run().memo(("dropout behind", dropped.raw.ref()), lambda: None)):
            raw = with_residual(other.raw)
            _ops_reading_past(dropped).append((raw.op, None))
            return a.with_raw(raw)
    return ops.elementwise(tf.add, a, b)


def undo_fusions(x: Tensor) -> None:
    """Let the ops that compute the activation or dropout `x` again read `x` itself, as a gradient for it needs."""
    for op, source in _ops_reading_past(x) if tf.is_symbolic_tensor(x.raw) else ():
        if source is None:
            set_attribute(op, "rate", tf.compat.v1.AttrValue(f=0))
            set_attribute(op, "scale", tf.compat.v1.AttrValue(f=1))
        elif op.inputs[0] is not source:
            continue  # It reads a later layer by now, which leads back to `x`.
        replace_input(op, 0, x.raw)
        set_attribute(op, "activation", tf.compat.v1.AttrValue(i=0))  # the identity


def _ops_reading_past(x: Tensor) -> list[tuple[tf.Operation, tf.Tensor | None]]:
    """Each with the input of the activation `x`, or with None if `x` is a dropout."""
    return current_run().memo(("ops reading past", x.raw.ref()), list)


def _has_rows(x: Tensor) -> bool:
    """Whether `x` is for the kernels, which work row by row and so need features last."""
    return bool(x.dims) and (x.dims[-1].size or 0) > 1 and has_kernels(x)


def _before_activation(x: Tensor) -> tuple[tf.Tensor, str]:
    """Values and the activation that makes `x` of them. One that has run already, or outside this loop, stays."""
    if x.activated and x.activated.name in KERNEL_ACTIVATIONS and tf.is_symbolic_tensor(x.raw):
        source = x.activated.input
        if source.dims == x.dims and x.raw.graph is tf.compat.v1.get_default_graph():
            return source.raw, KERNEL_ACTIVATIONS[x.activated.name]
    return x.raw, "identity"
