"""Matrix products."""

from __future__ import annotations

import string
from collections.abc import Sequence

import tensorflow as tf

from returnn_tf.tensor.dim import Dim
from returnn_tf.tensor.gpu.index_checks import checked_indices
from returnn_tf.tensor.ops.masking import masked, note_padding_read
from returnn_tf.tensor.ops.precision import autocast
from returnn_tf.tensor.run import current_run
from returnn_tf.tensor.tensor import Tensor


def project(x: Tensor, weights: tf.Tensor, out_dim: Dim, bias: tf.Tensor | None = None) -> Tensor:
    """`x @ weights + bias` over the features, which come last in the result. Labels select rows of `weights`."""
    if x.sparse_dim:
        labels = x.raw if x.dtype in ("int32", "int64") else tf.cast(x.raw, tf.int32)
        dims, raw = x.dims, tf.gather(weights, checked_indices(labels, weights.shape[0]))
    else:
        x = x.with_last(x.require_feature_dim())
        dims = x.dims[:-1]
        # One large product. `tf.matmul` would make a small one for each entry of the leading axes.
        outer = string.ascii_uppercase[: len(dims)]
        equation = f"{outer}i,io->{outer}o"
        raw = autocast(tf.matmul, x.raw, weights) if len(dims) == 1 else _einsum(equation, x.raw, weights)
    if bias is not None:
        raw = tf.nn.bias_add(raw, bias) if dims else raw + bias
    return Tensor(raw, [*dims, out_dim], time_dim=x.time_dim, feature_dim=out_dim)


def dot(a: Tensor, b: Tensor, reduce: Sequence[Dim], *, use_mask: bool = True) -> Tensor:
    """The sum of `a * b` over `reduce`. The result has the shared dims, then the others of `a`, then those of `b`."""
    if use_mask:
        # An operand that lacks what the lengths depend on would be blown up by its mask. The other one's will do.
        fits_a, fits_b = ([dim for dim in reduce if _can_mask(x, dim)] for x in (a, b))
        a, b = masked(a, 0, [dim for dim in reduce if dim in fits_a or dim not in fits_b]), masked(b, 0, fits_b)
    else:
        note_padding_read(reduce)
    shared = [dim for dim in a.dims if dim in b.dims and dim not in reduce]
    out_dims = [*shared, *a.dims_without(*b.dims), *b.dims_without(*a.dims)]
    # Transposing here, not in the einsum kernel, lets an operand from outside a loop be transposed only once.
    a, b = _as_matrices(a, shared, reduce), _as_matrices(b, shared, reduce)
    letters = dict(zip([*out_dims, *reduce], string.ascii_letters, strict=False))
    left, right, result = ("".join(letters[dim] for dim in dims) for dims in (a.dims, b.dims, out_dims))
    time_dim = a.time_dim if a.time_dim in out_dims else b.time_dim
    return Tensor(_einsum(f"{left},{right}->{result}", a.raw, b.raw), out_dims, time_dim=time_dim)


def _can_mask(x: Tensor, dim: Dim) -> bool:
    return dim.size is None and set(current_run().sizes(dim).dims) <= set(x.dims)


def _as_matrices(x: Tensor, shared: Sequence[Dim], reduce: Sequence[Dim]) -> Tensor:
    free = x.dims_without(*shared, *reduce)
    return x.transposed([*shared, *reduce, *free] if x.dims[-1:] == tuple(free[-1:]) else [*shared, *free, *reduce])


def _einsum(equation: str, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return autocast(lambda *inputs: tf.raw_ops.Einsum(inputs=inputs, equation=equation), a, b)
