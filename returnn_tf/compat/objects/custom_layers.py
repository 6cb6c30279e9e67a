"""Make a layer class of the config one of ours."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.base.config import global_config
from returnn_tf.compat.modules.util__basic import generic_import_module
from returnn_tf.compat.objects import layer_base
from returnn_tf.compat.objects.call import ShellCall
from returnn_tf.compat.objects.data import Data
from returnn_tf.compat.objects.layer_base import LayerBase
from returnn_tf.layers.basic.eval import as_described
from returnn_tf.network import LayerContext, Mode
from returnn_tf.network.callbacks import folded, unfolded
from returnn_tf.network.declared import fitted
from returnn_tf.network.graph import Ref
from returnn_tf.network.spec import LAYERS, Inputs, LayerSpec, Plan
from returnn_tf.tensor import Dim, Template, Tensor, batch_dim

ANY_OPTIONS = {"**": inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)}
"""The class's own `__init__` finds the options that it does not know."""


def register_layer_class(layer_class: type[LayerBase], name: str | None = None) -> None:
    """Make `{"class": layer_class.layer_class}` mean this class, even if we have a layer of that name."""
    if not (isinstance(layer_class, type) and issubclass(layer_class, LayerBase) and layer_class.layer_class):
        raise UserError(f"expected a subclass of LayerBase with a 'layer_class', not {layer_class!r}.")
    LAYERS.add_for_config(name or layer_class.layer_class, _CustomSpec(layer_class))


def auto_register_layer_classes(vars_values: Iterable[Any] | ModuleType | str) -> None:
    """Register all layer classes among some values, or in a module."""
    holder: Any = generic_import_module(vars_values) if isinstance(vars_values, str) else vars_values
    value: Any
    for value in list(vars(holder).values() if isinstance(holder, ModuleType) else holder):
        is_class = isinstance(value, type) and issubclass(value, LayerBase) and value.__module__ != layer_base.__name__
        if is_class and vars(value).get("layer_class"):
            register_layer_class(value)


class _CustomSpec(LayerSpec):
    def __init__(self, cls: type[LayerBase]) -> None:
        self._class = cls
        stateful = any("get_rec_initial_extra_outputs" in vars(each) for each in cls.__mro__ if each is not LayerBase)
        kinds = {"whole_sequences": cls.recurrent, "stateful": stateful}
        super().__init__(cls.layer_class, self._build, plan=self._plan, **kinds)
        self.options = ANY_OPTIONS
        self.inputs = Inputs.JOINED if issubclass(cls, layer_base._ConcatInputLayer) else Inputs.SEPARATE

    @property
    def needs_input(self) -> bool:
        return False

    def _plan(self, options: dict[str, Any], mode: Mode) -> Plan:
        """A dry run of `transform_config_dict` shows which layers the class reads."""
        names: list[str] = []

        def get_layer(name: str) -> Any:
            names.append(name)
            return SimpleNamespace(name=name)

        given = {key: copy.copy(value) for key, value in options.items() if key != "class"}
        network = SimpleNamespace(search_flag=mode.search, eval_flag=mode.losses, get_config=global_config)
        self._class.transform_config_dict(given, network=network, get_layer=get_layer)
        if "sources" not in given:
            raise UserError("the class's transform_config_dict does not call that of its base class.")
        options = options | {"from": [source.name for source in given["sources"]]}
        return Plan(options, mentions=names)

    def _build(self, ctx: LayerContext, *sources: Tensor, **own: Any) -> Tensor:
        with ShellCall(ctx, ctx.beam_dim) as call:
            options = self._options(call)
            inputs = [call.get(ref) for ref in ctx.node.mentions.values()]
            described = Data.like(self._class.get_out_data_from_opts(**options))
            output = Data.of(fitted(described.template(), inputs), described.name)
            state = _State(self._class, call, options | {"output": output}) if ctx.step and self.stateful else None
            if state:
                options["rec_previous_layer"] = state.previous_layer()
            layer = self._class(output=output, **options)
            y = as_described(layer.output.tensor().raw, fitted(layer.output.template(), inputs))
            if state:
                state.pass_on(layer.rec_vars_outputs)
        call.objects_of(ctx.node)[Ref(ctx.node)] = layer
        return unfolded(y)

    def _options(self, call: ShellCall) -> dict[str, Any]:
        node, view = call.ctx.node, call.layer()
        options = {key: copy.copy(value) for key, value in node.plan.options.items() if key != "class"}
        self._class.transform_config_dict(
            options, network=view.network, get_layer=lambda name: call.layer(node.mentions[name])
        )
        if node.targets and not options.keys() & {"n_out", "out_dim"}:
            options["n_out"] = call.ctx.out_dim().size
        return options | {"name": view.name, "network": view.network}


class _State:
    """The `rec_vars_outputs` of a layer in a loop. An axis that the class's shape invariants leave open may grow."""

    def __init__(self, cls: type[LayerBase], call: ShellCall, options: Mapping[str, Any]) -> None:
        self._call = call
        options = {"rec_layer": options["network"].parent_layer, **options}
        initial = cls.get_rec_initial_extra_outputs(batch_dim=call.ctx.run.width(call.batch_dim), **options)
        invariants = cls.get_rec_initial_extra_outputs_shape_invariants(**options)
        self._initial = {key: tf.convert_to_tensor(raw) for key, raw in initial.items()}
        self._dims = {key: self._dims_of(key, invariants.get(key, raw.shape)) for key, raw in self._initial.items()}

    def previous_layer(self) -> Any:
        values = {key: self._previous(key) for key in self._initial}
        return SimpleNamespace(name=f"prev:{self._call.ctx.node.name}", rec_vars_outputs=values)

    def pass_on(self, values: Mapping[str, tf.Tensor]) -> None:
        if missing := self._dims.keys() - values.keys():
            raise UserError(f"the layer does not set rec_vars_outputs[{min(missing)!r}].")
        for key, dims in self._dims.items():
            self._call.ctx.set_state(key, unfolded(Tensor(values[key], dims)))

    def _dims_of(self, key: str, shape: Any) -> list[Dim]:
        sizes, first = tf.TensorShape(shape).as_list(), self._initial[key].shape
        if not sizes or any(size is None and start != 0 for size, start in zip(sizes[1:], first[1:], strict=True)):
            hint = "It needs the batch first, and then axes that are fixed or that grow from 0."
            raise UserError(f"the state {key!r} starts with the shape {first}, and goes on as {sizes}.", hint)
        own = (self._call.ctx.new_dim(f"state:{key}:{axis}", size) for axis, size in enumerate(sizes[1:]))
        return [self._call.batch_dim, *own]

    def _previous(self, key: str) -> tf.Tensor:
        ctx, (rows, *own), first = self._call.ctx, self._dims[key], self._initial[key]
        template = Template([batch_dim, *filter(None, [self._call.beam_dim]), *own], first.dtype.name)
        carried = folded(ctx.state(key, template), self._call.beam_dim).raw_as([rows, *own])
        if any(dim.size is None for dim in own):
            return tf.compat.v1.placeholder_with_default(carried, [None, *(dim.size for dim in own)])
        return tf.where(ctx.require_step().count > 0, carried, first)
