"""The pass that turns runs of layers in a search's step into one op each.

It goes along with the builder, because what can be fused depends on dims. A layer class takes part by a rule, which
gives a deferred tensor (see `returnn_tf.nn.fused_step`) in place of ops. A run ends where a layer without a rule, or
one whose rule declines, reads such a tensor. The graph then says which results of the run are still to be read.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from returnn_tf.network.graph import Node, Ref
from returnn_tf.nn.fused_step import FusedStep
from returnn_tf.tensor import Tensor

if TYPE_CHECKING:
    from returnn_tf.network.context import LayerContext

__all__ = ["Fusion", "fuses"]

Rule = TypeVar("Rule", bound=Callable[..., Tensor | None])

_RULES: dict[Callable[..., Any], Callable[..., Tensor | None]] = {}


def fuses(*layers: Callable[..., Tensor]) -> Callable[[Rule], Rule]:
    """Register `rule(ctx, step, *sources, **options)` for the functions of layer classes.

    It gives what the layer would, or None to decline. It is not asked if the layer has an option that it does not name.
    """

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(layers, rule))
        return rule

    return register


class Fusion:
    """For one step, whose `nodes` are built in their order into `values`. The `results` are read after them.

    For `active`, see `FusedStep`.
    """

    def __init__(
        self, nodes: Sequence[Node], values: Mapping[Ref, Tensor], results: Collection[Ref], active: Tensor | None
    ) -> None:
        self.step = FusedStep(self._needed, active)
        self._values, self._position = values, 0
        self._positions = {node: index for index, node in enumerate(nodes)}
        self._last_reads = {ref: index for index, node in enumerate(nodes) for ref in (*node.needs, *node.imports)}
        self._last_reads |= dict.fromkeys(results, len(nodes))

    def passed(self, node: Node) -> None:
        """Note that `node` is built."""
        self._position = self._positions.get(node, self._position - 1) + 1

    def layer(self, ctx: LayerContext, sources: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor | None:
        """The output of the layer that `ctx` is for, if its rule takes it."""
        function = ctx.node.spec.function
        rule = _RULES.get(function)
        if not rule or ctx.node.fusion or any(ref.part for ref in ctx.node.parts) or not ctx.fused_step:
            return None
        given = {name: value for name, value in options.items() if not _is_default(function, name, value)}
        takes_all = any(each.kind is each.VAR_KEYWORD for each in _parameters(rule).values())
        return (
            rule(ctx, self.step, *sources, **given) if takes_all or given.keys() <= _parameters(rule).keys() else None
        )

    def _needed(self) -> Iterator[Tensor]:
        for ref, index in self._last_reads.items():
            if index >= self._position and (value := self._values.get(ref)):
                yield value


@functools.cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _is_default(function: Callable[..., Any], name: str, value: Any) -> bool:
    parameter = _parameters(function).get(name)
    return parameter is not None and isinstance(value, int | float | str | None) and value == parameter.default
