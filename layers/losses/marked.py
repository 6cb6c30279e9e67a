"""The loss that rf's `mark_as_loss` becomes."""

from __future__ import annotations

from returnn_tf.network import LayerContext, LossTerms, loss
from returnn_tf.network.exclusions import exclusions_behind
from returnn_tf.network.graph import Role
from returnn_tf.network.losses import by_sequence
from returnn_tf.tensor import Tensor


@loss("counted", whole_sequences=True)
def counted(ctx: LayerContext, output: Tensor, *, count: Tensor, as_error: bool = False) -> LossTerms:
    """Like "as_is", but reports divide by the sum of the layer `count`."""
    if ctx.node.role is Role.LOSS and (exclusions := exclusions_behind(output)):
        output, count = (by_sequence(ctx, ref, exclusions) for ref in (ctx.node.sources[0], ctx.node.options["count"]))
    return LossTerms(error=output, count=count) if as_error else LossTerms(score=output, count=count)
