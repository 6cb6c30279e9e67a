"""Layers that change a "variable" layer's parameter, and read it afterwards."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.graph import Node, Ref
from returnn_tf.tensor import Tensor, ops

_ACCESSORS = ("variable_assign", "variable_read")


@layer("variable_assign")
def variable_assign(
    ctx: LayerContext, *, var: Ref, value: Tensor, op: str = "assign", control_dependencies: Sequence[Ref] | None = None
) -> Tensor:
    """The value that the variable `var` holds from the next step on: `value` or, with the `op` "add", that much more.

    `var` and `control_dependencies` work as in `variable_read`.
    """
    if op not in ("assign", "add"):
        raise unknown("op", op, ["assign", "add"])
    old = variable_read(ctx, var=var, control_dependencies=control_dependencies)
    new = ops.expand_to(ops.adapt(value, old), old.dims)
    new = ops.elementwise(tf.add, old, new) if op == "add" else new
    for node, stored in ctx.builder.params.values():
        if node is _variable_behind(var.node):
            ctx.assign(stored, new.raw)
    return new


@layer("variable_read")
def variable_read(ctx: LayerContext, *, var: Ref, control_dependencies: Sequence[Ref] | None = None) -> Tensor:
    """The value of a "variable" layer, after an assignment to it if `var` or one of `control_dependencies` is one."""
    variable = _variable_behind(var.node)
    if variable.spec.name != "variable":
        raise UserError(f"{var!r} is no 'variable' layer.")
    states = [ref for ref in (var, *(control_dependencies or ())) if _variable_behind(ref.node) is variable]
    return ctx.get(next((ref for ref in reversed(states) if ref.node is not variable), var))


def _variable_behind(node: Node) -> Node:
    return _variable_behind(node.options["var"].node) if node.spec.name in _ACCESSORS else node
