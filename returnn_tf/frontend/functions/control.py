"""Branches, loops and assertions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import tree

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.base.log import log
from returnn_tf.frontend import lengths
from returnn_tf.frontend.backend import current, primitive
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.frontend.tensor_array import TensorArray
from returnn_tf.tensor import Dim

__all__ = ["assert_", "cond", "control_flow_ctx", "get_current_control_flow_ctx", "scan", "while_loop"]


T = TypeVar("T")


def _truth(value: Tensor | bool, user: str) -> Tensor:
    value = rf.convert_to_tensor(value)
    if value.dims or value.dtype != "bool":
        raise UserError(f"the condition of {user} is {value}, not one bool.", "Use rf.reduce_any, or rf.where.")
    return value


def cond(pred: Tensor | bool, true_fn: Callable[[], T], false_fn: Callable[[], T]) -> T:
    """Run one of two functions, and return its result.

    Args:
        pred: A Python bool, or a bool tensor without dims.
        true_fn: Runs if `pred` holds. It returns a nest of tensors.
        false_fn: Runs otherwise. Its nest has the same structure, dims and dtypes.

    Example:
        >>> x = rf.convert_to_tensor(3)
        >>> rf.cond(x > 0, lambda: x * 2, lambda: -x).raw_tensor.tolist()
        6
    """
    if not isinstance(pred, Tensor):
        return true_fn() if pred else false_fn()
    return current().cond(_truth(pred, "rf.cond"), true_fn, false_fn)


def while_loop(cond: Callable[[T], Tensor | bool], body: Callable[[T], T], initial: T) -> T:
    """`while cond(state): state = body(state)`, as a loop of the graph.

    Args:
        cond: Gives a bool without dims for a state.
        body: Gives the next state.
        initial: The first state: a nest of tensors, `TensorArray`s, and the dims that change between iterations.

    Returns:
        The last state.

    Example:
        >>> rf.while_loop(lambda x: x < 100, lambda x: x * 3, rf.convert_to_tensor(1)).raw_tensor.tolist()
        243
    """
    return current().while_loop(lambda state: _truth(cond(state), "rf.while_loop"), body, initial)


def scan(
    *,
    spatial_dim: Dim | None = None,
    cond_dims: Sequence[Dim] | None = None,
    cond_before_body: bool = True,
    initial: Any = None,
    xs: Any = None,
    ys: Any = None,
    cond: Callable[[Any, Any], Tensor] | None = None,
    body: Callable[[Any, Any], tuple[Any, Any]],
    max_seq_len: int | Tensor | None = None,
    return_tensor_arrays: bool = False,
) -> tuple[Any, Any, Dim]:
    """Run `y, state = body(x, state)` for each frame, and stack the `y`.

    Give either `spatial_dim` and `xs`, to run over given frames, or `cond` and `cond_dims`, to run for each sequence
    until it ends.

    Args:
        spatial_dim: The dim to run along. With `cond`, a dim without lengths, which takes those of the result.
        cond_dims: The dims of the result of `cond`, such as the batch.
        cond_before_body: Ask `cond` before the first step too. If false, each sequence has at least one frame.
        initial: The first state, a nest of tensors.
        xs: A nest of tensors with `spatial_dim`. `body` gets one frame of each as `x`.
        ys: A nest of templates, one for each tensor in `y`.
        cond: `cond(None, state)` says for each sequence whether it goes on.
        body: The step.
        max_seq_len: With `cond`, the most steps to take.
        return_tensor_arrays: Return the `y` as `TensorArray`s, not stacked.

    Returns:
        The stacked `y`, the state of each sequence at its own end, and the dim of the steps.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([1, 2, 3], dims=[time])
        >>> sums, total, _ = rf.scan(
        ...     spatial_dim=time,
        ...     xs=x,
        ...     initial=rf.convert_to_tensor(0),
        ...     ys=rf.Tensor("sum", [], "int32"),
        ...     body=lambda frame, total: (total + frame, total + frame),
        ... )
        >>> sums.raw_tensor.tolist()
        [1, 3, 6]
    """
    if spatial_dim is None if cond is None else xs is not None:
        raise UserError("rf.scan takes either 'spatial_dim' and 'xs', or 'cond' and 'cond_dims'.")
    time = spatial_dim or Dim(None, name="scan")
    limit = time.get_dim_value_tensor() if cond is None else max_seq_len

    def frame(x: Any, index: Tensor) -> Any:
        return None if x is None else rf.gather(x, indices=index, axis=time)

    def goes_on(loop: tuple[Any, ...]) -> Tensor:
        index, active = loop[:2]
        return rf.opt_logical_and(rf.reduce_any(active, axis=active.dims), limit is None or index < limit)

    def step(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        index, active, sizes, state, arrays = loop
        y, new = body(tree.map_structure(lambda x: frame(x, index), xs), state)
        arrays = tree.map_structure(lambda array, item: array and array.push_back(item), arrays, y)
        sizes = sizes + active
        mask = index < time.get_size_tensor() if cond is None else active & cond(None, new)
        new = rf.nested.mask_nested(new, mask=mask, mask_value=state, allow_dim_extension=False)
        return index + 1, active if cond is None else mask, sizes, new, arrays

    active = cond(None, initial) if cond and cond_before_body else rf.constant(True, dims=cond_dims or ())
    arrays = tree.map_structure(lambda template: None if template is None else TensorArray(template), ys)
    start = rf.convert_to_tensor(0), active, rf.zeros(active.dims, dtype="int32"), initial, arrays
    _, _, sizes, state, arrays = while_loop(goes_on, step, start)
    if cond is not None:
        lengths.define(time, sizes)
    stacked = arrays if return_tensor_arrays else tree.map_structure(lambda a: a and a.stack(axis=time), arrays)
    return stacked, state, time


def get_current_control_flow_ctx() -> Any:
    """The loop or branch of a graph that is being built, for `control_flow_ctx`. None outside of all.

    Example:
        >>> rf.get_current_control_flow_ctx() is None
        True
    """
    return current().place()


def control_flow_ctx(ctx: Any = None) -> AbstractContextManager[None]:
    """Build a block outside of the present loop or branch, so that it runs once and not in each step.

    Args:
        ctx: An enclosing loop or branch, from `get_current_control_flow_ctx`. None is outside of all. What depends on a
            value of a loop stays in that loop.

    Example:
        >>> def body(x):
        ...     with rf.control_flow_ctx(None):
        ...         factor = rf.sqrt(rf.convert_to_tensor(4.0))
        ...     return x * factor
        >>> rf.while_loop(lambda x: x < 5, body, rf.convert_to_tensor(1.0)).raw_tensor.tolist()
        8.0
    """
    return current().at(ctx)


def assert_(condition: Tensor | bool, message: str, *, stop: bool = True) -> None:
    """Fail with `message` unless `condition` holds in all real frames. A graph checks it even if nothing uses it.

    Without `stop`, it only logs a warning. That reads the value, and so makes a step eager.

    Example:
        >>> rf.assert_(rf.convert_to_tensor([1, -1]) > 0, "a length is negative")
        Traceback (most recent call last):
        returnn_tf.base.errors.UserError: ...a length is negative...
    """
    if isinstance(condition, Tensor):
        if condition.dtype != "bool":
            raise UserError(f"the condition is {condition}, not bool.")
        if stop:
            primitive("assert", condition, message=message)
            return
        condition = bool(rf.reduce_all(condition, axis=condition.dims))
    if not condition and stop:
        raise UserError(f"assertion failed: {message}")
    if not condition:
        log.warning("assertion failed: %s", message)
