"""RETURNN's `Data`: a template that can be changed, perhaps with values in its `placeholder`."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError, suggest
from returnn_tf.compat.active import active
from returnn_tf.compat.helpers.sequences import flatten_with_seq_len_mask
from returnn_tf.compat.helpers.shapes import get_shape_dim
from returnn_tf.compat.modules.util__basic import NotSpecified
from returnn_tf.compat.objects import lengths
from returnn_tf.network.callbacks import folded_beam
from returnn_tf.network.extern_data import parse_template
from returnn_tf.tensor import Dim, DimKind, Template, Tensor, batch_dim, current_run, ops
from returnn_tf.tensor.axis_positions import AxisPositions


class Data(AxisPositions):
    """Takes the keys of an entry of `extern_data`. What it lacks, such as `raw`, it takes from our `Tensor`.

    `placeholder` is None in a mere template.
    """

    name: str
    dims: tuple[Dim, ...]
    dtype: str
    sparse_dim: Dim | None
    time_dim: Dim | None
    feature_dim: Dim | None
    placeholder: Any

    def __init__(
        self,
        name: str,
        shape: Sequence[Any] | None = None,
        dtype: Any = None,
        *,
        placeholder: Any = None,
        raw_tensor: Any = None,
        size_placeholder: Mapping[int, Any] | None = None,
        beam: Any = None,
        beam_size: int | None = None,
        batch: Any = None,
        **described: Any,
    ) -> None:
        """The beam and the batch are always those of the layer's inputs."""
        call, is_dims = active.get(), shape and isinstance(shape[0], Dim)
        described |= {"dims" if is_dims else "shape": shape, "dtype": dtype and tf.as_dtype(dtype).name}
        given = {key: value for key, value in described.items() if value is not NotSpecified}
        like = parse_template(f"{call.ctx.node.path}:{call.unique_name(name)}" if call else name, given)
        self.name, self.vocab = name, given.get("vocab")
        self.available_for_inference = given.get("available_for_inference", True)
        self.placeholder = raw_tensor if placeholder is None else placeholder
        self._adopt(like.with_renamed({batch_dim: lengths.rows_dim()}))
        for key in {"time_dim_axis", "feature_dim_axis"} & given.keys():
            setattr(self, key, given[key])
        self.size_placeholder = size_placeholder or {}

    @classmethod
    def of(cls, x: Template, name: str) -> Data:
        data = cls.__new__(cls)
        data._adopt(x)
        data.name, data.placeholder, data.available_for_inference = name, getattr(x, "raw", None), True
        data.vocab = x.sparse_dim and x.sparse_dim.vocab
        return data

    @classmethod
    def like(cls, x: Any) -> Data:
        """From a `Data`, or from a template of rf."""
        if isinstance(x, Data):
            return x
        return cls(x.name, dims=x.dims, dtype=x.dtype, sparse_dim=x.sparse_dim, feature_dim=x.feature_dim)

    @classmethod
    def from_tensor(cls, x: Any) -> Data:
        x = tf.convert_to_tensor(x)
        return cls("tensor", x.shape.as_list(), x.dtype, batch_dim_axis=None, placeholder=x)

    @classmethod
    def get_common_data(cls, sources: Sequence[Data], name: str = "common", **_: Any) -> Data:
        return cls.of(ops.common_template([x.template() for x in sources]), name).copy_template()

    def __getattr__(self, name: str) -> Any:
        if name == "raw" or (not name.startswith("_") and hasattr(Tensor, name)):
            return getattr(self.template() if self.placeholder is None else self.tensor(), name)
        raise AttributeError(f"returnn_tf does not offer Data.{name}. {suggest(name, dir(Data))}")

    @property
    def beam(self) -> Any:
        dim = folded_beam(self.template())
        return dim and SimpleNamespace(name=dim.name, beam_size=dim.size)

    @beam.setter
    def beam(self, beam: Any) -> None:
        """A layer's output is always in the beam of its inputs."""

    @property
    def beam_size(self) -> int | None:
        return self.beam and self.beam.beam_size

    @property
    def batch(self) -> Dim | None:
        return self._batch_dim

    @property
    def undefined(self) -> bool:
        """Whether this only stands in for a layer of a `prev:` cycle, whose shape is still being found."""
        call = active.get()
        return bool(call and call.ctx.builder.is_scratch and not self.dims)

    # Axes, by their positions

    def template(self) -> Template:
        marked = {"sparse_dim": self.sparse_dim, "time_dim": self.time_dim, "feature_dim": self.feature_dim}
        return Template(self.dims, self.dtype, **marked)

    def _adopt(self, like: Template) -> None:
        """The steps of the loop that a layer was moved out of are its time, unless it has another."""
        self.dims, self.dtype, self.sparse_dim = like.dims, like.dtype, like.sparse_dim
        self.time_dim = like.time_dim or next((dim for dim in like.dims if dim.kind is DimKind.STEP), None)
        self.feature_dim = like.feature_dim

    def _replace(self, old: Dim, new: Dim) -> None:
        self.dims = tuple(new if dim is old else dim for dim in self.dims)
        self.time_dim = new if self.time_dim is old else self.time_dim
        self.feature_dim = new if self.feature_dim is old else self.feature_dim

    def __repr__(self) -> str:
        return f"Data({self.name!r}, {self.template()})"

    @AxisPositions.time_dim_axis.setter  # type: ignore[attr-defined]
    def time_dim_axis(self, axis: int | None) -> None:
        self.time_dim = self.dims[axis] if isinstance(axis, int) else None

    @AxisPositions.feature_dim_axis.setter  # type: ignore[attr-defined]
    def feature_dim_axis(self, axis: Any) -> None:
        """Anything but a number or None, such as `NotSpecified`, asks for the default."""
        default = None if axis is None else Template(self.dims, self.dtype, time_dim=self.time_dim).feature_dim
        self.feature_dim = self.dims[axis] if isinstance(axis, int) else default

    @AxisPositions.dim.setter  # type: ignore[attr-defined]
    def dim(self, size: int | None) -> None:
        if size != self.dim and self.feature_dim:
            self._replace(self.feature_dim, self._new_dim("feature", size, DimKind.FEATURE))
        elif size != self.dim and self.sparse_dim:
            self.sparse_dim = self._new_dim("labels", size, DimKind.FEATURE)

    @AxisPositions.sparse.setter  # type: ignore[attr-defined]
    def sparse(self, sparse: bool) -> None:
        if sparse != self.sparse:
            self.sparse_dim = self._new_dim("labels", self.dim, DimKind.FEATURE) if sparse else None
            self.feature_dim = self.template().feature_dim

    @AxisPositions.shape.setter  # type: ignore[attr-defined]
    def shape(self, sizes: Sequence[int | None]) -> None:
        old = dict(enumerate(self._dims_of_one_sequence))
        dims = [
            old[n] if n in old and old[n].size == size else self._new_dim("axis", size) for n, size in enumerate(sizes)
        ]
        if self._batch_dim:
            dims.insert(self.dims.index(self._batch_dim), self._batch_dim)
        self._adopt(Template(dims, self.dtype, sparse_dim=self.sparse_dim, time_dim=self.time_dim))

    def get_axes_from_description(self, axes: Any, allow_int: bool = True) -> list[int]:
        if isinstance(axes, list | tuple):
            return [axis for each in axes for axis in self.get_axes_from_description(each)]
        if isinstance(axes, int):
            return [axes % len(self.dims)]
        return [self.dims.index(dim) for dim in ops.find_dims(self.template(), "B" if axes is batch_dim else axes)]

    def remaining_dims(self, remove: Any = None) -> list[Dim]:
        removed = self.get_axes_from_description(remove)
        return [dim for axis, dim in enumerate(self.dims) if axis not in removed]

    def _new_dim(self, name: str, size: int | None, kind: DimKind | None = None) -> Dim:
        call = active.get()
        return call.new_dim(name, size, kind) if call else Dim(size, name=f"{self.name}:{name}", kind=kind)

    # Values

    def tensor(self) -> Tensor:
        if self.placeholder is None:
            raise UserError(f"{self!r} has no values.", "Set its 'placeholder'.")
        x = Tensor.of(self.template(), tf.convert_to_tensor(self.placeholder))
        lengths.note_widths(x)
        return x

    def with_values(self, raw: Any) -> Data:
        data = self.copy()
        data.placeholder = raw
        return data

    def sanity_check(self, **_: Any) -> None:
        """Refuse values that do not fit the dims."""
        if self.placeholder is not None:
            self.tensor()

    @property
    def raw_tensor(self) -> Any:
        return self.placeholder

    @raw_tensor.setter
    def raw_tensor(self, raw: Any) -> None:
        self.placeholder = raw

    def get_dim(self, axis: int) -> Any:
        """The size of an axis, padding included."""
        return (
            current_run().width(self.dims[axis]) if self.placeholder is None else get_shape_dim(self.placeholder, axis)
        )

    def copy(self, name: str | None = None) -> Data:
        data = copy.copy(self)
        data.name = name or self.name
        return data

    def copy_transpose(self, perm: Sequence[Any], allow_int: bool = True) -> Data:
        order = self.get_axes_from_description(list(perm))
        if sorted(order) != list(range(self.batch_ndim)):
            raise UserError(f"{list(perm)} is no order of the axes of {self!r}.")
        is_moved = self.placeholder is not None and order != sorted(order)
        data = self.with_values(tf.transpose(self.placeholder, order) if is_moved else self.placeholder)
        data.dims = tuple(self.dims[axis] for axis in order)
        return data

    # Sequence lengths. They belong to the dims, so setting others replaces a dim.

    @property
    def size_placeholder(self) -> Mapping[int, Any]:
        """The lengths of the dynamic axes, which are counted without the batch."""
        return _Sizes(self)

    @size_placeholder.setter
    def size_placeholder(self, sizes: Mapping[int, Any] | None) -> None:
        for axis, each in dict(sizes or {}).items():
            self.set_dynamic_size(self.get_batch_axis(axis), each)

    def has_dynamic_size(self, axis: int) -> bool:
        return self.is_axis_dynamic(axis) and lengths.is_known(self.dims[axis])

    def get_dynamic_size(self, axis: int) -> tf.Tensor:
        return lengths.lengths_of(self.dims[axis], self._batch_dim).raw

    def set_dynamic_size(self, axis: int, sizes: Any) -> None:
        self._replace(self.dims[axis], lengths.dim_with(sizes, self.dims[axis]))

    def get_sequence_lengths(self) -> tf.Tensor:
        return lengths.lengths_of(self.get_time_dim_tag(), self._batch_dim).raw

    def get_sequence_mask(self) -> tf.Tensor:
        """[batch, time] or, if time comes first, [time, batch]."""
        mask = tf.sequence_mask(self.get_sequence_lengths(), self.time_dimension())
        return tf.transpose(mask) if self.is_time_major else mask

    def get_sequence_mask_broadcast(self, axis: Any = None) -> tf.Tensor:
        """With as many axes as the values."""
        dim = self.get_time_dim_tag() if axis is None else self.get_dim_tag_from_description(axis)
        positions = Tensor(tf.range(self.get_dim(self.dims.index(dim))), [dim])
        return ops.outer(tf.greater, lengths.lengths_of(dim, self._batch_dim), positions).raw_as(self.dims)

    def copy_masked(self, mask_value: Any) -> Data:
        raw = self.placeholder
        for axis in self.get_dynamic_axes():
            raw = tf.where(self.get_sequence_mask_broadcast(axis), raw, tf.cast(mask_value, raw.dtype))
        return self.with_values(raw)

    def get_placeholder_time_flattened(self) -> tf.Tensor:
        """The real frames of all sequences, one after the other."""
        axes = self.batch_dim_axis, self.time_dim_axis
        return flatten_with_seq_len_mask(self.placeholder, self.get_sequence_lengths(), *axes)

    # Copies with other axes

    def copy_compatible_to(self, data: Data, unbroadcast: bool = False, **_: Any) -> Data:
        """With the axes of `data`, in its order. Those that this lacks have size 1, unless `unbroadcast`."""
        x = ops.adapt(self.tensor(), data.template())
        if unbroadcast:
            return Data.of(ops.expand_to(x, data.dims), self.name)
        dims = [dim if dim in x.dims else self._new_dim("broadcast", 1, DimKind.SPATIAL) for dim in data.dims]
        return Data.of(x.with_raw(x.raw_as(data.dims), dims), self.name)

    def copy_compatible_to_dims_raw(self, dims: Sequence[Dim]) -> tf.Tensor:
        return self.tensor().raw_as([lengths.rows_dim(dim) for dim in dims])

    def _expanded(self, dims: Sequence[Dim]) -> Data:
        x = self.template().with_dims(dims) if self.placeholder is None else ops.expand_to(self.tensor(), dims)
        return Data.of(x, self.name)

    # Templates

    def copy_template(self, name: str | None = None, *, dtype: str | None = None) -> Data:
        data = self.copy(name).with_values(None)
        data.dtype = dtype or self.dtype
        return data

    def copy_template_new_dim_tags(self, new_dim_tags: Sequence[Dim], name: str | None = None, **_: Any) -> Data:
        return Data.of(self.template().with_dims(map(lengths.rows_dim, new_dim_tags)), name or self.name)

    def copy_template_excluding_axis(self, exclude_axis: int, name: str | None = None) -> Data:
        return Data.of(self.template().with_dims(self.remaining_dims(exclude_axis)), name or self.name)

    def copy_template_adding_time_dim(self, name: str | None = None, time_dim_axis: int = 0) -> Data:
        data = self.copy_template(name).copy_add_spatial_dim(time_dim_axis, None)
        data.time_dim_axis = time_dim_axis
        return data

    def copy_template_replace_dim_tag(self, axis: int, new_dim_tag: Dim, name: str | None = None) -> Data:
        data = self.copy_template(name)
        data._replace(self.dims[axis], new_dim_tag)
        return data

    def copy_template_replace_dim(self, axis: int, new_dim: int | None, new_size: Any = None) -> Data:
        data = self.copy_template_replace_dim_tag(axis, self._new_dim("axis", new_dim, self.dims[axis].kind))
        if new_size is not None:
            data.set_dynamic_size(axis, new_size)
        return data

    def get_kwargs(self, **_: Any) -> dict[str, Any]:
        """Arguments for another `Data`, to be changed at will: they give sizes, not dims."""
        keys = "name", "shape", "dtype", "sparse", "dim", "batch_dim_axis", "time_dim_axis"
        return {key: getattr(self, key) for key in keys}


class _Sizes(dict[Any, Any]):
    """Setting an entry changes the `Data`."""

    def __init__(self, data: Data) -> None:
        self._data = data
        known = filter(data.has_dynamic_size, range(data.batch_ndim))
        super().__init__({data.get_batch_axis_excluding_batch(axis): data.get_dynamic_size(axis) for axis in known})

    def __setitem__(self, axis: int, sizes: Any) -> None:
        super().__setitem__(axis, sizes)
        self._data.size_placeholder = {axis: sizes}
