"""`rf.nested`: functions over nests of tensors and dims, such as the state of a decoder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tree

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend.functions.dims import cropped, with_padding_of
from returnn_tf.frontend.functions.indexing import selecting, spreading
from returnn_tf.frontend.functions.shapes import having
from returnn_tf.frontend.tensor import Tensor, as_dims
from returnn_tf.tensor import Dim

__all__ = ["gather_nested", "mask_nested", "masked_scatter_nested", "masked_select_nested", "where_nested"]


def _fitted(x: Tensor, dim_map: dict[Dim, Dim]) -> Tensor:
    for dim in x.dims:
        x = rf.replace_dim_v2(x, in_dim=dim, out_dim=dim_map.get(dim, dim))
    return x


def gather_nested(s: Any, *, indices: Tensor, dim_map: dict[Dim, Dim] | None = None) -> Any:
    """`gather` for all that a nest holds, as a beam search reorders its state.

    Args:
        s: A nest of tensors and dims. What does not depend on the `sparse_dim` of `indices` stays as it is. A dim whose
            lengths depend on it is replaced by one with the gathered lengths.
        indices: The entries to pick.
        dim_map: Takes the new dim for each old one. Pass the same dict to several calls, so that they share the dims.

    Example:
        >>> beam = rf.Dim(2, name="beam")
        >>> scores = rf.convert_to_tensor([10, 20], dims=[beam])
        >>> indices = rf.convert_to_tensor([1, 1], dims=[beam], sparse_dim=beam)
        >>> rf.nested.gather_nested({"scores": scores}, indices=indices)["scores"].raw_tensor.tolist()
        [20, 20]
    """
    axis, new_dims = indices.sparse_dim, {} if dim_map is None else dim_map
    for dim in tree.flatten(s):
        if isinstance(dim, Dim) and dim not in new_dims and dim.size is None and axis in dim.get_size_tensor().dims:
            new_dims[dim] = Dim(rf.gather(dim.get_size_tensor(), indices=indices), name=dim.name)

    def gather(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return new_dims.get(leaf, leaf) if isinstance(leaf, Dim) else leaf
        if axis not in leaf.dims:
            return _fitted(leaf, new_dims)
        replaced = [dim for dim in leaf.dims if dim in new_dims]
        for dim in replaced:  # The old lengths fit the entries only before these are picked.
            leaf = with_padding_of(leaf, dim)
        leaf = rf.gather(leaf, indices=indices)
        for dim in replaced:
            leaf = cropped(leaf, dim, 0, new_dims[dim])
        return leaf

    return tree.map_structure(gather, s)


def mask_nested(
    s: Any,
    *,
    mask: Tensor,
    mask_value: Any,
    mask_cpu: Tensor | None = None,
    dim_map: dict[Dim, Dim] | None = None,
    allow_dim_extension: bool = True,
) -> Any:
    """`where` for all that a nest holds, as a loop keeps the state of sequences that have ended.

    Args:
        s: The nest of tensors and dims to take where `mask` holds.
        mask: A bool tensor.
        mask_value: The nest to take elsewhere, with the same structure. Dims that differ give new ones with mixed
            lengths.
        mask_cpu: Has no effect.
        dim_map: Takes the new dim for each old one.
        allow_dim_extension: If false, what does not depend on all dims of the mask is taken from `s`.

    Example:
        >>> batch = rf.Dim(2, name="batch")
        >>> new = rf.convert_to_tensor([10, 20], dims=[batch])
        >>> rf.nested.mask_nested([new], mask=new > 15, mask_value=[rf.zeros_like(new)])[0].raw_tensor.tolist()
        [0, 20]
    """
    new_dims = {} if dim_map is None else dim_map

    def applies(*tensors: Tensor) -> bool:
        return allow_dim_extension or mask.dims_set <= {dim for x in tensors for dim in x.dims}

    def choose(a: Tensor, b: Tensor) -> Tensor:
        return rf.where(mask, a, b, allow_broadcast_all_sources=True)

    for new, old in zip(tree.flatten(s), tree.flatten(mask_value), strict=True):
        if isinstance(new, Dim) and new is not old and new not in new_dims:
            sizes = new.get_size_tensor(), old.get_size_tensor()
            new_dims[new] = new_dims[old] = Dim(choose(*sizes), name=new.name) if applies(*sizes) else new

    def select(new: Any, old: Any) -> Any:
        if not isinstance(new, Tensor) or new is old:
            return new_dims.get(new, new) if isinstance(new, Dim) else new
        new = _fitted(new, new_dims)
        return choose(new, _fitted(old, new_dims)) if applies(new) else new

    return tree.map_structure(select, s, mask_value)


def where_nested(x: Any, y: Any, *, condition: Tensor, condition_cpu: Tensor | None = None) -> Any:
    """The nest `x` where `condition` holds, and `y` elsewhere, as by `mask_nested`. `condition_cpu` has no effect.

    Example:
        >>> new = rf.convert_to_tensor([10, 20])
        >>> rf.nested.where_nested([new], [-new], condition=new > 15)[0].raw_tensor.tolist()
        [-10, 20]
    """
    return mask_nested(x, mask=condition, mask_value=y)


def masked_select_nested(
    s: Any,
    *,
    mask: Tensor,
    mask_cpu: Tensor | None = None,
    dims: Sequence[Dim],
    out_dim: Dim | None = None,
    dim_map: dict[Dim, Dim] | None = None,
) -> tuple[Any, Dim, dict[Dim, Dim]]:
    """`masked_select` for all that a nest holds, as a search runs a language model only where a new label came.

    Args:
        s: A nest of tensors and dims. What depends on none of `dims` stays as it is. A dim whose lengths depend on them
            is replaced by one with the selected lengths.
        mask: A bool tensor.
        mask_cpu: Has no effect.
        dims: The dims to select from, such as the batch and the beam.
        out_dim: The dim of the selected entries; by default a new one.
        dim_map: Takes the new dim for each old one.

    Returns:
        The new nest, `out_dim` and `dim_map`.

    Example:
        >>> beam = rf.Dim(3, name="beam")
        >>> scores = rf.convert_to_tensor([10, 20, 30], dims=[beam])
        >>> state, _, _ = rf.nested.masked_select_nested({"scores": scores}, mask=scores > 15, dims=[beam])
        >>> state["scores"].raw_tensor.tolist()
        [20, 30]
    """
    among, new_dims = set(as_dims(dims)), {} if dim_map is None else dim_map
    select, out_dim = selecting(mask, as_dims(dims), out_dim)
    for dim in tree.flatten(s):
        if isinstance(dim, Dim) and dim not in new_dims and dim.size is None and among & dim.get_size_tensor().dims_set:
            new_dims[dim] = Dim(select(dim.get_size_tensor()), name=dim.name)

    def selected(leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and among & leaf.dims_set):
            return new_dims.get(leaf, leaf) if isinstance(leaf, Dim) else leaf
        x = select(leaf)
        for dim in leaf.dims_set & new_dims.keys():
            x = cropped(x, dim, 0, new_dims[dim])
        return x

    return tree.map_structure(selected, s), out_dim, new_dims


def masked_scatter_nested(
    s: Any,
    backup: Any,
    *,
    mask: Tensor,
    mask_cpu: Tensor | None = None,
    dims: Sequence[Dim],
    in_dim: Dim,
    masked_select_dim_map: dict[Dim, Dim],
    masked_scatter_dim_map: dict[Dim, Dim] | None = None,
) -> Any:
    """Put the entries of a nest back where `mask` holds: the inverse of `masked_select_nested`.

    Args:
        s: A nest of tensors and dims, with the entries along `in_dim`.
        backup: The nest to take elsewhere, with the same structure. Dims that differ, such as a history that has grown,
            give new ones with mixed lengths.
        mask: The one that selected the entries.
        mask_cpu: Has no effect.
        dims: The dims that they were selected from.
        in_dim: The `out_dim` of the selection.
        masked_select_dim_map: The `dim_map` of the selection.
        masked_scatter_dim_map: Takes the new dim for each old one.

    Example:
        >>> beam = rf.Dim(3, name="beam")
        >>> scores = rf.convert_to_tensor([10, 20, 30], dims=[beam])
        >>> where = {"mask": scores > 15, "dims": [beam]}
        >>> some, dim, dim_map = rf.nested.masked_select_nested(scores, **where)
        >>> scores = rf.nested.masked_scatter_nested(-some, scores, **where, in_dim=dim, masked_select_dim_map=dim_map)
        >>> scores.raw_tensor.tolist()
        [10, -20, -30]
    """
    try:
        tree.assert_same_structure(s, backup, check_types=False)
    except (TypeError, ValueError):
        raise UserError(f"the nest and its backup differ in structure: {s!r:.200} and {backup!r:.200}.") from None
    spread = spreading(mask, as_dims(dims), in_dim)
    originals = {selected: old for old, selected in masked_select_dim_map.items()}
    merged = {} if masked_scatter_dim_map is None else masked_scatter_dim_map
    for new, old in zip(tree.flatten(s), tree.flatten(backup), strict=True):
        if isinstance(new, Dim) and originals.get(new, new) is not old:
            if new not in merged and old not in merged:
                sizes = spread(having(new.get_size_tensor(), [in_dim]), old.get_size_tensor())
                merged[old] = Dim(sizes, name=old.name)
            # Layers that began with one history have each made a dim for its growth.
            merged[new] = merged[old] = merged.get(new) or merged[old]

    def scattered(new: Any, old: Any) -> Any:
        if isinstance(new, Dim):
            return merged.get(new) or originals.get(new, new)
        if not isinstance(new, Tensor) or new is old:
            return new
        new = having(new, [in_dim])
        for dim in new.dims_set & {*merged, *originals}:
            new = cropped(new, dim, 0, merged.get(dim) or originals[dim])
        return spread(new, _fitted(old, merged))

    return tree.map_structure(scattered, s, backup, check_types=False)
