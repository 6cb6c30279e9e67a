"""Options of any layer that regularise it: noise on its parameters, and penalties on its output."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.tensor import Dim, Tensor, ops
from returnn_tf.tensor.hoisting import hoisted

if TYPE_CHECKING:
    from returnn_tf.network.context import LayerContext


def with_param_noise(ctx: LayerContext, name: str, value: tf.Tensor) -> tf.Tensor:
    """A parameter as training sees it. The noise is drawn once a step, so all iterations of a loop share it."""

    def setting(key: str) -> Any:
        given = (getattr(node.common, key) for node in ctx.node.lineage())
        return next((each for each in given if each is not None), ctx.settings[key])

    def seed(purpose: str) -> tf.Tensor:
        return ctx.run.random_seed(f"{purpose} {ctx.node.path} {name}", per_iteration=False)

    if stddev := setting("param_variational_noise"):
        with hoisted(value):
            value += tf.random.stateless_normal(value.shape, seed("noise"), stddev=stddev)
    if (rate := setting("param_dropout")) and len(value.shape) >= (setting("param_dropout_min_ndim") or 0):
        with hoisted(value):
            value = ops.dropout(Tensor(value, map(Dim, value.shape)), rate, seed("dropout")).raw
    return value


def penalize_output(ctx: LayerContext) -> None:
    """Add the penalties that the options of the source ask for."""
    x, common = ctx.get(ctx.node.sources[0]), ctx.common
    features = x.require_feature_dim()
    if common.darc1:  # Kawaguchi et al., 2017
        linear = ops.masked(x.activated.input if x.activated else x).with_last(features)
        sums = tf.reduce_sum(tf.abs(tf.reshape(linear.raw, [-1, features.size])), 0)
        ctx.run.penalties.append(common.darc1 * tf.reduce_max(sums))
    if common.spatial_smoothing:
        roughness = _roughness(ops.masked(x).with_last(features).raw, features.size or 0)
        ctx.run.penalties.append(common.spatial_smoothing * roughness)


def _roughness(values: tf.Tensor, size: int) -> tf.Tensor:
    """With the features laid out on a torus: the squared distances from the mean of the 8 neighbours."""
    width = max(each for each in range(1, math.isqrt(size) + 1) if size % each == 0)
    if width < 3:
        raise UserError(f"'spatial_smoothing' cannot lay {size} features out as an image of at least 3 by 3.")
    image = tf.reshape(values, [-1, size // width, width])
    around = tf.add_n([tf.roll(image, [down, right], [1, 2]) for down in (-1, 0, 1) for right in (-1, 0, 1)]) - image
    return tf.reduce_sum(tf.square(image - around / 8))
