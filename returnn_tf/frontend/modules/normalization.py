"""Normalisation with a learned scale and bias."""

from __future__ import annotations

from collections.abc import Sequence

import returnn_tf.frontend as rf
from returnn_tf.frontend.backend import has_other_replicas, primitive, primitive_with_parts
from returnn_tf.frontend.modules.parts import as_dim, divided, require_dim
from returnn_tf.frontend.settings import current_settings, masks_padding

__all__ = ["BatchNorm", "GroupNorm", "GroupNormSpatial", "LayerNorm", "Normalize", "RMSNorm"]

_Dims = rf.Dim | Sequence[rf.Dim]


class _Norm(rf.Module):
    def __init__(self, in_dim: _Dims, eps: float, with_bias: bool) -> None:
        super().__init__()
        self.in_dim, self.eps = in_dim, eps
        self.scale = rf.Parameter(_listed(in_dim), initial=1.0)
        self.bias = rf.Parameter(_listed(in_dim), initial=0.0) if with_bias else None

    def _normalize_frames(self, x: rf.Tensor, *, rms: bool) -> rf.Tensor:
        """It is one primitive, unless the parameters have several dims or another dtype."""
        dims = tuple(map(x.find_dim, _listed(self.in_dim)))
        params = [each for each in (self.scale, self.bias) if each is not None]
        if len(dims) == 1 and all((each.dims, each.dtype) == (dims, x.dtype) for each in params):
            return primitive("weighted_layer_norm", x, scale=self.scale, bias=self.bias, epsilon=self.eps, rms=rms)
        if rms:
            return _affine(x * rf.rsqrt(rf.reduce_mean(rf.square(x), axis=dims) + self.eps), self.scale, self.bias)
        return _affine(rf.normalize(x, axis=dims, epsilon=self.eps), self.scale, self.bias)


class LayerNorm(_Norm):
    """Zero mean and unit variance over `in_dim` (Ba et al., 2016).

    Args:
        in_dim: The dim or dims to normalise over, and of the learned `scale`.
        eps: Added to the variance.
        with_bias: Learn a `bias` too.

    Example:
        >>> features = rf.Dim(2, name="features")
        >>> x = rf.convert_to_tensor(np.float32([1, 5]), dims=[features])
        >>> rf.LayerNorm(features)(x).raw_tensor.round(3).tolist()
        [-1.0, 1.0]
    """

    def __init__(self, in_dim: _Dims, *, eps: float = 1e-6, with_bias: bool = True) -> None:
        super().__init__(in_dim, eps, with_bias)

    def __call__(self, x: rf.Tensor) -> rf.Tensor:
        return self._normalize_frames(x, rms=False)


class RMSNorm(_Norm):
    """Unit mean square over `in_dim` (Zhang and Sennrich, 2019).

    Args:
        in_dim: The dim or dims to normalise over, and of the learned `scale`.
        eps: Added to the mean square.
        with_bias: Learn a `bias` too.

    Example:
        >>> features = rf.Dim(2, name="features")
        >>> x = rf.convert_to_tensor(np.float32([3, -3]), dims=[features])
        >>> rf.RMSNorm(features)(x).raw_tensor.round(3).tolist()
        [1.0, -1.0]
    """

    def __init__(self, in_dim: _Dims, *, eps: float = 1e-6, with_bias: bool = False) -> None:
        super().__init__(in_dim, eps, with_bias)

    def __call__(self, x: rf.Tensor) -> rf.Tensor:
        return self._normalize_frames(x, rms=True)


class _GroupNorm(_Norm):
    in_dim: rf.Dim

    def __init__(self, in_dim: rf.Dim, *, num_groups: int | rf.Dim, eps: float = 1e-6) -> None:
        super().__init__(in_dim, eps, with_bias=True)
        self.num_groups = as_dim(num_groups, "num_groups")
        self.in_group_dim = divided(in_dim, self.num_groups, "groups")

    def _normalize(self, x: rf.Tensor, also: Sequence[rf.Dim]) -> rf.Tensor:
        dims = [self.num_groups, self.in_group_dim]
        groups = rf.split_dims(x, axis=self.in_dim, dims=dims)
        groups = rf.normalize(groups, axis=[self.in_group_dim, *also], epsilon=self.eps)
        return _affine(rf.merge_dims(groups, dims=dims, out_dim=self.in_dim)[0], self.scale, self.bias)


class GroupNorm(_GroupNorm):
    """Zero mean and unit variance of each group of neighbouring features, frame by frame.

    Args:
        in_dim: The features, each with a learned `scale` and `bias`.
        num_groups: The number of groups, which must divide the features.
        eps: Added to the variance.

    Example:
        >>> features = rf.Dim(4, name="features")
        >>> x = rf.convert_to_tensor(np.float32([1, 5, 30, 10]), dims=[features])
        >>> rf.GroupNorm(features, num_groups=2)(x).raw_tensor.round(3).tolist()
        [-1.0, 1.0, 1.0, -1.0]
    """

    def __call__(self, x: rf.Tensor) -> rf.Tensor:
        return self._normalize(x, [])


class GroupNormSpatial(_GroupNorm):
    """Zero mean and unit variance of each group of neighbouring features, over all frames (Wu and He, 2018).

    Args:
        in_dim: The features, each with a learned `scale` and `bias`.
        num_groups: The number of groups, which must divide the features.
        eps: Added to the variance.

    Example:
        >>> time, features = rf.Dim(2, name="time"), rf.Dim(1, name="features")
        >>> x = rf.convert_to_tensor(np.float32([[1], [5]]), dims=[time, features])
        >>> rf.GroupNormSpatial(features, num_groups=1)(x, spatial_dim=time).raw_tensor.round(2).tolist()
        [[-1.0], [1.0]]
    """

    def __call__(self, x: rf.Tensor, *, spatial_dim: _Dims) -> rf.Tensor:
        return self._normalize(x, _listed(spatial_dim))


class Normalize(rf.Module):
    """Zero mean and unit variance over the `axis` of the call, with scale and bias over `param_dims`.

    Args:
        param_dims: The dim or dims of the parameters.
        epsilon: Added to the variance.
        scale: Learn a `scale`.
        bias: Learn a `bias`.

    Example:
        >>> time, features = rf.Dim(2, name="time"), rf.Dim(1, name="features")
        >>> x = rf.convert_to_tensor(np.float32([[1], [5]]), dims=[time, features])
        >>> rf.Normalize(param_dims=features)(x, axis=time).raw_tensor.round(2).tolist()
        [[-1.0], [1.0]]
    """

    def __init__(self, *, param_dims: _Dims, epsilon: float = 1e-6, scale: bool = True, bias: bool = True) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.scale = rf.Parameter(_listed(param_dims), initial=1.0) if scale else None
        self.bias = rf.Parameter(_listed(param_dims), initial=0.0) if bias else None

    def __call__(self, a: rf.Tensor, *, axis: _Dims) -> rf.Tensor:
        return _affine(rf.normalize(a, axis=axis, epsilon=self.epsilon), self.scale, self.bias)


class BatchNorm(rf.Module):
    """Zero mean and unit variance of each feature: over the batch in training, otherwise by running statistics.

    Args:
        in_dim: The features.
        affine: Learn a scale `gamma` and a bias `beta`.
        momentum: The weight of a new batch in the running statistics.
        eps: Added to the variance.
        track_running_stats: Keep running statistics. Without them, each sequence has its own outside training.
        use_mask: Padded frames count only if this is False and the config has `mask_padding = False`.
        distributed: In training, take the statistics of the batches of all devices together.

    Example:
        >>> time, features = rf.Dim(2, name="time"), rf.Dim(1, name="features")
        >>> x = rf.convert_to_tensor(np.float32([[1], [5]]), dims=[time, features])
        >>> norm = rf.BatchNorm(features)
        >>> with rf.get_run_ctx().train_flag_ctx(True):
        ...     norm(x).raw_tensor.round(2).tolist()
        [[-1.0], [1.0]]
    """

    def __init__(
        self,
        in_dim: rf.Dim,
        *,
        affine: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-3,
        track_running_stats: bool = True,
        use_mask: bool | None = None,
        distributed: bool | None = None,
    ) -> None:
        super().__init__()
        self.distributed = current_settings().rf_batch_norm_distributed if distributed is None else distributed
        self.in_dim, self.affine, self.momentum, self.eps, self.use_mask = in_dim, affine, momentum, eps, use_mask
        self.gamma, self.beta = (rf.Parameter([in_dim], initial=value) if affine else None for value in (1.0, 0.0))
        self.running_mean, self.running_variance = (
            rf.Parameter([in_dim], initial=value, auxiliary=True) if track_running_stats else None
            for value in (0.0, 1.0)
        )

    def __call__(self, source: rf.Tensor) -> rf.Tensor:
        require_dim(self, source, self.in_dim)
        is_training = rf.get_run_ctx().is_train_flag_enabled(func=BatchNorm.__call__)
        dims = source.remaining_dims(self.in_dim)
        asked = rf.use_mask_default(default=True, func_name="BatchNorm") if self.use_mask is None else self.use_mask
        use_mask = bool(asked or masks_padding())
        if is_training and self.distributed and has_other_replicas():
            return self._over_all_batches(source, use_mask)
        if is_training:
            # Upstream stores the unbiased variance where it uses a fused kernel.
            unbiased = self.affine and not self.distributed and not (asked and any(dim.need_masking() for dim in dims))
            return self._over_batch(source, use_mask, unbiased)
        if self.running_mean is None or self.running_variance is None:
            dims = [dim for dim in dims if dim is not rf.batch_dim] if masks_padding() else dims
            mean = rf.reduce_mean(source, axis=dims, use_mask=use_mask)
            # Masking before the square keeps whatever the padding holds out of the gradient.
            centred = source - rf.stop_gradient(mean)
            centred = centred.copy_masked(0) if use_mask else centred
            variance = rf.reduce_mean(rf.square(centred), axis=dims, use_mask=use_mask)
        else:
            mean, variance = self.running_mean, self.running_variance
        scale = _affine(rf.rsqrt(variance + self.eps), self.gamma, None)
        return _affine(source - mean, scale, self.beta)

    def _over_all_batches(self, source: rf.Tensor, use_mask: bool) -> rf.Tensor:
        x = rf.cast(source, "float32")
        x = x.copy_masked(0) if use_mask else x
        mean, variance = rf.moments(x, x.remaining_dims(self.in_dim), use_mask=use_mask, distributed=True)
        for running, sample in (self.running_mean, mean), (self.running_variance, variance):
            if running is not None:
                running.assign(rf.where(rf.is_finite(sample), rf.lerp(running, sample, self.momentum), running))
        return _affine(x - mean, _affine(rf.rsqrt(variance + self.eps), self.gamma, None), self.beta)

    def _over_batch(self, source: rf.Tensor, use_mask: bool, unbiased: bool) -> rf.Tensor:
        """Normalise by the batch's own statistics, which also go into the running ones."""
        running = {"mean": self.running_mean, "variance": self.running_variance}
        tracked = {name: each for name, each in running.items() if each is not None}
        x = rf.cast(source, "float64" if source.dtype == "float64" else "float32")
        params = {"scale": self.gamma, "bias": self.beta, **tracked}
        y, *updated = primitive_with_parts(
            "weighted_batch_norm",
            list(tracked),
            x,
            axis=self.in_dim,
            epsilon=self.eps,
            use_mask=use_mask,
            momentum=self.momentum,
            unbiased=bool(unbiased),
            **{name: rf.cast(each, x.dtype) for name, each in params.items() if each is not None},
        )
        for parameter, value in zip(tracked.values(), updated, strict=True):
            parameter.assign(rf.cast(value, parameter.dtype))
        y.feature_dim = source.marked_feature_dim
        return y


def _affine(x: rf.Tensor, scale: rf.Tensor | None, bias: rf.Tensor | None) -> rf.Tensor:
    scaled = x if scale is None else x * scale
    return scaled if bias is None else scaled + bias


def _listed(dims: _Dims) -> list[rf.Dim]:
    return list(dims) if isinstance(dims, Sequence) else [dims]
