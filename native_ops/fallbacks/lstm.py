"""The LSTM in stock ops."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.native_ops.fallbacks.common import at_least_one_frame, checked_lengths, frame_mask

_State = tuple[tf.Tensor, tf.Tensor]


def project(x: tf.Tensor, w: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """`x` [T, B, I] times `w` [I, O] on real frames, and 0 on padded ones."""
    real = frame_mask(checked_lengths("linear", "lengths", lengths, tf.shape(x)[0]), tf.shape(x)[0])
    return tf.einsum("tbi,io->tbo", tf.where(real[:, :, None], x, tf.zeros([], x.dtype)), w)


def lstm_step(gates: tf.Tensor, c: tf.Tensor) -> _State:
    """Gates [B, 4H] and cell state [B, H] -> the new h and c."""
    candidate, input_gate, forget_gate, output_gate = tf.split(gates, 4, axis=1)
    c = tf.sigmoid(forget_gate) * c + tf.sigmoid(input_gate) * tf.tanh(candidate)
    return tf.sigmoid(output_gate) * tf.tanh(c), c


def lstm(
    x: tf.Tensor, w: tf.Tensor, bias: tf.Tensor, lengths: tf.Tensor, h0: tf.Tensor, c0: tf.Tensor, *, reverse: bool
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Projected inputs [T, B, 4H] -> y [T, B, H] and the last h and c."""
    num_frames = tf.shape(x)[0]
    lengths = checked_lengths("lstm", "lengths", lengths, num_frames)
    x = at_least_one_frame(x)
    real = frame_mask(lengths, tf.shape(x)[0])[:, :, None]

    def step(state: _State, frame: _State) -> _State:
        (h, c), (x_t, real_t) = state, frame
        new_h, new_c = lstm_step(x_t + tf.matmul(h, w), c)
        new_h, new_c = tf.where(real_t, new_h, h), tf.where(real_t, new_c, c)
        return tf.ensure_shape(new_h, h.shape), tf.ensure_shape(new_c, c.shape)

    zero = tf.zeros([], x.dtype)

    def in_order(frames: tf.Tensor) -> tf.Tensor:
        """Converters to other formats are known to mistranslate `tf.scan(reverse=True)`."""
        return tf.reverse(frames, [0]) if reverse else frames

    h, c = tf.scan(step, (in_order(tf.where(real, x, zero) + bias), in_order(real)), (h0, c0))
    return tf.where(real, in_order(h), zero)[:num_frames], h[-1], c[-1]
