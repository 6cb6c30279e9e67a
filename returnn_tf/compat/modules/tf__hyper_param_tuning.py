"""`returnn.tf.hyper_param_tuning`."""

from returnn_tf.engine.tasks.tuning import HyperParam

__all__ = ["HyperParam"]
