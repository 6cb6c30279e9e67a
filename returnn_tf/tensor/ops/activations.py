"""Activation functions by the names and formulas that configs use."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import unknown
from returnn_tf.tensor.tensor import Tensor


def with_identity_gradient(value: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """`value`, a clipped `x`, with the gradient passed to `x` as if nothing had been clipped."""
    finite = tf.where(tf.math.is_finite(x), x, tf.zeros((), x.dtype))
    return tf.stop_gradient(value) + (finite - tf.stop_gradient(finite))


def safe_log(x: tf.Tensor, eps: float = 1e-20, use_fake_grad: bool = True) -> tf.Tensor:
    """log(max(x, eps)). With `use_fake_grad`, values below `eps` still get a gradient."""
    clipped = tf.maximum(x, eps)
    return tf.math.log(with_identity_gradient(clipped, x) if use_fake_grad else clipped)


def safe_exp(x: tf.Tensor, eps: float = 1e-20) -> tf.Tensor:
    """exp(x), held between `eps` and its inverse."""
    return tf.exp(with_identity_gradient(tf.clip_by_value(x, math.log(eps), -math.log(eps)), x))


_OWN: dict[str, Callable[..., tf.Tensor]] = {
    "identity": lambda x: x,
    "none": lambda x: x,
    "safe_log": safe_log,
    "safe_exp": safe_exp,
    "gelu2": lambda x: x * tf.sigmoid(1.702 * x),
    "gelu3": tf.nn.gelu,
    "neg": tf.negative,
    "relu_square": lambda x: tf.square(tf.nn.relu(x)),
}
_LOGARITHMS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "softmax": tf.nn.log_softmax,
    "sigmoid": tf.math.log_sigmoid,
    "exp": lambda x: x,
}
_WORD = re.compile(r"(?<![\w.])[A-Za-z_]\w*")


def activation_function(name: str) -> Callable[..., tf.Tensor]:
    """A function of `tf.nn` or `tf.math`, arithmetic on them ("5 * sigmoid"), or Python in `x` ("tf.sin(2 * x)")."""
    if name.isidentifier():
        found = _OWN.get(name) or getattr(tf.nn, name, None) or getattr(tf.math, name, None) or getattr(tf, name, None)
        if not callable(found):
            raise unknown("activation", name, [*_OWN, *(n for n in dir(tf.nn) + dir(tf.math) if n[0] != "_")])
        return found
    if "(" in name:
        return lambda x: eval(name, {"tf": tf, "x": x})
    functions = {word: activation_function(word) for word in _WORD.findall(name)}
    return lambda x: eval(name, {word: function(x) for word, function in functions.items()})


def activate(x: Tensor, name: str | None, **options: Any) -> Tensor:
    """Apply the activation `name`. A softmax goes over the last axis."""
    if not name:
        return x
    y = x.with_raw(activation_function(name)(x.raw, **options))
    return y if options or not y.raw.dtype.is_floating else y.with_activated(name, x)


def log_of(x: Tensor, **options: Any) -> Tensor:
    """log(x): exact if `x` came out of a softmax, a sigmoid or an exponential, and otherwise by `safe_log`."""
    if x.activated and x.activated.name in _LOGARITHMS:
        source = x.activated.input
        return source.with_raw(_LOGARITHMS[x.activated.name](source.raw))
    return x.with_raw(safe_log(x.raw, **options))


def logits_of(x: Tensor) -> Tensor | None:
    """What `x` is the softmax of, over its features, if that is known."""
    if x.activated and x.activated.name == "softmax" and x.activated.input.dims[-1] is x.feature_dim:
        return x.activated.input
    return None
