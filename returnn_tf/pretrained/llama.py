"""The Llama family of language models, as a `TransformerDecoder`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike
from returnn_tf.base.json_text import read_json_object
from returnn_tf.frontend.modules import FeedForwardGated, RMSNorm, RotaryPosCausalSelfAttention, TransformerDecoder
from returnn_tf.frontend.modules.search import beam_search
from returnn_tf.pretrained.hub import Description, Read, Stored, Weights, matrix, model_folder
from returnn_tf.pretrained.rope_scaling import ROPE_TYPES, Rope, rope_of
from returnn_tf.pretrained.tokenizer import PretrainedTokenizer
from returnn_tf.tensor import current_run

__all__ = ["config_of", "end_tokens", "load_llama"]

_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("llama",),
    "hidden_act": ("silu", "swish", None),
    "attention_bias": (False, None),
    "mlp_bias": (False, None),
    "rope_type": ROPE_TYPES,
    "rope_interleaved": (False, None),
    "partial_rotary_factor": (1, None),
    "sliding_window": (None,),
    "quantization_config": (None,),
    "auto_map": (None,),
}
"""The settings that would change the model, with the values that we implement. None means not set."""


def load_llama(model: PathLike, *, vocab_dim: rf.Dim | None = None) -> TransformerDecoder:
    """See `rf.load_llama`."""
    with located(f"the Llama model {str(model)!r}"):
        return _load(model_folder(model), vocab_dim)


def config_of(folder: Path) -> dict[str, Any]:
    """A config whose forward pass gives the logits after each token, and whose search continues the tokens."""
    decoder = _load(folder, None)
    data = {"dims": [rf.batch_dim, rf.Dim(None, name="time")], "sparse_dim": decoder.vocab_dim}
    if (folder / "tokenizer.json").exists():
        data["vocab"] = PretrainedTokenizer(folder, decoder.vocab_dim.dimension)
    return {
        "behavior_version": 30,
        "extern_data": {"data": data},
        "target": "data",
        "get_model": lambda **_: decoder,
        "forward_step": functools.partial(_forward_step, ends=end_tokens(folder)),
        "forward_output_layer": "logits",
    }


def end_tokens(folder: Path) -> list[int]:
    """The tokens that end a text. Chat models list further ones after the first, for the end of a turn."""
    given = read_json_object(folder / "config.json").get("eos_token_id", 2)
    tokens = given if isinstance(given, list) else [given]
    if not tokens or not all(isinstance(token, int) for token in tokens):
        raise UserError(f"config.json needs a token, or a list of them, as 'eos_token_id', not {given!r}.")
    return tokens


def _forward_step(*, model: TransformerDecoder, extern_data: rf.TensorDict, ends: Sequence[int], **_: Any) -> None:
    """Only what is asked for is built, since each of the two takes seconds."""
    tokens, wanted = extern_data["data"], rf.get_run_ctx().wanted_outputs
    time = tokens.dims[1]
    state = model.default_initial_state(batch_dims=[rf.batch_dim])
    if "logits" in wanted:
        logits, _ = model(tokens, spatial_dim=time, state=state)
        logits.mark_as_output("logits", shape=[rf.batch_dim, time, model.vocab_dim])
    if set(wanted) != {"logits"}:
        _mark_continuations(model, tokens, state, ends)


def _mark_continuations(model: TransformerDecoder, tokens: rf.Tensor, state: rf.State, ends: Sequence[int]) -> None:
    time, vocab, settings = tokens.dims[1], model.vocab_dim, current_run().config.settings

    def step(label: rf.Tensor, state: rf.State) -> tuple[rf.Tensor, rf.State]:
        logits, state = model(label, spatial_dim=rf.single_step_dim, state=state)
        log_probs = rf.log_softmax(logits, axis=vocab)
        return (_with_one_end(log_probs, vocab, ends) if len(ends) > 1 else log_probs), state

    # All of the prompt but its last token goes through the model at once. The search starts from that token.
    start, start_time = rf.slice(tokens, axis=time, end=-1)
    rf.assert_(time.get_size_tensor() > 0, "a prompt is empty")
    _, state = model(start, spatial_dim=start_time, state=state)
    labels, scores, label_time, beam = beam_search(
        step,
        initial_state=state,
        batch_dims=[rf.batch_dim],
        vocab_dim=vocab,
        beam_size=settings.beam_size,
        bos_label=rf.gather(tokens, indices=rf.last_frame_position_of_dim(time), axis=time, clip_to_valid=True),
        eos_label=ends[0],
        max_seq_len=settings.max_new_tokens,
    )
    labels.mark_as_default_output(shape=[rf.batch_dim, beam, label_time])
    scores.mark_as_output("scores", shape=[rf.batch_dim, beam])


def _with_one_end(log_probs: rf.Tensor, vocab: rf.Dim, ends: Sequence[int]) -> rf.Tensor:
    """A search knows one end token. So the first takes the score of the likeliest, and the others are ruled out."""
    labels = np.arange(vocab.dimension)
    is_end, is_first = (rf.convert_to_tensor(np.isin(labels, some), dims=[vocab]) for some in (ends, ends[:1]))
    best = rf.reduce_max(rf.where(is_end, log_probs, -np.inf), axis=vocab)
    return rf.where(is_first, best, rf.where(is_end, -np.inf, log_probs))


def _load(folder: Path, vocab_dim: rf.Dim | None) -> TransformerDecoder:
    settings = _Settings.of(read_json_object(folder / "config.json"))
    if vocab_dim is not None and vocab_dim.dimension != settings.vocab_size:
        raise UserError(f"it has {settings.vocab_size} labels, but 'vocab_dim' is {vocab_dim}.")
    decoder = _decoder(settings, vocab_dim or rf.Dim(settings.vocab_size, name="vocab"))
    weights = Weights(folder, "model.")
    for parameter, read in _converted(decoder, settings, weights):
        parameter.initial = Stored(read)
    # Older files also hold the rotary frequencies, and a copy of a tied embedding.
    if rest := [name for name in weights.unused if not name.endswith(("inv_freq", "lm_head.weight"))]:
        raise UserError(f"this variant is not supported: we have no use for its tensor {rest[0]!r}.")
    return decoder


@dataclasses.dataclass(frozen=True)
class _Settings:
    """The entries of config.json that describe the model, by their names there, and its rotary positions."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope: Rope
    tie_word_embeddings: bool

    @staticmethod
    def of(config: Mapping[str, Any]) -> _Settings:
        # Where the rotary settings stand depends on the version that wrote the file.
        rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
        values = Description({"rope_type": rope.pop("type", None), **config, **rope})
        values.require(_SUPPORTED)
        number = values.number
        width, heads = number("hidden_size"), number("num_attention_heads")
        head_size = number("head_dim", width // heads)
        return _Settings(
            vocab_size=number("vocab_size"),
            hidden_size=width,
            intermediate_size=number("intermediate_size"),
            num_hidden_layers=number("num_hidden_layers"),
            num_attention_heads=heads,
            num_key_value_heads=number("num_key_value_heads", heads),
            head_dim=head_size,
            rms_norm_eps=number("rms_norm_eps", 1e-6),
            rope=rope_of(values, head_size),
            tie_word_embeddings=bool(values.get("tie_word_embeddings")),
        )


def _decoder(settings: _Settings, vocab_dim: rf.Dim) -> TransformerDecoder:
    model_dim = rf.Dim(settings.hidden_size, name="model")
    heads_dim = rf.Dim(settings.num_attention_heads * settings.head_dim, name="heads")
    attention = RotaryPosCausalSelfAttention(
        model_dim,
        model_dim,
        key_dim_total=heads_dim,
        value_dim_total=heads_dim,
        num_heads=settings.num_attention_heads,
        num_kv_heads=settings.num_key_value_heads,
        rope_frequencies=settings.rope.frequencies,
        with_bias=False,
        att_dropout=0.0,
    )
    return TransformerDecoder(
        None,
        vocab_dim,
        model_dim,
        num_layers=settings.num_hidden_layers,
        layer_opts={"self_att": attention},
        ff=FeedForwardGated(model_dim, ff_dim=settings.intermediate_size, dropout=0.0),
        norm=RMSNorm(model_dim, eps=settings.rms_norm_eps),
        pos_enc=None,
        share_embedding=settings.tie_word_embeddings,
        input_embedding_scale=1.0,
        dropout=0.0,
    )


def _converted(decoder: Any, settings: _Settings, weights: Weights) -> Iterator[tuple[rf.Parameter, Read]]:
    """Each parameter, and how to read its values."""
    width, hidden = settings.hidden_size, settings.intermediate_size
    yield decoder.input_embedding.weight, weights.take("embed_tokens.weight", settings.vocab_size, width)
    for index, layer in enumerate(decoder.layers):
        at = f"layers.{index}"
        yield layer.self_att_layer_norm.scale, weights.take(f"{at}.input_layernorm.weight", width)
        yield layer.self_att.qkv.weight, matrix(_qkv(settings, weights, f"{at}.self_attn"))
        heads = settings.num_attention_heads * settings.head_dim
        yield layer.self_att.proj.weight, matrix(weights.take(f"{at}.self_attn.o_proj.weight", width, heads))
        yield layer.ff_layer_norm.scale, weights.take(f"{at}.post_attention_layernorm.weight", width)
        halves = [weights.take(f"{at}.mlp.{half}_proj.weight", hidden, width) for half in ("gate", "up")]
        yield layer.ff.linear_ff.weight, matrix(*halves)
        yield layer.ff.linear_out.weight, matrix(weights.take(f"{at}.mlp.down_proj.weight", width, hidden))
    yield decoder.final_layer_norm.scale, weights.take("norm.weight", width)
    if not settings.tie_word_embeddings:
        yield decoder.logits.weight, matrix(weights.take("lm_head.weight", settings.vocab_size, width))


def _qkv(settings: _Settings, weights: Weights, at: str) -> Read:
    """The three projections as one, with the rows of each group of heads together."""
    width, size, groups = settings.hidden_size, settings.head_dim, settings.num_key_value_heads
    read_q, read_k, read_v = (
        weights.take(f"{at}.{name}_proj.weight", heads * size, width)
        for name, heads in (("q", settings.num_attention_heads), ("k", groups), ("v", groups))
    )

    def read() -> np.ndarray:
        # There feature i of a head turns together with i + size / 2; here with its neighbour.
        q, k = (rows.reshape(-1, 2, size // 2, width).swapaxes(1, 2) for rows in (read_q(), read_k()))
        if settings.rope.energy_scale != 1:
            q = q.astype(np.float32) * np.float32(settings.rope.energy_scale)
        joined = np.concatenate([rows.reshape(groups, -1, width) for rows in (q, k, read_v())], axis=1)
        return joined.reshape(-1, width)

    return read
