"""Linear maps of features and of labels."""

from __future__ import annotations

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.backend import primitive
from returnn_tf.frontend.modules.parts import require_dim, static_size, with_feature_dim

__all__ = ["Embedding", "Linear"]


class Linear(rf.Module):
    """`source @ weight + bias`: [..., in_dim] -> [..., out_dim], with `weight` [in_dim, out_dim].

    Args:
        in_dim: The features of the input.
        out_dim: The features of the output.
        with_bias: Learn a `bias` [out_dim].

    Example:
        >>> time, features = rf.Dim(5, name="time"), rf.Dim(3, name="features")
        >>> rf.Linear(features, rf.Dim(8, name="hidden"))(rf.ones([time, features])).batch_shape
        (5, 8)
    """

    def __init__(self, in_dim: rf.Dim, out_dim: rf.Dim, *, with_bias: bool = True) -> None:
        super().__init__()
        self.in_dim, self.out_dim, self.with_bias = in_dim, out_dim, with_bias
        self.weight = _matrix(in_dim, out_dim)
        self.bias = rf.Parameter([out_dim], initial=0.0) if with_bias else None

    def __call__(self, source: rf.Tensor) -> rf.Tensor:
        require_dim(self, source, self.in_dim)
        return affine(source, self.weight, self.bias, self.in_dim, self.out_dim)


class Embedding(rf.Module):
    """A learned vector for each label: [...] -> [..., out_dim], with `weight` [in_dim, out_dim].

    Args:
        in_dim: The labels: the `sparse_dim` of the input.
        out_dim: The features of the output.

    Example:
        >>> time, vocab = rf.Dim(3, name="time"), rf.Dim(10, name="vocab")
        >>> labels = rf.convert_to_tensor(np.int32([4, 0, 9]), dims=[time], sparse_dim=vocab)
        >>> rf.Embedding(vocab, rf.Dim(8, name="hidden"))(labels).batch_shape
        (3, 8)
    """

    def __init__(self, in_dim: rf.Dim, out_dim: rf.Dim) -> None:
        super().__init__()
        self.in_dim, self.out_dim = in_dim, out_dim
        self.weight = _matrix(in_dim, out_dim)

    def __call__(self, source: rf.Tensor) -> rf.Tensor:
        if not isinstance(source, rf.Tensor) or source.sparse_dim != self.in_dim:
            raise UserError(f"Embedding needs labels whose sparse_dim is {self.in_dim}, but got {source!r}.")
        return with_feature_dim(rf.gather(self.weight, indices=source, axis=self.in_dim), self.out_dim)


def affine(x: rf.Tensor, weight: rf.Tensor, bias: rf.Tensor | None, in_dim: rf.Dim, out_dim: rf.Dim) -> rf.Tensor:
    """`x @ weight + bias`. It is one primitive, unless the parameters have further dims or another dtype."""
    is_matrix = weight.remaining_dims(weight.find_dim(in_dim)) == [out_dim] and out_dim not in x.remaining_dims(in_dim)
    if is_matrix and weight.dtype == x.dtype and (bias is None or (bias.dims, bias.dtype) == ((out_dim,), x.dtype)):
        y = primitive("weighted_linear", x, weights=weight, bias=bias, axis=x.find_dim(in_dim), new_dim=out_dim)
    else:
        y = rf.matmul(x, weight, reduce=in_dim)
        y = y if bias is None else y + bias
    return with_feature_dim(y, out_dim)


def _matrix(in_dim: rf.Dim, out_dim: rf.Dim) -> rf.Parameter:
    static_size(in_dim, "in_dim")
    static_size(out_dim, "out_dim")
    return rf.Parameter([rf.dim_match_priority_when_needed(in_dim, out_dim), out_dim], initial=rf.init.Glorot())
