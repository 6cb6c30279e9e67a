"""From Hugging Face's files of a wav2vec 2.0 model to its modules, and to the config that runs them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike
from returnn_tf.base.json_text import read_json_object
from returnn_tf.frontend.modules import Linear
from returnn_tf.pretrained.hub import Description, Read, Stored, Weights, matrix, model_folder
from returnn_tf.pretrained.wav2vec2.model import Architecture, ConvShape, Regularization, Wav2Vec2
from returnn_tf.pretrained.wav2vec2.vocabulary import read_vocabulary

__all__ = ["config_of", "load_wav2vec2"]

_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("wav2vec2",),
    "feat_extract_norm": ("group", "layer", None),
    "feat_extract_activation": ("gelu", None),
    "hidden_act": ("gelu", None),
    "add_adapter": (False, None),
    "adapter_attn_dim": (None,),
    "quantization_config": (None,),
    "auto_map": (None,),
}
"""The settings that would change the model, with the values that we implement. None means not set."""
_ONLY_FOR_PRETRAINING = "quantizer.", "project_q.", "project_hid."
_BATCH_SECONDS = 30  # The first convolution gives 6.5 MB for each second.

_Converted = Iterator[tuple[rf.Parameter, Read]]
"""Parameters, each with the function that reads its values."""


def load_wav2vec2(
    model: PathLike, *, new_head: rf.Dim | None, train_convolutions: bool, frozen_blocks: int, **regularization: Any
) -> Wav2Vec2:
    """See `rf.load_wav2vec2`."""
    with located(f"the wav2vec 2.0 model {str(model)!r}"):
        module = _load(model_folder(model), new_head, Regularization(**regularization))
        _freeze(module, train_convolutions, frozen_blocks)
    return module


def config_of(folder: Path) -> dict[str, Any]:
    """A config whose forward pass gives the logits, which a search decodes. Without a head it gives the encoding."""
    model = _load(folder, None, Regularization(dropout=0.0, time_mask_share=0.0, time_mask_frames=1))
    config: dict[str, Any] = {
        "behavior_version": 30,
        "sample_rate": model.sample_rate,
        "batch_size": _BATCH_SECONDS * model.sample_rate,
        "extern_data": {"data": {"dims": [rf.batch_dim, rf.Dim(None, name="time")], "dtype": "float32"}},
        "get_model": lambda **_: model,
        "forward_step": _forward_step,
    }
    if model.head:
        labels = {"dims": [rf.batch_dim, rf.Dim(None, name="labels")], "sparse_dim": model.vocab_dim}
        labels |= {"available_for_inference": False, **({"vocab": model.vocab} if model.vocab else {})}
        config["extern_data"]["classes"], config["train_step"] = labels, _train_step
    return config


def _forward_step(*, model: Wav2Vec2, extern_data: rf.TensorDict, **_: Any) -> None:
    samples = extern_data["data"]
    y, frames = (model if model.head else model.encode)(samples, in_spatial_dim=samples.dims[1])
    y.mark_as_default_output(shape=[rf.batch_dim, frames, model.vocab_dim if model.head else model.model_dim])


def _train_step(*, model: Wav2Vec2, extern_data: rf.TensorDict, **_: Any) -> None:
    """Its loss is what tells a search and an alignment that the model is one of CTC."""
    samples, labels = extern_data["data"], extern_data["classes"]
    logits, frames = model(samples, in_spatial_dim=samples.dims[1])
    assert model.blank_index is not None
    dims: dict[str, Any] = {"input_spatial_dim": frames, "targets_spatial_dim": labels.dims[1]}
    rf.ctc_loss(logits=logits, targets=labels, blank_index=model.blank_index, **dims).mark_as_loss("ctc")


def _load(folder: Path, new_head: rf.Dim | None, regularization: Regularization) -> Wav2Vec2:
    config = Description(read_json_object(folder / "config.json"))
    config.require(_SUPPORTED)
    model = Wav2Vec2(_architecture(config, _preprocessor(folder)), regularization)
    weights = Weights(folder, "wav2vec2.")
    if "masked_spec_embed" in weights.unused:
        model.mask_embedding = rf.Parameter([model.model_dim])
    if new_head is None and "lm_head.weight" in weights.unused:
        _add_stored_head(model, folder, config)
    for parameter, read in _converted(model, weights):
        parameter.initial = Stored(read)
    if rest := [name for name in weights.unused if not name.startswith(("lm_head.", *_ONLY_FOR_PRETRAINING))]:
        raise UserError(f"this variant is not supported: we have no use for its tensor {rest[0]!r}.")
    if new_head is not None:
        if not isinstance(new_head, rf.Dim) or not new_head.dimension:
            raise UserError(f"'new_head' is the Dim of the labels, not {new_head!r}.")
        model.head, model.blank_index = Linear(model.model_dim, new_head + 1), new_head.dimension
    return model


def _preprocessor(folder: Path) -> Description:
    """Newer versions write the feature extractor's settings into the processor's file."""
    if (path := folder / "processor_config.json").exists() and (own := read_json_object(path).get("feature_extractor")):
        return Description(own, path.name)
    if not (path := folder / "preprocessor_config.json").exists():
        hint = 'For most models it holds {"sampling_rate": 16000, "do_normalize": true}.'
        raise UserError(f"it has no {path.name}, which says how to prepare the samples.", hint)
    return Description(read_json_object(path), path.name)


def _architecture(config: Description, preprocessor: Description) -> Architecture:
    preprocessor.require({"feature_size": (1, None)})
    names = "conv_dim", "conv_kernel", "conv_stride"
    columns = [config.numbers(name) for name in names]
    if len({len(column) for column in columns}) > 1:
        raise UserError(f"config.json needs lists of one length as {', '.join(names)}.")
    return Architecture(
        sample_rate=preprocessor.number("sampling_rate", 16_000),
        normalizes_samples=bool(preprocessor.get("do_normalize", True)),
        convolutions=[ConvShape(*row) for row in zip(*columns, strict=True)],
        conv_bias=bool(config.get("conv_bias")),
        conv_norm=config.get("feat_extract_norm", "group"),
        width=config.number("hidden_size"),
        ff_width=config.number("intermediate_size"),
        num_blocks=config.number("num_hidden_layers"),
        num_heads=config.number("num_attention_heads"),
        norm_first=bool(config.get("do_stable_layer_norm")),
        norm_epsilon=config.number("layer_norm_eps", 1e-5),
        position_taps=config.number("num_conv_pos_embeddings", 128),
        position_groups=config.number("num_conv_pos_embedding_groups", 16),
    )


def _add_stored_head(model: Wav2Vec2, folder: Path, config: Description) -> None:
    size = config.number("vocab_size")
    model.head, model.vocab = Linear(model.model_dim, rf.Dim(size, name="vocab")), read_vocabulary(folder, size)
    model.blank_index = model.vocab.pad_label_id if model.vocab else config.get("pad_token_id", 0)


def _freeze(model: Wav2Vec2, train_convolutions: bool, frozen_blocks: int) -> None:
    if not isinstance(frozen_blocks, int) or not 0 <= frozen_blocks <= len(model.blocks):
        raise UserError(f"'frozen_blocks' is a number from 0 to {len(model.blocks)}, not {frozen_blocks!r}.")
    if train_convolutions and frozen_blocks:
        raise UserError("'frozen_blocks' also freezes the convolutions, so it does not go with 'train_convolutions'.")
    frozen: list[rf.Module] = [] if train_convolutions else [model.convolutions]
    if frozen_blocks:
        frozen += [model.feature_norm, model.projection, model.positions, model.blocks[:frozen_blocks]]
        if not model.architecture.norm_first:  # Otherwise this norm comes after the blocks.
            frozen.append(model.norm)
        if model.mask_embedding is not None:
            model.mask_embedding.trainable = False
    for module in frozen:
        for parameter in module.parameters():
            parameter.trainable = False


def _converted(model: Wav2Vec2, weights: Weights) -> _Converted:
    for index, layer in enumerate(model.convolutions):
        yield from _convolution(layer, weights, f"feature_extractor.conv_layers.{index}", model.architecture.conv_bias)
    yield from _norm(model.feature_norm, weights, "feature_projection.layer_norm")
    yield from _linear(model.projection, weights, "feature_projection.projection")
    if model.mask_embedding is not None:
        yield _as_stored(model.mask_embedding, weights, "masked_spec_embed")
    yield from _weight_normed(model.positions, weights, "encoder.pos_conv_embed.conv")
    yield from _norm(model.norm, weights, "encoder.layer_norm")
    for index, block in enumerate(model.blocks):
        at = f"encoder.layers.{index}"
        yield from _qkv(block.self_att, weights, f"{at}.attention")
        yield from _linear(block.self_att.proj, weights, f"{at}.attention.out_proj")
        yield from _norm(block.self_att_layer_norm, weights, f"{at}.layer_norm")
        yield from _linear(block.ff.linear_ff, weights, f"{at}.feed_forward.intermediate_dense")
        yield from _linear(block.ff.linear_out, weights, f"{at}.feed_forward.output_dense")
        yield from _norm(block.ff_layer_norm, weights, f"{at}.final_layer_norm")
    if model.head:
        yield from _linear(model.head, weights, "lm_head")


def _as_stored(parameter: Any, weights: Weights, name: str) -> tuple[rf.Parameter, Read]:
    return parameter, weights.take(name, *parameter.batch_shape)


def _norm(norm: Any, weights: Weights, at: str) -> _Converted:
    yield _as_stored(norm.scale, weights, f"{at}.weight")
    yield _as_stored(norm.bias, weights, f"{at}.bias")


def _linear(linear: Any, weights: Weights, at: str) -> _Converted:
    yield linear.weight, matrix(weights.take(f"{at}.weight", *linear.weight.batch_shape[::-1]))
    yield _as_stored(linear.bias, weights, f"{at}.bias")


def _convolution(layer: Any, weights: Weights, at: str, has_bias: bool) -> _Converted:
    yield _as_stored(layer.conv.filter, weights, f"{at}.conv.weight")
    if layer.conv.bias is not None:
        yield _as_stored(layer.conv.bias, weights, f"{at}.conv.bias")
    elif has_bias:
        weights.take(f"{at}.conv.bias", layer.conv.out_dim.dimension)  # The group norm takes it away again.
    if hasattr(layer, "norm") or hasattr(layer, "scale"):
        yield from _norm(getattr(layer, "norm", layer), weights, f"{at}.layer_norm")


def _weight_normed(conv: Any, weights: Weights, at: str) -> _Converted:
    """The files have a length and a direction for each tap (Salimans and Kingma, 2016). The filter is their product."""
    names = f"{at}.parametrizations.weight.original0", f"{at}.parametrizations.weight.original1"
    length, direction = names if names[0] in weights.unused else (f"{at}.weight_g", f"{at}.weight_v")
    shape = conv.filter.batch_shape
    read_length, read_direction = weights.take(length, 1, 1, shape[-1]), weights.take(direction, *shape)

    def read() -> np.ndarray:
        values = read_direction().astype(np.float64)
        return values * (read_length().astype(np.float64) / np.linalg.norm(values, axis=(0, 1)))

    yield conv.filter, read
    yield _as_stored(conv.bias, weights, f"{at}.bias")


def _qkv(attention: Any, weights: Weights, at: str) -> _Converted:
    """The three projections as one, whose outputs go head by head: its query, key and value."""
    width, heads = attention.in_dim.dimension, attention.num_heads.dimension

    def joined(kind: str, *inputs: int) -> Read:
        reads = [weights.take(f"{at}.{name}_proj.{kind}", width, *inputs) for name in "qkv"]
        return lambda: np.hstack([read().reshape(heads, -1, *inputs) for read in reads]).reshape(-1, *inputs).T

    yield attention.qkv.weight, joined("weight", width)
    yield attention.qkv.bias, joined("bias")
