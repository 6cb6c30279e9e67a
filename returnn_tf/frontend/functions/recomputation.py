"""Trade computation for memory in training."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext

import returnn_tf.frontend as rf
from returnn_tf.base.log import log
from returnn_tf.frontend.backend import current
from returnn_tf.tensor.recomputation import checkpoint_scope

__all__ = ["gradient_checkpoint_scope"]


def gradient_checkpoint_scope() -> AbstractContextManager[None]:
    """The tensors that the block makes are not kept for the backward pass, but computed again there.

    Both passes have the same dropout masks, and no statistic is updated twice. What another scope reads is kept.

    Example:
        >>> x = rf.convert_to_tensor([-1.0, 2.0])
        >>> with rf.gradient_checkpoint_scope():
        ...     hidden = rf.relu(x)
        >>> (hidden * x).raw_tensor.tolist()
        [-0.0, 4.0]
    """
    backend = current()
    if not backend.is_eager and backend.place() is None:
        return checkpoint_scope()
    if rf.get_selected_backend() != "numpy" and rf.get_run_ctx().train_flag:
        _warn_once()
    return nullcontext()


@functools.cache
def _warn_once() -> None:
    log.warning("rf.gradient_checkpoint_scope saves no memory inside a loop or branch, or in a step that runs eagerly.")
