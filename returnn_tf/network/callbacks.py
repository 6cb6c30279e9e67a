"""Calls from a layer into the config's own code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from returnn_tf.nn.pointwise import undo_fusions
from returnn_tf.tensor import Dim, DimKind, Template, Tensor, batch_dim, ops

if TYPE_CHECKING:
    from returnn_tf.network.context import LayerContext
    from returnn_tf.network.graph import Ref


class Call:
    """What config code is handed while it runs for one layer. Use it as a context manager, from `call_for`.

    Such code counts axes by position, and knows no beam axis: the hypotheses of `beam_dim` are folded into the batch.
    This class hands over our own objects. A config can name a subclass, as its `call_type`, that shows RETURNN's.
    """

    def __init__(self, ctx: LayerContext, beam_dim: Dim | None) -> None:
        self.ctx: LayerContext = ctx
        self.beam_dim = beam_dim
        self.batch_dim = batch_dim * beam_dim if beam_dim else batch_dim

    def __enter__(self) -> Call:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    @staticmethod
    def names() -> Mapping[str, Any]:
        """The global names of an expression that the config gives as text."""
        return {"tf": tf}

    @staticmethod
    def network(config: Any, step: tf.Tensor) -> Any:
        """The `network` argument of a function that runs for no particular layer."""
        return SimpleNamespace(global_train_step=step, get_config=lambda: config)

    def layer(self, ref: Ref | None = None, **known: Any) -> Any:
        """The layer that is being built, or one that it reads. `known` are attributes that only the caller has."""
        return self.ctx if ref is None else self.get(ref)

    def show(self, x: Template) -> Any:
        """A folded tensor or template, as the code gets it."""
        return x

    def take(self, result: Any) -> Any:
        """The inverse of `show`. Anything else stays as it is."""
        return result

    def describe(self, function: Callable[..., Any], names: Mapping[str, Any]) -> Template:
        """The template that an `out_type` function gives."""
        return function(sources=[self.get(ref) for ref in self.ctx.node.sources], **names)

    def get(self, ref: Ref) -> Tensor:
        """One of the layer's inputs, folded."""
        undo_fusions(x := self.ctx.builder.get(ref))  # The code may take a gradient for it.
        return folded(self.ctx.builder.beams.follow(x, self.beam_dim), self.beam_dim)


def call_type(config: Any) -> type[Call]:
    return getattr(config, "call_type", Call)


def call_for(ctx: LayerContext, beam_dim: Dim | None = None) -> Call:
    """A call for the layer of `ctx`, by default in the beam of its inputs."""
    ctx.run.padding.note_read()  # Config code sees the padding, and may count on its values.
    return call_type(ctx.run.config)(ctx, beam_dim or ctx.beam_dim)


def network_for(config: Any, step: tf.Tensor) -> Any:
    return call_type(config).network(config, step)


def folded(x: Tensor, beam_dim: Dim | None) -> Tensor:
    """`x` with a row of the batch for each hypothesis."""
    if not beam_dim or batch_dim not in x.dims:
        return x
    return ops.merge_dims(ops.ensure_dims(x, beam_dim), [batch_dim, beam_dim], batch_dim * beam_dim, at=batch_dim)


def folded_beam(x: Template) -> Dim | None:
    """The beam that is folded into the batch of `x`, if there is one."""
    factors = (factor for dim in x.dims if dim.is_batch and dim.formula for factor in dim.formula.operands)
    return next((dim for dim in factors if isinstance(dim, Dim) and dim.kind is DimKind.BEAM), None)


def unfolded(x: Tensor) -> Tensor:
    beam_dim = folded_beam(x)
    return ops.split_dim(x, batch_dim * beam_dim, [batch_dim, beam_dim]) if beam_dim else x
