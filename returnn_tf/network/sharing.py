"""Parameters that one layer takes from another: the option `reuse_params`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from returnn_tf.base.errors import UserError, suggest, unknown
from returnn_tf.network.callbacks import call_for
from returnn_tf.tensor import Dim
from returnn_tf.tensor.hoisting import hoisted
from returnn_tf.tensor.run import Initializer

if TYPE_CHECKING:
    from returnn_tf.network.context import LayerContext
    from returnn_tf.network.graph import Node, Ref


class Declaration(NamedTuple):
    """A parameter as its owner asks for it. `name` is the one in the checkpoint."""

    owner: Node
    name: str
    shape: Sequence[int]
    initializer: Initializer
    trainable: bool


@dataclasses.dataclass(frozen=True)
class Reuse:
    """Where parameters come from. The first of these that has one gives it; the fields are the config's keys."""

    custom: Callable[..., Any] | None = None
    map: Mapping[str, Reuse] | None = None
    reuse_layer: Ref | None = None
    layer_output: Ref | None = None
    shape: Sequence[Dim] | None = None
    auto_create_missing: bool = False

    @classmethod
    def parse(cls, given: object, lookup: Callable[[str], Ref]) -> Reuse:
        if given is None:
            return cls(auto_create_missing=True)
        if isinstance(given, str):
            return cls(reuse_layer=lookup(given))
        if not isinstance(given, Mapping) or not isinstance(given.get("map") or {}, Mapping):
            raise UserError(f"'reuse_params' is the name of a layer or a dict, not {given!r:.80}.")
        known = [field.name for field in dataclasses.fields(cls)]
        if others := given.keys() - known:
            raise unknown("option of reuse_params", min(others), known)
        options = {**given, **{key: lookup(given[key]) for key in ("reuse_layer", "layer_output") if given.get(key)}}
        if given.get("map"):
            options["map"] = {name: cls.parse(rule, lookup) for name, rule in given["map"].items()}
        return cls(**options)

    def rules(self) -> Iterator[Reuse]:
        """This one, and those for single parameters."""
        yield self
        for rule in (self.map or {}).values():
            yield from rule.rules()


def find_variable(ctx: LayerContext, wanted: Declaration) -> tuple[str | None, Any]:
    """The variable that serves as `wanted`, and its name. A value that is computed has none."""
    holder = next((node for node in wanted.owner.lineage() if node.reuse), None)
    if not holder or not holder.reuse:
        return wanted.name, ctx.builder.variable(wanted)
    key, rule = _local_name(wanted.name, holder), holder.reuse
    while not rule.custom and rule.map and key in rule.map:
        rule = rule.map[key]
    if rule.map and not (rule.custom or rule.auto_create_missing):
        hint = "Map it to None for a parameter of its own, or set 'auto_create_missing'."
        raise UserError(f"the 'map' of 'reuse_params' lacks the parameter {key!r}.", hint)
    if ctx.builder.is_scratch and (rule.reuse_layer or rule.custom):
        return None, tf.compat.v1.placeholder(tf.float32, wanted.shape)
    name, value = _apply(ctx, rule, key, wanted)
    if list(value.shape) != list(wanted.shape):
        raise UserError(f"the parameter {key!r} needs the shape {wanted.shape}, but the reused one has {value.shape}.")
    return name, value


def _apply(ctx: LayerContext, rule: Reuse, key: str, wanted: Declaration) -> tuple[str | None, Any]:
    owner = rule.reuse_layer.node if rule.reuse_layer else None
    if rule.custom:
        return None, _computed(ctx, rule.custom, key, wanted, owner)
    offered = {_local_name(each.name, owner): each for each in ctx.builder.declared_in(owner)} if owner else {}
    if key in offered:
        return offered[key].name, ctx.builder.variable(offered[key])
    if rule.layer_output:
        value = ctx.builder.get(rule.layer_output)
        return None, value.raw_as(rule.shape or value.dims)
    if not rule.auto_create_missing:
        raise UserError(f"the layer {str(owner)!r} has no parameter {key!r} to reuse.", suggest(key, offered))
    return wanted.name, ctx.builder.variable(wanted)


def _computed(
    ctx: LayerContext, function: Callable[..., Any], key: str, wanted: Declaration, owner: Node | None
) -> tf.Tensor:
    def getter(name: str = wanted.name, shape: Sequence[int] = wanted.shape, **_: Any) -> tf.Tensor:
        return _read(ctx, wanted._replace(name=name, shape=list(shape)))

    other = owner and SimpleNamespace(name=owner.name, params=params_of(ctx, owner))
    described = {"full_name": wanted.name, "name": key, "shape": tuple(wanted.shape), "dtype": tf.float32}
    with hoisted(ctx.run.step), call_for(ctx) as call:
        return tf.convert_to_tensor(function(base_layer=call.layer(), reuse_layer=other, getter=getter, **described))


def params_of(ctx: LayerContext, layer: Node) -> dict[str, tf.Tensor]:
    """The values of the parameters that `layer` and the layers in it have made, by their names within it."""
    declarations = ctx.builder.declared_in(layer, so_far=layer is ctx.node)
    return {_local_name(each.name, layer): _read(ctx, each) for each in declarations}


def _read(ctx: LayerContext, declaration: Declaration) -> tf.Tensor:
    variable = ctx.builder.variable(declaration)
    return variable if ctx.builder.is_scratch else ctx.run.read(declaration.name, variable)


def _local_name(name: str, layer: Node) -> str:
    """What the parameter `name` is called within `layer`. The "rec/" of cells and loops does not count."""
    return name.removeprefix(f"{layer.param_scope}/").removeprefix("rec/")
