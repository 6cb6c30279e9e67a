"""The layers of Whisper: log-mel features, the encoder and the decoder."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.frontend.modules import (
    Conv1d,
    CrossAttention,
    FeedForward,
    LayerNorm,
    TransformerDecoder,
    TransformerEncoder,
)
from returnn_tf.tensor import current_run

__all__ = ["AudioEncoder", "Framing", "Sizes", "alignment_weights", "checked", "make_decoder"]

_LOWEST_POWER = 1e-10
_DYNAMIC_RANGE = 8.0  # in powers of ten


@dataclasses.dataclass(frozen=True)
class Framing:
    """How a window of audio becomes features. The lengths are in samples."""

    sample_rate: int
    window: int
    frame_length: int
    frame_step: int
    bands: int

    @property
    def seconds(self) -> float:
        return self.window / self.sample_rate

    @property
    def encoder_step(self) -> int:
        return 2 * self.frame_step


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Those of the encoder or of the decoder."""

    layers: int
    heads: int
    hidden: int
    positions: int


class LearnedPositions(rf.Module):
    """A vector for each position."""

    def __init__(self, count: int, model_dim: rf.Dim) -> None:
        super().__init__()
        self.position_dim = rf.Dim(count, name="position")
        self.weight = rf.Parameter([self.position_dim, model_dim])

    def __call__(self, *, spatial_dim: rf.Dim, offset: Any = 0) -> rf.Tensor:
        is_step = spatial_dim == rf.single_step_dim
        positions = offset if is_step else rf.combine_bc(rf.range_over_dim(spatial_dim), "+", offset)
        # Padding, and a hypothesis that has ended, may lie beyond the last position.
        return rf.gather(self.weight, indices=positions, axis=self.position_dim, clip_to_valid=True)


class AudioEncoder(rf.Module):
    """Samples of at most one window -> [..., frame_dim, model_dim]. Silence fills up the window, as in its training."""

    def __init__(self, framing: Framing, sizes: Sizes, model_dim: rf.Dim, dropout: float) -> None:
        super().__init__()
        self.framing, self.band_dim = framing, rf.Dim(framing.bands, name="band")
        self.frame_dim = rf.Dim(sizes.positions, name="frame")
        self.conv1 = Conv1d(self.band_dim, model_dim, 3, padding=1)
        self.conv2 = Conv1d(model_dim, model_dim, 3, padding=1, strides=2)
        self.transformer = TransformerEncoder(
            model_dim, model_dim, input_embedding=None, **_transformer_options(sizes, model_dim, dropout)
        )
        self.transformer.pos_enc.weight.trainable = False  # They are sinusoids.

    def __call__(self, samples: rf.Tensor, *, spatial_dim: rf.Dim) -> rf.Tensor:
        x, time = self.log_mel(samples, spatial_dim=spatial_dim)
        x, time = self.conv1(x, in_spatial_dim=time)
        x, _ = self.conv2(rf.gelu(x), in_spatial_dim=time, out_spatial_dim=self.frame_dim)
        return self.transformer(rf.gelu(x), spatial_dim=self.frame_dim)

    def log_mel(self, samples: rf.Tensor, *, spatial_dim: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        """The features, which lie about between -1 and 1, and the dim of their frames."""
        from returnn_tf.datasets.audio.spectra import mel_filters  # needs the extra "audio"

        framing, window_dim = self.framing, rf.Dim(self.framing.window, name="window")
        message = f"Whisper hears at most {framing.seconds:g} seconds at once. Use transcribe for longer recordings"
        samples = checked(samples, spatial_dim.get_size_tensor() <= framing.window, message)
        samples = rf.replace_dim_v2(samples, in_dim=spatial_dim, out_dim=window_dim)
        # Each frame is centred on the start of a step. So the right margin is a step shorter.
        margin = framing.frame_length // 2
        padding = margin, max(framing.frame_length - margin - framing.frame_step, 0)
        samples, (padded_dim,) = rf.pad(samples, axes=[window_dim], padding=[padding], mode="reflect")
        spectrum, time, bins = rf.stft(
            samples, in_spatial_dim=padded_dim, frame_step=framing.frame_step, frame_length=framing.frame_length
        )
        filters = mel_filters(framing.sample_rate, framing.frame_length, framing.bands, 0, framing.sample_rate / 2)
        weights = rf.convert_to_tensor(filters.toarray().T, dims=[bins, self.band_dim], dtype="float32")
        power = rf.matmul(rf.square(rf.abs(spectrum)), weights, reduce=bins)
        levels = rf.log(rf.maximum(power, _LOWEST_POWER)) / math.log(10)
        levels = rf.maximum(levels, rf.reduce_max(levels, axis=[time, self.band_dim]) - _DYNAMIC_RANGE)
        return levels / 4 + 1, time


class _CrossAttention(CrossAttention):
    """If the encoder's state has a list `queries`, a call adds its own to that."""

    def __call__(self, q: rf.Tensor, encoder: rf.State) -> rf.Tensor:
        query = self.forward_query(q)
        encoder.get("queries", []).append(query)
        return self.attention(query, encoder.k, encoder.v, kv_axis=encoder.kv_axis)


def make_decoder(vocab_dim: rf.Dim, sizes: Sizes, model_dim: rf.Dim, dropout: float) -> TransformerDecoder:
    return TransformerDecoder(
        model_dim,
        vocab_dim,
        model_dim,
        layer_opts={"cross_att": _CrossAttention},
        share_embedding=True,
        input_embedding_scale=1.0,
        **_transformer_options(sizes, model_dim, dropout),
    )


def alignment_weights(
    decoder: TransformerDecoder,
    tokens: rf.Tensor,
    *,
    spatial_dim: rf.Dim,
    state: rf.State,
    encoder: rf.State,
    heads: Sequence[tuple[int, int]],
    is_audible: rf.Tensor,
) -> tuple[rf.Tensor, rf.Tensor]:
    """Run the decoder on known tokens, and see where it listens.

    Args:
        decoder: From `make_decoder`.
        tokens: Along `spatial_dim`.
        spatial_dim: Their dim.
        state: The decoder's state before them.
        encoder: The keys and values of the audio.
        heads: The layer and the index of each head of the cross-attention that follows the time.
        is_audible: For each frame of the encoder, whether it has audio and not the silence that fills up the window.

    Returns:
        The logits after each token. And for each token and frame the mean of the heads' attention weights, each
        standardised over the tokens.
    """
    watched = rf.State({name: rf.State(cross_att=copy.copy(own.cross_att)) for name, own in encoder.items()})
    for own in watched.values():
        own.cross_att["queries"] = []
    logits, _ = decoder(tokens, spatial_dim=spatial_dim, state=state, encoder=watched)
    total: Any = 0.0
    for layer in sorted({layer for layer, _ in heads}):
        attention, own = decoder.layers[layer].cross_att, watched[str(layer)].cross_att
        indices = rf.convert_to_tensor([head for other, head in heads if other == layer])
        query, keys = (rf.gather(x, indices=indices, axis=attention.num_heads) for x in (*own.queries, own.k))
        energies = rf.matmul(query * attention.key_dim_per_head.size**-0.5, keys, reduce=attention.key_dim_per_head)
        weights = rf.softmax(rf.where(is_audible, energies, -1e30), axis=own.kv_axis)
        mean, variance = rf.moments(weights, axis=spatial_dim)
        total += rf.reduce_sum((weights - mean) * rf.rsqrt(variance + 1e-20), axis=indices.dims)
    return logits, total / len(heads)


def checked(x: rf.Tensor, condition: rf.Tensor, message: str) -> rf.Tensor:
    """`x`, or a failure unless `condition` holds. ONNX drops assertions, but fails on a look-up out of range."""
    rf.assert_(condition, message)
    if rf.is_executing_eagerly() or current_run().target.ops != "onnx":
        return x
    only = rf.Dim(1, name="only")
    return x + rf.gather(rf.zeros([only], dtype=x.dtype), indices=rf.where(condition, 0, 1), axis=only)


def _transformer_options(sizes: Sizes, model_dim: rf.Dim, dropout: float) -> dict[str, Any]:
    return {
        "num_layers": sizes.layers,
        "num_heads": sizes.heads,
        "ff": FeedForward(model_dim, ff_dim=sizes.hidden, activation=rf.gelu, dropout=0.0),
        "norm": LayerNorm(model_dim, eps=1e-5),
        "pos_enc": LearnedPositions(sizes.positions, model_dim),
        "dropout": dropout,
        "input_dropout": dropout,
        "att_dropout": 0.0,
    }
