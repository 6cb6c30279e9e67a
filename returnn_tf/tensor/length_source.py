"""Who answers when a user's code asks a `Dim` for its lengths: rf, or the layer that the code runs in."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from returnn_tf.base.errors import UserError

if TYPE_CHECKING:
    from returnn_tf.tensor.dim import Dim

__all__ = ["LengthSource", "length_source", "lengths_from", "register_default"]


class LengthSource(abc.ABC):
    """Keeps the lengths of dynamic dims, and gives them as the kind of tensor that its users work with."""

    @abc.abstractmethod
    def sizes(self, dim: Dim) -> Any:
        """The length of each sequence."""

    @abc.abstractmethod
    def find(self, dim: Dim) -> Any:
        """Like `sizes`, but None if they are not known."""

    @abc.abstractmethod
    def declare(self, dim: Dim, sizes: Any) -> None:
        """Give `dim` its lengths."""

    @abc.abstractmethod
    def share(self, dim: Dim, other: Dim) -> None:
        """Give `other` the lengths and the padding of `dim`."""

    @abc.abstractmethod
    def width(self, dim: Dim) -> Any:
        """The size of the axis, padding included."""

    @abc.abstractmethod
    def raw_width(self, dim: Dim) -> Any:
        """`width` in the plainest form that there is."""

    @abc.abstractmethod
    def is_padded(self, dim: Dim) -> bool:
        """Whether sequences can differ in length."""

    @abc.abstractmethod
    def mask(self, dim: Dim) -> Any:
        """True for each real frame."""

    def is_known(self, dim: Dim) -> bool:
        return self.find(dim) is not None

    def forget(self, dim: Dim) -> None:  # noqa: B027
        """Drop lengths that outlive a step. Those of a graph end with it."""

    def tie(self, dim: Dim, other: Dim) -> bool:
        """Try to let two dims have the same lengths."""
        return False

    def bind(self, dim: Dim, raw_sizes: Any) -> None:
        """Like `declare`, for a tensor of TensorFlow."""
        raise UserError("a plain tensor gives a dim its lengths only in code that a layer runs.", "Set 'dyn_size_ext'.")

    def dim_of(self, raw_sizes: Any) -> Dim | None:
        """The dim whose lengths are this tensor of TensorFlow."""
        raise UserError("a dim is found by its lengths only in code that a layer runs.")


_of_block: ContextVar[LengthSource | None] = ContextVar("the source of lengths", default=None)
_default: LengthSource | None = None


def length_source() -> LengthSource:
    if source := _of_block.get() or _default:
        return source
    raise UserError("a dim has lengths only in rf, or in code that a layer runs.", "In a layer, use `ctx.run.sizes`.")


def register_default(source: LengthSource) -> None:
    """Let `source` answer outside all `lengths_from` blocks. That is rf, whose eager mode needs no block."""
    global _default
    _default = source


@contextmanager
def lengths_from(source: LengthSource) -> Iterator[None]:
    token = _of_block.set(source)
    try:
        yield
    finally:
        _of_block.reset(token)
