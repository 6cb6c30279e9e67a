"""Axis descriptors: the ways in which a config names the axes of a tensor."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from returnn_tf.base.errors import UserError, suggest
from returnn_tf.tensor.dim import Dim, DimKind, batch_dim
from returnn_tf.tensor.run import axis_names
from returnn_tf.tensor.template import Template

AxisSpec = Dim | str | int | Sequence[Dim | str | int] | None


def _time(x: Template) -> list[Dim]:
    """A layer that was moved out of a loop, and has no time axis of its own, can ask for the loop's."""
    return [x.time_dim] if x.time_dim else [dim for dim in x.dims if dim.kind is DimKind.STEP][:1]


def _spatial(x: Template) -> list[Dim]:
    return [dim for dim in x.own_dims if dim is not x.feature_dim or dim.is_dynamic]


def _counted(x: Template) -> list[Dim]:
    return [dim for dim in x.dims if dim.is_batch or not dim.is_batch_like]


_SINGLE: dict[str, Callable[[Template], list[Dim]]] = {
    **dict.fromkeys(["b", "batch"], lambda x: [dim for dim in x.dims if dim.is_batch]),
    **dict.fromkeys(["t", "time"], _time),
    **dict.fromkeys(["f", "feature", "non_spatial"], lambda x: [x.feature_dim] if x.feature_dim else []),
}
_GROUPS: dict[str, Callable[[Template], list[Dim]]] = {
    **dict.fromkeys(["s", "spatial"], _spatial),
    **dict.fromkeys(["d", "dyn", "dynamic"], lambda x: [dim for dim in x.own_dims if dim.is_dynamic]),
    "static": lambda x: [dim for dim in x.own_dims if not dim.is_dynamic],
    "t?": lambda x: [x.time_dim] if x.time_dim else [],
    "except_batch": lambda x: x.own_dims,
    "except_time": lambda x: [dim for dim in x.own_dims if dim is not x.time_dim],
    "spatial_except_time": lambda x: [dim for dim in _spatial(x) if dim is not x.time_dim],
    "*": _counted,
}


def find_dims(x: Template, spec: AxisSpec) -> list[Dim]:
    """The dims of `x` that `spec` describes. Beams and the steps of loops are not counted."""
    if spec is None or spec == "":
        return []
    if isinstance(spec, Dim):
        # The batch dim also names a batch that was flattened, or merged with other axes.
        others = _SINGLE["batch"](x) if spec is batch_dim else []
        return _single(x, spec, [spec] if spec in x.dims else others)
    if isinstance(spec, int):
        return _single(x, spec, _nth(_counted(x), spec))
    if isinstance(spec, str):
        return _find_by_name(x, spec)
    return list(dict.fromkeys(dim for item in spec for dim in find_dims(x, item)))


def find_dim(x: Template, spec: AxisSpec) -> Dim:
    """The one dim of `x` that `spec` describes."""
    return _single(x, spec, find_dims(x, spec))[0]


def _find_by_name(x: Template, spec: str) -> list[Dim]:
    name = spec.lower()
    head, _, tail = name.partition(":")
    if name in _SINGLE:
        return _single(x, spec, _SINGLE[name](x))
    if name in _GROUPS:
        return _GROUPS[name](x)
    if re.fullmatch("[btf]+", name):
        return find_dims(x, list(name))
    if head in _GROUPS and re.fullmatch(r"-?\d+", tail):
        return _single(x, spec, _nth(_GROUPS[head](x), int(tail)))
    if head == "dim" and tail.isdigit():
        return _single(x, spec, [dim for dim in x.own_dims if dim.size == int(tail)])
    if head in ("tag", "stag"):
        return _single(x, spec, _named(x, tail, spatial_only=head == "stag"))
    if match := re.fullmatch(r"stag-single:(-?\d+):(.*)", name):
        return _single(x, spec, _nth(_named(x, match[2], spatial_only=True), int(match[1])))
    raise UserError(f"{spec!r} is not an axis descriptor.", suggest(spec, [*_SINGLE, *_GROUPS, "dim:N", "stag:NAME"]))


def _nth(dims: list[Dim], index: int) -> list[Dim]:
    return [dims[index]] if -len(dims) <= index < len(dims) else []


def _named(x: Template, part: str, spatial_only: bool) -> list[Dim]:
    """The dims with `part` in a name. Each way of looking is tried only if those before it find nothing."""

    def is_spatial(dim: Dim) -> bool:
        return dim.kind in (DimKind.SPATIAL, DimKind.STEP) or bool(axis_names(dim))

    def loosely(name: str) -> str:
        return re.sub("[-_:]", "", name.lower())

    tests: list[Callable[[Dim], bool]] = [
        lambda dim: any(part in name.lower() for name in _given_names(dim)),
        lambda dim: part in dim.name.lower(),
        lambda dim: any(loosely(part) in loosely(name) for name in _given_names(dim)),
    ]
    groups = [[dim for dim in x.dims if is_spatial(dim)], _spatial(x)] if spatial_only else [list(x.dims)]
    found = next(filter(None, (list(filter(test, dims)) for test in tests for dims in groups)), [])
    return [dim for dim in found if not dim.is_batch_like] or found


def _given_names(dim: Dim) -> list[str]:
    """Those from the layers that made `dim`, or that made the dims from which it is derived."""
    names, seen, waiting = [], set(), [dim]
    while waiting:
        if (each := waiting.pop()) not in seen:
            seen.add(each)
            if axis_names(each) or not each.formula:
                names += axis_names(each) or [each.name]
            else:
                waiting += [operand for operand in each.formula.operands if isinstance(operand, Dim)]
    return names


def _single(x: Template, spec: AxisSpec, found: list[Dim]) -> list[Dim]:
    if len(found) != 1:
        count = f"{len(found)} axes match" if found else "no axis matches"
        raise UserError(f"{count} {spec!r}: the input is {x}.", "Name one of these, as in 'dim:SIZE' or 'stag:NAME'.")
    return found
