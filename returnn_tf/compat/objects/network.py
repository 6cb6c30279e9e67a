"""The network as config code sees it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from returnn_tf.base import Config
from returnn_tf.base.errors import UserError, suggest
from returnn_tf.compat.active import active, require_call
from returnn_tf.compat.objects import lengths
from returnn_tf.compat.objects.data import Data
from returnn_tf.network import ExternData
from returnn_tf.network.callbacks import folded
from returnn_tf.network.graph import Node, Ref
from returnn_tf.nn.pointwise import undo_fusions
from returnn_tf.tensor import DimKind, Tensor, batch_dim, current_run, ops

if TYPE_CHECKING:
    from returnn_tf.compat.objects.layer_view import LayerView

_HOW_TO_WAIT = "Name it in this layer's 'depends_on', so that it is built first."


class TFNetwork:
    """The layers in the unit of `container`, or those at the top level. Only those already built can be read."""

    def __init__(self, config: Config, step: tf.Tensor, container: Node | None = None) -> None:
        self._config = config
        self._container = container
        self.global_train_step = step
        self.name = container.path if container else "root"

    @staticmethod
    def holding(node: Node) -> TFNetwork:
        return TFNetwork(current_run().config, current_run().step, node.parent)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"returnn_tf does not offer TFNetwork.{name}. {suggest(name, dir(TFNetwork))}")

    def get_config(self, **_: Any) -> Config:
        return self._config

    @property
    def train_flag(self) -> bool:
        """Training and evaluation have a graph each, so this is no tensor."""
        return current_run().train if active.get() else True

    @property
    def eval_flag(self) -> bool:
        return require_call("eval_flag").ctx.node.mode.losses

    @property
    def search_flag(self) -> bool:
        return require_call("search_flag").ctx.node.mode.search

    def cond_on_train(self, fn_train: Callable[[], Any], fn_eval: Callable[[], Any]) -> Any:
        return fn_train() if self.train_flag else fn_eval()

    @property
    def random(self) -> np.random.RandomState:
        return require_call("network.random").random

    @property
    def parent_net(self) -> TFNetwork | None:
        return TFNetwork.holding(self._container) if self._container else None

    @property
    def parent_layer(self) -> LayerView | None:
        return _view(Ref(self._container), None) if self._container else None

    def get_root_network(self) -> TFNetwork:
        return TFNetwork(self._config, self.global_train_step)

    def get_absolute_name_prefix(self) -> str:
        return f"{self._container.path}/" if self._container else ""

    @property
    def layers(self) -> Mapping[str, LayerView]:
        return _Layers(self)

    def get_layer(self, layer_name: str) -> LayerView:
        if layer_name.startswith("base:") and self.parent_net:
            return self.parent_net.get_layer(layer_name.removeprefix("base:"))
        built = self._built()
        if layer_name == "data" and layer_name not in built:
            layer_name = f"data:{self.extern_data.default_input}"
        if layer_name.startswith("data:") and layer_name not in built and self.parent_net:
            return self.parent_net.get_layer(layer_name)
        if layer_name not in built:
            hint = f"{suggest(layer_name, built)}\n{_HOW_TO_WAIT}"
            raise UserError(f"the code asks for the layer {layer_name!r}, which has not been built.", hint)
        return _view(built[layer_name], functools.partial(_read, built[layer_name]))

    @functools.cached_property
    def extern_data(self) -> ExternDataView:
        return ExternDataView(self)

    def get_extern_data(self, key: str, mark_data_key_as_used: bool = True) -> Data:
        return self.extern_data.data[key]

    def get_seq_tags(self) -> tf.Tensor:
        return self.get_layer("data:seq_tag").output.placeholder

    def get_data_batch_dim(self) -> Any:
        """The number of sequences, without the beam."""
        return current_run().width(batch_dim)

    def is_inside_rec_layer(self, inside_loop: bool = True) -> bool:
        ctx = require_call("is_inside_rec_layer").ctx
        return bool(self._container and (ctx.step or (ctx.step_dim and not inside_loop)))

    def have_rec_step_info(self) -> bool:
        return self.is_inside_rec_layer()

    def get_rec_step_index(self) -> tf.Tensor:
        """The number of the step, or of all steps for a layer that was moved out of its loop."""
        ctx = require_call("get_rec_step_index").ctx
        return ops.positions(ctx.step_dim).raw if ctx.step_dim and not ctx.step else ctx.require_step().count

    def get_rec_step_info(self, must_exist: bool = True) -> Any:
        if not must_exist and not self.have_rec_step_info():
            return None
        step = self.get_rec_step_index()
        return SimpleNamespace(step=step, output=Data.from_tensor(step), get_end_flag=_ended, get_prev_end_flag=_ended)

    def _built(self) -> dict[str, Ref]:
        prefix, values = self.get_absolute_name_prefix(), require_call("reading a layer").ctx.builder.values
        found = {repr(ref).removeprefix(prefix): ref for ref in values if repr(ref).startswith(prefix)}
        keys = {ref: ref.node.common.register_as_extern_data for ref in found.values() if not ref.part}
        return found | {f"data:{key}": ref for ref, key in keys.items() if key}


class _Layers(Mapping[str, Any]):
    def __init__(self, network: TFNetwork) -> None:
        self._network = network

    def __getitem__(self, name: str) -> LayerView:
        return self._network.get_layer(name)

    def __contains__(self, name: object) -> bool:
        return name in self._network._built()

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._network._built() if "/" not in name)

    def __len__(self) -> int:
        return len(list(iter(self)))


class ExternDataView:
    """`data` has a `Data` for each key."""

    def __init__(self, network: TFNetwork) -> None:
        declared = ExternData.from_config(network.get_config())
        self.default_input, self.default_target = declared.default_input, declared.default_target
        root = network.get_root_network()
        built = (
            [name.removeprefix("data:") for name in root._built() if name.startswith("data:")] if active.get() else []
        )
        self.data: dict[str, Data] = {key: _Unread.of(template, key) for key, template in declared.items()}
        self.data |= {key: root.get_layer(f"data:{key}").output for key in built}

    def has_data(self, name: str) -> bool:
        return name in self.data

    def get_data(self, name: str) -> Data:
        return self.data[name]

    def get_default_input_data(self) -> Data:
        return self.data[self.default_input]

    def get_default_target_data(self) -> Data:
        return self.data[self.default_target]


class _Unread(Data):
    """A data key that no layer reads, and that is therefore not in the batch."""

    @property
    def placeholder(self) -> Any:
        raise UserError(f"the code reads 'data:{self.name}', which no layer does.", _HOW_TO_WAIT)

    @placeholder.setter
    def placeholder(self, raw: Any) -> None:
        assert raw is None

    def copy_template(self, name: str | None = None, *, dtype: str | None = None) -> Data:
        return Data.of(self.template(), self.name).copy_template(name, dtype=dtype)


def _view(ref: Ref, read: Callable[[], Tensor] | None) -> LayerView:
    return require_call("reading a layer").view(ref, read)


def _read(ref: Ref) -> Tensor:
    """Unlike a source, a layer that the code looks up is not repeated for the hypotheses of a search."""
    ctx = require_call("reading a layer").ctx
    ctx.builder.looked_up.add(ref)
    undo_fusions(x := ctx.builder.get(ref))  # The code may take a gradient for it.
    if ctx.step and (steps := [dim for dim in x.dims if dim.kind is DimKind.STEP]):
        x = ops.gather(x, steps[-1], Tensor(ctx.step.count))
    return folded(x, x.beam_dim)


def _ended(target_search_choices: Any = None) -> tf.Tensor:
    """For each hypothesis, whether it ended before this step."""
    call = require_call("the end flags")
    ended = call.ctx.require_step().ended
    if ended is None:
        raise UserError("the end flags are known only in a search.", "Read 'prev:end' as a source instead.")
    return lengths.for_rows(ended, batch_dim * (call.beam_dim or ended.dims[1])).raw
