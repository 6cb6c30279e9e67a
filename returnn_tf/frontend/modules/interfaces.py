"""Base classes that say how an encoder is called. Users' encoders derive from them."""

from __future__ import annotations

import returnn_tf.frontend as rf

__all__ = ["IEncoder", "ISeqDownsamplingEncoder", "ISeqFramewiseEncoder"]


class IEncoder(rf.Module):
    """The base class of encoders for which `encoder(source)` gives a tensor with the features `out_dim`.

    Example:
        >>> class Projection(rf.IEncoder):
        ...     def __init__(self, in_dim, out_dim):
        ...         self.out_dim, self.linear = out_dim, rf.Linear(in_dim, out_dim)
        ...     def __call__(self, source):
        ...         return self.linear(source)
        >>> mels = rf.Dim(4, name="mels")
        >>> Projection(mels, rf.Dim(2, name="model"))(rf.ones([mels])).batch_shape
        (2,)
    """

    out_dim: rf.Dim


class ISeqFramewiseEncoder(rf.Module):
    """The base class of encoders for which `encoder(source, spatial_dim=time)` gives `out_dim` for each frame.

    Example:
        >>> class MeanRemoval(rf.ISeqFramewiseEncoder):
        ...     def __call__(self, source, *, spatial_dim):
        ...         return source - rf.reduce_mean(source, axis=spatial_dim)
        >>> x = rf.convert_to_tensor([[1.0], [3.0]])
        >>> MeanRemoval()(x, spatial_dim=x.dims[0]).raw_tensor.tolist()
        [[-1.0], [1.0]]
    """

    out_dim: rf.Dim


class ISeqDownsamplingEncoder(rf.Module):
    """The base class of encoders that shorten a sequence by about their `downsample_factor`.

    `encoder(source, in_spatial_dim=time)` gives the features `out_dim` of fewer frames, and the dim of those.

    Example:
        >>> class EveryOther(rf.ISeqDownsamplingEncoder):
        ...     downsample_factor = 2
        ...     def __call__(self, source, *, in_spatial_dim):
        ...         return rf.slice(source, axis=in_spatial_dim, step=2)
        >>> x = rf.convert_to_tensor([[1], [2], [3]])
        >>> EveryOther()(x, in_spatial_dim=x.dims[0])[0].raw_tensor.tolist()
        [[1], [3]]
    """

    out_dim: rf.Dim
    downsample_factor: float
