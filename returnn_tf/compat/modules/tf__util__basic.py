"""`returnn.tf.util.basic`, once `TFUtil`. Its names are also those of an `eval` expression."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.compat.helpers import devices, numerics, op_compiler, sequences, shapes, warping
from returnn_tf.compat.modules import tf__util__data
from returnn_tf.compat.modules.util__basic import NotSpecified
from returnn_tf.compat.tf1.variables import variable_scope
from returnn_tf.layers.basic.eval import HELPERS


def tf_version_tuple() -> tuple[int, ...]:
    return tuple(int(part) for part in tf.__version__.split("-")[0].split(".")[:3])


def have_min_tf_version(version: tuple[int, ...]) -> bool:
    return tf_version_tuple() >= version


_PARTS = devices, numerics, op_compiler, sequences, shapes, warping, tf__util__data
_NAMES = {
    **HELPERS,
    **{name: getattr(part, name) for part in _PARTS for name in part.__all__},
    **{each.__name__: each for each in (NotSpecified, tf_version_tuple, have_min_tf_version)},
    "reuse_name_scope": variable_scope,
}
globals().update(_NAMES)
__all__ = sorted(_NAMES)
