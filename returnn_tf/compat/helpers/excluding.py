"""Lets the loss functions that config code calls tell the network which sequences they could not score."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import tensorflow as tf

from returnn_tf.compat.active import active
from returnn_tf.network.callbacks import unfolded
from returnn_tf.network.exclusions import exclude
from returnn_tf.tensor import Tensor, current_run

__all__ = ["REPLACEMENTS", "noting_unalignable"]


def noting_unalignable(loss: tf.Tensor, unalignable: tf.Tensor) -> tf.Tensor:
    """`loss` [N]. If its rows are the batch's sequences, a loss made from it leaves out the `unalignable` ones."""
    if call := active.get():
        size = current_run().width(call.batch_dim)
        mask = tf.pad(unalignable & tf.equal(tf.size(unalignable), size), [[0, size]])[:size]
        exclude([loss], unfolded(Tensor(mask, [call.batch_dim])))
    return loss


@functools.wraps(tf.compat.v1.nn.ctc_loss)
def _stock_ctc_loss(*arguments: Any, **options: Any) -> tf.Tensor:
    loss = tf.compat.v1.nn.ctc_loss(*arguments, **options)
    given = inspect.signature(tf.compat.v1.nn.ctc_loss).bind(*arguments, **options).arguments
    if not given.get("ignore_longer_outputs_than_inputs"):
        return loss
    rows = given["labels"].indices[:, 0]
    counts = tf.math.unsorted_segment_sum(tf.ones_like(rows, tf.int32), rows, tf.size(loss))
    return noting_unalignable(loss, tf.equal(loss, 0) & (counts > given["sequence_length"]))


REPLACEMENTS = [(tf.compat.v1.nn.ctc_loss, _stock_ctc_loss)]
"""TensorFlow's own functions that skip sequences, and what config code gets for them."""
