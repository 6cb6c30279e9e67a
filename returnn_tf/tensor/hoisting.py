"""Keep work that is the same in every step out of the body of a loop."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import tensorflow as tf

from returnn_tf.tensor.tf_internals import enclosing_graphs


def hoisted(*inputs: object) -> AbstractContextManager[object]:
    """Make the block's ops in the outermost graph that sees all of `inputs`.

    A decoder step that transposes the encoder, or masks it, then does so once and not in each step.
    The block must use no other tensors.
    """
    graphs = {value.graph for value in inputs if tf.is_symbolic_tensor(value)}  # type: ignore[attr-defined]
    if not graphs:
        return nullcontext()
    graph = next((graph for graph in enclosing_graphs() if graph in graphs), None)
    return nullcontext() if graph is None or graph is tf.compat.v1.get_default_graph() else graph.as_default()
