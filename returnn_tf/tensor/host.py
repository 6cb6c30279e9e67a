"""Calls from a running graph into Python, with their exceptions kept whole."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.tensor.tf_internals import owned_by_graph

__all__ = ["call_python", "user_errors_restored"]

_raised: dict[str, Exception] = {}


def call_python(
    function: Callable[..., Sequence[Any]], inputs: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec], where: str
) -> list[tf.Tensor]:
    """`function` of NumPy arrays as an op without gradient. `where` is the place that its errors name.

    TensorFlow would bury an exception in a traceback of its own, so it travels as a failed assertion.
    """

    def guarded(*arrays: np.ndarray) -> list[Any]:
        try:
            results, failure = function(*arrays), ""
        except Exception as error:
            if isinstance(error, UserError):
                error.where.insert(0, where)
            cause = error.message if isinstance(error, UserError) else repr(error)
            _raised[key := uuid.uuid4().hex] = error
            results, failure = [np.zeros([size or 0 for size in s.shape]) for s in specs], f"{cause} ({key})"
        return [failure.encode(), *(np.asarray(x, s.dtype.as_numpy_dtype) for x, s in zip(results, specs, strict=True))]

    dtypes = [tf.string, *(spec.dtype for spec in specs)]
    inputs = [tf.stop_gradient(x) for x in inputs]
    failure, *outputs = tf.numpy_function(owned_by_graph(guarded), inputs, dtypes, stateful=False)
    failure = tf.ensure_shape(failure, [])
    with tf.control_dependencies([tf.debugging.Assert(tf.equal(failure, ""), [failure])]):
        return [tf.stop_gradient(tf.ensure_shape(x, spec.shape)) for x, spec in zip(outputs, specs, strict=True)]


@contextmanager
def user_errors_restored() -> Iterator[None]:
    """Around a run of a graph: raises the exception of a `call_python` in place of TensorFlow's error."""
    try:
        yield
    except tf.errors.OpError as error:
        if key := next((key for key in list(_raised) if key in error.message), None):
            raise _raised.pop(key) from None
        raise
