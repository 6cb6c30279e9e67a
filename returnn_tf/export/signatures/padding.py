"""A caller may pad with anything, and gets zeros back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from returnn_tf.export.signatures.signature import Tensors
from returnn_tf.nn.kernels import marked
from returnn_tf.tensor import Template, lengths_key

__all__ = ["as_from_dataset", "checked_lengths", "zero_padded"]


def as_from_dataset(inputs: Tensors, templates: Mapping[str, Template]) -> Tensors:
    """Padded with zeros, and no wider than the longest sequence. Some layers read padding, so this matters."""
    batch = dict(inputs)
    for key, template in templates.items():
        for index, axis in enumerate(axis for axis, dim in enumerate(template.dims) if dim.is_dynamic):
            name = lengths_key(key, index)
            batch[name] = lengths = checked_lengths(name, batch[name], batch[key], axis)
            cropped = batch[key][(slice(None),) * axis + (slice(tf.reduce_max(lengths)),)]
            batch[key] = tf.ensure_shape(_masked(cropped, lengths, axis), template.shape)
    return batch


def checked_lengths(name: str, lengths: tf.Tensor, values: tf.Tensor, axis: int, least: int = 0) -> tf.Tensor:
    """`lengths`, once it is sure that they fit the `axis` of `values`."""
    check = marked(_checked_lengths) if tf.inside_function() else _checked_lengths
    return check(name, lengths, tf.shape(values)[0], tf.shape(values)[axis], least)


def _checked_lengths(name: str, lengths: tf.Tensor, rows: tf.Tensor, width: tf.Tensor, least: int) -> tf.Tensor:
    fits = tf.equal(tf.size(lengths), rows) & tf.reduce_all((lengths >= least) & (lengths <= width))
    message = [f"{name} needs", rows, f"lengths from {least} to", width, "but is", lengths]
    with tf.control_dependencies([tf.debugging.Assert(fits, message, summarize=20)]):
        return tf.identity(lengths)


def zero_padded(values: tf.Tensor, lengths: Sequence[tf.Tensor]) -> tf.Tensor:
    """The dynamic axes of `values` follow the axes that each of their `lengths` has."""
    for index, each in enumerate(lengths):
        values = _masked(values, each, each.shape.rank + index)
    return values


def _masked(values: tf.Tensor, lengths: tf.Tensor, axis: int) -> tf.Tensor:
    rank = values.shape.rank
    positions = tf.range(tf.shape(values)[axis])[(..., *[None] * (rank - axis - 1))]
    is_real = positions < lengths[(..., *[None] * (rank - lengths.shape.rank))]
    return tf.where(is_real, values, tf.zeros([], values.dtype))
