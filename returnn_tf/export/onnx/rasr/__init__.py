"""ONNX files, label lists and configs in the forms that RASR's scorers want. See docs/guide/rasr-onnx.md."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from returnn_tf.base.errors import Unavailable, located
from returnn_tf.base.log import log
from returnn_tf.export.onnx.rasr.attention import attention_setup
from returnn_tf.export.onnx.rasr.decoders import Decoder
from returnn_tf.export.onnx.rasr.frames import FrameScores
from returnn_tf.export.onnx.rasr.language_model import language_model_setup
from returnn_tf.export.onnx.rasr.setup import Setup, Source
from returnn_tf.export.onnx.rasr.transducer import transducer_setup
from returnn_tf.export.onnx.replay import Folder
from returnn_tf.export.signatures.selection import Contents
from returnn_tf.export.verification import Trial

__all__ = ["rasr_setups"]


def rasr_setups(contents: Contents, trials: Sequence[Trial], written: Path, destination: Path) -> list[Setup]:
    """A setup for each kind of model, as RASR knows them, that the signatures fit.

    Args:
        contents: The signatures.
        trials: Theirs, which show what inputs they work on and what they give.
        written: The folder with their ONNX files.
        destination: Where the files for RASR will lie.
    """
    source = Source(contents, trials, Folder(written), destination)
    setups: list[Setup] = []
    reasons: list[str] = []
    frames: list[FrameScores] = []

    def of_frames() -> Setup:
        frames.append(FrameScores(source))
        return frames[0].setup()

    def of_decoder() -> Setup:
        decoder = Decoder(source)
        if decoder.end_label is None:
            return transducer_setup(decoder)
        return attention_setup(decoder, frames[0] if frames else None)

    makers: list[tuple[str, Callable[[], Setup]]] = [
        ("forward", (lambda: language_model_setup(source)) if source.reads_labels("forward") else of_frames),
        ("step", of_decoder),
    ]
    for name, make in makers:
        try:
            with located("the files for RASR"):
                setups += [make()] if name in contents.signatures else []
        except Unavailable as error:
            reasons.append(f"{name}: {error.message} {error.hint or ''}".strip())
    if configs := [name for setup in setups for name in setup.texts if name.endswith(".config")]:
        log.info("for RASR: %s", ", ".join(f"rasr/{name}" for name in configs))
    elif reasons:
        log.info("there are no files for RASR. %s", " ".join(reasons))
    return setups
