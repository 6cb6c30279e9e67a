"""Values that follow the course of training: schedules and running means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.modules.parts import require_dim, static_size
from returnn_tf.frontend.tensor import as_dims

__all__ = ["PiecewiseLinear", "PiecewiseLinearStepwiseScheduler", "RunningMean"]


class PiecewiseLinear(rf.Module):
    """The function through `points`, which give a number or a tensor for each input. Beyond them it is constant.

    Example:
        >>> ramp = rf.PiecewiseLinear({0: 0.0, 10: 1.0})
        >>> ramp(rf.convert_to_tensor([-3, 5, 20])).raw_tensor.tolist()
        [0.0, 0.5, 1.0]
    """

    def __init__(self, points: Mapping[float, float | rf.Tensor]) -> None:
        super().__init__()
        if not points:
            raise UserError("PiecewiseLinear needs at least one point.")
        inputs, self.points_dim = sorted(points), rf.Dim(len(points), name="points")
        values, _ = rf.stack([rf.convert_to_tensor(points[x]) for x in inputs], out_dim=self.points_dim)
        self._keys = rf.Parameter([self.points_dim], initial=np.array(inputs, float), auxiliary=True)
        self._values = rf.Parameter(values, auxiliary=True)

    def __call__(self, x: rf.Tensor) -> rf.Tensor:
        x, dim = rf.cast(rf.convert_to_tensor(x), self._keys.dtype), self.points_dim
        passed = rf.reduce_sum(rf.compare_bc(self._keys, "<=", x), axis=dim)
        (x0, x1), (y0, y1) = (
            [rf.gather(table, indices=index, axis=dim, clip_to_valid=True) for index in (passed - 1, passed)]
            for table in (self._keys, self._values)
        )
        # Beyond the points, both ends of the piece are the same.
        return rf.lerp(y0, y1, (x - x0) / rf.where(x1 > x0, x1 - x0, 1.0))


class PiecewiseLinearStepwiseScheduler(PiecewiseLinear):
    """A `PiecewiseLinear` function of the number of training steps. A call ignores its arguments.

    `points` maps steps to the values there.

    Example:
        >>> rf.init_train_step_run_ctx(step=250)
        >>> rf.PiecewiseLinearStepwiseScheduler({0: 0.0, 1000: 1.0})().item()
        0.25
    """

    def __call__(self, *args: Any, **kwargs: Any) -> rf.Tensor:
        return super().__call__(rf.get_run_ctx_step())


class RunningMean(rf.Module):
    """An exponential moving average, such as a label prior. A call updates its parameter `mean`, and returns that.

    Args:
        in_dim: The dim or dims of the mean. A batch is averaged over its others.
        alpha: The weight of each new batch.
        dtype: By default the default float dtype.
        is_prob_distribution: Start from the uniform distribution, and not from zeros.
        update_only_in_train: Leave it as it is outside training.

    Example:
        >>> classes = rf.Dim(2, name="classes")
        >>> prior = rf.RunningMean(classes, alpha=0.5, is_prob_distribution=True)
        >>> rf.init_train_step_run_ctx()
        >>> prior(rf.convert_to_tensor([1.0, 0.0], dims=[classes])).raw_tensor.tolist()
        [0.75, 0.25]
    """

    def __init__(
        self,
        in_dim: rf.Dim | Sequence[rf.Dim],
        *,
        alpha: float,
        dtype: str | None = None,
        is_prob_distribution: bool | None = None,
        update_only_in_train: bool = True,
    ) -> None:
        super().__init__()
        self.in_dim, self.shape, self.alpha = in_dim, tuple(as_dims(in_dim)), alpha
        self.is_prob_distribution, self.update_only_in_train = is_prob_distribution, update_only_in_train
        initial = 1 / static_size(in_dim, "in_dim") if is_prob_distribution else 0.0  # type: ignore[arg-type]
        self.mean = rf.Parameter(self.shape, dtype, auxiliary=True, initial=initial)

    def __call__(self, x: rf.Tensor) -> rf.Tensor:
        for dim in self.shape:
            require_dim(self, x, dim)
        if not self.update_only_in_train or rf.get_run_ctx().is_train_flag_enabled(func=RunningMean.__call__):
            self.mean.assign(rf.lerp(self.mean, rf.reduce_mean(x, axis=x.remaining_dims(self.shape)), self.alpha))
        return self.mean
