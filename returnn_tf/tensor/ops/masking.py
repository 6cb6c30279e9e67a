"""Tell real frames from padding."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import tensorflow as tf

from returnn_tf.tensor.dim import Dim
from returnn_tf.tensor.hoisting import hoisted
from returnn_tf.tensor.ops.broadcast import elementwise, outer, where
from returnn_tf.tensor.run import current_run
from returnn_tf.tensor.tensor import Tensor


def positions(dim: Dim) -> Tensor:
    """0, 1, 2, ... along `dim`, padding included."""
    width = current_run().width(dim)
    with hoisted(width):
        return Tensor(tf.range(width), [dim])


def sequence_mask(*dims: Dim) -> Tensor:
    """True where a position is real along all of `dims`."""
    run = current_run()

    def along(dim: Dim) -> Tensor:
        return outer(tf.greater, run.sizes(dim), positions(dim))

    masks = [run.memo(("mask", dim), functools.partial(along, dim)) for dim in dims]
    return functools.reduce(functools.partial(outer, tf.logical_and), masks)


def padded_dims(dims: Sequence[Dim]) -> list[Dim]:
    """Those of `dims` along which sequences can differ in length."""
    return [dim for dim in dims if dim.is_dynamic and current_run().sizes(dim).dims]


def note_padding_read(dims: Sequence[Dim]) -> None:
    """Declare that a result depends on the padding along `dims`. The layers so far then compute theirs."""
    run = current_run()
    if padded_dims([dim for dim in dims if run.is_bound(dim)]):
        run.padding.note_read(for_certain=True)


def masked(x: Tensor, value: float = 0, dims: Sequence[Dim] | None = None) -> Tensor:
    """`x` with its padding along `dims` (by default all) set to `value`."""
    padded = padded_dims(x.dims if dims is None else dims)
    return where(sequence_mask(*padded), x, value) if padded else x


def never_empty(raw: tf.Tensor, axes: Collection[int], value: float = 0) -> tf.Tensor:
    """`raw` with one frame of `value` along each of `axes` that turns out to have none. Otherwise this copies nothing.

    A batch of empty sequences has no padding either. Many of TensorFlow's kernels fail on that, and some crash.
    """
    unknown = [axis for axis in axes if raw.shape[axis] is None]
    if not unknown:
        return raw
    with hoisted(raw):
        at_end = [[0, int(axis in unknown)] for axis in range(raw.shape.rank)]
        amounts = tf.maximum(at_end - tf.shape(raw)[:, None], 0)
        padded = tf.pad(raw, amounts, constant_values="" if raw.dtype == tf.string else tf.cast(value, raw.dtype))
        return tf.ensure_shape(padded, raw.shape)  # As an op, so that a converter knows the number of channels.


def count_frames(dims: Sequence[Dim]) -> Tensor:
    """The number of real positions in the product of `dims`, over the other dims that their lengths depend on."""
    run = current_run()
    padded = padded_dims(dims)
    count = sequence_mask(*padded).cast(tf.int32) if padded else Tensor(tf.constant(1))
    raw = tf.reduce_sum(count.raw, [count.axis(dim) for dim in dims if dim in count.dims])
    for dim in dims:
        if dim not in count.dims:
            raw *= run.width(dim)
    return Tensor(raw, count.dims_without(*dims))


def with_same_lengths(x: Tensor, old: Dim, new: Dim) -> Tensor:
    """`x` with the dim `new` for `old`. When the graph runs, it fails unless their lengths agree."""
    if old is new:
        return x
    run = current_run()
    sizes = run.sizes(old), run.sizes(new)
    message = [f"the lengths along {old} and {new} must be equal, but they are", sizes[0].raw, "and", sizes[1].raw]
    check = tf.debugging.Assert(tf.reduce_all(elementwise(tf.equal, *sizes).raw), message, summarize=20)
    with tf.control_dependencies([check]):
        return x.with_raw(tf.identity(x.raw)).renamed({old: new})
