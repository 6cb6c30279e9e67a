"""What the modules share: making a part from an option, and checking dims."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.functions.randomness import add_dropped

Part = Callable[..., Any] | Mapping[str, Any]
"""An option that names a part of a model: its class, a dict for `rf.build_from_dict`, or the part itself."""

MODEL_DIM = rf.Dim(512, name="model")


def build(option: str, part: Part, *args: Any, overrides: Mapping[str, Any] | None = None, **defaults: Any) -> Any:
    """The part that `option` asks for. The part's own dict wins over `overrides`, and these over `defaults`."""
    options = {**defaults, **(overrides or {})}
    if isinstance(part, Mapping):
        return rf.build_from_dict({**options, **part}, *args)
    if isinstance(part, type):
        return part(*args, **options)
    if not callable(part):
        raise UserError(f"{option!r} is a class, a dict with a 'class', a module or a function, not {part!r}.")
    if overrides:
        raise UserError(f"{option!r} is already built, so it cannot take the options {', '.join(overrides)}.")
    return part


def build_own(option: str, part: Part, *args: Any, **options: Any) -> Any:
    """Like `build`, but a module is only a pattern: the result has parameters of its own."""
    return build(option, copy.deepcopy(part) if isinstance(part, rf.Module) else part, *args, **options)


def build_pos_enc(pos_enc: Part | None, feat_dim: rf.Dim) -> Any:
    """A positional encoding that needs only `spatial_dim` and perhaps `offset`, or None."""
    if pos_enc is None or isinstance(pos_enc, rf.Module):
        return pos_enc
    if isinstance(pos_enc, type | Mapping) or not callable(pos_enc):
        return build("pos_enc", pos_enc, feat_dim=feat_dim)
    return functools.partial(pos_enc, feat_dim=feat_dim)


def attention_options(width: rf.Dim, num_heads: int, att_dropout: float) -> dict[str, Any]:
    """For the attention of a layer in which everything has the same `width`."""
    widths = dict.fromkeys(["proj_dim", "key_dim_total", "value_dim_total"], width)
    return {**widths, "num_heads": num_heads, "att_dropout": att_dropout}


def given(**options: Any) -> dict[str, Any]:
    """The options that are set. For the others, the part that gets them has its own defaults."""
    return {name: value for name, value in options.items() if value is not None and not _is_unspecified(value)}


def _is_unspecified(value: Any) -> bool:
    """Whether it is RETURNN's mark for a default, which subclasses of its modules pass on."""
    return isinstance(value, type) and value.__name__ == "NotSpecified"


def as_dim(size: rf.Dim | int, name: str) -> rf.Dim:
    if isinstance(size, rf.Dim):
        return size
    if not isinstance(size, int) or size < 1:
        raise UserError(f"{name!r} is a Dim or a positive int, not {size!r}.")
    return rf.Dim(size, name=name)


def static_size(dim: rf.Dim, name: str) -> int:
    if not isinstance(dim, rf.Dim) or dim.dimension is None:
        raise UserError(f"{name!r} must be a Dim of fixed size, not {dim!r}.", "Write Dim(512, name='...').")
    return dim.dimension


def divided(dim: rf.Dim, parts: rf.Dim | int, what: str) -> rf.Dim:
    """One of the equal `parts` of `dim`. `what` says what they are."""
    count = parts if isinstance(parts, int) else static_size(parts, what)
    if static_size(dim, f"the dim to divide into {what}") % count:
        raise UserError(f"the dim {dim} cannot be divided evenly into {count} {what}.")
    return dim.div_left(parts)


def require_dim(module: rf.Module, source: rf.Tensor, dim: rf.Dim) -> None:
    if not isinstance(source, rf.Tensor) or dim not in source.dims:
        hint = "Dims match by identity, not by size."
        raise UserError(f"{type(module).__name__} needs an input with the dim {dim}, but got {source!r}.", hint)


def with_feature_dim(x: rf.Tensor, dim: rf.Dim) -> rf.Tensor:
    """Mark the features of a result that was just made."""
    x.feature_dim = dim
    return x


class Block(rf.Module):
    """A module with `out_dim` features and dropout on them. By default one mask serves all sequences and frames."""

    def __init_subclass__(cls) -> None:
        """Our own blocks take an option that is `NotSpecified` as left out."""
        super().__init_subclass__()
        if cls.__module__.startswith(__package__) and (init := vars(cls).get("__init__")):

            @functools.wraps(init)
            def with_defaults(*args: Any, **options: Any) -> None:
                init(*args, **{name: value for name, value in options.items() if not _is_unspecified(value)})

            cls.__init__ = with_defaults  # type: ignore[method-assign]

    def __init__(self, out_dim: rf.Dim, dropout: float) -> None:
        super().__init__()
        self.out_dim = out_dim
        self.dropout = dropout
        self.dropout_broadcast = rf.dropout_broadcast_default()

    def _drop(self, x: rf.Tensor, dim: rf.Dim | None = None, rate: float | None = None) -> rf.Tensor:
        axis = (dim or self.out_dim) if self.dropout_broadcast else None
        return rf.dropout(x, self.dropout if rate is None else rate, axis=axis)

    def _add_branch(self, x: rf.Tensor, branch: rf.Tensor, scale: float = 1.0) -> rf.Tensor:
        """A residual connection: `x + scale * self._drop(branch)`."""
        return add_dropped(x, branch, self.dropout, self.out_dim if self.dropout_broadcast else None, scale)
