"""The Conformer encoder (Gulati et al., 2020)."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.modules.containers import ModuleList, Sequential
from returnn_tf.frontend.modules.convolution import Conv1d, Conv2d
from returnn_tf.frontend.modules.feed_forward import FeedForward
from returnn_tf.frontend.modules.interfaces import ISeqDownsamplingEncoder, ISeqFramewiseEncoder
from returnn_tf.frontend.modules.linear import Linear
from returnn_tf.frontend.modules.normalization import BatchNorm, LayerNorm
from returnn_tf.frontend.modules.parts import (
    MODEL_DIM,
    Block,
    Part,
    as_dim,
    attention_options,
    build,
    build_own,
    build_pos_enc,
    given,
    require_dim,
    static_size,
)
from returnn_tf.frontend.modules.positional_attention import RelPosSelfAttention
from returnn_tf.frontend.settings import current_settings

__all__ = [
    "ConformerConvBlock",
    "ConformerConvSubsample",
    "ConformerEncoder",
    "ConformerEncoderLayer",
    "ConformerEncoderV2",
    "ConformerFrontend",
    "ConformerPositionwiseFeedForward",
]

_Size = int | tuple[int, int]


class ConformerConvSubsample(ISeqDownsamplingEncoder):
    """A Conformer's front end: 2D convolutions over time and features, with max pooling.

    Its `out_dim` is the remaining features times the last channels.

    Args:
        in_dim: The input features.
        out_dims: The channels of each convolution.
        filter_sizes: The size of each filter, as one number or as (time, features).
        strides: The strides of each convolution; by default 1.
        pool_sizes: The (time, features) of the max pooling after the first convolutions, as far as the list lasts.
        activation: Follows each convolution.
        padding: Of the convolutions: "same" or "valid".

    Example:
        >>> time, mels = rf.Dim(20, name="time"), rf.Dim(8, name="mels")
        >>> front = rf.ConformerConvSubsample(mels, out_dims=[4, 4], filter_sizes=[3, 3], strides=[2, 2])
        >>> y, out_time = front(rf.ones([time, mels]), in_spatial_dim=time)
        >>> out_time.dimension, front.out_dim.dimension
        (5, 8)
    """

    def __init__(
        self,
        in_dim: rf.Dim,
        *,
        out_dims: Sequence[rf.Dim | int],
        filter_sizes: Sequence[_Size],
        strides: Sequence[_Size] | None = None,
        pool_sizes: Sequence[tuple[int, int]] | None = None,
        activation: Part = rf.relu,
        padding: str = "same",
    ) -> None:
        super().__init__()
        strides = strides or [1] * len(out_dims)
        if not len(pool_sizes or ()) <= len(out_dims) == len(filter_sizes) == len(strides) > 0:
            raise UserError("each of 'out_dims' needs one filter size, one stride, and at most one pool size.")
        self.in_dim, self.pool_sizes, self.activation = in_dim, pool_sizes, build("activation", activation)
        channels = [rf.Dim(1, name="channel"), *(as_dim(dim, "out_dims") for dim in out_dims)]
        self.conv_layers: ModuleList[Conv2d] = ModuleList(
            Conv2d(channels[index], channels[index + 1], filter_sizes[index], strides=stride, padding=padding)
            for index, stride in enumerate(strides)
        )
        self.out_dim = self._reduced(in_dim, axis=1) * channels[-1]
        self.downsample_factor = math.prod(step for _, step, _ in self._windows(axis=0))

    def get_out_spatial_dim(self, in_spatial_dim: rf.Dim) -> rf.Dim:
        """The time dim that a call gives."""
        return self._reduced(in_spatial_dim, axis=0)

    def __call__(self, source: rf.Tensor, *, in_spatial_dim: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        """Subsample `source` along `in_spatial_dim`. Returns the result and its time dim."""
        require_dim(self, source, self.in_dim)
        x, dims = rf.expand_dim(source, dim=self.conv_layers[0].in_dim), [in_spatial_dim, self.in_dim]
        for conv, pool_size in self._stages():
            x, dims = conv(x, in_spatial_dims=dims)
            x = self.activation(x)
            if pool_size:
                x, dims = rf.pool2d(x, mode="max", pool_size=pool_size, padding="same", in_spatial_dims=dims)
        return rf.merge_dims(x, dims=[dims[1], self.conv_layers[-1].out_dim], out_dim=self.out_dim)[0], dims[0]

    def _stages(self) -> list[tuple[Any, Any]]:
        pools = iter(self.pool_sizes or ())
        return [(conv, next(pools, None)) for conv in self.conv_layers]

    def _windows(self, axis: int) -> list[tuple[Any, int, str]]:
        """The size, step and padding of each convolution and pooling along time (0) or features (1)."""
        windows = []
        for conv, pool_size in self._stages():
            windows.append((conv.filter_size[axis], conv.strides[axis], conv.padding))
            if pool_size:
                windows.append((pool_size[axis], pool_size[axis], "same"))
        return windows

    def _reduced(self, dim: rf.Dim, axis: int) -> rf.Dim:
        for size, step, padding in self._windows(axis):
            [dim] = rf.make_conv_out_spatial_dims([dim], filter_size=size, strides=step, padding=padding)
        return dim


class ConformerPositionwiseFeedForward(FeedForward):
    """A Conformer's feed-forward block, with swish as the default activation.

    It takes the arguments of `FeedForward`.

    Example:
        >>> model = rf.Dim(8, name="model")
        >>> rf.ConformerPositionwiseFeedForward(model, ff_dim=16)(rf.ones([model])).batch_shape
        (8,)
    """

    def __init__(self, out_dim: rf.Dim, *, activation: Part | None = None, **options: Any) -> None:
        super().__init__(out_dim, activation=activation or rf.swish, **options)


class ConformerConvBlock(rf.Module):
    """A Conformer's convolution block: a gated linear unit, a depthwise convolution, a norm, swish and a linear map.

    Args:
        out_dim: The features of the input and of the output.
        kernel_size: The frames that the convolution spans.
        norm: The module or function that follows the convolution.
        causal: Let the convolution span a frame and those before it, and not those around it.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> block = rf.ConformerConvBlock(model, kernel_size=3, norm=rf.LayerNorm(model))
        >>> block(rf.ones([time, model]), spatial_dim=time).dims_set == {time, model}
        True
    """

    def __init__(
        self, out_dim: rf.Dim, *, kernel_size: int, norm: Callable[..., rf.Tensor], causal: bool = False
    ) -> None:
        super().__init__()
        self.out_dim, self.norm = out_dim, norm
        self.positionwise_conv1 = Linear(out_dim, 2 * out_dim)
        padding = "causal" if causal else "same"
        self.depthwise_conv = Conv1d(out_dim, out_dim, kernel_size, padding=padding, groups=out_dim.dimension)
        self.positionwise_conv2 = Linear(out_dim, out_dim)

    def __call__(self, inp: rf.Tensor, *, spatial_dim: rf.Dim) -> rf.Tensor:
        gated, _ = rf.gating(self.positionwise_conv1(inp), axis=2 * self.out_dim, out_dim=self.out_dim)
        filtered, _ = self.depthwise_conv(gated, in_spatial_dim=spatial_dim)
        over_time = "spatial_dim" in inspect.signature(self.norm).parameters
        normalized = self.norm(filtered, spatial_dim=spatial_dim) if over_time else self.norm(filtered)
        return self.positionwise_conv2(rf.swish(normalized))


class ConformerEncoderLayer(Block):
    """One Conformer block: half a feed-forward step, self-attention, convolution, the other half, and a norm.

    An option that names a part takes a class, a dict from `build_dict`, or a module.

    Args:
        out_dim: The features of the input and of the output.
        ff: The feed-forward part; by default `ConformerPositionwiseFeedForward`.
        ff_dim: Its hidden units.
        ff_activation: Its activation.
        dropout: The dropout rate in the feed-forward parts and after each part.
        conv_kernel_size: The frames that the convolution spans.
        conv_norm: The norm after the convolution; by default `BatchNorm`.
        conv_norm_opts: Further arguments for it.
        num_heads: The attention heads.
        self_att: The attention; by default `RelPosSelfAttention`.
        self_att_opts: Further arguments for it.
        att_dropout: The dropout rate of the attention weights.
        norm: The norm before each part and at the end.
        chunk_size: For streaming: the attention sees no further than the end of a chunk of so many frames.
        left_context: With `chunk_size`, how many frames before the chunk it sees; by default all.
        causal_conv: For streaming: the convolution sees no later frame.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> layer = rf.ConformerEncoderLayer(model, num_heads=2, conv_kernel_size=3)
        >>> layer(rf.ones([time, model]), spatial_dim=time).dims_set == {time, model}
        True
    """

    def __init__(
        self,
        out_dim: rf.Dim = MODEL_DIM,
        *,
        ff: Part | None = None,
        ff_dim: rf.Dim | int | None = None,
        ff_activation: Part | None = None,
        dropout: float = 0.1,
        conv_kernel_size: int = 32,
        conv_norm: Part | None = None,
        conv_norm_opts: Mapping[str, Any] | None = None,
        num_heads: int = 4,
        self_att: Part | None = None,
        self_att_opts: Mapping[str, Any] | None = None,
        att_dropout: float = 0.1,
        norm: Part = LayerNorm,
        chunk_size: int | None = None,
        left_context: int | None = None,
        causal_conv: bool = False,
    ) -> None:
        super().__init__(out_dim, dropout)
        ff_options = given(out_dim=out_dim, ff_dim=ff_dim, activation=ff_activation, dropout=dropout)
        self.ffn1, self.ffn2 = (build_own("ff", ff or ConformerPositionwiseFeedForward, **ff_options) for _ in range(2))
        heads = attention_options(out_dim, num_heads, att_dropout)
        own = {**given(chunk_size=chunk_size, left_context=left_context), **(self_att_opts or {})}
        self.self_att = build("self_att", self_att or RelPosSelfAttention, in_dim=out_dim, overrides=own, **heads)
        conv_norm = conv_norm or BatchNorm
        masking = {"use_mask": _batch_norm_masking()} if conv_norm is BatchNorm else {}
        conv_norm = build("conv_norm", conv_norm, out_dim, overrides=conv_norm_opts, **masking)
        self.conv_block = ConformerConvBlock(out_dim, kernel_size=conv_kernel_size, norm=conv_norm, causal=causal_conv)
        self.ffn1_layer_norm = build_own("norm", norm, out_dim)
        self.self_att_layer_norm = build_own("norm", norm, out_dim)
        self.conv_layer_norm = build_own("norm", norm, out_dim)
        self.ffn2_layer_norm = build_own("norm", norm, out_dim)
        self.final_layer_norm = build_own("norm", norm, out_dim)

    def __call__(self, inp: rf.Tensor, *, spatial_dim: rf.Dim) -> rf.Tensor:
        x = self._add_branch(inp, self.ffn1(self.ffn1_layer_norm(inp)), scale=0.5)
        x = self._add_branch(x, self.self_att(self.self_att_layer_norm(x), axis=spatial_dim))
        x = self._add_branch(x, self.conv_block(self.conv_layer_norm(x), spatial_dim=spatial_dim))
        x = self._add_branch(x, self.ffn2(self.ffn2_layer_norm(x)), scale=0.5)
        return self.final_layer_norm(x)


class ConformerEncoder(Block, ISeqDownsamplingEncoder):
    """The Conformer (Gulati et al., 2020): a front end, a projection to `out_dim`, and a stack of blocks.

    Args:
        in_dim: The input features.
        out_dim: The features of the blocks.
        num_layers: The number of blocks.
        input_layer: The front end, such as a `ConformerConvSubsample`, or None.
        input_embedding_scale: The factor of the projected input; by default 1, or with `pos_enc` the root of `out_dim`.
        pos_enc: An absolute positional encoding to add; by default none.
        input_dropout: The dropout rate before the first block.
        encoder_layer: The block; by default `ConformerEncoderLayer`. Each layer gets its own copy.
        encoder_layer_opts: Further arguments for it.
        ff_dim, ff_activation, dropout, conv_kernel_size, conv_norm, num_heads, att_dropout: Passed on to the block.
        chunk_size, left_context, causal_conv: For streaming; passed on to the block. They count frames after
            `input_layer`.
        sequential: The container of the blocks.

    Example:
        >>> time, mels, model = rf.Dim(5, name="time"), rf.Dim(4, name="mels"), rf.Dim(8, name="model")
        >>> encoder = rf.ConformerEncoder(mels, model, num_layers=2, input_layer=None, num_heads=2)
        >>> y, out_time = encoder(rf.ones([time, mels]), in_spatial_dim=time)
        >>> y.dims_set == {out_time, model}
        True
    """

    def __init__(
        self,
        in_dim: rf.Dim,
        out_dim: rf.Dim | int = MODEL_DIM,
        *,
        num_layers: int,
        input_layer: Part | None,
        input_embedding_scale: float | None = None,
        pos_enc: Part | None = None,
        input_dropout: float = 0.1,
        ff_dim: rf.Dim | int | None = None,
        ff_activation: Part | None = None,
        dropout: float = 0.1,
        conv_kernel_size: int | None = None,
        conv_norm: Part | None = None,
        num_heads: int = 4,
        att_dropout: float = 0.1,
        chunk_size: int | None = None,
        left_context: int | None = None,
        causal_conv: bool = False,
        encoder_layer: Part | None = None,
        encoder_layer_opts: Mapping[str, Any] | None = None,
        sequential: Callable[..., Any] = Sequential,
    ) -> None:
        width = as_dim(out_dim, "out_dim")
        super().__init__(width, dropout)
        self.in_dim, self.input_dropout = in_dim, input_dropout
        self.input_layer = None if input_layer is None else build("input_layer", input_layer, in_dim)
        features = in_dim if self.input_layer is None else self.input_layer.out_dim
        self.input_projection = None if features == width else Linear(features, width, with_bias=False)
        self.pos_enc = build_pos_enc(pos_enc, width)
        default_scale = 1.0 if pos_enc is None else math.sqrt(static_size(width, "out_dim"))
        self.input_embedding_scale = default_scale if input_embedding_scale is None else input_embedding_scale
        self.layers = ConformerEncoderV2(
            width,
            num_layers=num_layers,
            ff_dim=ff_dim,
            ff_activation=ff_activation,
            dropout=dropout,
            conv_kernel_size=conv_kernel_size,
            conv_norm=conv_norm,
            num_heads=num_heads,
            att_dropout=att_dropout,
            chunk_size=chunk_size,
            left_context=left_context,
            causal_conv=causal_conv,
            encoder_layer=encoder_layer,
            encoder_layer_opts=encoder_layer_opts,
            sequential=sequential,
        ).layers

    def __call__(
        self, source: rf.Tensor, *, in_spatial_dim: rf.Dim, collected_outputs: dict[str, rf.Tensor] | None = None
    ) -> tuple[rf.Tensor, rf.Dim]:
        """Encode `source`, and return the result and its time dim. `collected_outputs` takes each block's output."""
        x, time = source, in_spatial_dim
        # An input may come in further up, such as text embeddings that need no subsampling.
        if self.input_layer is not None and self.input_layer.in_dim in x.dims:
            x, time = self.input_layer(x, in_spatial_dim=time)
        if self.input_projection is not None and self.input_projection.in_dim in x.dims:
            x = self.input_projection(x)
        if self.out_dim not in x.dims:
            require_dim(self, x, self.in_dim)
        if self.input_embedding_scale != 1:
            x = x * self.input_embedding_scale
        if self.pos_enc is not None:
            x = x + self.pos_enc(spatial_dim=time)
        x = self._drop(x, rate=self.input_dropout)
        return self.layers(x, spatial_dim=time, collected_outputs=collected_outputs), time


class ConformerFrontend(Block, ISeqDownsamplingEncoder):
    """What comes before the blocks of a `ConformerEncoderV2`. The arguments are those of `ConformerEncoder`.

    The result of `input_layer` is always projected to `out_dim`. Without that layer, the input is not.

    Example:
        >>> time, mels, model = rf.Dim(6, name="time"), rf.Dim(4, name="mels"), rf.Dim(8, name="model")
        >>> subsample = rf.ConformerConvSubsample(mels, out_dims=[2], filter_sizes=[3], strides=[2])
        >>> y, _ = rf.ConformerFrontend(mels, model, input_layer=subsample)(rf.ones([time, mels]), in_spatial_dim=time)
        >>> y.batch_shape
        (3, 8)
    """

    def __init__(
        self,
        in_dim: rf.Dim,
        out_dim: rf.Dim | int = MODEL_DIM,
        *,
        input_layer: Part | None,
        input_embedding_scale: float = 1.0,
        input_dropout: float = 0.1,
    ) -> None:
        super().__init__(as_dim(out_dim, "out_dim"), input_dropout)
        self.in_dim, self.input_embedding_scale, self.input_dropout = in_dim, input_embedding_scale, input_dropout
        self.input_layer = layer = None if input_layer is None else build("input_layer", input_layer, in_dim)
        self.input_projection = None if layer is None else Linear(layer.out_dim, self.out_dim, with_bias=False)

    def __call__(self, source: rf.Tensor, *, in_spatial_dim: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        """The input of the blocks, and its time dim."""
        x, time = source, in_spatial_dim
        if self.input_layer is not None:
            x, time = self.input_layer(x, in_spatial_dim=time)
        if self.input_projection is not None:
            x = self.input_projection(x)
        x = x if self.input_embedding_scale == 1 else x * self.input_embedding_scale
        return self._drop(x, rate=self.input_dropout), time


class ConformerEncoderV2(Block, ISeqFramewiseEncoder):
    """The blocks of a Conformer, without a front end. The arguments are those of `ConformerEncoder`.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> rf.ConformerEncoderV2(model, num_layers=2, num_heads=2)(rf.ones([time, model]), spatial_dim=time).dims
        (time=5, model=8)
    """

    def __init__(
        self,
        out_dim: rf.Dim | int = MODEL_DIM,
        *,
        num_layers: int,
        ff_dim: rf.Dim | int | None = None,
        ff_activation: Part | None = None,
        dropout: float = 0.1,
        conv_kernel_size: int | None = None,
        conv_norm: Part | None = None,
        num_heads: int = 4,
        att_dropout: float = 0.1,
        chunk_size: int | None = None,
        left_context: int | None = None,
        causal_conv: bool = False,
        encoder_layer: Part | None = None,
        encoder_layer_opts: Mapping[str, Any] | None = None,
        sequential: Callable[..., Any] = Sequential,
    ) -> None:
        super().__init__(as_dim(out_dim, "out_dim"), dropout)
        options = given(out_dim=self.out_dim, dropout=dropout, num_heads=num_heads, att_dropout=att_dropout)
        options |= given(
            ff_dim=ff_dim, ff_activation=ff_activation, conv_kernel_size=conv_kernel_size, conv_norm=conv_norm
        )
        own = given(chunk_size=chunk_size, left_context=left_context, causal_conv=causal_conv or None)
        own |= encoder_layer_opts or {}
        layer = build("encoder_layer", encoder_layer or ConformerEncoderLayer, overrides=own, **options)
        self.layers = sequential(copy.deepcopy(layer) for _ in range(num_layers))

    def __call__(
        self, x: rf.Tensor, *, spatial_dim: rf.Dim, collected_outputs: dict[str, rf.Tensor] | None = None
    ) -> rf.Tensor:
        """Encode `x`. `collected_outputs` takes each block's output."""
        return self.layers(x, spatial_dim=spatial_dim, collected_outputs=collected_outputs)


def _batch_norm_masking() -> bool | None:
    """`use_mask` for the convolution block. None leaves it to `BatchNorm`."""
    choice = current_settings().rf_conformer_conv_norm_use_mask
    return False if choice is None and rf.behavior_version() < 29 else choice
