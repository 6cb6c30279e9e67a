"""A model's outputs as the log probabilities that RASR's searches need."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import tensorflow as tf

__all__ = ["Scale", "as_log_probs", "scale_of"]

Scale = Literal["probabilities", "log probabilities", "logits"]


def scale_of(frames: np.ndarray) -> Scale:
    """What the rows of `frames` are, going by their sums."""
    if frames.min() >= 0 and np.allclose(frames.sum(-1), 1, atol=1e-3):
        return "probabilities"
    return "log probabilities" if np.allclose(np.logaddexp.reduce(frames, -1), 0, atol=1e-3) else "logits"


def as_log_probs(x: Any, scale: Scale) -> tf.Tensor:
    if scale == "probabilities":
        return tf.math.log(tf.maximum(x, 1e-37))
    return tf.nn.log_softmax(x) if scale == "logits" else tf.identity(x)
