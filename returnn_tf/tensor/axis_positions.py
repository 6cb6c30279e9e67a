"""The methods of RETURNN's tensors that count axes by position. rf's `Tensor` and the configs' `Data` share them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from returnn_tf.base.errors import UserError
from returnn_tf.tensor.dim import Dim, DimKind

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["AxisPositions"]

Shape = tuple[int | None, ...]


class AxisPositions:
    """Names with "batch" count the batch axis, as positions do. `shape` and `ndim` leave it out.

    A subclass has the attributes below, and the methods that only raise here.
    """

    dims: tuple[Dim, ...]
    sparse_dim: Dim | None
    if TYPE_CHECKING:

        @property
        def feature_dim(self) -> Any: ...
        @property
        def time_dim(self) -> Dim | None: ...
        @property
        def raw_tensor(self) -> Any: ...

    def get_axes_from_description(self, axes: Any, allow_int: bool = True) -> list[int]:
        raise NotImplementedError

    def get_dim(self, axis: int) -> Any:
        raise NotImplementedError

    def copy_transpose(self, perm: Sequence[Any], *, allow_int: bool = True) -> Any:
        raise NotImplementedError

    def copy_template_new_dim_tags(self, new_dim_tags: Sequence[Dim], name: str | None = None) -> Any:
        raise NotImplementedError

    def copy_template_excluding_axis(self, exclude_axis: int, name: str | None = None) -> Any:
        raise NotImplementedError

    def _expanded(self, dims: Sequence[Dim]) -> Any:
        """Repeated along those of `dims` that it lacks, and in their order."""
        raise NotImplementedError

    def _new_dim(self, name: str, size: int | None, kind: DimKind | None = None) -> Dim:
        return Dim(size, name=name, kind=kind)

    # Sizes

    @property
    def dim_tags(self) -> tuple[Dim, ...]:
        """Another name for `dims`."""
        return self.dims

    @property
    def dims_set(self) -> set[Dim]:
        """The dims as a set, for comparisons in which the order does not count."""
        return set(self.dims)

    @property
    def feature_dim_or_sparse_dim(self) -> Any:
        """The dim of the classes for labels, or else the feature dim."""
        return self.sparse_dim or self.feature_dim

    @property
    def dim(self) -> int | None:
        """The number of features or classes."""
        return self.feature_dim_or_sparse_dim and self.feature_dim_or_sparse_dim.size

    @property
    def sparse(self) -> bool:
        """Whether the values are labels."""
        return self.sparse_dim is not None

    @property
    def batch_shape(self) -> Shape:
        """The size of each axis, with None for the dynamic ones."""
        return tuple(dim.size for dim in self.dims)

    @property
    def shape(self) -> Shape:
        """`batch_shape` without the batch axis."""
        return tuple(dim.size for dim in self._dims_of_one_sequence)

    @property
    def batch_shape_dense(self) -> Shape:
        """`batch_shape`, with an axis for the classes if it holds labels."""
        return (*self.batch_shape, self.dim) if self.sparse else self.batch_shape

    @property
    def shape_dense(self) -> Shape:
        """`shape`, with an axis for the classes if it holds labels."""
        return (*self.shape, self.dim) if self.sparse else self.shape

    @property
    def batch_ndim(self) -> int:
        """The number of axes."""
        return len(self.dims)

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    @property
    def batch_ndim_dense(self) -> int:
        """The length of `batch_shape_dense`."""
        return len(self.batch_shape_dense)

    @property
    def ndim_dense(self) -> int:
        """The length of `shape_dense`."""
        return len(self.shape_dense)

    def get_batch_dim(self) -> Any:
        """The number of sequences, as `get_dim` gives it."""
        return self.get_dim(self.get_axis_from_description("B"))

    def time_dimension(self) -> Any:
        """The size of the time axis, as `get_dim` gives it."""
        return self.get_dim(self.dims.index(self.get_time_dim_tag()))

    def get_dynamic_batch_shape(self) -> list[Any]:
        """The size of each axis, as `get_dim` gives it."""
        return [self.get_dim(axis) for axis in range(self.batch_ndim)]

    # The batch, time and feature axes

    @property
    def _batch_dim(self) -> Dim | None:
        return next((dim for dim in self.dims if dim.is_batch), None)

    @property
    def _dims_of_one_sequence(self) -> list[Dim]:
        return [dim for dim in self.dims if not dim.is_batch]

    def _axis_of(self, dim: Dim | None) -> int | None:
        return self.dims.index(dim) if dim in self.dims else None

    @property
    def batch_dim_axis(self) -> int | None:
        """The position of the batch dim, if it has one."""
        return self._axis_of(self._batch_dim)

    @property
    def time_dim_axis(self) -> int | None:
        """The position of `time_dim`, if it has one."""
        return self._axis_of(self.time_dim)

    @property
    def feature_dim_axis(self) -> int | None:
        """The position of `feature_dim`, if it has one."""
        return self._axis_of(self.feature_dim)

    @property
    def time_dim_axis_excluding_batch(self) -> int | None:
        """The position of `time_dim` in `shape`."""
        return None if self.time_dim is None else self._dims_of_one_sequence.index(self.time_dim)

    @property
    def is_batch_major(self) -> bool:
        """Whether the batch axis comes first."""
        return self.batch_dim_axis == 0

    @property
    def is_time_major(self) -> bool:
        """Whether the time axis comes first."""
        return self.time_dim_axis == 0

    @property
    def is_batch_feature_major(self) -> bool:
        """Whether the batch axis comes first, and the features second."""
        return self.is_batch_major and self.feature_dim_axis == 1

    def have_batch_axis(self) -> bool:
        """Whether it has a batch dim."""
        return self._batch_dim is not None

    def have_time_axis(self) -> bool:
        """Whether it has a `time_dim`."""
        return self.time_dim is not None

    def have_feature_axis(self) -> bool:
        """Whether it has a `feature_dim`."""
        return self.feature_dim is not None

    def get_batch_dim_tag(self) -> Dim:
        """The batch dim. It is an error if there is none."""
        return self.get_dim_tag_from_description("B")

    def get_time_dim_tag(self) -> Dim:
        """The time dim. It is an error if there is none."""
        if self.time_dim is None:
            raise UserError(f"the code needs a time axis, but {self!r} has none.")
        return self.time_dim

    # Finding axes

    def get_axis_from_description(self, axis: Any, allow_int: bool = True) -> int:
        """The position of `axis`, which is a dim or a description such as "B", "T" or "F"."""
        found = self.get_axes_from_description(axis)
        if len(found) != 1:
            raise UserError(f"{len(found)} axes of {self!r} match {axis!r}.")
        return found[0]

    def get_dim_tag_from_description(self, axis: Any) -> Dim:
        """The dim that the description `axis` names."""
        return self.dims[self.get_axis_from_description(axis)]

    def get_dim_tag(self, axis: int) -> Dim:
        """The dim at the position `axis`."""
        return self.dims[axis]

    def have_dim_tag(self, tag: Dim, include_implicit: bool = True, unique: bool = False) -> bool:
        """Whether `tag` is one of its dims or, with `include_implicit`, that of its classes. Each is `unique`."""
        return tag in self.dims or (include_implicit and tag is self.sparse_dim)

    def get_axes(
        self, exclude_time: bool = False, exclude_batch: bool = False, exclude_feature: bool = False
    ) -> list[int]:
        """All positions, but those that `exclude_time`, `exclude_batch` and `exclude_feature` leave out."""
        excluded = (
            exclude_time and self.time_dim,
            exclude_batch and self._batch_dim,
            exclude_feature and self.feature_dim,
        )
        return [axis for axis, dim in enumerate(self.dims) if dim not in excluded]

    def get_dynamic_axes(self) -> list[int]:
        """The positions of the axes along which sequences have their own lengths."""
        return [axis for axis, dim in enumerate(self.dims) if dim.is_dynamic]

    def get_static_axes(self) -> list[int]:
        """The positions of the axes of a fixed size."""
        return [axis for axis, dim in enumerate(self.dims) if dim.size is not None]

    def get_spatial_batch_axes(self) -> list[int]:
        """The positions of all axes but the batch and static features."""
        return sorted({*self.get_axes(exclude_batch=True, exclude_feature=True), *self.get_dynamic_axes()})

    def get_dyn_size_tags(self) -> list[Dim]:
        """The dims whose lengths differ between sequences."""
        return [dim for dim in self.dims if dim.is_dynamic]

    def get_size_dim_tag(self, number: int) -> Dim:
        """The dynamic dim with this `number` among them."""
        return self.get_dyn_size_tags()[number]

    def is_axis_dynamic(self, axis: int) -> bool:
        """Whether sequences have their own lengths along the position `axis`."""
        return bool(self.dims[axis].is_dynamic)

    def is_time_axis_dynamic(self) -> bool:
        """Whether sequences have their own lengths along time."""
        return bool(self.get_time_dim_tag().is_dynamic)

    def get_batch_axis(self, axis: int) -> int:
        """The position of an `axis` that was counted without the batch."""
        return self.dims.index(self._dims_of_one_sequence[axis])

    def get_batch_axis_excluding_batch(self, axis: int) -> int | None:
        """The position `axis`, counted without the batch."""
        return None if self.dims[axis].is_batch else self._dims_of_one_sequence.index(self.dims[axis])

    # Copies with the axes in another order

    def copy_move_axis(self, old_axis: Any, new_axis: int) -> Self:
        """The values with the axis at the position `old_axis` moved to `new_axis`."""
        order = list(range(self.batch_ndim))
        order.insert(new_axis % self.batch_ndim, order.pop(self.get_axis_from_description(old_axis)))
        return self.copy_transpose(order)

    def copy_swap_axes(self, axis1: int, axis2: int) -> Self:
        """The values with the axes at the positions `axis1` and `axis2` swapped."""
        order = list(range(self.batch_ndim))
        order[axis1], order[axis2] = order[axis2], order[axis1]
        return self.copy_transpose(order)

    def copy_with_batch_dim_axis(self, batch_dim_axis: int) -> Self:
        """The values with the batch at the position `batch_dim_axis`."""
        return self.copy_move_axis("B", batch_dim_axis)

    def copy_with_time_dim_axis(self, time_dim_axis: int) -> Self:
        """The values with time at the position `time_dim_axis`."""
        return self.copy_move_axis(self.get_time_dim_tag(), time_dim_axis)

    def copy_with_feature_dim_axis(self, feature_dim_axis: int) -> Self:
        """The values with the features at the position `feature_dim_axis`."""
        return self.copy_move_axis("F", feature_dim_axis)

    def copy_as_batch_major(self) -> Self:
        """The values with the batch axis first."""
        return self.copy_with_batch_dim_axis(0)

    def copy_as_time_major(self) -> Self:
        """The values with the time axis first."""
        return self.copy_with_time_dim_axis(0)

    def copy_with_feature_last(self) -> Self:
        """The values with the feature axis last."""
        return self.copy_with_feature_dim_axis(-1)

    def copy_as_batch_feature_major(self) -> Self:
        """The values with the batch first, and the features second."""
        return self.copy_as_batch_major().copy_with_feature_dim_axis(1)

    def copy_as_time_batch_major(self) -> Self:
        """The values with time first, and the batch second."""
        return self.copy_as_batch_major().copy_as_time_major()

    def copy_as_bt_or_tb_major(self) -> Self:
        """The values with the batch and time in front. Time stays first if it is."""
        if self.is_time_major:
            return self.copy_with_batch_dim_axis(1)
        return self.copy_as_time_major().copy_as_batch_major()

    def copy_as_batch_spatial_major(self) -> Self:
        """The values with the batch first, and the features last."""
        moved = self.copy_as_batch_major()
        return moved.copy_with_feature_last() if self.feature_dim else moved

    def get_placeholder_as_batch_major(self) -> Any:
        """The `raw_tensor` of `copy_as_batch_major`."""
        return self.copy_as_batch_major().raw_tensor

    def get_placeholder_as_time_major(self) -> Any:
        """The `raw_tensor` of `copy_as_time_major`."""
        return self.copy_as_time_major().raw_tensor

    # Copies with other axes

    def copy_add_dim_by_tag(self, dim_tag: Dim, unbroadcast: bool = False, axis: int | None = None) -> Self:
        """The values with a new axis at the position `axis`, by default before the features.

        It is `dim_tag` with `unbroadcast`, and otherwise has the size 1.
        """
        dim = dim_tag if unbroadcast or dim_tag.size == 1 else self._new_dim("broadcast", 1, dim_tag.kind)
        before_features = self.feature_dim_axis if dim.kind is not DimKind.FEATURE else None
        axis = next(each for each in (axis, before_features, -1) if each is not None) % (self.batch_ndim + 1)
        return self._expanded([*self.dims[:axis], dim, *self.dims[axis:]])

    def copy_add_spatial_dim(self, spatial_dim_axis: int | None = None, dim: int | None = 1) -> Self:
        """The values with a new axis of the size `dim` at the position `spatial_dim_axis`."""
        return self.copy_add_dim_by_tag(self._new_dim("spatial", dim, DimKind.SPATIAL), True, spatial_dim_axis)

    def copy_add_feature_dim(self, axis: int | None = None) -> Self:
        """The values with a feature axis of size 1 at the position `axis`. They are no labels any more."""
        added: Any = self.copy_add_dim_by_tag(dim := self._new_dim("feature", 1, DimKind.FEATURE), True, axis)
        added.sparse_dim, added.feature_dim = None, dim
        return added

    def copy_template_excluding_time_dim(self, name: str | None = None) -> Self:
        """A template without the time axis, perhaps with another `name`."""
        return self.copy_template_excluding_axis(self.dims.index(self.get_time_dim_tag()), name)

    def copy_template_dense(self, name: str | None = None, dtype: str | None = None) -> Self:
        """A template with an axis for the classes in place of labels, perhaps with another `name` or `dtype`."""
        dense = self.copy_template_new_dim_tags([*self.dims, *filter(None, [self.sparse_dim])], name)
        dense.sparse_dim, dense.feature_dim = None, self.feature_dim_or_sparse_dim
        dense.dtype = dtype or ("float32" if self.sparse else dense.dtype)
        return dense
