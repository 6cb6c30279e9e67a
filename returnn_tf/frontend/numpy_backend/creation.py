"""NumPy primitives that make tensors from nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from returnn_tf.frontend.numpy_backend.arrays import infer, made, width
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.network.initializers import parse_initializer
from returnn_tf.tensor import Dim

__all__ = ["constant", "random", "range_from_length", "range_in_axis"]

_generator = np.random.default_rng(1)


def generator() -> np.random.Generator:
    """The source of all random numbers that NumPy computes."""
    return _generator


def constant(*, value: Any, shape: Sequence[Dim], dtype: str) -> Tensor:
    return made(np.broadcast_to(value, [width(dim) for dim in shape]).copy(), shape, dtype)


def random(
    *, shape: Sequence[Dim], distribution: str, dtype: str, static: bool = False, seed: Sequence[int] = ()
) -> Tensor:
    draw = parse_initializer(distribution if distribution == "truncated_normal" else f"random_{distribution}")
    source = np.random.default_rng([each % 2**64 for each in seed]) if static else _generator
    return made(draw([width(dim) for dim in shape] or [1], source)[... if shape else 0], shape, dtype)


def range_in_axis(*, axis: Dim) -> Tensor:
    return made(np.arange(width(axis)), [axis], "int32")


def range_from_length(x: Tensor, *, out_spatial_dim: Dim) -> Tensor:
    infer(out_spatial_dim, x)
    return range_in_axis(axis=out_spatial_dim)
