"""What `prev:x` is in the first step."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.rec.cells import state_names
from returnn_tf.layers.rec.recurrence import split_initial
from returnn_tf.network import LayerContext
from returnn_tf.network.builder import Builder
from returnn_tf.network.graph import Node, Ref
from returnn_tf.network.state import Step
from returnn_tf.tensor import Template, Tensor, ops


def output_param_name(node: Node) -> str:
    return f"init_{node.name}_var"


def initial_holder(node: Node) -> Node:
    """A layer with a unit has the initial output of its unit's result, unless it gives one itself."""
    while node.initial_output is None and "output" in node.roots:
        node = node.roots["output"].node
    return node


def initial_output(ref: Ref, known: Mapping[Ref, Template], builder: Builder, like: Template) -> Tensor:
    """The output of `ref` before the first step. `known` has the templates of the layers in the loop."""
    node = initial_holder(ref.node)
    ctx, initial, param_name = LayerContext(builder, node), node.initial_output, output_param_name(node)
    if initial is None and node.options.get("initial_state") is not None:
        names = state_names(node.options["unit"])
        initials = dict(zip(names, split_initial(node.options["initial_state"], names), strict=True))
        part = ref.part.removeprefix("last_state:")
        scope = "rec/" if Ref(node) in builder.values else ""
        if part == "*":
            one = like.with_renamed({like.require_feature_dim(): ctx.out_dim()})
            states = [ctx.initial_value(initials[name], one, f"{scope}initial_{name}") for name in names]
            return Tensor.of(like, tf.concat([state.raw for state in states], like.axis(like.require_feature_dim())))
        name = part if part in names else names[-1]
        initial, param_name = initials[name], f"{scope}initial_{name}"
    try:
        if initial is None and like.sparse_dim:
            raise UserError("its labels are read by 'prev:', but it has no 'initial_output'.", "Set that, often to 0.")
        if initial == "apply(0)":
            return ops.expand_to(ops.adapt(_applied_to_zeros(node, known, builder), like), like.dims)
        return ctx.initial_value(initial, like, param_name)
    except UserError as error:
        error.where = error.where or [node.where]
        raise


def _applied_to_zeros(node: Node, known: Mapping[Ref, Template], builder: Builder) -> Tensor:
    once = builder.child(step=Step(tf.constant(0), Tensor(tf.constant(0))))
    for ref in node.sources:
        once.values[ref] = ops.full(known[ref].with_dims(ops.find_dims(known[ref], "*")), 0)
    once.build(node)
    return once.get(Ref(node))
