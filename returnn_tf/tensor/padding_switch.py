"""Whether kernels may skip padded frames. They may not if a later layer reads the padding on purpose."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.tensor.hoisting import hoisted
from returnn_tf.tensor.tf_internals import set_attribute


class PaddingSwitch:
    """Layers are built in order, so none knows its readers. The answer is therefore a constant that can be changed.

    `anchor` is any tensor of the outermost graph. `is_read` tells whether any layer so far reads padding for certain.
    """

    def __init__(self, anchor: tf.Tensor) -> None:
        self.is_read = False
        self._anchor = anchor
        self._skips: tf.Tensor | None = None
        self._computes: tf.Tensor | None = None

    def computes_padding(self) -> tf.Tensor:
        """A bool scalar for the layer that is being built."""
        if self._computes is None:
            with hoisted(self._anchor), tf.control_dependencies(None):
                self._skips = tf.constant(True)
                # TensorFlow does not look through this op while it traces, so nothing keeps the old value.
                self._computes = tf.logical_not(self._skips)
        return self._computes

    def note_read(self, *, for_certain: bool = False) -> None:
        """Make all layers so far compute their padded frames. Later ones skip them again."""
        self.is_read |= for_certain
        if self._skips is not None:
            set_attribute(self._skips.op, "value", tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(False)))
        self._skips = self._computes = None
