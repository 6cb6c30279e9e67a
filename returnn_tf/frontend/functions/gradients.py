"""Gradients as values, and blocks without any."""

from __future__ import annotations

from contextlib import AbstractContextManager

from returnn_tf.frontend.backend import current, stopping_gradients
from returnn_tf.frontend.tensor import Tensor

__all__ = ["gradient", "set_requires_gradient", "stop_gradient_scope"]


def set_requires_gradient(source: Tensor) -> None:
    """Announce a `gradient` with respect to `source`, before computing with it. A step that runs eagerly needs this.

    Example:
        >>> def slope(x):
        ...     rf.set_requires_gradient(x)
        ...     return rf.gradient(3 * x, x)
        >>> x = rf.convert_to_tensor(1.0)
        >>> rf.compile(slope, x)(x).item()
        3.0
    """
    current().watch(source)


def gradient(y: Tensor, x: Tensor) -> Tensor:
    """The gradient of `y`, summed over its real frames, with respect to `x`. It has a gradient itself. NumPy has none.

    Example:
        >>> x = rf.convert_to_tensor([1.0, 2.0])
        >>> rf.compile(lambda x: rf.gradient(x * x, x), x)(x).raw_tensor.tolist()
        [2.0, 4.0]
    """
    result = current().gradient(y, x)
    result.feature_dim = x.marked_feature_dim
    return result


def stop_gradient_scope() -> AbstractContextManager[None]:
    """No gradient passes through what a `with` block computes, as under PyTorch's `no_grad`.

    Example:
        >>> def slope(x):
        ...     with rf.stop_gradient_scope():
        ...         factor = 2 * x
        ...     return rf.gradient(factor * x, x)
        >>> x = rf.convert_to_tensor(3.0)
        >>> rf.compile(slope, x)(x).item()
        6.0
    """
    return stopping_gradients()
