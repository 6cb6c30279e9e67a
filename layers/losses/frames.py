"""Losses that compare each frame of the output with a frame of the target."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.layers.losses.pairing import frame_errors, in_frames_of, lined_up
from returnn_tf.network import LayerContext, LossTerms, loss
from returnn_tf.network.exclusions import exclusions_behind
from returnn_tf.network.graph import Role
from returnn_tf.network.losses import by_sequence
from returnn_tf.tensor import Tensor, ops
from returnn_tf.tensor.ops.activations import with_identity_gradient

__all__ = ["as_is", "binary_cross_entropy", "cross_entropy", "generic_ce", "l1", "mean_l1", "mean_squared_error"]


@loss("ce")
def cross_entropy(
    ctx: LayerContext,
    output: Tensor,
    target: Tensor,
    *,
    input_type: str = "prob",
    label_smoothing: float = 0.0,
    label_smoothing_gaussian: bool = False,
    focal_loss_factor: float = 0.0,
    fake_upper_bound: float | None = None,
    safe_log_opts: Mapping[str, Any] | None = None,
    use_fused: bool = True,
    debug_dump: bool = False,
) -> LossTerms:
    """Cross entropy with labels or a distribution. The error is the share of frames whose best class is wrong.

    Smoothing spreads `label_smoothing` over the wrong labels, and the smoothed target's entropy is subtracted.
    With `label_smoothing_gaussian`, the target is a normal density around the label, 1 - `label_smoothing` wide.
    The focal loss is weighted by (1 - p) ** `focal_loss_factor` (Lin et al., 2017). `debug_dump` prints each p.
    """
    if input_type not in ("prob", "logits"):
        raise unknown("input_type", input_type, ["prob", "logits"])
    logits = output if input_type == "logits" else ops.logits_of(output) if use_fused else None
    scores, target = lined_up(logits or ops.log_of(output, **safe_log_opts or {}), target)

    def against(distribution: tf.Tensor) -> tf.Tensor:
        if logits:  # Its gradient is the softmax minus the distribution, as upstream's, whatever that sums to.
            return tf.nn.softmax_cross_entropy_with_logits(distribution, scores.raw)
        return -tf.reduce_sum(distribution * scores.raw, -1)

    if not target.sparse_dim:
        if label_smoothing or focal_loss_factor or debug_dump:
            raise UserError("'label_smoothing', 'focal_loss_factor' and 'debug_dump' need labels, not a dense target.")
        value = against(target.raw)
    else:
        size = scores.dims[-1].size or 0
        if logits:
            value = surprise = nn.cross_entropy(scores.raw, target.raw)
        else:
            value = surprise = -ops.gather(scores, scores.dims[-1], target).raw
        if debug_dump:
            tf.print("targets", target.raw, "probabilities", tf.exp(-surprise), summarize=-1)
        if label_smoothing and label_smoothing_gaussian:
            value = against(_normal_density(target.raw, size, 1 - label_smoothing)) - _entropy(label_smoothing, size)
        elif label_smoothing:
            # -log p of a wrong label is greater than that of the true one by the difference of their scores.
            gaps = size * ops.gather(scores, scores.dims[-1], target).raw - tf.reduce_sum(scores.raw, -1)
            value = surprise + label_smoothing / (size - 1) * gaps - _entropy(label_smoothing, size)
        if focal_loss_factor:
            value *= tf.maximum(1 - tf.exp(-surprise), 1e-20) ** focal_loss_factor
    if fake_upper_bound is not None:
        value = with_identity_gradient(tf.minimum(value, fake_upper_bound), value)
    return LossTerms(Tensor(value, scores.dims[:-1]), frame_errors(scores, target))


def _entropy(smoothing: float, size: int) -> float:
    if not 0 <= smoothing <= 1:
        raise UserError(f"'label_smoothing' is a share from 0 to 1, not {smoothing}.")
    shares = [(1 - smoothing, 1 - smoothing), (smoothing, smoothing / (size - 1))]
    return -sum(share * math.log(each) for share, each in shares if share)


def _normal_density(labels: tf.Tensor, size: int, deviation: float) -> tf.Tensor:
    distances = tf.cast(tf.range(size) - labels[..., None], tf.float32) / deviation
    return tf.exp(-0.5 * distances**2) / (deviation * math.sqrt(2 * math.pi))


@loss("generic_ce")
def generic_ce(ctx: LayerContext, output: Tensor, target: Tensor) -> LossTerms:
    """Cross entropy of positive outputs, such as those of a sigmoid, once they are divided by their sum."""
    return cross_entropy(ctx, ops.log_of(output), target, input_type="logits")


@loss("bin_ce")
def binary_cross_entropy(
    ctx: LayerContext, output: Tensor, target: Tensor, *, pos_weight: float | None = None
) -> LossTerms:
    """The output holds logits, and the target 0, 1 or a probability for each. Both results are means over features."""
    target = in_frames_of(output, Tensor(tf.cast(target.raw, output.dtype), target.dims, time_dim=target.time_dim))
    if set(target.own_dims) != set(output.own_dims):
        raise UserError(f"the target {target} must have one value for each of the output {output}.")
    output = ops.ensure_dims(output, *target.batch_dims)
    wanted = ops.expand_to(target, output.dims).raw
    value = tf.nn.weighted_cross_entropy_with_logits(wanted, output.raw, 1.0 if pos_weight is None else pos_weight)
    wrong = tf.cast(tf.not_equal(output.raw > 0, wanted > 0.5), value.dtype)
    terms = [output.with_raw(each) for each in (value, wrong)]
    score, error = (ops.reduce(x, "mean", [output.feature_dim]) if output.feature_dim else x for x in terms)
    return LossTerms(score, error)


@loss("mse")
def mean_squared_error(ctx: LayerContext, output: Tensor, target: Tensor) -> LossTerms:
    """The squared difference, averaged over the features. Labels count as one-hot vectors."""
    return _distance(output, target, lambda difference: tf.reduce_mean(tf.square(difference), -1))


@loss("l1")
def l1(ctx: LayerContext, output: Tensor, target: Tensor) -> LossTerms:
    """The absolute difference, summed over the features."""
    return _distance(output, target, lambda difference: tf.reduce_sum(tf.abs(difference), -1))


@loss("mean_l1")
def mean_l1(ctx: LayerContext, output: Tensor, target: Tensor) -> LossTerms:
    """The absolute difference, averaged over the features."""
    return _distance(output, target, lambda difference: tf.reduce_mean(tf.abs(difference), -1))


def _distance(output: Tensor, target: Tensor, norm: Callable[[tf.Tensor], tf.Tensor]) -> LossTerms:
    output, target = lined_up(output, target)
    wanted = tf.one_hot(target.raw, output.dims[-1].size) if target.sparse_dim else tf.cast(target.raw, output.dtype)
    return LossTerms(Tensor(norm(output.raw - wanted), output.dims[:-1]), frame_errors(output, target))


@loss("as_is")
def as_is(ctx: LayerContext, output: Tensor, *, as_error: bool = False) -> LossTerms:
    """The output itself: as a score to minimise, or as an error that is only reported."""
    if ctx.node.role is Role.LOSS and (exclusions := exclusions_behind(output)):
        output = by_sequence(ctx, ctx.node.sources[0], exclusions)
    return LossTerms(error=output) if as_error else LossTerms(score=output)
