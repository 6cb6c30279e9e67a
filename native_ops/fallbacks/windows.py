"""`conv`, `packed_conv` and `max_pool` in stock ops, with the native ones' arguments. They lay out all windows."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.native_ops.fallbacks.rows import biased, is_given, only_rows


def conv(
    x: tf.Tensor, w: tf.Tensor, bias: tf.Tensor, lengths: tf.Tensor, frames: tf.Tensor, real: tf.Tensor, **slides: int
) -> tf.Tensor:
    windows = _windows(x, lengths, frames, 0, slides)
    if w.shape[2] == x.shape[-1]:
        y = tf.einsum("bupvqc,pqco->buvo", windows, w)
    else:
        y = tf.einsum("bupvqc,pqc->buvc", windows, w[:, :, 0])
    return only_rows(biased(y, bias), real, feature_axes=2)


def packed_conv(
    x: tf.Tensor, w: tf.Tensor, bias: tf.Tensor, lengths: tf.Tensor, frames: tf.Tensor, real: tf.Tensor, **sizes: int
) -> tf.Tensor:
    slides = {f"time_{key}": sizes[key] for key in ("taps", "stride", "before")} | {"time_dilation": 1}
    slides |= {"width_taps": 1, "width_stride": 1, "width_dilation": 1, "width_before": 0, "out_width": 1}
    taps, groups, batch = sizes["taps"], sizes["groups"], tf.shape(x)[0]
    windows = _windows(x[:, :, None], lengths, frames, 0, slides)
    windows = tf.reshape(windows, [batch, frames, taps, groups, x.shape[-1] // groups])
    y = tf.einsum("bupgc,pcgo->bugo", windows, tf.reshape(w, [taps, -1, groups, sizes["outputs"] // groups]))
    return only_rows(biased(tf.reshape(y, [batch, frames, sizes["outputs"]]), bias), real)


def max_pool(x: tf.Tensor, lengths: tf.Tensor, frames: tf.Tensor, real: tf.Tensor, **slides: int) -> tf.Tensor:
    return only_rows(tf.reduce_max(_windows(x, lengths, frames, x.dtype.min, slides), [2, 4]), real, feature_axes=2)


def _windows(x: tf.Tensor, lengths: tf.Tensor, frames: tf.Tensor, fill: float, slides: dict[str, int]) -> tf.Tensor:
    """[B, U, P, V, Q, C]. Taps outside of a sequence read an added frame or column of `fill`."""
    batch, time, width, _ = tf.unstack(tf.shape(x))

    def positions(axis: str, outputs: tf.Tensor | int, length: tf.Tensor, outside: tf.Tensor) -> tf.Tensor:
        taps, stride, dilation, before = (slides[f"{axis}_{key}"] for key in ("taps", "stride", "dilation", "before"))
        if before < 0:
            before = tf.maximum((taps - 1) * dilation - (length - 1) % stride, 0) // 2
        at = tf.range(outputs)[:, None] * stride + tf.range(taps) * dilation - before
        return tf.where((at >= 0) & (at < length), at, outside)

    lengths = lengths if is_given(lengths) else tf.fill([batch], time)
    padded = tf.pad(x, [[0, 0], [0, 1], [0, 1], [0, 0]], constant_values=fill)
    lines = tf.gather(padded, positions("time", frames, lengths[:, None, None], time), axis=1, batch_dims=1)
    return tf.gather(lines, positions("width", slides["out_width"], width, width), axis=3)
