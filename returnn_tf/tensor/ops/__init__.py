"""Operations that find axes by dim and know about padding. They need a `RunContext`."""

from returnn_tf.tensor.ops.activations import activate, log_of, logits_of
from returnn_tf.tensor.ops.axes import AxisSpec, find_dim, find_dims
from returnn_tf.tensor.ops.broadcast import (
    adapt,
    common_template,
    elementwise,
    ensure_dims,
    expand_to,
    outer,
    squeeze,
    where,
)
from returnn_tf.tensor.ops.control import while_loop
from returnn_tf.tensor.ops.dropout import dropout
from returnn_tf.tensor.ops.masking import (
    count_frames,
    masked,
    never_empty,
    note_padding_read,
    padded_dims,
    positions,
    sequence_mask,
    with_same_lengths,
)
from returnn_tf.tensor.ops.precision import autocast
from returnn_tf.tensor.ops.products import dot, project
from returnn_tf.tensor.ops.reduction import longest, reduce, softmax
from returnn_tf.tensor.ops.shapes import (
    alias_dim,
    batch_rows,
    concat_features,
    flatten,
    full,
    gather,
    gather_within,
    merge_dims,
    pad,
    split_dim,
    unflatten,
    with_batch_at,
)

__all__ = [
    "AxisSpec",
    "activate",
    "adapt",
    "alias_dim",
    "autocast",
    "batch_rows",
    "common_template",
    "concat_features",
    "count_frames",
    "dot",
    "dropout",
    "elementwise",
    "ensure_dims",
    "expand_to",
    "find_dim",
    "find_dims",
    "flatten",
    "full",
    "gather",
    "gather_within",
    "log_of",
    "logits_of",
    "longest",
    "masked",
    "merge_dims",
    "never_empty",
    "note_padding_read",
    "outer",
    "pad",
    "padded_dims",
    "positions",
    "project",
    "reduce",
    "sequence_mask",
    "softmax",
    "split_dim",
    "squeeze",
    "unflatten",
    "where",
    "while_loop",
    "with_batch_at",
    "with_same_lengths",
]
