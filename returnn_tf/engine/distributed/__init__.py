"""Teams of many devices and machines, on `tf.distribute`. See docs/guide/clusters.md."""

from returnn_tf.engine.distributed.joining import joined_strategy, require_one_worker

__all__ = ["joined_strategy", "require_one_worker"]
