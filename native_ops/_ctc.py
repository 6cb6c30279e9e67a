"""Connectionist temporal classification (Graves et al., 2006): loss, forced alignment and decoding.

With `label_loop`, a label may last several frames, so equal neighbours need a blank between them. Without it, each
label takes exactly one frame. A negative `blank_index` counts from the end.
"""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments, input_gradients
from returnn_tf.native_ops.fallbacks import ctc as fallback
from returnn_tf.native_ops.fallbacks import ctc_search


@tf.autograph.experimental.do_not_convert
def ctc_loss(
    logits: tf.Tensor,
    logit_lengths: tf.Tensor,
    targets: tf.Tensor,
    target_lengths: tf.Tensor,
    blank_index: int = -1,
    *,
    label_loop: bool = True,
    logits_normalized: bool = False,
) -> tf.Tensor:
    """-log p(targets | logits) of each sequence: logits [T, B, V] and targets [B, L] -> [B].

    The softmax is part of the op, unless `logits_normalized` says that the logits are log probabilities already.
    A sequence that cannot be aligned has loss 0 and gradient 0.

    Example:
        >>> from returnn_tf import native_ops
        >>> log_probs = tf.math.log([[[0.9, 0.1]], [[0.2, 0.8]]])  # two frames; label 0 and the blank
        >>> round(float(tf.exp(-native_ops.ctc_loss(log_probs, [2], [[0]], [1])[0])), 2)
        0.92
    """
    args = Arguments("ctc_loss")
    inputs = args.alignment("T B V", logits, logit_lengths, targets, target_lengths, blank_index)
    if ops := _library.ops_for(args.dtype, "ctc_loss"):
        loss, _ = ops.returnn_ctc_loss(*inputs, label_loop=label_loop, logits_normalized=logits_normalized)
    else:
        loss = fallback.ctc_loss(*args.checked(*inputs), label_loop=label_loop, logits_normalized=logits_normalized)
    return args.shaped(loss, "B")


@tf.autograph.experimental.do_not_convert
def ctc_best_path(
    logits: tf.Tensor,
    logit_lengths: tf.Tensor,
    targets: tf.Tensor,
    target_lengths: tf.Tensor,
    blank_index: int = -1,
    *,
    label_loop: bool = True,
    logits_normalized: bool = False,
) -> tf.Tensor:
    """The class of each frame on the likeliest alignment: logits [T, B, V] and targets [B, L] -> int32 [T, B].

    Padded frames, and all frames of a sequence that cannot be aligned, are blank.

    Example:
        >>> from returnn_tf import native_ops
        >>> log_probs = tf.math.log([[[0.9, 0.1]], [[0.2, 0.8]]])  # two frames; label 0 and the blank
        >>> native_ops.ctc_best_path(log_probs, [2], [[0]], [1]).numpy().tolist()
        [[0], [1]]
    """
    del logits_normalized  # The softmax shifts all paths' scores alike, so the best path is the same.
    args = Arguments("ctc_best_path")
    inputs = args.alignment("T B V", logits, logit_lengths, targets, target_lengths, blank_index)
    if ops := _library.ops_for(args.dtype, "ctc_best_path"):
        path = ops.returnn_ctc_best_path(*inputs, label_loop=label_loop)
    else:
        path = fallback.ctc_best_path(*args.checked(*inputs), label_loop=label_loop)
    return args.shaped(path, "T B")


@tf.autograph.experimental.do_not_convert
def ctc_greedy_decode(
    logits: tf.Tensor, logit_lengths: tf.Tensor, blank_index: int = -1, *, label_loop: bool = True
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each frame's best class, with loops merged and blanks dropped: [T, B, V] -> labels [B, L] and lengths [B].

    L is the greatest length, and the padding is 0.

    Example:
        >>> from returnn_tf import native_ops
        >>> log_probs = tf.math.log([[[0.9, 0.1]], [[0.2, 0.8]]])  # two frames; label 0 and the blank
        >>> [each.numpy().tolist() for each in native_ops.ctc_greedy_decode(log_probs, [2])]
        [[[0]], [1]]
    """
    args = Arguments("ctc_greedy_decode")
    inputs = (
        args.floats("logits", logits, "T B V"),
        args.ints("logit_lengths", logit_lengths, "B"),
        args.ints("blank_index", blank_index, ""),
    )
    if ops := _library.ops_for(args.dtype):
        labels, lengths = ops.returnn_ctc_greedy_decode(*inputs, label_loop=label_loop)
    else:
        labels, lengths = fallback.ctc_greedy_decode(*args.checked(*inputs), label_loop=label_loop)
    return _without_spare_padding(args, labels, lengths)


@tf.autograph.experimental.do_not_convert
def ctc_beam_search(
    logits: tf.Tensor, logit_lengths: tf.Tensor, blank_index: int = -1, *, beam_width: int = 100
) -> tuple[tf.Tensor, tf.Tensor]:
    """The likeliest labels that a prefix beam search finds: [T, B, V] -> labels [B, L] and lengths [B].

    The softmax is part of the op, and a label may last several frames. L is the greatest length, and the padding is 0.

    Example:
        >>> from returnn_tf import native_ops
        >>> log_probs = tf.math.log([[[0.9, 0.1]], [[0.2, 0.8]]])  # two frames; label 0 and the blank
        >>> [each.numpy().tolist() for each in native_ops.ctc_beam_search(log_probs, [2])]
        [[[0]], [1]]
    """
    if beam_width < 1:
        raise ValueError(f"ctc_beam_search: beam_width is {beam_width}, but must be 1 or more")
    args = Arguments("ctc_beam_search")
    inputs = (
        args.floats("logits", logits, "T B V"),
        args.ints("logit_lengths", logit_lengths, "B"),
        args.ints("blank_index", blank_index, ""),
    )
    if ops := _library.cpu_ops_for(args.dtype):
        labels, lengths = ops.returnn_ctc_beam_search(*inputs, beam_width)
    else:
        labels, lengths = ctc_search.ctc_beam_search(*args.checked(*inputs), width=beam_width)
    return _without_spare_padding(args, labels, lengths)


def _without_spare_padding(args: Arguments, labels: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    labels, lengths = args.shaped(labels, "B T"), args.shaped(lengths, "B")
    return labels[:, : tf.maximum(tf.reduce_max(lengths), 0)], lengths


@tf.autograph.experimental.do_not_convert
def ctc_alignable(
    logit_lengths: tf.Tensor, targets: tf.Tensor, target_lengths: tf.Tensor, *, label_loop: bool = True
) -> tf.Tensor:
    """Whether each sequence has enough frames for its targets [B, L]: bool [B]. Too cheap to need a kernel.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.ctc_alignable([2, 2], [[0, 1], [0, 0]], [2, 2]).numpy().tolist()
        [True, False]
    """
    args = Arguments("ctc_alignable")
    inputs = (
        args.ints("logit_lengths", logit_lengths, "B"),
        args.ints("targets", targets, "B L"),
        args.ints("target_lengths", target_lengths, "B"),
    )
    return fallback.ctc_alignable(*args.checked(*inputs), label_loop=label_loop)


@tf.RegisterGradient("ReturnnCtcLoss")
def _ctc_loss_gradient(op: tf.Operation, d_loss: tf.Tensor, _d_log_norm: tf.Tensor) -> list[tf.Tensor | None]:
    flags = {name: op.get_attr(name) for name in ("label_loop", "logits_normalized")}
    d_logits = _library.ops().returnn_ctc_loss_grad(*op.inputs, op.outputs[1], d_loss, **flags)
    return input_gradients(op, d_logits, None, None, None, None)


tf.no_gradient("ReturnnCtcBeamSearch")
tf.no_gradient("ReturnnCtcBestPath")
tf.no_gradient("ReturnnCtcGreedyDecode")
