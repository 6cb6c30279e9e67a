"""One run of config code for a layer, in which it sees RETURNN's objects."""

from __future__ import annotations

import collections
import contextlib
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.compat.active import active
from returnn_tf.compat.modules import tf__compat, tf__util__basic
from returnn_tf.compat.objects.data import Data
from returnn_tf.compat.objects.dims import LayerLengths
from returnn_tf.compat.objects.layer_view import LayerView
from returnn_tf.compat.objects.network import TFNetwork
from returnn_tf.compat.tf1.variables import VariableScope, create_variable
from returnn_tf.compat.tf1.views import plain
from returnn_tf.network import LayerContext
from returnn_tf.network.callbacks import Call
from returnn_tf.network.graph import Node, Ref
from returnn_tf.tensor import Dim, DimKind, Template, Tensor
from returnn_tf.tensor.length_source import lengths_from


class ShellCall(Call):
    """`dim_of_lengths` knows the tensors of lengths that the code was given, so that it can pass a dim on by them."""

    def __init__(self, ctx: LayerContext, beam_dim: Dim | None) -> None:
        super().__init__(ctx, beam_dim)
        self.graph = tf.compat.v1.get_default_graph()
        self.variable_scopes: list[VariableScope] = [VariableScope()]
        self.scope_names: set[str] = set()  # those that a default name must avoid
        self.params: dict[Any, tuple[str, bool]] = {}  # the name of each, and whether it is trained
        self.dim_of_lengths: dict[Any, Dim] = {}
        self.new_dims: list[Dim] = []
        self._name_counts: collections.Counter[str] = collections.Counter()
        self._exit = contextlib.ExitStack()

    def __enter__(self) -> ShellCall:
        self._exit.callback(active.reset, active.set(self))
        self._exit.enter_context(lengths_from(LayerLengths()))
        self._exit.enter_context(tf.variable_creator_scope(create_variable))
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit.close()

    @staticmethod
    def names() -> Mapping[str, Any]:
        helpers = {name: getattr(tf__util__basic, name) for name in tf__util__basic.__all__}
        return helpers | {"tf": plain, "tf_compat": tf__compat, "TFCompat": tf__compat, "numpy": np}

    @staticmethod
    def network(config: Any, step: tf.Tensor) -> TFNetwork:
        return TFNetwork(config, step)

    def layer(self, ref: Ref | None = None, **known: Any) -> Any:
        if ref is not None:
            return self.view(ref, lambda: self.get(ref))
        own = Ref(self.ctx.node)
        view = LayerView(self, own, (lambda: self.get(own)) if own in self.ctx.builder.values else None)
        vars(view).update({key: self.show(x) if isinstance(x, Template) else x for key, x in known.items()})
        return view

    def view(self, ref: Ref, read: Callable[[], Tensor] | None) -> LayerView:
        """Any layer, whose output `read` gives. That is None while the layer is being built."""
        return LayerView.of(self, ref, read)

    def show(self, x: Template) -> Data:
        return Data.of(x, self.ctx.node.name)

    def take(self, result: Any) -> Any:
        return result.tensor() if isinstance(result, Data) else result

    def describe(self, function: Callable[..., Any], names: Mapping[str, Any]) -> Template:
        layer, common = self.layer(), self.ctx.common
        given = {key: getattr(common, key) for key in ("target", "size_target", "loss")}
        given |= {"n_out": common.n_out or tf__util__basic.NotSpecified, **names}
        described = function(network=layer.network, name=layer.name, sources=layer.sources, **given)
        if not hasattr(described, "dims"):
            raise UserError(f"the 'out_type' function must return a Data, not {described!r:.60}.")
        return Data.like(described).template()

    @functools.cached_property
    def random(self) -> np.random.RandomState:
        return np.random.RandomState(zlib.crc32(f"{self.ctx.run.seed} {self.ctx.node.path}".encode()))

    def objects_of(self, node: Node) -> dict[Ref, Any]:
        """Where the object is kept that one of the config's layer classes made for `node`."""
        return self.ctx.run.memo(("layer object", node), dict)

    def unique_name(self, name: str) -> str:
        """`name`, then `name_1` and so on, within the current variable scope."""
        key = f"{self.variable_scopes[-1].name}/{name}"
        self._name_counts[key] += 1
        return name if self._name_counts[key] == 1 else f"{name}_{self._name_counts[key] - 1}"

    def new_dim(self, name: str, size: int | None = None, kind: DimKind | None = None) -> Dim:
        """A dim that the code makes. Each trace of the layer gets the same one."""
        self.new_dims.append(self.ctx.new_dim(f"{name}#{len(self.new_dims)}", size, kind))
        return self.new_dims[-1]
