"""From Hugging Face's files of a Whisper model to its module."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike
from returnn_tf.base.json_text import read_json_object
from returnn_tf.pretrained.hub import Description, Read, Stored, Weights, matrix, model_folder
from returnn_tf.pretrained.whisper.model import Whisper
from returnn_tf.pretrained.whisper.network import AudioEncoder, Framing, Sizes, make_decoder
from returnn_tf.pretrained.whisper.rules import TokenRules
from returnn_tf.pretrained.whisper.tokens import SpecialTokens, WhisperTokenizer

__all__ = ["config_of", "load_whisper"]

_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("whisper",),
    "activation_function": ("gelu", None),
    "scale_embedding": (False, None),
    "tie_word_embeddings": (True, None),
    "quantization_config": (None,),
    "auto_map": (None,),
}
"""The settings that would change the model, with the values that we implement. None means not set."""
_SUPPORTED_FEATURES: dict[str, tuple[Any, ...]] = {
    "padding_side": ("right", None),
    "padding_value": (0, None),
    "dither": (0, None),
}
_SUPPORTED_GENERATION: dict[str, tuple[Any, ...]] = {
    "do_sample": (False, None),
    "repetition_penalty": (1, None),
    "no_repeat_ngram_size": (0, None),
}
_ENGLISH_VOCAB_SIZE = 51864

_Conversions = Iterator[tuple[rf.Parameter, Read]]
"""Each parameter, and how to read its values."""


def load_whisper(model: PathLike, *, dropout: float = 0.0) -> Whisper:
    """See `rf.load_whisper`."""
    with located(f"the Whisper model {str(model)!r}"):
        return _load(model_folder(model), dropout)


def config_of(folder: Path) -> dict[str, Any]:
    """A config whose forward pass gives the logits for samples and tokens, and whose search gives the text."""
    whisper = _load(folder, 0.0)
    return {
        "behavior_version": 30,
        "sample_rate": whisper.sample_rate,
        "extern_data": whisper.extern_data,
        "get_model": lambda **_: whisper,
        "forward_step": whisper.forward_step,
        "forward_output_layer": "logits",
        "batch_size": whisper.max_seqs * whisper.encoder.framing.window,
        "max_seqs": whisper.max_seqs,
    }


def _load(folder: Path, dropout: float) -> Whisper:
    entries = read_json_object(folder / "config.json")
    config = Description(entries)
    config.require(_SUPPORTED)
    # Older models have no such file, and keep its entries in config.json.
    generation = Description(_read_optional(folder / "generation_config.json") or entries, "generation_config.json")
    generation.require(_SUPPORTED_GENERATION)
    model_dim = rf.Dim(config.number("d_model"), name="model")
    vocab_dim = rf.Dim(config.number("vocab_size"), name="vocab")
    encoder_sizes, decoder_sizes = _sizes(config, "encoder", "source"), _sizes(config, "decoder", "target")
    is_multilingual = bool(generation.get("is_multilingual", vocab_dim.dimension != _ENGLISH_VOCAB_SIZE))
    tokenizer = WhisperTokenizer(folder, vocab_dim.dimension, is_multilingual=is_multilingual)
    whisper = Whisper(
        AudioEncoder(_framing(folder, config, encoder_sizes), encoder_sizes, model_dim, dropout),
        make_decoder(vocab_dim, decoder_sizes, model_dim, dropout),
        tokenizer,
        _rules(generation, tokenizer),
        _alignment_heads(generation, decoder_sizes),
        _defaults(generation, tokenizer.special),
    )
    weights = Weights(folder, "model.")
    for parameter, read in _converted(whisper, weights):
        parameter.initial = Stored(read)
    if rest := [name for name in weights.unused if name != "proj_out.weight"]:  # That is a copy of the embedding.
        raise UserError(f"this variant is not supported: we have no use for its tensor {rest[0]!r}.")
    return whisper


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}


def _sizes(config: Description, part: str, side: str) -> Sizes:
    names = f"{part}_layers", f"{part}_attention_heads", f"{part}_ffn_dim", f"max_{side}_positions"
    return Sizes(*map(config.number, names))


def _framing(folder: Path, config: Description, encoder: Sizes) -> Framing:
    entries = _read_optional(folder / "preprocessor_config.json")
    entries = entries or _read_optional(folder / "processor_config.json").get("feature_extractor") or {}
    features = Description(entries, "preprocessor_config.json")
    bands, step = config.number("num_mel_bins"), features.number("hop_length", 160)
    window = 2 * encoder.positions * step
    features.require(_SUPPORTED_FEATURES | {"feature_size": (bands, None), "n_samples": (window, None)})
    return Framing(features.number("sampling_rate", 16_000), window, features.number("n_fft", 400), step, bands)


def _rules(generation: Description, tokenizer: WhisperTokenizer) -> TokenRules:
    def tokens(name: str) -> list[int]:
        given = generation.get(name, [])
        if not isinstance(given, list) or not all(_is_index(token, tokenizer.num_labels) for token in given):
            raise UserError(f"generation_config.json needs a list of tokens as {name!r}, not {given!r:.60}.")
        return given

    latest = generation.get("max_initial_timestamp_index")
    if latest is not None and not _is_index(latest, tokenizer.num_labels):
        raise UserError(f"generation_config.json needs a count as 'max_initial_timestamp_index', not {latest!r:.60}.")
    return TokenRules(tokenizer.special, tokens("suppress_tokens"), tokens("begin_suppress_tokens"), latest)


def _alignment_heads(generation: Description, decoder: Sizes) -> list[tuple[int, int]]:
    """By default all heads of the upper half of the layers."""
    upper = [[layer, head] for layer in range(decoder.layers // 2, decoder.layers) for head in range(decoder.heads)]
    heads, limits = generation.get("alignment_heads") or upper, (decoder.layers, decoder.heads)
    for pair in heads if isinstance(heads, list) else [heads]:
        if not (isinstance(pair, list) and len(pair) == 2 and all(map(_is_index, pair, limits))):
            raise UserError(
                f"generation_config.json has {pair!r:.60} in 'alignment_heads', which is no layer and head."
            )
    return [(layer, head) for layer, head in heads]


def _defaults(generation: Description, special: SpecialTokens) -> tuple[str | None, str]:
    """The language and the task that a fine-tuned model may have been saved with."""
    pairs = generation.get("forced_decoder_ids", [])
    forced = [pair[-1] for pair in pairs if isinstance(pair, list) and pair] if isinstance(pairs, list) else []
    language = next((code for code, token in special.languages.items() if token in forced), None)
    task = next((name for name, token in special.tasks.items() if token in forced), "transcribe")
    named = generation.get("language") if special.languages else None
    return str(named).strip("<|>") if named else language, generation.get("task", task)


def _is_index(value: Any, count: int) -> bool:
    return isinstance(value, int) and 0 <= value < count


def _converted(whisper: Whisper, weights: Weights) -> _Conversions:
    def same(parameter: Any, name: str) -> tuple[rf.Parameter, Read]:
        return parameter, weights.take(name, *parameter.batch_shape)

    encoder, decoder = whisper.encoder, cast(Any, whisper.decoder)
    for name, conv in [("conv1", encoder.conv1), ("conv2", encoder.conv2)]:
        yield same(conv.filter, f"encoder.{name}.weight")
        yield same(conv.bias, f"encoder.{name}.bias")
    yield same(decoder.input_embedding.weight, "decoder.embed_tokens.weight")
    for part, transformer in [("encoder", encoder.transformer), ("decoder", decoder)]:
        yield same(transformer.pos_enc.weight, f"{part}.embed_positions.weight")
        yield from _norm(transformer.final_layer_norm, weights, f"{part}.layer_norm")
        for index, layer in enumerate(transformer.layers):
            yield from _layer(layer, weights, f"{part}.layers.{index}")


def _layer(layer: Any, weights: Weights, at: str) -> _Conversions:
    heads = layer.self_att.num_heads.dimension
    yield from _norm(layer.self_att_layer_norm, weights, f"{at}.self_attn_layer_norm")
    yield from _linear(layer.self_att.qkv, weights, [f"{at}.self_attn.{name}_proj" for name in "qkv"], heads)
    yield from _linear(layer.self_att.proj, weights, [f"{at}.self_attn.out_proj"])
    if cross := getattr(layer, "cross_att", None):
        yield from _norm(layer.cross_att_layer_norm, weights, f"{at}.encoder_attn_layer_norm")
        yield from _linear(cross.q, weights, [f"{at}.encoder_attn.q_proj"])
        yield from _linear(cross.kv, weights, [f"{at}.encoder_attn.{name}_proj" for name in "kv"], heads)
        yield from _linear(cross.proj, weights, [f"{at}.encoder_attn.out_proj"])
    yield from _norm(layer.ff_layer_norm, weights, f"{at}.final_layer_norm")
    yield from _linear(layer.ff.linear_ff, weights, [f"{at}.fc1"])
    yield from _linear(layer.ff.linear_out, weights, [f"{at}.fc2"])


def _norm(norm: Any, weights: Weights, at: str) -> _Conversions:
    yield norm.scale, weights.take(f"{at}.weight", *norm.scale.batch_shape)
    yield norm.bias, weights.take(f"{at}.bias", *norm.bias.batch_shape)


def _linear(linear: Any, weights: Weights, names: list[str], heads: int = 1) -> _Conversions:
    """The projections `names` as one, whose outputs go head by head. The keys have no bias in the files."""
    inputs, outputs = linear.in_dim.dimension, linear.out_dim.dimension // len(names)

    def joined(parts: list[Read], *shape: int) -> Read:
        return lambda: np.concatenate([read().reshape(heads, -1) for read in parts], axis=1).reshape(-1, *shape)

    def bias(name: str) -> Read:
        return (lambda: np.zeros(outputs)) if name.endswith("k_proj") else weights.take(f"{name}.bias", outputs)

    yield linear.weight, matrix(joined([weights.take(f"{name}.weight", outputs, inputs) for name in names], inputs))
    yield linear.bias, joined([bias(name) for name in names])
