"""The modules of wav2vec 2.0: convolutions over the samples, a Transformer encoder, and a head for CTC."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.datasets import Vocabulary
from returnn_tf.frontend.functions.dims import cropped
from returnn_tf.frontend.modules import (
    Conv1d,
    FeedForward,
    LayerNorm,
    Linear,
    ModuleList,
    SelfAttention,
    Sequential,
    TransformerEncoderLayer,
)
from returnn_tf.frontend.modules.parts import attention_options

__all__ = ["Architecture", "ConvShape", "Regularization", "Wav2Vec2"]

_SAMPLES_EPSILON, _CONV_EPSILON = 1e-7, 1e-5


class ConvShape(NamedTuple):
    channels: int
    taps: int
    stride: int


@dataclasses.dataclass(frozen=True)
class Architecture:
    """What the files of a model say about its encoder.

    Args:
        sample_rate: In Hz.
        normalizes_samples: Whether each clip gets zero mean and unit variance first.
        convolutions: From the samples to the frames.
        conv_bias: Whether these have a bias.
        conv_norm: "group" normalises each channel of the first over time, and "layer" each frame of all.
        width: The features of the Transformer.
        ff_width: The hidden units of its feed-forward parts.
        num_blocks: Its blocks.
        num_heads: The attention heads.
        norm_first: Whether a block has its norms in front of its parts (pre-norm), or after the sums (post-norm).
        norm_epsilon: That of the norms behind the convolutions.
        position_taps: The frames that the convolution for the positions spans.
        position_groups: Its groups of channels.
    """

    sample_rate: int
    normalizes_samples: bool
    convolutions: Sequence[ConvShape]
    conv_bias: bool
    conv_norm: str
    width: int
    ff_width: int
    num_blocks: int
    num_heads: int
    norm_first: bool
    norm_epsilon: float
    position_taps: int
    position_groups: int


@dataclasses.dataclass(frozen=True)
class Regularization:
    """What acts only in training. `rf.load_wav2vec2` describes the fields."""

    dropout: float
    time_mask_share: float
    time_mask_frames: int

    def __post_init__(self) -> None:
        for name in ("dropout", "time_mask_share"):
            if not isinstance(value := getattr(self, name), int | float) or not 0 <= value < 1:
                raise UserError(f"{name!r} is at least 0 and below 1, not {value!r}.")
        if not isinstance(self.time_mask_frames, int) or self.time_mask_frames < 1:
            raise UserError(f"'time_mask_frames' is a positive int, not {self.time_mask_frames!r}.")


class Wav2Vec2(rf.Module):
    """From samples to a vector for each frame (`encode`) and, with a head, to the logits of CTC (a call).

    Attributes:
        sample_rate: That of the samples, in Hz.
        model_dim: The features that `encode` gives.
        head: A linear map from those to the labels and the blank, or None.
        blank_index: The blank's place among the head's outputs.
        vocab: The vocabulary that came with the head, if one did.
    """

    def __init__(self, architecture: Architecture, regularization: Regularization) -> None:
        super().__init__()
        self.architecture, self.regularization = architecture, regularization
        self.sample_rate, self.model_dim = architecture.sample_rate, rf.Dim(architecture.width, name="model")
        self.convolutions: ModuleList[_ConvLayer] = ModuleList()
        channels = rf.Dim(1, name="amplitude")
        for index, shape in enumerate(architecture.convolutions):
            kind = _LayerNormConv if architecture.conv_norm == "layer" else _ConvLayer if index else _GroupNormConv
            self.convolutions.append(layer := kind(channels, shape, architecture.conv_bias))
            channels = layer.conv.out_dim
        self.feature_norm = LayerNorm(channels, eps=architecture.norm_epsilon)
        self.projection = Linear(channels, self.model_dim)
        self.mask_embedding: rf.Parameter | None = None
        taps, groups = architecture.position_taps, architecture.position_groups
        self.positions = Conv1d(self.model_dim, self.model_dim, taps, padding=taps // 2, groups=groups)
        self.norm = LayerNorm(self.model_dim, eps=architecture.norm_epsilon)
        self.blocks = Sequential(self._block() for _ in range(architecture.num_blocks))
        self.head: Linear | None = None
        self.blank_index: int | None = None
        self.vocab: Vocabulary | None = None

    def _block(self) -> TransformerEncoderLayer:
        architecture, dim, dropout = self.architecture, self.model_dim, self.regularization.dropout
        heads = attention_options(dim, architecture.num_heads, dropout)
        block = (TransformerEncoderLayer if architecture.norm_first else _PostNormBlock)(
            dim,
            self_att=SelfAttention(dim, **heads, att_dropout_broadcast=False),
            ff=FeedForward(dim, ff_dim=architecture.ff_width, activation=rf.gelu, dropout=0.0),
            norm=LayerNorm(dim, eps=architecture.norm_epsilon),
            dropout=dropout,
        )
        block.dropout_broadcast = False
        return block

    @property
    def vocab_dim(self) -> rf.Dim:
        """The head's outputs: the labels and the blank."""
        return self._require_head().out_dim

    def __call__(self, samples: rf.Tensor, *, in_spatial_dim: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        """The logits [..., frames, vocab_dim] and the dim of the frames. The arguments are those of `encode`."""
        head = self._require_head()
        x, frames = self.encode(samples, in_spatial_dim=in_spatial_dim)
        return head(rf.dropout(x, self.regularization.dropout)), frames

    def encode(self, samples: rf.Tensor, *, in_spatial_dim: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        """The last block's output [..., frames, model_dim], and the dim of the frames.

        Args:
            samples: Floats, with no feature dim or one of size 1. A clip too short for one frame gets none.
            in_spatial_dim: Their dim.
        """
        x, frames = self._prepared(samples, in_spatial_dim), in_spatial_dim
        for layer in self.convolutions:
            x, frames = layer(x, frames)
        x = self._time_masked(self.projection(self.feature_norm(x)), frames)
        positions, longer = self.positions(x.copy_masked(0, dims=[frames]), in_spatial_dim=frames)
        x = x + cropped(rf.gelu(positions), longer, 0, frames)  # An even number of taps gives one frame too many.
        dropout = self.regularization.dropout
        if self.architecture.norm_first:
            return self.norm(self.blocks(rf.dropout(x, dropout), spatial_dim=frames)), frames
        return self.blocks(rf.dropout(self.norm(x), dropout), spatial_dim=frames), frames

    def _prepared(self, samples: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        """The input of the first convolution."""
        features = samples.feature_dim if samples.feature_dim != time else None
        if not rf.is_float_dtype(samples.dtype) or (features and features.dimension != 1):
            hint = 'Its dataset needs "audio": {"features": "raw"}.'
            raise UserError(f"wav2vec 2.0 takes the samples of one channel as floats, not {samples}.", hint)
        x = rf.squeeze(samples, features) if features else samples
        x = rf.cast(x.copy_masked(0, dims=[time]), "float32")
        if self.architecture.normalizes_samples:
            x = x - _mean(x, time)
            x = x * rf.rsqrt(_mean(rf.square(x), time) + _SAMPLES_EPSILON)
        return rf.expand_dim(x, self.convolutions[0].conv.in_dim)

    def _time_masked(self, x: rf.Tensor, frames: rf.Dim) -> rf.Tensor:
        """Each frame has the same chance to begin a stretch of masked ones."""
        share, length = self.regularization.time_mask_share, self.regularization.time_mask_frames
        if not share or not rf.get_run_ctx().is_train_flag_enabled(func=Wav2Vec2.encode):
            return x
        chance = 1 - (1 - share) ** (1 / length)
        starts = rf.cast(rf.random_uniform(x.remaining_dims(self.model_dim)) < chance, "int32")
        so_far = rf.cumsum(starts, spatial_dim=frames)
        is_masked = so_far > cropped(so_far, frames, -length, frames)
        filling = 0.0 if self.mask_embedding is None else self.mask_embedding
        return rf.where(is_masked, filling, x, allow_broadcast_all_sources=True)

    def _require_head(self) -> Linear:
        if self.head is None:
            hint = "Use `encode`, or fine-tune it with rf.load_wav2vec2(..., new_head=labels_dim)."
            raise UserError("this wav2vec 2.0 model has no head for CTC.", hint)
        return self.head


class _ConvLayer(rf.Module):
    """A strided convolution without padding, and GELU."""

    def __init__(self, in_dim: rf.Dim, shape: ConvShape, with_bias: bool) -> None:
        super().__init__()
        channels = rf.Dim(shape.channels, name="channels")
        self.conv = Conv1d(in_dim, channels, shape.taps, padding="valid", strides=shape.stride, with_bias=with_bias)

    def __call__(self, x: rf.Tensor, time: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        x, frames = self.conv(x, in_spatial_dim=time)
        return rf.gelu(x), frames


class _LayerNormConv(_ConvLayer):
    """With a norm of each frame in front of the GELU."""

    def __init__(self, in_dim: rf.Dim, shape: ConvShape, with_bias: bool) -> None:
        super().__init__(in_dim, shape, with_bias)
        self.norm = LayerNorm(self.conv.out_dim, eps=_CONV_EPSILON)

    def __call__(self, x: rf.Tensor, time: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        x, frames = self.conv(x, in_spatial_dim=time)
        return rf.gelu(self.norm(x)), frames


class _GroupNormConv(_ConvLayer):
    """The first convolution, with each channel normalised over time in front of the GELU.

    Its output is the largest tensor of the model, so the norm takes no pass over that. A channel is linear in the
    windows of samples, and so its mean and variance follow from theirs. The norm then becomes part of the filter.
    """

    def __init__(self, in_dim: rf.Dim, shape: ConvShape, with_bias: bool) -> None:
        super().__init__(in_dim, shape, with_bias=False)  # The norm would take a bias away again.
        self.scale, self.bias = (rf.Parameter([self.conv.out_dim], initial=value) for value in (1.0, 0.0))
        self.stride = shape.stride

    def __call__(self, x: rf.Tensor, time: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        [taps], filter = self.conv.filter_size, rf.squeeze(self.conv.filter, self.conv.filter_in_dim)
        samples = rf.squeeze(x, self.conv.in_dim)
        windows, frames = rf.window(samples, spatial_dim=time, window_dim=taps, padding="valid", stride=self.stride)
        windows = (windows - _mean(windows, frames)).copy_masked(0, dims=[frames])
        variance = _variance_of_outputs(windows, filter, taps, frames)
        gain = self.scale * rf.rsqrt(variance + _CONV_EPSILON)
        # The bias is the weight of a further tap that always reads 1.
        windows, [inputs] = rf.pad(windows, axes=[taps], padding=[(0, 1)], value=1.0)
        bias = rf.expand_dim(self.bias, one := rf.Dim(1, name="bias"))
        weights, _ = rf.concat(
            (rf.combine_bc(gain, "*", filter), taps), (bias, one), allow_broadcast=True, out_dim=inputs
        )
        y = rf.matmul(windows, weights, reduce=inputs)
        return rf.gelu(y.copy_transpose([*samples.remaining_dims(time), frames, self.conv.out_dim])), frames


def _variance_of_outputs(windows: rf.Tensor, filter: rf.Tensor, taps: rf.Dim, frames: rf.Dim) -> rf.Tensor:
    """`filter' covariance filter` for centred `windows`. In float64, since the terms of a high-pass filter cancel."""
    windows, filter = rf.cast(windows, "float64"), rf.cast(filter, "float64")
    others, other_taps = rf.replace_dim(windows, in_dim=taps)
    covariance = rf.matmul(windows, others, reduce=frames) / _count(frames, "float64")
    halfway, _ = rf.replace_dim(rf.matmul(covariance, filter, reduce=taps), in_dim=other_taps, out_dim=taps)
    return rf.cast(rf.reduce_sum(halfway * filter, axis=taps), "float32")


def _mean(x: rf.Tensor, axis: rf.Dim) -> rf.Tensor:
    """It is 0 for an empty sequence, so that no NaN reaches the gradients of a batch."""
    return rf.reduce_sum(x, axis=axis) / _count(axis, x.dtype)


def _count(axis: rf.Dim, dtype: str) -> rf.Tensor:
    return rf.cast(rf.maximum(axis.get_size_tensor(), 1), dtype)


class _PostNormBlock(TransformerEncoderLayer):
    """A block with its norms after the residual sums."""

    def __call__(self, x: rf.Tensor, *, spatial_dim: rf.Dim) -> rf.Tensor:
        x = self.self_att_layer_norm(self._add_branch(x, self.self_att(x, axis=spatial_dim)))
        return self.ff_layer_norm(self._add_branch(x, self.ff(x)))
