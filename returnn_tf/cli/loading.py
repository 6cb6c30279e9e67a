"""Get a process ready to run a config."""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from returnn_tf import compat
from returnn_tf.base import Config
from returnn_tf.base.config import compile_config
from returnn_tf.base.cpus import limit_tensorflow_threads
from returnn_tf.base.files import PathLike
from returnn_tf.base.memory import keep_freed_memory
from returnn_tf.base.model_names import is_pretrained
from returnn_tf.base.process import redirected_descriptor

__all__ = ["import_tensorflow_quietly", "load_config"]

_EXTRAS = ("jax", "keras.src.optimizers", "scipy.sparse")
"""TensorFlow imports these if it can, for Keras and for LiteRT."""


def load_config(paths: Sequence[PathLike], overrides: Mapping[str, str]) -> Config:
    """Run the config files. TensorFlow is imported first, because they may import it, and that would be loud.

    A pretrained model's name or folder may stand in place of the files.
    """
    is_model = len(paths) == 1 and is_pretrained(paths[0])
    for path in () if is_model else paths:
        compile_config(path)
    keep_freed_memory()
    import_tensorflow_quietly()
    compat.install()
    if is_model:
        from returnn_tf.pretrained import config_of

        return compat.load_config(config_of(paths[0]), overrides)
    return compat.load_config(paths, overrides)


def import_tensorflow_quietly() -> None:
    """Set TF_CPP_MIN_LOG_LEVEL to 0 to see what this hides."""
    is_loud = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0"
    if "tensorflow" in sys.modules:
        return
    limit_tensorflow_threads()
    with _objects_kept_for_good(), _extras_left_for_later(), ExitStack() as stack:
        if is_loud:
            importlib.import_module("tensorflow")
        else:  # Some releases complain about CUDA while loading, before they read that variable.
            nowhere = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(redirected_descriptor(2, nowhere.fileno()))
            importlib.import_module("tensorflow").get_logger().setLevel("ERROR")


@contextmanager
def _objects_kept_for_good() -> Iterator[None]:
    """Spare the garbage collector what the block makes: now, in each later collection, and at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)  # Nor is a traced graph worth collecting then.


@contextmanager
def _extras_left_for_later() -> Iterator[None]:
    """Keep TensorFlow from importing the `_EXTRAS`. They, and `tf.keras`, still load when something else wants them."""
    hidden = [name for name in _EXTRAS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
