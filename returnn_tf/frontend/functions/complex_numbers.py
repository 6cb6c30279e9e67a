"""Between complex values, such as those of `stft`, and pairs of real ones."""

from __future__ import annotations

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend.backend import primitive
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = ["complex_as_real", "make_complex", "real_as_complex"]


def make_complex(real: Tensor, imag: Tensor) -> Tensor:
    """The complex values `real + 1j * imag`.

    Example:
        >>> rf.make_complex(rf.convert_to_tensor(1.0), rf.convert_to_tensor(2.0)).item()
        (1+2j)
    """
    dtype = np.result_type(real.dtype, imag.dtype, "complex64").name
    return rf.cast(real, dtype) + rf.cast(imag, dtype) * rf.convert_to_tensor(1j, dtype=dtype)


def real_as_complex(x: Tensor, *, pair_dim: Dim) -> Tensor:
    """Complex values from `x`, which has the real and the imaginary part along `pair_dim`.

    Example:
        >>> pair = rf.Dim(2, name="pair")
        >>> rf.real_as_complex(rf.convert_to_tensor([1.0, 2.0], dims=[pair]), pair_dim=pair).item()
        (1+2j)
    """
    if pair_dim.size != 2:
        raise UserError(f"'pair_dim' must have the size 2, but is {pair_dim}.")
    return make_complex(*rf.unstack(x, axis=pair_dim))


def complex_as_real(x: Tensor, *, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """The real and the imaginary part of `x` along a new last dim, and that dim. It is `out_dim` if that is given.

    Example:
        >>> parts, _ = rf.complex_as_real(rf.convert_to_tensor(np.complex64(1 + 2j)))
        >>> parts.raw_tensor.tolist()
        [1.0, 2.0]
    """
    parts = [primitive("activation", x, activation=part) for part in ("real", "imag")]
    pairs, out_dim = rf.stack(parts, out_dim=out_dim or Dim(2, name="complex"))
    return pairs.copy_transpose([*x.dims, out_dim]), out_dim
