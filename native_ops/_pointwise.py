"""Activation functions in one pass with what follows them: dropout, a residual connection, or a gate."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments, input_gradients
from returnn_tf.native_ops._gradients import Gradients, attributes_of, register_gradients, register_second_gradients
from returnn_tf.native_ops.fallbacks import rows as fallback

_NUMBERS = {name: number for number, name in enumerate(fallback.ACTIVATIONS)}
_ATTRIBUTES = ["shares_mask", "activation", "rate", "scale"]


@tf.autograph.experimental.do_not_convert
def pointwise(
    x: tf.Tensor,
    activation: str = "identity",
    *,
    rate: float = 0.0,
    seed: tf.Tensor | None = None,
    shares_mask: bool = False,
    scale: float = 1.0,
    residual: tf.Tensor | None = None,
    real: tf.Tensor | None = None,
) -> tf.Tensor:
    """`residual + scale * dropout(activation(x))`. The gradient draws the mask again, so it is never stored.

    Args:
        x: [..., F].
        activation: "identity", "relu", "relu_square", "sigmoid", "tanh", "swish" or "gelu".
        rate: The share to drop: those values for which `tf.random.stateless_uniform` draws less.
        seed: For that function; int64 [2].
        shares_mask: Whether one mask over the features serves all rows.
        scale: A factor.
        residual: [..., F].
        real: As for `affine`. The padded rows of `residual` pass through.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.pointwise(tf.constant([-1.0, 4.0]), "relu", scale=0.5, residual=tf.ones([2])).numpy().tolist()
        [1.0, 3.0]
    """
    if not 0 <= rate < 1 or (rate and seed is None):
        raise ValueError(f"pointwise: rate is {rate}, but must be 0 or, with a seed, between 0 and 1")
    args = Arguments("pointwise")
    seed = tf.convert_to_tensor(seed if rate else [], tf.int64)
    inputs = args.floats("x", x, "* F"), seed, args.ints_or_empty("real", real, "R")
    number = _number("pointwise", activation)
    options: dict[str, Any] = {"shares_mask": shares_mask, "activation": number, "rate": rate, "scale": scale}
    ops = _library.ops_for(args.dtype)
    if residual is None:
        return args.shaped((ops.returnn_pointwise if ops else fallback.pointwise)(*inputs, **options), "* F")
    residual = args.floats("residual", residual, "* F")
    y = ops.returnn_residual(*inputs, residual, **options) if ops else residual + fallback.pointwise(*inputs, **options)
    return args.shaped(y, "* F")


@tf.autograph.experimental.do_not_convert
def gate(x: tf.Tensor, activation: str, gate_activation: str, *, real: tf.Tensor | None = None) -> tf.Tensor:
    """A gated linear unit, [..., 2F] -> [..., F]: `activation` of the first half times `gate_activation` of the second.

    The activations are those of `pointwise`, and `real` is as for `affine`.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.gate(tf.constant([4.0, 6.0, 0.0, 0.0]), "identity", "sigmoid").numpy().tolist()
        [2.0, 3.0]
    """
    args = Arguments("gate")
    inputs = args.floats("x", x, "* 2F"), args.ints_or_empty("real", real, "R")
    numbers = {"activation": _number("gate", activation), "gate_activation": _number("gate", gate_activation)}
    ops = _library.ops_for(args.dtype)
    return args.shaped((ops.returnn_gate if ops else fallback.gate)(*inputs, **numbers), "* F")


def _number(op: str, activation: str) -> int:
    if activation not in _NUMBERS:
        raise ValueError(f"{op}: the activation is {activation!r}, but must be one of {', '.join(_NUMBERS)}")
    return _NUMBERS[activation]


@tf.RegisterGradient("ReturnnPointwise")
@tf.RegisterGradient("ReturnnResidual")
def _gradient(op: tf.Operation, d_y: tf.Tensor) -> Gradients:
    (x, seed, real, *residual), options = op.inputs, attributes_of(op, _ATTRIBUTES)
    d_y = tf.convert_to_tensor(d_y)
    # Where the slope does not need `x`, it is not kept for the gradient, and the result can take over its memory.
    if options["activation"] == _NUMBERS["identity"]:
        x = d_y
    elif options["activation"] == _NUMBERS["relu"] and options["scale"] > 0 and not residual:
        x = op.outputs[0]
    d_x = _library.ops().returnn_pointwise_grad(x, seed, real, d_y, **options)
    return input_gradients(op, d_x, None, None, *(d_y for _ in residual))


register_second_gradients("ReturnnPointwiseGrad", fallback.pointwise, _ATTRIBUTES, [0])
register_gradients("ReturnnGate", fallback.gate, ["activation", "gate_activation"], {"ReturnnGateGrad": [0]})
