"""`returnn.util`."""

from returnn_tf.compat.modules.util__basic import BackendEngine, BehaviorVersion, NumbersDict

__all__ = ["BackendEngine", "BehaviorVersion", "NumbersDict"]
