"""One of our layers as config code sees it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from returnn_tf.base.errors import UserError, suggest
from returnn_tf.compat.helpers.numerics import OutputWithActivation
from returnn_tf.compat.objects.data import Data
from returnn_tf.compat.objects.layer_base import LayerBase, concat_sources
from returnn_tf.compat.objects.network import TFNetwork
from returnn_tf.network.callbacks import folded, folded_beam
from returnn_tf.network.graph import Ref
from returnn_tf.network.options import map_leaves
from returnn_tf.network.sharing import params_of
from returnn_tf.tensor import Tensor
from returnn_tf.tensor.ops.activations import activation_function

if TYPE_CHECKING:
    from returnn_tf.compat.objects.call import ShellCall


class _LstmState(NamedTuple):
    c: tf.Tensor
    h: tf.Tensor


class LayerView(LayerBase):
    """The layer's options are attributes too. So is all of `LayerContext`, for the layer that is being built."""

    def __init__(self, call: ShellCall, ref: Ref, read: Callable[[], Tensor] | None) -> None:
        self._call, self._ref = call, ref
        self._read = read and functools.cache(read)
        self.name, self.layer_class = ref.node.name, ref.node.spec.name
        self.network = TFNetwork.holding(ref.node)

    @staticmethod
    def of(call: ShellCall, ref: Ref, read: Callable[[], Tensor] | None) -> Any:
        """For a layer of one of the config's own classes, the object that was made for it."""
        own = call.objects_of(ref.node).get(ref)
        if own is None or read is None:
            return LayerView(call, ref, read)
        own = copy.copy(own)
        own.output = Data.of(read(), own.output.name)
        return own

    def __getattr__(self, name: str) -> Any:
        node = self._ref.node
        if part := self._call.ctx.builder.values.get(Ref(node, name)):
            return part.raw
        if name in node.options:
            return map_leaves(lambda leaf: self._other(leaf) if isinstance(leaf, Ref) else leaf, node.options[name])
        if name in node.spec.options:
            return node.spec.options[name].default
        for holder in (node.common, node.input_options, *([self._call.ctx] if node is self._call.ctx.node else [])):
            if hasattr(holder, name):
                return getattr(holder, name)
        raise AttributeError(f"returnn_tf does not offer {name!r} of a layer. {suggest(name, dir(self))}")

    @functools.cached_property
    def output(self) -> Data:  # type: ignore[override]
        if self._read is None:
            raise UserError(f"the code reads the output of {self._ref!r}, which is still being built.")
        return Data.of(self._read(), f"{self.name}_output")

    @functools.cached_property
    def sources(self) -> list[Any]:  # type: ignore[override]
        return [self._other(ref) for ref in self._ref.node.sources]

    @functools.cached_property
    def params(self) -> dict[str, tf.Tensor]:  # type: ignore[override]
        node = self._ref.node
        return params_of(self._call.ctx, node.origin.node if node.origin else node)

    @property
    def input_data(self) -> Data:
        return concat_sources(self.sources)

    @property
    def output_before_activation(self) -> OutputWithActivation | None:
        activated = self._ref in self._call.ctx.builder.values and self._call.ctx.builder.get(self._ref).activated
        if not activated or self._read is None:
            return None
        x = self._in_my_beam(activated.input)
        return OutputWithActivation(x.raw_as(self.output.dims), activation_function(activated.name))

    @property
    def search_choices(self) -> Any:
        """The scores [batch, beam] of the hypotheses in the output, and which earlier ones they continue."""
        beam_dim = folded_beam(self.output.template()) if self._read else self._call.beam_dim
        if beam_dim is None:
            return None
        beam = self._call.ctx.builder.beams[beam_dim]
        sources = beam.sources and beam.sources.raw
        return SimpleNamespace(beam_size=beam_dim.size, beam_scores=beam.scores.raw, src_beams=sources, owner=self)

    def get_search_choices(self) -> Any:
        return self.search_choices

    @property
    def rec_vars_outputs(self) -> dict[str, Any]:  # type: ignore[override]
        """Of a cell: its last `state`, for an LSTM the pair (c, h)."""
        node = self._ref.node
        names = [ref.part.removeprefix("last_state:") for ref in self._call.ctx.builder.values if ref.node is node]
        if "c" in names:
            return {"state": _LstmState(*map(self.get_last_hidden_state, _LstmState._fields))}
        return {"state": self.get_last_hidden_state()} if "*" in names else {}

    def get_last_hidden_state(self, key: str | None = "*") -> tf.Tensor:
        return self._in_my_beam(self._call.ctx.builder.get(Ref(self._ref.node, f"last_state:{key or '*'}"))).raw

    def _in_my_beam(self, x: Tensor) -> Tensor:
        beam_dim = folded_beam(self.output.template())
        return folded(self._call.ctx.builder.beams.follow(x, beam_dim), beam_dim)

    def _other(self, ref: Ref) -> Any:
        return self._call.layer(ref)
