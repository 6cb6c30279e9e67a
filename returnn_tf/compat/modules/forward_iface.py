"""`returnn.forward_iface`."""

from returnn_tf.engine.tasks.forward_callback import ForwardCallbackIface

__all__ = ["ForwardCallbackIface"]
