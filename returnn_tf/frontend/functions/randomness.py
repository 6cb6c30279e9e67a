"""Random numbers and dropout. In a graph they depend on the seed, the step and the place of the call."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.frontend.backend import is_on_numpy, primitive
from returnn_tf.frontend.numpy_backend.creation import generator
from returnn_tf.frontend.settings import current_settings
from returnn_tf.frontend.tensor import Dims, Tensor, as_dims
from returnn_tf.tensor import Dim

__all__ = [
    "dropout",
    "dropout_broadcast_default",
    "get_random_state",
    "get_static_step_based_seed",
    "random",
    "random_choice_with_replacement",
    "random_choice_without_replacement",
    "random_normal",
    "random_truncated_normal",
    "random_uniform",
    "reset_step_random_state",
    "set_random_seed",
    "set_random_state",
]


Number = Tensor | float | None
_DISTRIBUTIONS = ("uniform", "normal", "truncated_normal")


def set_random_seed(seed: int) -> None:
    """Restart the random numbers of the NumPy back end from `seed`. A graph has the config key `random_seed`.

    Example:
        >>> rf.set_random_seed(1)
        >>> first = rf.random_uniform([])
        >>> rf.set_random_seed(1)
        >>> (rf.random_uniform([]) == first).raw_tensor.tolist()
        True
    """
    if not current_settings().has_net_dict_rules:  # With the other engines, it would restart the step's own numbers.
        _refuse_in_step("set_random_seed")
    generator().bit_generator.state = np.random.default_rng(seed).bit_generator.state


def get_random_state() -> dict[str, bytes]:
    """The state of the NumPy back end's random numbers, for `set_random_state`. A step has none.

    Example:
        >>> list(rf.get_random_state())
        ['numpy']
    """
    _refuse_in_step("get_random_state")
    return {"numpy": json.dumps(generator().bit_generator.state).encode()}


def set_random_state(state: Mapping[str, bytes]) -> None:
    """Let the NumPy back end's random numbers go on from a `state` that `get_random_state` has given.

    Example:
        >>> state, first = rf.get_random_state(), rf.random_uniform([])
        >>> rf.set_random_state(state)
        >>> bool(rf.random_uniform([]) == first)
        True
    """
    _refuse_in_step("set_random_state")
    try:
        generator().bit_generator.state = json.loads(state["numpy"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"expected what rf.get_random_state gives, got {state!r:.60}.") from error


def _refuse_in_step(function: str) -> None:
    if not is_on_numpy():
        hint = "To repeat a draw, pass static=True and a seed to rf.random, or keep its result."
        raise UserError(f"rf.{function} is called in a step, whose random numbers have no state.", hint)


def get_static_step_based_seed(*, size: int | Sequence[int] | None = None) -> Any:
    """A new seed, or an array of the shape `size`. All steps of an epoch get the same seeds, in the same order.

    Example:
        >>> rf.get_static_step_based_seed() == rf.get_static_step_based_seed()
        False
    """
    context = rf.get_run_ctx()
    context.num_static_seeds += 1
    key = [current_settings().random_seed % 2**32, context.epoch, context.num_static_seeds]
    return np.random.RandomState(key).randint(2**31, size=size)


def reset_step_random_state() -> None:
    """Let `get_static_step_based_seed` start again with its first seed, as it does in each step.

    Example:
        >>> rf.reset_step_random_state()
        >>> first = rf.get_static_step_based_seed()
        >>> rf.reset_step_random_state()
        >>> rf.get_static_step_based_seed() == first
        True
    """
    rf.get_run_ctx().num_static_seeds = 0


def random(
    dims: Sequence[Dim],
    *,
    distribution: str,
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    device: str | None = None,
    mean: Number = None,
    stddev: Number = None,
    minval: Number = None,
    maxval: Number = None,
    bound: Number = None,
    like: Tensor | None = None,
    static: bool | None = None,
    seed: int | Sequence[int] | np.ndarray | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A tensor of random numbers.

    Args:
        dims: Its dims.
        distribution: "uniform", "normal", or "truncated_normal", which stays within two `stddev` of the mean.
        dtype: By default the default float dtype, or "int32" with a `sparse_dim`. Integers are uniform.
        sparse_dim: Draw labels of this dim.
        feature_dim: Which of `dims` holds the features.
        device: Has no effect.
        mean: Of the normal distributions; by default 0.
        stddev: Of the normal distributions; by default 1.
        minval: The least uniform value; by default 0.
        maxval: Uniform values stay below this; by default 1, or the size of `sparse_dim`.
        bound: Stands for `minval=-bound, maxval=bound`.
        like: A tensor whose dtype is the default.
        static: Draw the same numbers in each step.
        seed: With `static`, it alone decides them. By default it is `get_static_step_based_seed()`.
        out: A parameter to assign them to, or a tensor that is to hold them.

    Example:
        >>> dice = rf.random([rf.Dim(1000, name="throws")], distribution="uniform", dtype="int32", minval=1, maxval=7)
        >>> sorted(set(dice.raw_tensor.tolist()))
        [1, 2, 3, 4, 5, 6]
    """
    if distribution not in _DISTRIBUTIONS:
        raise unknown("distribution", distribution, _DISTRIBUTIONS)
    if bound is not None:
        if minval is not None or maxval is not None:
            raise UserError("give either 'bound', or 'minval' and 'maxval'.")
        minval, maxval = -bound, bound
    if any(value is not None for value in ((mean, stddev) if distribution == "uniform" else (minval, maxval))):
        raise UserError("'minval' and 'maxval' are for the uniform distribution, 'mean' and 'stddev' for the others.")
    dtype = dtype or ("int32" if sparse_dim else getattr(like, "dtype", rf.get_default_float_dtype()))
    is_float = rf.is_float_dtype(dtype)
    if seed is not None and not static:
        raise UserError("a 'seed' needs static=True.", "Other draws follow from the config key `random_seed`.")
    options: dict[str, Any] = {"distribution": distribution, "dtype": dtype if is_float else "float64"}
    if static:
        options |= {"static": True, "seed": np.ravel(get_static_step_based_seed() if seed is None else seed).tolist()}
    x = primitive("random", shape=as_dims(dims), **options)
    if not is_float and maxval is None:
        if not sparse_dim or distribution != "uniform":
            raise UserError("random integers are uniform, and need a 'maxval' or a 'sparse_dim'.")
        maxval = sparse_dim.get_size_tensor_or_int()
    if distribution == "uniform" and (minval is not None or maxval is not None):
        mean, stddev = minval, (1 if maxval is None else maxval) - (0 if minval is None else minval)
    x = x if stddev is None else x * stddev
    x = x if mean is None else x + mean
    x = rf.cast(x if is_float else rf.floor(x), dtype)
    x.sparse_dim, x.feature_dim = sparse_dim, feature_dim
    if isinstance(out, rf.Parameter):
        out.assign(x)
    elif out is not None:
        out.raw_tensor = rf.cast(x, out.dtype).copy_transpose(out.dims).raw_tensor
    return x if out is None else out


def random_uniform(dims: Sequence[Dim], **options: Any) -> Tensor:
    """Uniform random numbers over `dims`, by default from 0 to below 1. The `options` are those of `random`.

    Example:
        >>> x = rf.random_uniform([rf.Dim(10_000, name="draws")], minval=2.0, maxval=4.0)
        >>> round(float(x.raw_tensor.mean()))
        3
    """
    return random(dims, distribution="uniform", **options)


def random_normal(dims: Sequence[Dim], **options: Any) -> Tensor:
    """Normal random numbers over `dims`. The `options` are those of `random`.

    Example:
        >>> x = rf.random_normal([rf.Dim(10_000, name="draws")], stddev=3.0)
        >>> round(float(x.raw_tensor.std()))
        3
    """
    return random(dims, distribution="normal", **options)


def random_truncated_normal(dims: Sequence[Dim], **options: Any) -> Tensor:
    """Normal random numbers over `dims`, within two standard deviations. The `options` are those of `random`.

    Example:
        >>> x = rf.random_truncated_normal([rf.Dim(10_000, name="draws")])
        >>> round(float(x.raw_tensor.max()))
        2
    """
    return random(dims, distribution="truncated_normal", **options)


def random_choice_without_replacement(
    *, log_probs: Tensor, axis: Dims, num_samples_dim: Dim, noise_scale: Tensor | float = 1.0
) -> Any:
    """Sample distinct indices from a distribution, as the top k under Gumbel noise.

    Args:
        log_probs: The log probabilities.
        axis: The dim to sample from, or a list of dims.
        num_samples_dim: The dim of the samples.
        noise_scale: The factor of the noise. With 0, the likeliest entries are taken.

    Returns:
        The indices into `axis`; for a list of dims, a list.

    Example:
        >>> classes = rf.Dim(3, name="classes")
        >>> log_probs = rf.convert_to_tensor([-0.7, -np.inf, -0.7], dims=[classes])
        >>> two = rf.Dim(2, name="samples")
        >>> drawn = rf.random_choice_without_replacement(log_probs=log_probs, axis=classes, num_samples_dim=two)
        >>> sorted(drawn.raw_tensor.tolist())
        [0, 2]
    """
    noise = -rf.log(-rf.safe_log(random_uniform(log_probs.dims, dtype=log_probs.dtype)))
    return rf.top_k(log_probs + noise_scale * noise, axis=axis, k_dim=num_samples_dim)[1]


def random_choice_with_replacement(dims: Sequence[Dim], *, probs: Tensor, axis: Dim) -> Tensor:
    """Draw labels of `axis` independently, one for each position in `dims`.

    `probs` has a weight for each label, which need not add up to 1, and may differ along any of `dims`.

    Example:
        >>> classes = rf.Dim(3, name="classes")
        >>> probs = rf.convert_to_tensor([0.5, 0.0, 0.5], dims=[classes])
        >>> drawn = rf.random_choice_with_replacement([rf.Dim(100, name="draws")], probs=probs, axis=classes)
        >>> sorted(set(drawn.raw_tensor.tolist()))
        [0, 2]
    """
    if not set(probs.remaining_dims(axis)) <= set(dims):
        raise UserError(f"the probabilities {probs} have a dim besides {axis} and {list(dims)}.")
    sums = rf.cumsum(probs, spatial_dim=axis)
    thresholds = sums / rf.reduce_max(sums, axis=axis)
    return rf.search_sorted(thresholds, random_uniform(dims), axis=axis, side="right").copy_transpose(dims)


def dropout(
    source: Tensor, drop_prob: Tensor | float, *, axis: Dims | bool | None = None, on_forward: bool = False
) -> Tensor:
    """In training, set a random share of the values to zero, and scale up the rest so that the mean stays.

    Args:
        source: The input.
        drop_prob: The share to drop, from 0 to below 1.
        axis: The dim or dims over which the mask varies; by default all. Along the others it is shared.
        on_forward: Drop outside of training too.

    Example:
        >>> y = rf.dropout(rf.ones([rf.Dim(100, name="features")]), 0.5, on_forward=True)
        >>> sorted(set(y.raw_tensor.tolist()))
        [0.0, 2.0]
    """
    dims = _noise_dims(source, drop_prob, axis)
    is_active = on_forward or rf.get_run_ctx().is_train_flag_enabled(func=dropout)
    if not is_active or (not isinstance(drop_prob, Tensor) and drop_prob == 0):
        return source
    if not isinstance(drop_prob, Tensor) and rf.is_float_dtype(source.dtype):
        return primitive("fused_dropout", source, rate=float(drop_prob), noise_dims=dims)
    kept = random_uniform(dims) >= drop_prob
    return source * rf.cast(rf.where(kept, 1 / (1 - drop_prob), 0.0), source.dtype)


def add_dropped(residual: Tensor, branch: Tensor, drop_prob: Tensor | float, axis: Dim | None, scale: float) -> Tensor:
    """`residual + scale * dropout(branch, drop_prob, axis=axis)`. In training it is one primitive."""
    is_plain = (residual.dims_set, residual.dtype) == (branch.dims_set, branch.dtype)
    if is_plain and not isinstance(drop_prob, Tensor) and rf.get_run_ctx().is_train_flag_enabled(func=dropout):
        options = {"rate": float(drop_prob), "noise_dims": _noise_dims(branch, drop_prob, axis), "scale": scale}
        return primitive("fused_dropout", branch, residual=residual, **options)
    dropped = dropout(branch, drop_prob, axis=axis)
    return residual + (dropped if scale == 1 else scale * dropped)


def _noise_dims(source: Tensor, drop_prob: Tensor | float, axis: Dims | bool | None) -> list[Dim]:
    """The dims over which the mask varies. This also checks the rate."""
    if not isinstance(drop_prob, Tensor) and not 0 <= drop_prob < 1:
        raise UserError(f"a dropout rate is at least 0 and below 1, not {drop_prob}.")
    return list(source.dims) if axis is None or axis is False else [source.find_dim(dim) for dim in as_dims(axis)]  # type: ignore[arg-type]


def dropout_broadcast_default() -> bool:
    """Whether modules share their dropout masks over all but the features: the config key `rf_dropout_broadcast`.

    Example:
        >>> rf.dropout_broadcast_default()
        True
    """
    return current_settings().rf_dropout_broadcast
