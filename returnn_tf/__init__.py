"""Speech, translation and language models in TensorFlow graph mode, from RETURNN configs.

`load` gives the `Model` that a config has trained, and `train` trains it first.
TensorFlow is imported only when one of them is first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from returnn_tf.api import Hypothesis, Model, Stream, Transcript, Word, estimate_ngram, load, train
    from returnn_tf.base import UserError

__version__ = "0.1.0"
__all__ = ["Hypothesis", "Model", "Stream", "Transcript", "UserError", "Word", "estimate_ngram", "load", "train"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("returnn_tf.base" if name == "UserError" else "returnn_tf.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
