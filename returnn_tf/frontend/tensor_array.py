"""A list of like tensors that a loop can grow."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend import lengths
from returnn_tf.frontend.backend import current, needs_eager, primitive
from returnn_tf.frontend.functions.dims import cropped, with_padding_computed
from returnn_tf.frontend.functions.shapes import having
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = ["TensorArray"]


@dataclasses.dataclass(frozen=True, eq=False)
class TensorArray:
    """A list of like tensors that a loop can grow. It never changes: `push_back` gives a longer one.

    In the state of a loop it takes at most one item in each iteration, and is read after the loop.

    Args:
        tensor_template: The dims and the dtype of an item.
        stretches: Its first items, as tensors with the dims along which they are stacked. `unstack` sets this.
        items: The items after those. `push_back` sets this.
        is_being_grown: Set by a loop in a graph, which holds the earlier items.
        capacity: Has no effect: the array grows as needed.

    Example:
        >>> array = rf.TensorArray(rf.Tensor("item", [], "int32"))
        >>> array = array.push_back(rf.convert_to_tensor(4)).push_back(rf.convert_to_tensor(5))
        >>> array.stack(axis=rf.Dim(2, name="steps")).raw_tensor.tolist()
        [4, 5]
    """

    tensor_template: Tensor
    stretches: Sequence[tuple[Tensor, Dim]] = ()
    items: Sequence[Tensor] = ()
    is_being_grown: bool = False  # by a loop in a graph, which has the earlier items
    capacity: int | None = None

    @classmethod
    def unstack(cls, tensor: Tensor, *, axis: Dim) -> TensorArray:
        """An array of the frames of `tensor` along `axis`."""
        template = Tensor("item", tensor.remaining_dims(axis), tensor.dtype, sparse_dim=tensor.sparse_dim)
        return cls(template, [(tensor, axis)])

    def push_back(self, tensor: Tensor) -> TensorArray:
        """A new array with `tensor` as its last item."""
        like = self.tensor_template
        if tensor.dtype != like.dtype or not tensor.dims_set <= like.dims_set:
            raise UserError(f"{tensor} does not fit an array of {like}.")
        return dataclasses.replace(self, items=[*self.items, having(tensor, like.dims)])

    def parts(self) -> list[tuple[Tensor, Dim]]:
        if self.is_being_grown:
            raise needs_eager("a TensorArray cannot be read in the loop that grows it.", "Keep the item in the state.")
        return [*self.stretches, *([rf.stack(self.items)] if self.items else [])]

    def stack(self, *, axis: Dim) -> Tensor:
        """All items as one tensor, along `axis`. If that has lengths already, the items beyond them are left out."""
        result, dim = self._joined()
        if axis.size is None and current().knows(axis) and axis not in lengths.inferred:
            is_enough = rf.compare(dim.get_dim_value_tensor(), ">=", axis.get_size_tensor())
            rf.assert_(is_enough, f"the TensorArray has fewer items than the dim {axis} is long.")
            result, dim = cropped(result, dim, 0, axis), axis
        result = rf.set_sparse_dim(rf.replace_dim(result, in_dim=dim, out_dim=axis)[0], self.tensor_template.sparse_dim)
        result.feature_dim = self.tensor_template.marked_feature_dim
        return result

    def __getitem__(self, index: int | Tensor) -> Tensor:
        if isinstance(index, int) and self.items and not (self.stretches or self.is_being_grown):
            return self.items[index].copy()
        result, dim = self._joined()
        position = dim.get_dim_value_tensor() + index if isinstance(index, int) and index < 0 else index
        # An item is given whole: a search relies on what it has put into the padding.
        result = with_padding_computed(result, [dim])
        return primitive("gather", result, position=rf.cast(rf.convert_to_tensor(position), "int32"), axis=dim)

    def _joined(self) -> tuple[Tensor, Dim]:
        like, empty = self.tensor_template, Dim(0, name="empty")
        parts = self.parts() or [(rf.zeros([empty, *like.dims], dtype=like.dtype), empty)]
        return parts[0] if len(parts) == 1 else rf.concat(*parts, handle_dynamic_dims=False)
