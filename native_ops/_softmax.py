"""What training and search want of a softmax over many classes."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments, input_gradients
from returnn_tf.native_ops._gradients import register_second_gradients


@tf.autograph.experimental.do_not_convert
def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """-log softmax(`logits` [..., V]) at the `labels` [...].

    Example:
        >>> from returnn_tf import native_ops
        >>> round(float(tf.exp(native_ops.cross_entropy(tf.zeros([1, 4]), [2])[0])), 2)
        4.0
    """
    args = Arguments("cross_entropy")
    logits, labels = args.floats("logits", logits, "* V"), args.ints("labels", labels, "*")
    if ops := _library.ops_for(args.dtype):
        return args.shaped(ops.returnn_cross_entropy(logits, labels)[0], "*")
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def checked_labels(labels: tf.Tensor, num_classes: int | tf.Tensor) -> tf.Tensor:
    """`labels`, or the error of `cross_entropy` on a CPU if one is out of range. On a GPU, that gives NaN and no error.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.checked_labels(tf.constant([0, 3]), 4).numpy().tolist()
        [0, 3]
    """
    with tf.device("CPU"):
        flat = tf.reshape(labels, [-1])
        count = tf.reduce_sum(tf.where((flat < 0) | (flat >= num_classes))[:1] + 1)  # up to the first bad one, or 0
        head, logits = flat[:count], tf.zeros([tf.cast(count, tf.int32), num_classes])
        if ops := _library.cpu_ops_for(tf.float32):
            losses = ops.returnn_cross_entropy(logits, head)[0]
        else:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(head, logits)
        return labels + tf.cast(tf.reduce_sum(losses), labels.dtype)  # The sum of no losses, once the op has run.


@tf.autograph.experimental.do_not_convert
def best_labels(logits: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The `count` greatest of log softmax(`logits` [..., V]), best first, and their labels. It has no gradient.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.best_labels(tf.constant([[0.0, 3.0, 1.0]]), 2)[1].numpy().tolist()
        [[1, 2]]
    """
    args = Arguments("best_labels")
    logits = args.floats("logits", logits, "* V")
    if not (ops := _library.ops_for(args.dtype)):
        return tuple(tf.math.top_k(tf.nn.log_softmax(logits), count))
    log_probs, labels = ops.returnn_best_labels(logits, count)
    for each in (log_probs, labels):
        each.set_shape([*logits.shape[:-1], count])
    return log_probs, labels


@tf.RegisterGradient("ReturnnCrossEntropy")
def _gradient(op: tf.Operation, d_loss: tf.Tensor, _: tf.Tensor) -> list[tf.Tensor | None]:
    return input_gradients(op, _library.ops().returnn_cross_entropy_grad(*op.inputs, op.outputs[1], d_loss), None)


def _plain_cross_entropy(logits: tf.Tensor, labels: tf.Tensor, _norms: tf.Tensor) -> tf.Tensor:
    return -tf.reduce_sum(tf.one_hot(labels, tf.shape(logits)[-1]) * tf.nn.log_softmax(logits), -1)


register_second_gradients("ReturnnCrossEntropyGrad", _plain_cross_entropy, [], [0])
