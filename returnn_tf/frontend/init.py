"""`rf.init`: the distributions from which parameters start."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.frontend.numpy_backend.creation import generator
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.network.initializers import parse_initializer
from returnn_tf.tensor import Dim

__all__ = ["Glorot", "He", "HeNormal", "HeUniform", "Normal", "ParamInit", "ParamInitType", "VarianceScaling"]

_TRUNCATED_STDDEV = 0.8796256610342398  # of a standard normal cut off at 2


class ParamInit:
    """The base class of initializers. Override `spec`, or `__call__`.

    Example:
        >>> class Sevens(rf.init.ParamInit):
        ...     def __call__(self, dims, dtype, **placement):
        ...         return rf.full(dims=dims, fill_value=7, dtype=dtype)
        >>> rf.Parameter([rf.Dim(2, name="features")], initial=Sevens()).raw_tensor.tolist()
        [7.0, 7.0]
    """

    def spec(self, dims: Sequence[Dim]) -> dict[str, Any] | None:
        """The distribution as the `init` of a "variable" layer, if it can be written so."""
        return None

    def __call__(self, dims: Sequence[Dim], dtype: str, **placement: Any) -> Tensor:
        """Draw the values of a parameter with these `dims` and this `dtype`."""
        spec = self.spec(dims)
        if spec is None:
            raise UserError(f"{type(self).__name__} must define __call__(dims, dtype).")
        values = parse_initializer(spec)([dim.dimension for dim in dims], generator())
        return rf.convert_to_tensor(np.asarray(values), dims=dims, dtype=dtype)


ParamInitType = Tensor | np.ndarray | float | ParamInit


class Normal(ParamInit):
    """A normal distribution around 0, with `stddev`. If `truncated`, values beyond two `stddev` are drawn again.

    `dtype` has no effect: values get the dtype of the parameter.

    Example:
        >>> weight = rf.Parameter([rf.Dim(10_000, name="features")], initial=rf.init.Normal(3.0, truncated=False))
        >>> round(float(weight.raw_tensor.std()))
        3
    """

    def __init__(self, stddev: float, *, truncated: bool = True, dtype: str | None = None) -> None:
        if stddev <= 0:
            raise UserError(f"stddev must be positive, not {stddev}.")
        self.stddev, self.truncated = stddev, truncated

    def spec(self, dims: Sequence[Dim]) -> dict[str, Any]:
        return {"class": "truncated_normal" if self.truncated else "random_normal", "stddev": self.stddev}


class VarianceScaling(ParamInit):
    """Random values of the variance `scale / fan`. A matrix is [in, out], and a filter [out, in, *window].

    Args:
        scale: By default 1.
        mode: What the fan counts: the inputs ("fan_in", the default), the outputs ("fan_out") or their mean
            ("fan_avg").
        distribution: "truncated_normal" (the default, also called "normal"), "untruncated_normal" or "uniform".
        dtype: Has no effect: values get the dtype of the parameter.

    Example:
        >>> inputs, outputs = rf.Dim(100, name="inputs"), rf.Dim(400, name="outputs")
        >>> weight = rf.Parameter([inputs, outputs], initial=rf.init.VarianceScaling(4.0))
        >>> round(float(weight.raw_tensor.var()), 2)
        0.04
    """

    scale, mode, distribution = 1.0, "fan_in", "truncated_normal"

    def __init__(
        self,
        scale: float | None = None,
        mode: str | None = None,
        distribution: str | None = None,
        dtype: str | None = None,
    ) -> None:
        self.scale = self.scale if scale is None else scale
        self.mode, self.distribution = mode or self.mode, distribution or self.distribution
        if self.scale <= 0:
            raise UserError(f"scale must be positive, not {self.scale}.")
        self.spec([])

    def spec(self, dims: Sequence[Dim]) -> dict[str, Any]:
        sizes = [dim.dimension for dim in dims] or [1]
        inputs, outputs = (sizes[0], sizes[-1]) if len(sizes) < 3 else (n * math.prod(sizes[2:]) for n in sizes[1::-1])
        fans = {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) / 2}
        if self.mode not in fans:
            raise unknown("mode", self.mode, fans)
        stddev = math.sqrt(self.scale / max(fans[self.mode], 1))
        truncated = {"class": "truncated_normal", "stddev": stddev / _TRUNCATED_STDDEV}
        specs: dict[str, dict[str, Any]] = {
            "uniform": {"class": "random_uniform", "minval": -math.sqrt(3) * stddev, "maxval": math.sqrt(3) * stddev},
            "untruncated_normal": {"class": "random_normal", "stddev": stddev},
            "truncated_normal": truncated,
            "normal": truncated,
        }
        if self.distribution not in specs:
            raise unknown("distribution", self.distribution, specs)
        return specs[self.distribution]


class Glorot(VarianceScaling):
    """Glorot (Xavier) initialization: uniform, with the variance `2 / (inputs + outputs)`.

    The arguments of `VarianceScaling` change that.

    Example:
        >>> inputs, outputs = rf.Dim(50, name="inputs"), rf.Dim(150, name="outputs")
        >>> round(float(rf.Parameter([inputs, outputs], initial=rf.init.Glorot()).raw_tensor.var()), 2)
        0.01
    """

    scale, mode, distribution = 1.0, "fan_avg", "uniform"


class He(VarianceScaling):
    """He (Kaiming) initialization: truncated normal, with the variance `2 / inputs`.

    The arguments of `VarianceScaling` change that.

    Example:
        >>> inputs, outputs = rf.Dim(100, name="inputs"), rf.Dim(400, name="outputs")
        >>> round(float(rf.Parameter([inputs, outputs], initial=rf.init.He()).raw_tensor.var()), 2)
        0.02
    """

    scale, mode, distribution = 2.0, "fan_in", "normal"


HeNormal = He


class HeUniform(He):
    """He initialization with a uniform distribution. It takes the arguments of `VarianceScaling`.

    Example:
        >>> inputs, outputs = rf.Dim(100, name="inputs"), rf.Dim(400, name="outputs")
        >>> round(float(rf.Parameter([inputs, outputs], initial=rf.init.HeUniform()).raw_tensor.var()), 2)
        0.02
    """

    distribution = "uniform"
