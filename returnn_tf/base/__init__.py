"""Config, errors, logging and files. Nothing here imports TensorFlow."""

from returnn_tf.base.config import Config
from returnn_tf.base.errors import UserError
from returnn_tf.base.settings import Settings

__all__ = ["Config", "Settings", "UserError"]
