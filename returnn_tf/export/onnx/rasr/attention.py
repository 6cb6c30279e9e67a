"""Decoders that go label by label, with LSTMs or self-attention, alone and in a joint search with CTC."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.export.onnx.rasr.decoders import Decoder
from returnn_tf.export.onnx.rasr.frames import FrameScores
from returnn_tf.export.onnx.rasr.packed_decoder import PackedDecoder
from returnn_tf.export.onnx.rasr.setup import Setup, encoder_sections, model_options
from returnn_tf.export.onnx.rasr.state_managed import StateManagedScorer, fits_state_manager
from returnn_tf.export.onnx.rasr.stateful import StatefulScorer
from returnn_tf.export.rasr.config_text import Sections
from returnn_tf.export.rasr.search_config import search_sections
from returnn_tf.export.verification import Arrays, Trial

__all__ = ["attention_setup"]

_NO_LIMIT = 1000  # labels for each input frame, where the decoder itself ends at its limit
_CTC_SCALE = 0.3

_Scorer = StateManagedScorer | StatefulScorer


def attention_setup(decoder: Decoder, frames: FrameScores | None) -> Setup:
    """With `frames` that are CTC scores of the same labels, also for a joint search."""
    ctc = frames if frames and frames.ctc and frames.ctc.blank == decoder.size == frames.size - 1 else None
    packed, setup = PackedDecoder(decoder, ctc), Setup()
    scorer: _Scorer = StateManagedScorer(packed) if fits_state_manager(decoder) else StatefulScorer(packed)
    setup.add_model("encoder", packed.encode, decoder.features.specs)
    scorer.add_to(setup)
    sections = _search_sections(decoder) | scorer.sections("*.label-scorer.decoder", decoder.choice.scale)
    setup.texts["attention.config"] = decoder.source.config("A search with an attention decoder.", sections)
    setup.texts["labels.txt"] = decoder.labels_text()
    if ctc:
        _add_joint_search(setup, decoder, scorer, ctc)
    return setup


def _search_sections(decoder: Decoder) -> Sections:
    options = {
        "sentence-end-label-index": decoder.end_label,
        "length-norm-scale": decoder.rules.length_exponent,
        "max-labels-per-timestep": _NO_LIMIT if decoder.has_limit else 1,
    }
    return {
        **search_sections("labelsync", "$(model-folder)/labels.txt", decoder.choice.beam_size, options),
        "*.label-scorer": {"type": "encoder-decoder"},
        **encoder_sections("encoder"),
    }


def _add_joint_search(setup: Setup, decoder: Decoder, scorer: _Scorer, ctc: FrameScores) -> None:
    def trial(inputs: Arrays, batch: Arrays) -> Trial:
        return Trial("rasr/ctc_head.onnx", "no_context", {"inputs": inputs}, {"outputs": -ctc.expected(batch).numpy()})

    frame = {"input_feature": tf.TensorSpec([None, None])}
    setup.add_model("ctc_head", lambda inputs: {"scores": inputs["input_feature"][:, : ctc.size]}, frame)
    setup.trials += ctc.features.trials(trial)
    prefix = "*.label-scorer.decoder.scorer-2"
    sections: Sections = {
        **_search_sections(decoder),
        "*.label-scorer.decoder": {"type": "combine", "num-scorers": 2},
        **scorer.sections("*.label-scorer.decoder.scorer-1", 1 - _CTC_SCALE),
        prefix: {"type": "ctc-prefix", "scale": _CTC_SCALE, "blank-label-index": decoder.size, "vocab-size": ctc.size},
        f"{prefix}.ctc-scorer": {"type": "no-context-onnx"},
        f"{prefix}.ctc-scorer.onnx-model": model_options("ctc_head", "input-feature", "scores"),
    }
    comment = "A joint search with the attention decoder and CTC prefix scores. Tune the two scales."
    setup.texts["attention_ctc.config"] = decoder.source.config(comment, sections)
