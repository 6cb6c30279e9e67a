"""Mixed precision for a part of a model. The config keys `tf_amp` and `torch_amp` set it for the whole step."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.frontend.backend import current, is_on_numpy
from returnn_tf.frontend.settings import setting
from returnn_tf.tensor import RunContext, current_run

__all__ = [
    "AmpPolicy",
    "amp_cast_compute",
    "amp_cast_float32",
    "get_amp_policy",
    "set_amp_policy",
    "set_amp_policy_ctx",
]

_DTYPES = ("bfloat16", "float16", "float32")
_chosen: ContextVar[str | None] = ContextVar("dtype of products", default=None)  # None leaves it to the config.


@dataclasses.dataclass(frozen=True)
class AmpPolicy:
    """A graph for training multiplies and convolves in `compute_dtype`. Parameters and results stay float32.

    Example:
        >>> rf.AmpPolicy("bfloat16").compute_dtype
        'bfloat16'
    """

    compute_dtype: str

    def __post_init__(self) -> None:
        if self.compute_dtype not in _DTYPES:
            raise unknown("compute_dtype", self.compute_dtype, _DTYPES)


def get_amp_policy() -> AmpPolicy | None:
    """The policy that was set or, in a step, that of the config. None stands for float32.

    Example:
        >>> rf.get_amp_policy() is None
        True
    """
    dtype = _chosen.get() or ("float32" if is_on_numpy() else current_run().target.compute_dtype.name)
    return None if dtype == "float32" else AmpPolicy(dtype)


def set_amp_policy(policy: AmpPolicy | str | None) -> None:
    """Put `policy` in place of the config's: in a step function, for the rest of that step. None is float32.

    Example:
        >>> rf.set_amp_policy("float16")
        >>> rf.get_amp_policy()
        AmpPolicy(compute_dtype='float16')
    """
    _chosen.set(_dtype_of(policy))


@contextmanager
def set_amp_policy_ctx(policy: AmpPolicy | str | None) -> Iterator[None]:
    """Set the `policy` for a `with` block. With None, a delicate part of a model stays in float32.

    Example:
        >>> with rf.set_amp_policy_ctx("bfloat16"), rf.set_amp_policy_ctx(None):
        ...     rf.get_amp_policy() is None
        True
    """
    with setting(_chosen, _dtype_of(policy)):
        yield


def _dtype_of(policy: AmpPolicy | str | None) -> str:
    if current().place() is not None:
        raise UserError("the AMP policy is set in a loop or branch.", "Set it around the whole loop or branch.")
    return (policy if isinstance(policy, AmpPolicy) else AmpPolicy(policy or "float32")).compute_dtype


def amp_cast_compute(*tensors: rf.Tensor | None) -> Any:
    """The float `tensors` in the policy's dtype; the others, and all without a policy, as they are.

    Example:
        >>> with rf.set_amp_policy_ctx("float16"):
        ...     [x.dtype for x in rf.amp_cast_compute(rf.zeros([]), rf.zeros([], dtype="int32"))]
        ['float16', 'int32']
    """
    policy = get_amp_policy()
    return _floats_as(policy.compute_dtype if policy else None, tensors)


def amp_cast_float32(*tensors: rf.Tensor | None) -> Any:
    """The inverse of `amp_cast_compute`: under a policy, the float `tensors` in float32.

    Example:
        >>> with rf.set_amp_policy_ctx("float16"):
        ...     rf.amp_cast_float32(rf.zeros([], dtype="float16")).dtype
        'float32'
    """
    return _floats_as("float32" if get_amp_policy() else None, tensors)


def _floats_as(dtype: str | None, tensors: tuple[rf.Tensor | None, ...]) -> Any:
    cast = tuple(rf.cast(x, dtype) if dtype and x is not None and rf.is_float_dtype(x.dtype) else x for x in tensors)
    return cast[0] if len(cast) == 1 else cast


@contextmanager
def policy_kept() -> Iterator[None]:
    """Around a step function, whose `set_amp_policy` must not outlast it."""
    with setting(_chosen, _chosen.get()):
        yield


@contextmanager
def policy_applied(run: RunContext) -> Iterator[None]:
    """Around the building of a layer."""
    saved = run.target
    if run.train and (dtype := _chosen.get()):
        run.target = dataclasses.replace(saved, compute_dtype=tf.as_dtype(dtype))
    try:
        yield
    finally:
        run.target = saved
