"""What is done to a gradient before the optimizer sees it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.base import Config, UserError
from returnn_tf.engine.optim.optimizers import Gradient
from returnn_tf.native_ops import UpdateRule

__all__ = ["GradientTransform"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientTransform:
    """The fields are config keys and `updater_opts`. They apply in this order, and 0 switches one off."""

    accum_grad_multiple_step: int = 1
    gradient_noise: float = 0.0
    gradient_clip: float = 0.0
    gradient_clip_norm: float = 0.0
    gradient_clip_avg_norm: float = 0.0
    gradient_clip_global_norm: float = 0.0
    gradient_nan_inf_filter: float = 0.0
    grad_norm_to_clip_to_zero: float = 0.0
    # With a tag, the global norm is that of the parameters that have it among their `tags`.
    tags: Sequence[str] = ()
    global_norm_tag: str | None = None
    gradient_clip_global_norm_tag: str | None = None

    @classmethod
    def from_config(cls, config: Config) -> GradientTransform:
        limits = {field.name: config.settings[field.name] for field in dataclasses.fields(cls) if field.default == 0}
        for key, value in limits.items():
            if not value >= 0:
                raise UserError(f"expected 0 (off) or more, got {value}.", where=f"config key {key!r}")
        tags = {key: config.settings[key] for key in ("global_norm_tag", "gradient_clip_global_norm_tag")}
        return cls(accum_grad_multiple_step=config.settings.accum_grad_multiple_step, **limits, **tags)

    def with_options(self, options: Mapping[str, Any]) -> GradientTransform:
        return dataclasses.replace(self, **options)

    @property
    def interval(self) -> int:
        return max(self.accum_grad_multiple_step or 1, 1)

    @property
    def norm_tags(self) -> set[str]:
        """Of the global norms that it needs. That of all parameters has the tag ""."""
        limits = {self._clip_tag: self.gradient_clip_global_norm}, {self._zero_tag: self.grad_norm_to_clip_to_zero}
        return {tag for each in limits for tag, limit in each.items() if limit}

    @property
    def _zero_tag(self) -> str:
        return self.global_norm_tag or ""

    @property
    def _clip_tag(self) -> str:
        return self.gradient_clip_global_norm_tag or self._zero_tag

    def __call__(self, gradient: Gradient, norms: Mapping[str, tf.Tensor], seed: tf.Tensor, index: int) -> Gradient:
        """`index` numbers the parameter, so that each gets its own noise from one `seed`."""
        if self.gradient_noise or self.gradient_clip_avg_norm:
            gradient = tf.convert_to_tensor(gradient)
        if deviation := self.gradient_noise:
            gradient += tf.random.stateless_truncated_normal(tf.shape(gradient), seed + [index, 0], stddev=deviation)
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(self._clipped(gradient.values, norms), gradient.indices, gradient.dense_shape)
        return self._clipped(gradient, norms)

    @property
    def is_elementwise(self) -> bool:
        """Whether, given the global norms, it does the same to each value. `folded_into` needs that."""
        needs_whole_gradient = self.gradient_noise or self.gradient_clip_norm or self.gradient_clip_avg_norm
        has_tags = self.global_norm_tag or self.gradient_clip_global_norm_tag
        return not (needs_whole_gradient or (self.grad_norm_to_clip_to_zero and has_tags))

    def folded_into(self, rule: UpdateRule, norms: Mapping[str, tf.Tensor]) -> UpdateRule:
        """A `rule` that first transforms the gradient."""
        scale: Any = 1.0
        if limit := self.gradient_clip_global_norm:
            (scale,), _ = tf.clip_by_global_norm([scale], limit, use_norm=norms[self._clip_tag])
        if limit := self.grad_norm_to_clip_to_zero:
            scale = tf.where(norms[self._zero_tag] <= limit, scale, 0.0)
        # A scale of 0 makes NaN of a value that is not finite, and the norm is too large whenever there is one.
        drops = bool(self.gradient_nan_inf_filter or self.grad_norm_to_clip_to_zero)
        return rule._replace(clip_value=self.gradient_clip or math.inf, gradient_scale=scale, drops_nonfinite=drops)

    def _clipped(self, values: tf.Tensor, norms: Mapping[str, tf.Tensor]) -> tf.Tensor:
        if limit := self.gradient_clip:
            values = tf.clip_by_value(values, -limit, limit)
        if limit := self.gradient_clip_norm:
            values = tf.clip_by_norm(values, limit)
        if limit := self.gradient_clip_avg_norm:
            values = tf.clip_by_norm(values, limit * tf.size(values, tf.float32))
        if limit := self.gradient_clip_global_norm:
            (values,), _ = tf.clip_by_global_norm([values], limit, use_norm=norms[self._clip_tag])
        if self.gradient_nan_inf_filter:
            values = tf.where(tf.math.is_finite(values), values, 0.0)
        if limit := self.grad_norm_to_clip_to_zero:
            values = tf.where(norms[self._zero_tag] <= limit, values, 0.0)
        return values
