"""An optimizer's step for many parameters as one op, and the norm of all their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from returnn_tf.native_ops import _library

_Number: TypeAlias = float | tf.Tensor


class UpdateRule(NamedTuple):
    """The numbers of one step for a parameter `w` with the gradient `g`. Its slots are none, or m, v and v_max in turn.

    ```text
    g = clip(g, -clip_value, clip_value) * gradient_scale;  with drops_nonfinite, NaN and inf become 0;  g += l2 * w
    m = beta1 * m + m_gain * g
    v = beta2 * v + v_gain * g^2;  v_max = max(v_max, v), which then stands for v
    w -= decay * w + (m_rate * m + g_rate * g) / (v_scale * sqrt(v) + epsilon)
    ```

    Without a slot v there is no divisor. The defaults change nothing.

    Example:
        >>> from returnn_tf import native_ops
        >>> momentum = native_ops.UpdateRule(beta1=0.9, m_gain=1.0, m_rate=0.01)
        >>> momentum.decay
        0.0
    """

    clip_value: _Number = math.inf
    gradient_scale: _Number = 1.0
    drops_nonfinite: bool = False
    l2: _Number = 0.0
    decay: _Number = 0.0
    beta1: _Number = 1.0
    m_gain: _Number = 0.0
    beta2: _Number = 1.0
    v_gain: _Number = 0.0
    m_rate: _Number = 0.0
    g_rate: _Number = 0.0
    v_scale: _Number = 1.0
    epsilon: _Number = 0.0


@tf.autograph.experimental.do_not_convert
def update_parameters(
    params: Sequence[tf.Variable],
    gradients: Sequence[tf.Tensor],
    slots: Sequence[Sequence[tf.Variable]],
    rule: UpdateRule,
) -> None:
    """Change the `params` and their `slots` in place, in one pass over their memory.

    Args:
        params: The parameters.
        gradients: A dense gradient for each.
        slots: The optimizer's state for each: equally many variables, at most three.
        rule: The formulas and their numbers.

    Example:
        >>> from returnn_tf import native_ops
        >>> w = tf.Variable([1.0])
        >>> native_ops.update_parameters([w], [tf.constant([2.0])], [[]], native_ops.UpdateRule(g_rate=0.25))
        >>> w.numpy().tolist()
        [0.5]
    """
    if not len(params) == len(gradients) == len(slots) or len({len(own) for own in slots}) > 1:
        raise ValueError("update_parameters: each parameter needs one gradient, and as many slots as the others")
    if params and all(param.dtype == tf.float32 for param in params) and (ops := _library.ops_for(tf.float32)):
        numbers = tf.stack([each if tf.is_tensor(each) else float(each) for each in rule])
        handles = [slot.handle for own in slots for slot in own]
        ops.returnn_update([param.handle for param in params], list(gradients), handles, numbers)
    else:
        for param, gradient, own in zip(params, gradients, slots, strict=True):
            _update_with_stock_ops(param, gradient, own, rule)


@tf.autograph.experimental.do_not_convert
def global_norm(tensors: Sequence[tf.Tensor | tf.IndexedSlices]) -> tf.Tensor:
    """The Euclidean norm of all `tensors` together, as `tf.linalg.global_norm` gives it. It has no gradient.

    Example:
        >>> from returnn_tf import native_ops
        >>> float(native_ops.global_norm([tf.constant([3.0]), tf.constant([[4.0]])]))
        5.0
    """
    values = [x.values if isinstance(x, tf.IndexedSlices) else x for x in tensors]
    if not (all(x.dtype == tf.float32 for x in values) and (ops := _library.ops_for(tf.float32))):
        return tf.linalg.global_norm(values)
    norm = ops.returnn_global_norm(values)
    norm.set_shape([])
    return norm


def _update_with_stock_ops(w: tf.Variable, g: tf.Tensor, slots: Sequence[tf.Variable], rule: UpdateRule) -> None:
    g = tf.clip_by_value(g, -rule.clip_value, rule.clip_value) * rule.gradient_scale
    if rule.drops_nonfinite:
        g = tf.where(tf.math.is_finite(g), g, tf.zeros([], g.dtype))
    g += rule.l2 * w
    change = rule.g_rate * g
    if len(slots) >= 1:
        change += rule.m_rate * slots[0].assign(rule.beta1 * slots[0] + rule.m_gain * g)
    if len(slots) >= 2:
        v = slots[1].assign(rule.beta2 * slots[1] + rule.v_gain * g * g)
        if len(slots) == 3:
            v = slots[2].assign(tf.maximum(slots[2], v))
        change /= rule.v_scale * tf.sqrt(v) + rule.epsilon
    w.assign_sub(rule.decay * w + change)
