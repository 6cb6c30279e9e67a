"""Tensors by name: the data of a step, and the state of a module."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tree

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.frontend import lengths
from returnn_tf.frontend.tensor import Tensor, as_array
from returnn_tf.tensor import Dim, batch_dim

__all__ = ["State", "TensorDict"]


class TensorDict:
    """Tensors by their names, such as the `extern_data` of a step. The attribute `data` is the dict.

    Args:
        data: Tensors by name, a list of named tensors, or descriptions as in the config key `extern_data`.

    Example:
        >>> inputs = rf.TensorDict({"data": {"dims": [rf.batch_dim, rf.Dim(40, name="mels")], "dtype": "float32"}})
        >>> inputs["data"].batch_shape
        (None, 40)
    """

    def __init__(self, data: TensorDict | Mapping[str, Any] | Sequence[Tensor] | None = None) -> None:
        self.data: dict[str, Tensor] = {}
        self.update(data or {})

    def update(self, data: TensorDict | Mapping[str, Any] | Sequence[Tensor], *, auto_convert: bool = True) -> None:
        """Add the tensors of `data`. With `auto_convert`, a description becomes a template."""
        given = data.data if isinstance(data, TensorDict) else data
        for name, value in given.items() if isinstance(given, Mapping) else [(x.name, x) for x in given]:
            if auto_convert and isinstance(value, Mapping):
                value = Tensor(**{"name": name, **value})
            self.data[name] = value

    def copy_template(self) -> TensorDict:
        """The same names, dims and dtypes, without values."""
        return TensorDict({name: self[name].copy_template() for name in self})

    def all_dims(self) -> list[Dim]:
        """The dims of all tensors, each once."""
        return list(dict.fromkeys(dim for x in self.data.values() for dim in x.dims))

    def reset_content(self) -> None:
        """Drop the values, and the lengths that their dims have on NumPy."""
        for x in self.data.values():
            x.reset()
        for dim in self.all_dims():
            dim.reset_eager()

    def _sizes(self, each_dim_once: bool) -> Iterator[tuple[str, Dim]]:
        """The key under which a dict of raw tensors has the lengths of each axis, with its dim."""
        seen = set()
        for name, x in self.data.items():
            for axis, dim in enumerate(x.dims):
                if not (each_dim_once and dim in seen):
                    seen.add(dim)
                    yield f"{name}:size{axis}", dim

    def as_raw_tensor_dict(
        self,
        *,
        include_const_sizes: bool = False,
        include_scalar_dyn_sizes: bool = True,
        exclude_duplicate_dims: bool = False,
        expected_value_type: Any = object,
    ) -> dict[str, Any]:
        """Each `raw_tensor` by its name, and the lengths along its axis N as "NAME:sizeN".

        Args:
            include_const_sizes: Also those of static dims.
            include_scalar_dyn_sizes: Also those that are one number, such as that of the batch.
            exclude_duplicate_dims: Give those of a dim only where it first occurs.
            expected_value_type: It is an error if a value is of another type.
        """
        raws = {name: x.raw_tensor for name, x in self.data.items()}
        for key, dim in self._sizes(exclude_duplicate_dims):
            if dim.size is not None:
                raws |= {key: dim.size} if include_const_sizes else {}
            elif (sizes := dim.get_size_tensor()).dims or include_scalar_dyn_sizes:
                raws[key] = sizes.raw_tensor
        if wrong := [key for key, raw in raws.items() if not isinstance(raw, expected_value_type)]:
            raise UserError(f"{wrong[0]!r} is of the type {type(raws[wrong[0]])}, not {expected_value_type}.")
        return raws

    def assign_from_raw_tensor_dict_(
        self,
        raw_tensor_dict: Mapping[str, Any],
        *,
        with_scalar_dyn_sizes: bool = True,
        duplicate_dims_are_excluded: bool = False,
    ) -> None:
        """Take the arrays and the lengths of a dict as `as_raw_tensor_dict` gives it with the like options."""

        def given(key: str) -> Any:
            if key not in raw_tensor_dict:
                raise unknown("key", key, raw_tensor_dict)
            return raw_tensor_dict[key]

        for key, dim in self._sizes(duplicate_dims_are_excluded):
            if dim.size is None and (with_scalar_dyn_sizes or key in raw_tensor_dict):
                sizes, known = as_array(given(key), "int32"), lengths.declared.get(dim)
                dims = known.dims if known is not None else [batch_dim] if sizes.ndim else []
                dim.dyn_size_ext = Tensor(dim.name, dims, raw_tensor=sizes)
        for name, x in self.data.items():
            x.raw_tensor = given(name)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.data:
            raise unknown("key", name, self.data)
        return self.data[name]

    def __contains__(self, name: object) -> bool:
        return name in self.data

    def __iter__(self) -> Iterator[str]:
        return iter(self.data)

    def __repr__(self) -> str:
        return f"TensorDict({self.data})"


class State(dict[str, Any]):
    """The state of a module: a dict whose items are also attributes.

    It takes `items` and `named` values as `dict` does. `State(x)`, for an `x` that is no mapping, is `State(state=x)`.

    Example:
        >>> state = rf.State(position=rf.convert_to_tensor(0))
        >>> state.position is state["position"]
        True
    """

    def __init__(self, *items: Any, **named: Any) -> None:
        if len(items) == 1 and not isinstance(items[0], Mapping | Iterator | list):
            items = ({"state": items[0]},)
        super().__init__(*items, **named)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the state has no {name!r}, only {list(self)}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def flatten_tensors(self) -> list[Tensor]:
        """All tensors in the state, at any depth."""
        return self.cls_flatten_tensors(self)

    @staticmethod
    def cls_flatten_tensors(obj: Any) -> list[Tensor]:
        """All tensors in the nest `obj`."""
        return [leaf for leaf in tree.flatten(obj) if isinstance(leaf, Tensor)]
