"""State that a language model carries from one call of an exported graph to the next."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.frontend.settings import setting

__all__ = ["with_kept_state"]

Stateful = Callable[[Any], tuple[Any, Any]]
Keeper = Callable[[Stateful, Any, rf.Dim], Any]

_keeper: ContextVar[Keeper | None] = ContextVar("keeper of state", default=None)


def with_kept_state(function: Stateful, *, initial_state: Any, spatial_dim: rf.Dim) -> Any:
    """Run a language model so that a graph for RASR keeps its state from one call to the next.

    Everywhere else, each call starts from `initial_state`.

    Args:
        function: `function(state)` gives the output and the new state.
        initial_state: The state before the first label, a nest of tensors and dims.
        spatial_dim: The dim of the labels that one call reads.

    Returns:
        The output of `function`.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([1, 2, 3], dims=[time])
        >>> def running_sum(total):
        ...     return total + rf.cumsum(x, spatial_dim=time), total + rf.reduce_sum(x, axis=time)
        >>> y = rf.with_kept_state(running_sum, initial_state=rf.convert_to_tensor(10), spatial_dim=time)
        >>> y.raw_tensor.tolist()
        [11, 13, 16]
    """
    keeper = _keeper.get()
    return keeper(function, initial_state, spatial_dim) if keeper else function(initial_state)[0]


def state_kept_by(keeper: Keeper) -> AbstractContextManager[None]:
    """In the block, `keeper` does the work of `with_kept_state`."""
    return setting(_keeper, keeper)
