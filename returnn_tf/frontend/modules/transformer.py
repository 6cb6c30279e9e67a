"""The Transformer's encoder and decoder (Vaswani et al., 2017): an embedding, a stack of layers, and a norm."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tree

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.modules.containers import Sequential
from returnn_tf.frontend.modules.linear import Embedding, Linear
from returnn_tf.frontend.modules.normalization import LayerNorm
from returnn_tf.frontend.modules.parts import (
    MODEL_DIM,
    Part,
    as_dim,
    build,
    build_own,
    build_pos_enc,
    given,
    static_size,
)
from returnn_tf.frontend.modules.positions import sinusoidal_positional_encoding
from returnn_tf.frontend.modules.transformer_layers import TransformerDecoderLayer, TransformerEncoderLayer

__all__ = ["TransformerDecoder", "TransformerEncoder"]

_Options = Mapping[str, Any] | None


class _Transformer(rf.Module):
    """The way from labels to the first layer."""

    input_embedding_scale: float
    input_dropout: float

    def __init__(
        self,
        vocab_dim: rf.Dim,
        model_dim: rf.Dim | int,
        embed_dim: rf.Dim | None,
        embedding: Part | None,
        pos_enc: Part | None,
    ) -> None:
        super().__init__()
        self.vocab_dim, self.model_dim, self.embed_dim = vocab_dim, as_dim(model_dim, "model_dim"), embed_dim
        width = embed_dim or self.model_dim
        self.input_embedding = None if embedding is None else build("input_embedding", embedding, vocab_dim, width)
        self.input_embedding_proj = None if embed_dim is None else Linear(embed_dim, self.model_dim, with_bias=False)
        self.pos_enc = build_pos_enc(pos_enc, width)
        self._root_of_width = math.sqrt(static_size(self.model_dim, "model_dim"))

    def _embed(self, source: rf.Tensor, scale: float, **position: Any) -> rf.Tensor:
        x = source if self.input_embedding is None else self.input_embedding(source)
        if scale != 1:
            x = x * scale
        if self.pos_enc is not None:
            x = x + self.pos_enc(**position)
        x = rf.dropout(x, self.input_dropout)
        return x if self.input_embedding_proj is None else self.input_embedding_proj(x)


class TransformerEncoder(_Transformer):
    """The Transformer's encoder: labels [..., spatial_dim] -> [..., spatial_dim, model_dim].

    Args:
        vocab_dim: The input labels.
        model_dim: The features of the blocks.
        num_layers: The number of blocks.
        pos_enc: The positional encoding to add, or None.
        layer: The block; by default `TransformerEncoderLayer`. Each layer gets its own copy.
        layer_opts: Further arguments for it.
        ff, dropout, num_heads, att_dropout, norm: Passed on to the block. A `norm` also follows the last one.
        embed_dim: The size of the embedding, if that is to be projected to `model_dim`.
        input_embedding: The embedding. With None, the input is features.
        input_embedding_scale: The factor of the embedding; by default the root of `model_dim`.
        input_dropout: The dropout rate before the first block; by default `dropout`.
        sequential: The container of the blocks.
        decoder_layer: Another name for `layer`.

    Example:
        >>> vocab, model = rf.Dim(10, name="vocab"), rf.Dim(8, name="model")
        >>> time = rf.Dim(3, name="time")
        >>> labels = rf.convert_to_tensor([1, 2, 3], dims=[time], sparse_dim=vocab)
        >>> encoder = rf.TransformerEncoder(vocab, model, num_layers=2, num_heads=2)
        >>> encoder(labels, spatial_dim=time).dims_set == {time, model}
        True
    """

    def __init__(
        self,
        vocab_dim: rf.Dim,
        model_dim: rf.Dim | int = MODEL_DIM,
        *,
        num_layers: int,
        ff: Part | None = None,
        pos_enc: Part | None = sinusoidal_positional_encoding,
        dropout: float = 0.1,
        num_heads: int = 8,
        att_dropout: float = 0.1,
        norm: Part = LayerNorm,
        layer: Part | None = None,
        layer_opts: _Options = None,
        embed_dim: rf.Dim | None = None,
        input_embedding: Part | None = Embedding,
        input_embedding_scale: float | None = None,
        input_dropout: float | None = None,
        sequential: Callable[..., Any] = Sequential,
        decoder_layer: Part | None = None,
    ) -> None:
        super().__init__(vocab_dim, model_dim, embed_dim, input_embedding, pos_enc)
        self.out_dim = self.model_dim
        self.input_embedding_scale = _first_given(input_embedding_scale, self._root_of_width)
        self.input_dropout = _first_given(input_dropout, dropout)
        options = given(
            out_dim=self.out_dim, ff=ff, dropout=dropout, num_heads=num_heads, att_dropout=att_dropout, norm=norm
        )
        layer = _either("layer", layer, decoder_layer) or TransformerEncoderLayer
        pattern = build("layer", layer, overrides=layer_opts, **options)
        self.layers = sequential(copy.deepcopy(pattern) for _ in range(num_layers))
        self.final_layer_norm = build_own("norm", norm, self.model_dim)

    def __call__(
        self, source: rf.Tensor, *, spatial_dim: rf.Dim, collected_outputs: dict[str, rf.Tensor] | None = None
    ) -> rf.Tensor:
        """Encode `source` along `spatial_dim`. `collected_outputs` takes each block's output."""
        scale = 1.0 if self.input_embedding is None else self.input_embedding_scale
        x = self._embed(source, scale, spatial_dim=spatial_dim)
        results = {} if collected_outputs is None else collected_outputs
        for name, layer in self.layers.items():
            x = results[name] = layer(x, spatial_dim=spatial_dim)
        return self.final_layer_norm(x)


class TransformerDecoder(_Transformer):
    """The Transformer's decoder, or a language model: the logits of the next label after each label.

    Args:
        encoder_dim: The encoder's features; None for a language model.
        vocab_dim: The labels.
        model_dim: The features of the blocks.
        num_layers: The number of blocks.
        pos_enc: The positional encoding to add, or None.
        layer: The block; by default `TransformerDecoderLayer`. Each layer gets its own copy.
        layer_opts: Further arguments for it.
        ff, ff_dim, ff_activation, dropout, num_heads, att_dropout, norm: Passed on to the block. A `norm` also follows
            the last one.
        embed_dim: The size of the embedding, if that is to be projected to `model_dim`.
        share_embedding: Tie the output matrix to the embedding. It is the default from behaviour version 20.
        input_embedding: If false, the input is features.
        input_embedding_scale: The factor of the embedding; by default the root of `model_dim`, and 1 before version 20.
        input_dropout: The dropout rate before the first block; by default `dropout`, and 0 before version 20.
        logits_with_bias: Give the logits a bias.
        sequential: The container of the blocks.
        decoder_layer, decoder_layer_opts: Other names for `layer` and `layer_opts`.

    Example:
        >>> vocab, model = rf.Dim(10, name="vocab"), rf.Dim(8, name="model")
        >>> time = rf.Dim(3, name="time")
        >>> labels = rf.convert_to_tensor([1, 2, 3], dims=[time], sparse_dim=vocab)
        >>> decoder = rf.TransformerDecoder(None, vocab, model, num_layers=2, num_heads=2)
        >>> logits, state = decoder(labels, spatial_dim=time, state=decoder.default_initial_state(batch_dims=[]))
        >>> logits.dims_set == {time, vocab}
        True
    """

    def __init__(
        self,
        encoder_dim: rf.Dim | None,
        vocab_dim: rf.Dim,
        model_dim: rf.Dim | int = MODEL_DIM,
        *,
        num_layers: int,
        ff: Part | None = None,
        ff_dim: rf.Dim | int | None = None,
        ff_activation: Part | None = None,
        pos_enc: Part | None = sinusoidal_positional_encoding,
        dropout: float = 0.1,
        num_heads: int = 8,
        att_dropout: float = 0.1,
        norm: Part = LayerNorm,
        layer: Part | None = None,
        layer_opts: _Options = None,
        embed_dim: rf.Dim | None = None,
        share_embedding: bool | None = None,
        input_embedding: bool = True,
        input_embedding_scale: float | None = None,
        input_dropout: float | None = None,
        logits_with_bias: bool = False,
        sequential: Callable[..., Any] = Sequential,
        decoder_layer: Part | None = None,
        decoder_layer_opts: _Options = None,
    ) -> None:
        super().__init__(vocab_dim, model_dim, embed_dim, Embedding if input_embedding else None, pos_enc)
        self.encoder_dim = encoder_dim
        is_modern = rf.behavior_version() >= 20
        is_scaled = is_modern if input_embedding else pos_enc is not None
        self.input_embedding_scale = _first_given(input_embedding_scale, self._root_of_width if is_scaled else 1.0)
        self.input_dropout = _first_given(input_dropout, dropout if is_modern else 0.0)

        options = given(ff=ff, ff_dim=ff_dim, ff_activation=ff_activation, dropout=dropout, norm=norm)
        options.update(encoder_dim=encoder_dim, out_dim=self.model_dim, num_heads=num_heads, att_dropout=att_dropout)
        layer = _either("layer", layer, decoder_layer) or TransformerDecoderLayer
        pattern = build("layer", layer, overrides=_either("layer_opts", layer_opts, decoder_layer_opts), **options)
        self.layers = sequential(copy.deepcopy(pattern) for _ in range(num_layers))
        self.final_layer_norm = build_own("norm", norm, self.model_dim)

        self.logits = Linear(self.model_dim, vocab_dim, with_bias=logits_with_bias)
        can_share = input_embedding and embed_dim in (None, self.model_dim)
        if _first_given(share_embedding, can_share and is_modern):
            if not can_share or logits_with_bias or self.input_embedding is None:
                message = "'share_embedding' needs 'input_embedding', and no 'embed_dim' or 'logits_with_bias'."
                raise UserError(message, "Set share_embedding=False.")
            self.logits.weight = self.input_embedding.weight

    def default_initial_state(self, *, batch_dims: Sequence[rf.Dim], capacity: int | None = None) -> rf.State:
        """The state before the first label, with empty KV caches, for sequences over `batch_dims`.

        `capacity` has no effect.
        """
        states = {name: layer.default_initial_state(batch_dims=batch_dims) for name, layer in self.layers.items()}
        return rf.State({**_with_one_history(states), "pos": rf.zeros([], dtype="int32")})

    def transform_encoder(self, encoder: rf.Tensor, *, axis: rf.Dim) -> rf.State:
        """Each layer's keys and values of `encoder` along `axis`: what a call takes as its `encoder`."""
        return rf.State({name: layer.transform_encoder(encoder, axis=axis) for name, layer in self.layers.items()})

    def __call__(
        self,
        source: rf.Tensor,
        *,
        spatial_dim: rf.Dim,
        state: rf.State,
        encoder: rf.State | None = None,
        collected_outputs: dict[str, rf.Tensor] | None = None,
        output_only_last_frame: bool = False,
    ) -> tuple[rf.Tensor, rf.State]:
        """The logits after each label of `source`, and the new state.

        Args:
            source: The labels.
            spatial_dim: Their dim, or `single_step_dim` for one label.
            state: From `default_initial_state`, or from the call before.
            encoder: From `transform_encoder`.
            collected_outputs: Takes each block's output.
            output_only_last_frame: Give only the logits after each sequence's last label.
        """
        is_step = spatial_dim == rf.single_step_dim
        new_state = rf.State(pos=state.pos + (1 if is_step else spatial_dim.get_size_tensor()))
        x = self._embed(source, self.input_embedding_scale, spatial_dim=spatial_dim, offset=state.pos)
        results = {} if collected_outputs is None else collected_outputs
        for name, layer in self.layers.items():
            x, new_state[name] = layer(x, spatial_dim=spatial_dim, state=state[name], encoder=encoder and encoder[name])
            results[name] = x
        if output_only_last_frame and not is_step:
            x = rf.gather(x, indices=rf.last_frame_position_of_dim(spatial_dim), axis=spatial_dim)
        return self.logits(self.final_layer_norm(x)), new_state


def _with_one_history(states: Any) -> Any:
    """The layers' first states with one dim for all their empty histories. A loop then carries its lengths once."""
    history = rf.Dim(0, name="history")

    def unify(leaf: Any) -> Any:
        for dim in leaf.dims if isinstance(leaf, rf.Tensor) else ():
            if dim.dimension == 0:
                return rf.replace_dim(leaf, in_dim=dim, out_dim=history)[0]
        return history if isinstance(leaf, rf.Dim) and leaf.dimension == 0 else leaf

    return tree.map_structure(unify, states)


def _first_given(value: Any, default: Any) -> Any:
    return default if value is None else value


def _either(name: str, value: Any, by_old_name: Any) -> Any:
    if value is not None and by_old_name is not None:
        raise UserError(f"'decoder_{name}' is the old name of {name!r}, and both are given.")
    return _first_given(value, by_old_name)
