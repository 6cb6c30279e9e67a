"""Upstream RETURNN's names and objects, for config code. Nothing in the framework but config loading imports this."""

from returnn_tf.compat.config import ShellConfig
from returnn_tf.compat.importer import install
from returnn_tf.compat.loading import load_config

__all__ = ["ShellConfig", "install", "load_config"]
