"""Layer and batch normalisation."""

from __future__ import annotations

import functools
from typing import TypeVar

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.graph import Node, Role
from returnn_tf.network.initializers import InitSpec
from returnn_tf.tensor import Dim, Tensor, batch_dim, ops

T = TypeVar("T")
_STATISTICS = {"mean": 0, "variance": 1}
_BOTH = Dim(2, name="mean and variance")


@layer("layer_norm")
def layer_norm(ctx: LayerContext, x: Tensor, *, epsilon: float = 1e-6) -> Tensor:
    """Zero mean and unit variance over the features of each frame, then a learned scale and bias."""
    dim = x.require_feature_dim()
    return nn.layer_norm(x, dim, ctx.param("scale", [dim], 1), ctx.param("bias", [dim], 0), epsilon)


@layer("weighted_layer_norm")
def weighted_layer_norm(
    ctx: LayerContext, x: Tensor, *, scale: Tensor, bias: Tensor | None = None, epsilon: float = 1e-6, rms: bool = False
) -> Tensor:
    """`layer_norm` along the one axis of the layer `scale`. With `rms`, the mean is not subtracted."""
    if len(scale.dims) != 1 or scale.dims[0].size is None:
        raise UserError(f"'scale' needs one axis, of a fixed size, but is {scale}.")
    dim, norm = ops.find_dim(x, scale.dims[0]), nn.rms_norm if rms else nn.layer_norm
    return norm(x, dim, scale.raw, bias and bias.raw_as([dim]), epsilon)


@layer("weighted_batch_norm", whole_sequences=True)
def weighted_batch_norm(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: ops.AxisSpec = "F",
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-3,
    use_mask: bool = True,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    momentum: float = 0.1,
    unbiased: bool = False,
) -> Tensor:
    """`batch_norm` as in training, with layers as `scale` and `bias`.

    Given the running `mean` and `variance`, it has their next values as parts of the same names. These take the
    batch's with the weight `momentum`, unless it is empty or not finite. `unbiased` applies to that variance alone.
    """
    dim = ops.find_dim(x, axis)
    y, batch = nn.batch_norm(x, dim, scale and scale.raw, bias and bias.raw, epsilon, use_mask=use_mask)
    if mean and variance:

        def factors() -> tuple[tf.Tensor, tf.Tensor]:
            return momentum * tf.minimum(batch.count, 1), batch.count / tf.maximum(batch.count - 1, 1)

        weight, correction = ctx.run.memo(("batch norm factors", batch.count.ref(), momentum), factors)
        is_usable = tf.math.is_finite(batch.mean)
        samples = batch.mean, batch.variance * correction if unbiased else batch.variance
        for part, running, sample in zip(_STATISTICS, (mean, variance), samples, strict=True):
            moved = running.raw + weight * (sample - running.raw)
            ctx.provide(part, running.with_raw(tf.where(is_usable, moved, running.raw)))
    return y


@layer("batch_norm")
def batch_norm(
    ctx: LayerContext,
    x: Tensor,
    *,
    use_shift: bool = True,
    use_std: bool = True,
    use_sample: float = 0.0,
    force_sample: bool = False,
    momentum: float | None = None,
    epsilon: float = 1e-3,
    update_sample_only_in_training: bool | None = None,
    delay_sample_update: bool | None = None,
    param_version: int | None = None,
    gamma_init: InitSpec = 1.0,
    beta_init: InitSpec = 0.0,
    masked_time: bool = True,
    axes: ops.AxisSpec = "F",
    fused: bool = False,
    fused_bn: bool = False,
) -> Tensor:
    """Zero mean and unit variance of each feature: over the batch in training, and otherwise by running statistics.

    `momentum` is the weight of the new batch in those, and `use_sample` their share in training. Options that are
    None here have defaults that change with behaviour version 12. `axes` names the one axis with statistics
    of its own. `fused` and `fused_bn` ask for a kernel, and change no result.

    With `force_sample`, and before version 12, the input's own statistics count outside training too. Each sequence
    then has its own, and nothing is stored unless `update_sample_only_in_training` is given as False.
    """
    run, dim = ctx.run, ops.find_dim(x, axes)
    is_modern = run.behavior_version >= 12
    momentum = _default(momentum, 0.1 if is_modern else 0.99)
    version = _default(param_version, 2 if is_modern else 0)
    if version not in (0, 1, 2):
        raise UserError(f"'param_version' is 0, 1 or 2, not {version!r}.")
    prefix = _param_prefix(ctx.node, version)
    # With `masked_time`, upstream runs this layer only when it is moved out of a loop, and then counts the steps too.
    steps = [1] if masked_time and (ctx.step or ctx.step_dim) else []
    shape = [dim] if version == 2 else [*steps, *(d if d is dim else 1 for d in ops.find_dims(x, "*"))]
    variables = [ctx.variable(prefix + name, shape, init, trainable=False) for name, init in _STATISTICS.items()]
    running = tf.stack([tf.reshape(variable, [-1]) for variable in variables])

    # With these options upstream uses TensorFlow's fused kernel. It stores the unbiased variance, and only in training.
    is_fused = version == 2 and use_shift and use_std and not (masked_time or use_sample or force_sample)
    updates = run.train or not (is_fused or _default(update_sample_only_in_training, is_modern))
    stores = updates and (run.train or update_sample_only_in_training is not None)
    is_delayed = _default(delay_sample_update, is_modern)
    gamma = tf.reshape(ctx.param(prefix + "gamma", shape, gamma_init), [-1]) if use_std else None
    beta = tf.reshape(ctx.param(prefix + "beta", shape, beta_init), [-1]) if use_shift else None
    normalized, use_mask = None, masked_time or run.mask_padding
    if run.train and not use_sample:
        normalized, (mean, variance, count) = nn.batch_norm(x, dim, gamma, beta, epsilon, use_mask=use_mask)
        of_batch = tf.stack([mean, variance])
    elif stores:
        of_batch, count = _moments(x, [dim], use_mask=use_mask)
    if stores:
        sample = of_batch * tf.stack([[1.0], [count / tf.maximum(count - 1, 1)]]) if is_fused else of_batch
        updated = tf.stop_gradient(running + momentum * (sample - running))
        for variable, value in zip(variables, tf.unstack(updated), strict=True):
            ctx.assign(variable, tf.reshape(value, variable.shape))

    if normalized:
        return normalized
    if run.train:
        mixed = (1 - use_sample) * of_batch + use_sample * (running if is_delayed else updated)
        y, used = x, Tensor(mixed, [_BOTH, dim])
    else:
        share = momentum if updates and not is_delayed else 0.0
        share = 1 - use_sample + use_sample * share if force_sample else share
        y, used = _for_inference(x, Tensor(running, [_BOTH, dim]), share, masked_time, run.mask_padding)

    scale = tf.math.rsqrt(used.raw[1] + epsilon)
    if gamma is not None:
        scale *= gamma
    mean, scale = (Tensor(raw, used.dims[1:]).raw_as(y.dims) for raw in (used.raw[0], scale))
    raw = (y.raw - mean) * scale
    if beta is not None:
        raw += Tensor(beta, [dim]).raw_as(y.dims)
    return x.with_raw(raw if y is x else ops.unflatten(raw, x.dims))


def _for_inference(
    x: Tensor, running: Tensor, share: float, masked_time: bool, per_sequence: bool
) -> tuple[Tensor, Tensor]:
    """`x`, perhaps reshaped, and the statistics for it: the `running` ones, moved by `share` towards its own.

    If its sequences must but cannot be told apart, as after `flatten_batch`, its own do not count.
    """
    if not share:
        return x, running
    kept = [running.dims[-1]]
    if per_sequence:
        x, kept = _with_batch_unmerged(x), [batch_dim, *kept]
        if batch_dim not in x.dims:
            return x, running
    own, _ = _moments(x, kept, use_mask=masked_time or per_sequence)
    dims = [_BOTH, *kept]
    return x, Tensor(share * own + (1 - share) * running.raw_as(dims), dims)


def _with_batch_unmerged(x: Tensor) -> Tensor:
    """`x` with the sequences along an axis of their own again, if `merge_dims` has joined that axis with others."""
    for dim in x.dims:
        if dim.is_batch and dim.formula and dim.formula.symbol == "*" and not ops.padded_dims(x.dims):
            return ops.split_dim(
                x, dim, [each if isinstance(each, Dim) else Dim(each) for each in dim.formula.operands]
            )
    return x


def _param_prefix(node: Node, version: int) -> str:
    """Version 0 names the layer and its output, which for a function of one source is still named after that."""
    scope = "rec/" if node.spec.name in ("rec", "rnn_cell") and node.common.name_scope is None else ""
    named = node.sources[0].node if node.spec.name in ("eval", "combine") and len(node.sources) == 1 else node
    output = named.name.removeprefix("data:") if named.role is Role.DATA else f"{named.name}_output"
    return f"{scope}batch_norm/" + [f"{node.name}_{output}_", "", "v2_"][version]


def _moments(x: Tensor, kept: list[Dim], use_mask: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and the variance over all other dims, stacked to [2, *kept], and the number of frames behind them."""
    others = x.dims_without(*kept)
    average = functools.partial(ops.reduce, mode="mean", dims=others, use_mask=use_mask)
    x = ops.masked(x) if use_mask else x
    mean = average(x)
    variance = average(x.with_raw(tf.math.squared_difference(x.raw, tf.stop_gradient(mean.raw_as(x.dims)))))
    count = ops.count_frames(others).raw if use_mask else tf.size(x.raw) // tf.size(mean.raw)
    return tf.stack([mean.raw_as(kept), variance.raw_as(kept)]), tf.cast(count, x.dtype)


def _default(value: T | None, default: T) -> T:
    return default if value is None else value
