"""Arithmetic on plain tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.compat.active import require_call
from returnn_tf.compat.tf1 import randomness
from returnn_tf.compat.tf1.initializers import Initializer, as_initializer, xavier_initializer
from returnn_tf.layers.basic.eval import HELPERS
from returnn_tf.tensor.ops import activations

__all__ = [
    "OutputWithActivation",
    "compute_sampled_logits",
    "cond",
    "cond_on_train_flag",
    "dot",
    "dropout",
    "flip_gradient",
    "get_activation_function",
    "get_global_train_flag",
    "get_initializer",
    "get_positional_encoding",
    "l1_normalized",
    "layer_norm",
    "lin_exp",
    "lin_exp_normed",
    "nan_to_num",
    "optional_add",
    "optional_mul",
    "safe_log",
    "smoothing_cross_entropy",
    "to_int32_64",
    "xavier_initializer",
]

get_activation_function = activations.activation_function
_EXACT_LOGARITHMS = {"Softmax": tf.nn.log_softmax, "Sigmoid": tf.math.log_sigmoid, "Exp": tf.identity}


def safe_log(x: tf.Tensor, eps: float = 1e-20, use_fake_grad: bool = True) -> tf.Tensor:
    """log(max(x, eps)), or the exact logarithm if `x` is a softmax, a sigmoid or an exponential."""
    if tf.is_symbolic_tensor(x) and x.op.type in _EXACT_LOGARITHMS:
        return _EXACT_LOGARITHMS[x.op.type](x.op.inputs[0])
    return activations.safe_log(x, eps, use_fake_grad)


class OutputWithActivation:
    """`y` is `act_func(x)`."""

    def __init__(
        self, x: tf.Tensor, act_func: Callable[..., tf.Tensor] | None = None, act_func_opts: Mapping | None = None
    ) -> None:
        self.x, self.act_func = x, act_func
        self.y = act_func(x, **act_func_opts or {}) if act_func else x

    def is_softmax_act_func(self) -> bool:
        return getattr(self.act_func, "__name__", "") in ("softmax", "softmax_v2")

    def get_logits(self) -> tf.Tensor:
        return self.x if self.is_softmax_act_func() else self.get_log_output()

    def get_log_output(self) -> tf.Tensor:
        return safe_log(self.y)


def get_global_train_flag() -> bool:
    return require_call("the train flag").ctx.run.train


def cond_on_train_flag(fn_train: Callable[[], Any], fn_eval: Callable[[], Any]) -> Any:
    return cond(get_global_train_flag(), fn_train, fn_eval)


def cond(pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any], name: str | None = None) -> Any:
    """`tf.cond`, which builds only one branch for a plain bool."""
    return tf.cond(pred, true_fn, false_fn) if tf.is_tensor(pred) else (true_fn if pred else false_fn)()


def dropout(
    x: tf.Tensor,
    keep_prob: Any,
    noise_shape: Any = None,
    seed: int | None = None,
    name: str | None = None,
    cond_on_train: bool = False,
    apply_correction_factor: bool = True,
) -> tf.Tensor:
    if cond_on_train and not get_global_train_flag():
        return x
    dropped = randomness.dropout(x, 1 - keep_prob, noise_shape, seed, name)
    return dropped if apply_correction_factor else dropped * keep_prob


def get_initializer(s: Any, seed: Any = None, eval_local_ns: Any = None, dtype: Any = tf.float32) -> Initializer:
    """Takes what `forward_weights_init` does. Each parameter has its own random stream, so `seed` is not needed."""
    return as_initializer(s, dtype)


def dot(a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
    """Sum over the last axis of `a` and the first of `b`, or its last with `transpose_b`."""
    if not a.shape.rank or not b.shape.rank:
        return a * b
    return tf.tensordot(a, b, [[a.shape.rank - 1], [b.shape.rank - 1 if transpose_b else 0]])


def to_int32_64(x: tf.Tensor) -> tf.Tensor:
    if not x.dtype.is_integer:
        raise UserError(f"to_int32_64 takes integers, not {x.dtype.name}.")
    return x if x.dtype == tf.int64 else tf.cast(x, tf.int32)


def optional_add(*args: Any) -> Any:
    """The sum of what is not None, or None."""
    terms = [each for each in args if each is not None]
    return functools.reduce(operator.add, terms) if terms else None


def optional_mul(*args: Any) -> Any:
    """The product, or None if a factor is None or the number 0."""
    is_nothing = not args or any(each is None or (not tf.is_tensor(each) and each == 0) for each in args)
    return None if is_nothing else functools.reduce(operator.mul, args)


def flip_gradient(x: tf.Tensor, scale: float = 1.0) -> tf.Tensor:
    return HELPERS["scale_gradient"](x, -scale)


def nan_to_num(x: tf.Tensor, nan_num: float = 0, inf_num: float = 1e30) -> tf.Tensor:
    finite = tf.where(tf.math.is_inf(x), tf.sign(x) * inf_num, x)
    return tf.where(tf.math.is_nan(x), tf.cast(nan_num, x.dtype), finite)


def l1_normalized(x: tf.Tensor, axis: int = -1, eps: float = 1e-20, is_not_negative: bool = False) -> tf.Tensor:
    size = HELPERS["maximum_with_identity_grad"](x if is_not_negative else tf.abs(x), eps)
    return size / tf.reduce_sum(size, axis, keepdims=True)


def lin_exp(x: tf.Tensor) -> tf.Tensor:
    """exp(x) below 0, and x + 1 above."""
    return tf.where(x < 0, activations.safe_exp(tf.minimum(x, 0)), x + 1)


def lin_exp_normed(x: tf.Tensor, axis: int = -1, eps: float = 1e-10) -> tf.Tensor:
    return l1_normalized(lin_exp(x), axis, eps, is_not_negative=True)


def layer_norm(x: tf.Tensor, gain: tf.Tensor, bias: tf.Tensor, axis: int, epsilon: float = 1e-6) -> tf.Tensor:
    along = [-1, *[1] * (x.shape.rank - 1 - axis % x.shape.rank)]
    gain, bias = (tf.reshape(each, along) if each.shape.rank == 1 else each for each in (gain, bias))
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, [axis], keepdims=True), bias, gain, epsilon)


def get_positional_encoding(
    num_channels: int, length: Any = None, position: Any = None, min_timescale: float = 1.0, max_timescale: float = 1e4
) -> tf.Tensor:
    """All sines, and then all cosines, on a new last axis."""
    half = num_channels // 2
    rates = min_timescale * (min_timescale / max_timescale) ** (tf.range(half, dtype=tf.float32) / max(half - 1, 1))
    angles = tf.cast(tf.range(length) if position is None else position, tf.float32)[..., None] * rates
    return tf.concat([tf.sin(angles), tf.cos(angles), tf.zeros_like(angles[..., : num_channels % 2])], -1)


def smoothing_cross_entropy(
    logits: tf.Tensor,
    labels: tf.Tensor,
    label_smoothing: float,
    *,
    vocab_size: int | None = None,
    logits_are_normalized: bool = False,
) -> tf.Tensor:
    """The KL divergence from a target that spreads `label_smoothing` over the wrong labels."""
    size = vocab_size or logits.shape[-1]
    target = tf.one_hot(tf.cast(labels, tf.int32), size, 1.0 - label_smoothing, label_smoothing / (size - 1))
    log_probs = logits if logits_are_normalized else tf.nn.log_softmax(logits)
    return tf.reduce_sum(tf.math.xlogy(target, target) - target * log_probs, -1)


def compute_sampled_logits(
    weights: tf.Tensor,
    biases: tf.Tensor,
    labels: tf.Tensor,
    inputs: tf.Tensor,
    num_sampled: int,
    num_classes: int,
    num_true: int = 1,
    sampled_values: Any = None,
    subtract_log_q: bool = True,
    remove_accidental_hits: bool = False,
    partition_strategy: str = "mod",
    name: str | None = None,
    seed: int | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The logits [rows, true + sampled] of the true `labels` [rows, true] and of a sample, and the targets for them."""
    labels = tf.reshape(tf.cast(labels, tf.int64), [-1, num_true])
    if sampled_values is None:
        sampled_values = tf.random.log_uniform_candidate_sampler(labels, num_true, num_sampled, True, num_classes, seed)
    sample, true_counts, sample_counts = map(tf.stop_gradient, sampled_values)
    sample = tf.cast(sample, tf.int64)
    true = tf.einsum("rf,rtf->rt", inputs, tf.gather(weights, labels)) + tf.gather(biases, labels)
    others = tf.matmul(inputs, tf.gather(weights, sample), transpose_b=True) + tf.gather(biases, sample)
    if remove_accidental_hits:
        others = tf.where(tf.reduce_any(tf.equal(labels[..., None], sample), 1), others.dtype.min, others)
    if subtract_log_q:
        true, others = true - tf.math.log(true_counts), others - tf.math.log(sample_counts)
    return tf.concat([true, others], 1), tf.concat([tf.ones_like(true) / num_true, tf.zeros_like(others)], 1)
