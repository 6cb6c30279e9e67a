"""The product of a tensor and a matrix of weights, by whichever way is the fastest where it is built."""

from __future__ import annotations

import functools
import operator

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.nn import kernels
from returnn_tf.nn.frames import has_kernels, needed_rows
from returnn_tf.nn.weights import embedded, is_embedding, packed, should_pack
from returnn_tf.tensor import Dim, Tensor, current_run, ops
from returnn_tf.tensor.hoisting import hoisted
from returnn_tf.tensor.tf_internals import outer_graph

# Below this many weights, the ops around a faster product cost more than it saves.
_LARGE = 2**14


def linear(
    x: Tensor, weights: tf.Tensor, out_dim: Dim, bias: tf.Tensor | None = None, *, transposed: bool = False
) -> Tensor:
    """`x @ weights + bias` over the features of `x`.

    Args:
        x: Features, or labels, which select rows of `weights`.
        weights: [inputs, outputs] or, if `transposed`, [outputs, inputs].
        out_dim: The outputs. They come last in the result.
        bias: [outputs].
        transposed: Whether the outputs come first in `weights`, as in a matrix that is tied to an embedding.
    """
    run = current_run()
    if not x.sparse_dim and should_pack(weights):
        x = x.with_last(x.require_feature_dim())
        raw = packed(weights, transposed=transposed).multiply(x.raw, bias, is_real=needed_rows(x.dims[:-1]))
        return Tensor(raw, [*x.dims[:-1], out_dim], time_dim=x.time_dim, feature_dim=out_dim)
    if not x.sparse_dim and _has_many_rows(x, weights):
        x = x.with_last(x.require_feature_dim())
        raw = native_ops.affine(x.raw, weights, bias, transposed=transposed, real=needed_rows(x.dims[:-1]))
        return Tensor(raw, [*x.dims[:-1], out_dim], time_dim=x.time_dim, feature_dim=out_dim)
    if transposed and not x.sparse_dim:
        return _times_transposed(x, weights, out_dim, bias)
    if transposed:
        with hoisted(weights):
            weights = tf.transpose(weights)
    if x.sparse_dim:
        x = ops.masked(x) if run.mask_padding else x  # The padding may hold numbers that are no labels.
        if not is_embedding(weights, x.raw):
            return ops.project(x, weights, out_dim, bias)
        raw = embedded(weights, x.raw)
        return Tensor(raw if bias is None else raw + bias, [*x.dims, out_dim], time_dim=x.time_dim, feature_dim=out_dim)
    x = x.with_last(x.require_feature_dim())
    is_large = not run.site.is_scratch and weights.shape.num_elements() >= _LARGE
    if not is_large or (raw := _in_training_loop(x, weights)) is None:
        return ops.project(x, weights, out_dim, bias)
    if raw.shape.rank != len(x.dims):
        raw = tf.reshape(raw, [*map(x.width, x.dims[:-1]), out_dim.size])
    raw = raw if bias is None else tf.nn.bias_add(raw, bias)
    return Tensor(raw, [*x.dims[:-1], out_dim], time_dim=x.time_dim, feature_dim=out_dim)


def _has_many_rows(x: Tensor, weights: tf.Tensor) -> bool:
    """Whether this is a large product in float32 that is not one step of a loop. Those go to `native_ops.affine`."""
    run = current_run()
    # In training it pays sooner: oneDNN prepares the product and both its gradients anew for each shape of a batch.
    is_large = len(x.dims) >= 2 and weights.shape.num_elements() >= (_LARGE // 8 if run.train else _LARGE)
    is_plain = run.site.step is None and run.target.compute_dtype == tf.float32
    return is_large and is_plain and has_kernels(x)


def _times_transposed(x: Tensor, weights: tf.Tensor, out_dim: Dim, bias: tf.Tensor | None) -> Tensor:
    """For a few rows, a transposed copy of the weights would take longer than the product."""
    in_dim, outputs = x.require_feature_dim(), Dim(out_dim.size)
    y = ops.dot(x.with_last(in_dim), Tensor(weights, [outputs, in_dim]), [in_dim])
    raw = y.raw if bias is None else y.raw + bias
    return Tensor(raw, [*y.dims[:-1], out_dim], time_dim=x.time_dim, feature_dim=out_dim)


def _in_training_loop(x: Tensor, weights: tf.Tensor) -> tf.Tensor | None:
    """Only directly in a loop of a known length, and for as many rows in each step. Otherwise None."""
    run = current_run()
    # A CPU gains more from one product for the gradient of the weights than from 16 bits.
    pays = run.train and (run.target.compute_dtype == tf.float32 or run.target.device == "cpu")
    if not pays or len(x.dims) < 2 or run.site.beam_dim is not None:
        return None
    step, num_steps = run.site.step, run.site.num_steps
    if step is None or num_steps is None or step.graph is not tf.compat.v1.get_default_graph():
        return None
    widths = [run.width(dim) for dim in x.dims[:-1]]
    given: list[tf.Tensor] = [each for each in (weights, num_steps, *widths) if tf.is_symbolic_tensor(each)]
    if any(each.graph is not outer_graph(x.raw.graph) for each in given):
        return None
    with hoisted(*given), kernels.target_ops():
        linear_map = native_ops.LoopedLinear(weights, num_steps, functools.reduce(operator.mul, widths))
    return linear_map(tf.reshape(x.raw, [-1, weights.shape[0]]), step)
