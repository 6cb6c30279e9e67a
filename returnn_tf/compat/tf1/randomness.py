"""TensorFlow's random functions, drawing from the run's stateless stream while a layer is being built."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from returnn_tf.compat.active import active, require_call
from returnn_tf.tensor.tf_internals import enclosing_graphs, is_loop


def next_seed(given: int | None = None) -> tf.Tensor:
    """A seed that differs between the iterations of the code's own loops too. Equal `given` seeds draw the same."""
    call = require_call("drawing random numbers")
    seed = call.ctx.random_seed() if given is None else call.ctx.run.random_seed(f"given seed {given}")
    for graph in enclosing_graphs():
        if graph is call.graph:
            break
        if is_loop(graph):
            # Each loop, `tf.map_fn` and `tf.scan` included, has a hidden counter as its first argument.
            count = tf.cast(graph.get_operations()[0].outputs[0], tf.int64)
            seed = tf.stack([seed[0] * 1_000_003 + count, seed[1]])
    return seed


def uniform(
    shape: Any, minval: Any = 0, maxval: Any = None, dtype: Any = tf.float32, seed: Any = None, name: Any = None
) -> tf.Tensor:
    return tf.random.stateless_uniform(shape, next_seed(seed), minval, maxval, dtype, name)


def normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = tf.float32, seed: Any = None, name: Any = None
) -> tf.Tensor:
    return tf.random.stateless_normal(shape, next_seed(seed), mean, stddev, dtype, name)


def _truncated_normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = tf.float32, seed: Any = None, name: Any = None
) -> tf.Tensor:
    return tf.random.stateless_truncated_normal(shape, next_seed(seed), mean, stddev, dtype, name)


def _categorical(logits: Any, num_samples: Any, dtype: Any = None, seed: Any = None, name: Any = None) -> tf.Tensor:
    return tf.random.stateless_categorical(logits, num_samples, next_seed(seed), dtype or tf.int64, name)


def _multinomial(
    logits: Any, num_samples: Any, seed: Any = None, name: Any = None, output_dtype: Any = None
) -> tf.Tensor:
    return _categorical(logits, num_samples, output_dtype, seed, name)


def _shuffle(value: Any, seed: Any = None, name: Any = None) -> tf.Tensor:
    return tf.gather(value, tf.argsort(uniform(tf.shape(value)[:1], seed=seed)), name=name)


def _gamma(
    shape: Any, alpha: Any, beta: Any = None, dtype: Any = tf.float32, seed: Any = None, name: Any = None
) -> tf.Tensor:
    each = tf.broadcast_dynamic_shape(tf.shape(alpha), tf.shape(1 if beta is None else beta))
    return tf.random.stateless_gamma(_joined(shape, each), next_seed(seed), alpha, beta, dtype, name)


def _poisson(shape: Any, lam: Any, dtype: Any = tf.float32, seed: Any = None, name: Any = None) -> tf.Tensor:
    return tf.random.stateless_poisson(_joined(shape, tf.shape(lam)), next_seed(seed), lam, dtype, name)


def _old_poisson(lam: Any, shape: Any, dtype: Any = tf.float32, seed: Any = None, name: Any = None) -> tf.Tensor:
    return _poisson(shape, lam, dtype, seed, name)


def _crop(value: Any, size: Any, seed: Any = None, name: Any = None) -> tf.Tensor:
    return tf.image.stateless_random_crop(value, size, next_seed(seed), name)


def dropout(x: Any, rate: Any, noise_shape: Any = None, seed: Any = None, name: Any = None) -> tf.Tensor:
    if isinstance(noise_shape, list | tuple):
        noise_shape = [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(noise_shape)]
    return tf.nn.experimental.stateless_dropout(x, rate, next_seed(seed), None, noise_shape, name)


def _old_dropout(
    x: Any, keep_prob: Any = None, noise_shape: Any = None, seed: Any = None, name: Any = None, rate: Any = None
) -> tf.Tensor:
    return dropout(x, 1 - keep_prob if rate is None else rate, noise_shape, seed, name)


def _joined(shape: Any, more: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.cast(shape, tf.int32), more], 0)


def _in_layers(real: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def draw(*arguments: Any, **options: Any) -> Any:
        return (ours if active.get() else real)(*arguments, **options)

    return draw


_STATELESS: list[tuple[Any, Callable[..., Any]]] = [
    (tf.random.uniform, uniform),
    (tf.random.normal, normal),
    (tf.random.truncated_normal, _truncated_normal),
    (tf.random.categorical, _categorical),
    (tf.compat.v1.multinomial, _multinomial),
    (tf.random.shuffle, _shuffle),
    (tf.random.gamma, _gamma),
    (tf.random.poisson, _poisson),
    (tf.compat.v1.random_poisson, _old_poisson),
    (tf.image.random_crop, _crop),
    (tf.nn.dropout, dropout),
    (tf.compat.v1.nn.dropout, _old_dropout),
]
REPLACEMENTS = [(real, _in_layers(real, ours)) for real, ours in _STATELESS]
