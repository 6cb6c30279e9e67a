"""The RNN transducer (Graves, 2012): loss and forced alignment. `logits[b, t, u]` scores frame t after u labels.

A blank moves on by one frame, and a label stays in its frame. If `monotonic`, a label takes a frame too (the recurrent
neural aligner of Sak et al., 2017), and then with `label_repeats` the last label may stand in place of any blank.
"""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments, input_gradients
from returnn_tf.native_ops.fallbacks import rnnt as fallback

_FLAGS = ("monotonic", "label_repeats", "logits_normalized")


@tf.autograph.experimental.do_not_convert
def rnnt_loss(
    logits: tf.Tensor,
    logit_lengths: tf.Tensor,
    targets: tf.Tensor,
    target_lengths: tf.Tensor,
    blank_index: int = -1,
    *,
    monotonic: bool = False,
    label_repeats: bool = False,
    logits_normalized: bool = False,
) -> tf.Tensor:
    """-log p(targets | logits) of each sequence: logits [B, T, L + 1, V] and targets [B, L] -> [B].

    The softmax is part of the op, unless `logits_normalized` says that the logits are log probabilities already.
    A sequence that cannot be aligned has loss 0 and gradient 0.

    Example:
        >>> from returnn_tf import native_ops
        >>> loss = native_ops.rnnt_loss(tf.zeros([1, 1, 2, 2]), [1], [[0]], [1])  # the label, then the blank
        >>> round(float(tf.exp(-loss[0])), 2)
        0.25
    """
    args, flags = Arguments("rnnt_loss"), _flags("rnnt_loss", monotonic, label_repeats, logits_normalized)
    inputs = args.alignment("B T L+1 V", logits, logit_lengths, targets, target_lengths, blank_index)
    ops = _library.ops_for(args.dtype, "rnnt_loss")
    loss = ops.returnn_rnnt_loss(*inputs, **flags)[0] if ops else fallback.rnnt_loss(*args.checked(*inputs), **flags)
    return args.shaped(loss, "B")


@tf.autograph.experimental.do_not_convert
def rnnt_best_path(
    logits: tf.Tensor,
    logit_lengths: tf.Tensor,
    targets: tf.Tensor,
    target_lengths: tf.Tensor,
    blank_index: int = -1,
    *,
    monotonic: bool = False,
    label_repeats: bool = False,
    logits_normalized: bool = False,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The classes along the likeliest alignment, int32 [B, T + L] or, if `monotonic`, [B, T]; its log probability [B].

    The padding is blank. A sequence that cannot be aligned is all blank, with log probability -infinity.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.rnnt_best_path(tf.zeros([1, 1, 2, 2]), [1], [[0]], [1])[0].numpy().tolist()
        [[0, 1]]
    """
    args, flags = Arguments("rnnt_best_path"), _flags("rnnt_best_path", monotonic, label_repeats, logits_normalized)
    inputs = args.alignment("B T L+1 V", logits, logit_lengths, targets, target_lengths, blank_index)
    if ops := _library.ops_for(args.dtype, "rnnt_best_path"):
        path, log_prob = ops.returnn_rnnt_best_path(*inputs, **flags)
    else:
        path, log_prob = fallback.rnnt_best_path(*args.checked(*inputs), **flags)
    path = args.shaped(path, "B N")
    if monotonic:
        path = args.shaped(path[:, : tf.shape(inputs[0])[1]], "B T")
    return path, args.shaped(log_prob, "B")


def _flags(op: str, monotonic: bool, label_repeats: bool, logits_normalized: bool) -> dict[str, bool]:
    if label_repeats and not monotonic:
        raise ValueError(f"{op}: label_repeats needs monotonic")
    return dict(zip(_FLAGS, map(bool, (monotonic, label_repeats, logits_normalized)), strict=True))


@tf.RegisterGradient("ReturnnRnntLoss")
def _rnnt_loss_gradient(op: tf.Operation, d_loss: tf.Tensor, *_: tf.Tensor) -> list[tf.Tensor | None]:
    flags = {name: op.get_attr(name) for name in _FLAGS}
    d_logits = _library.ops().returnn_rnnt_loss_grad(*op.inputs, *op.outputs[1:], d_loss, **flags)
    return input_gradients(op, d_logits, None, None, None, None)


tf.no_gradient("ReturnnRnntBestPath")
