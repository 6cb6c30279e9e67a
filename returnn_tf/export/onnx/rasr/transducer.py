"""Decoders that take one step for each frame: for RASR's `fixed-context-onnx` if that fits, or a scorer in Python."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.export.onnx.rasr.decoders import Decoder
from returnn_tf.export.onnx.rasr.setup import Setup, encoder_sections, model_options
from returnn_tf.export.rasr.config_text import Sections
from returnn_tf.export.rasr.search_config import search_sections
from returnn_tf.export.signatures.signature import Tensors
from returnn_tf.export.stepping import LIMIT
from returnn_tf.export.verification import Arrays

__all__ = ["transducer_setup"]

_MAX_HISTORY = 4
_PATHS, _FRAMES = 8, 24  # what the length of the history is tested on
_TOLERANCE = 2e-5


def transducer_setup(decoder: Decoder) -> Setup:
    if not decoder.has_limit:
        raise Unavailable("the decoder has neither an end label nor a limit to its steps.")
    joint = _find_joint(decoder)
    return _fixed_context_setup(decoder, joint) if joint else _full_context_setup(decoder)


@dataclasses.dataclass(frozen=True)
class _Joint:
    """A transducer's scores as a function of one frame and the last labels.

    It runs the decoder from its start along those labels, on a segment that repeats the frame.

    Attributes:
        decoder: The decoder. Its `size` stands in a history where there is no label yet.
        start: The context and the first state of any segment that is long enough.
        time_axes: Of those entries of the context that hold the encoder's frames.
        length: How many labels a history has.
        skipped: The blank, if it does not count as a label of the history.
    """

    decoder: Decoder
    start: Arrays
    time_axes: Mapping[str, int]
    length: int
    skipped: int | None

    def frames(self, encoded: Mapping[str, Any]) -> tf.Tensor:
        """[steps, features], from the results of "encode" for one segment."""
        steps, columns = encoded[LIMIT][0], []
        for name, axis in self.time_axes.items():
            order = [axis, *(other for other in range(self.start[name].ndim) if other != axis)]
            size = self.start[name].size // self.start[name].shape[axis]
            columns.append(tf.reshape(tf.transpose(encoded[name], order)[:steps], [-1, size]))
        return tf.concat(columns, 1)

    def log_probs(self, step: Callable[[Any], Any], frame: Any, history: Any) -> tf.Tensor:
        """[rows, labels], for a `frame` [features] and a `history` [rows, length], by the function `step`."""
        given = {name: tf.constant(x) for name, x in self.start.items()}
        shapes = {name: np.array(self.start[name].shape) for name in self.time_axes}
        sizes = [int(shapes[name].prod() // shapes[name][axis]) for name, axis in self.time_axes.items()]
        for (name, axis), part in zip(self.time_axes.items(), tf.split(frame, sizes), strict=True):
            one_frame = tf.expand_dims(tf.reshape(part, np.delete(shapes[name], axis)), axis)
            given[name] = tf.broadcast_to(one_frame, shapes[name])
        first = step(given | {"labels": tf.zeros([1], tf.int32)})
        rows = {name: tf.gather(x, tf.zeros_like(history[:, 0])) for name, x in first.items()}
        for labels in tf.unstack(history, self.length, 1):
            is_label = labels < self.decoder.size
            new = step(given | rows | {"labels": tf.where(is_label, labels, 0)})
            rows = {name: tf.where(_per_row(is_label, x), new[name], x) for name, x in rows.items()}
        return rows["log_probs"]

    def history(self, path: list[int]) -> list[int]:
        labels = [self.decoder.size] * self.length + [label for label in path if label != self.skipped]
        return labels[-self.length :]


def _per_row(flags: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.reshape(flags, [-1] + [1] * (like.shape.rank - 1))


def _find_joint(decoder: Decoder) -> _Joint | None:
    """The one with the shortest history that gives the decoder's own scores along random paths, if there is any."""
    if any(None in decoder.step.inputs[name].shape[1:] for name in decoder.states):
        return None
    segment = decoder.features.segments[0]
    while (start := decoder.encode(segment))[LIMIT][0] < _FRAMES and len(segment) < 2**20:
        segment = np.concatenate([segment, segment[::-1]])
    time_axes = _time_axes(decoder, segment, start)
    if not time_axes:
        return None
    blanks, random = [decoder.size - 1, 0], np.random.default_rng(0)
    paths = random.integers(0, decoder.size, [_PATHS, min(_FRAMES, start[LIMIT][0])], np.int32)
    paths = np.where(random.random(paths.shape) < 0.4, random.choice(blanks, paths.shape), paths).astype(np.int32)
    given, wanted = decoder.repeated(start, _PATHS), []
    for step in range(paths.shape[1]):
        given |= decoder.run_step(given | {"labels": paths[:, step - 1]})
        wanted.append(given["log_probs"])

    def fits(joint: _Joint) -> bool:
        for step, frame in reversed(list(enumerate(joint.frames(start)[: len(wanted)]))):
            history = tf.constant([joint.history(path[:step]) for path in paths.tolist()])
            found = joint.log_probs(decoder.run_step, frame, history)
            if not np.allclose(found, wanted[step], rtol=_TOLERANCE, atol=_TOLERANCE):
                return False
        return True

    options = itertools.product(range(1, _MAX_HISTORY + 1), [*blanks, None])
    return next(filter(fits, (_Joint(decoder, start, time_axes, *each) for each in options)), None)


def _time_axes(decoder: Decoder, segment: np.ndarray, start: Arrays) -> dict[str, int] | None:
    """For each entry of `start` that changes with the segment's values, the axis that grows with its length."""
    other, longer = decoder.encode(np.roll(segment, 1, 0)), decoder.encode(np.concatenate([segment, segment]))
    if longer[LIMIT] <= start[LIMIT]:
        raise Unavailable("the decoder has no end label, and its number of steps does not follow the input.")
    axes = {}
    for name in (name for name, x in start.items() if not np.array_equal(x, other[name])):
        grown = np.flatnonzero(np.not_equal(start[name].shape, longer[name].shape))
        if len(grown) != 1 or start[name].dtype != np.float32 or start[name].shape[grown[0]] < start[LIMIT]:
            return None
        axes[name] = int(grown[0])
    return axes


def _fixed_context_setup(decoder: Decoder, joint: _Joint) -> Setup:
    def scores(inputs: Tensors) -> Tensors:
        return {"scores": -joint.log_probs(decoder.step.function, inputs["input_feature"][0], inputs["history"])}

    setup, features = Setup(), decoder.features
    setup.add_model("encoder", lambda inputs: {"outputs": joint.frames(features.run(inputs))[None]}, features.specs)
    frame = tf.TensorSpec([1, joint.frames(joint.start).shape[1]])
    setup.add_model("joint", scores, {"input_feature": frame, "history": tf.TensorSpec([None, joint.length], tf.int32)})
    setup.trials = decoder.trials(
        "the transducer for RASR", "fixed_context", first=joint.history([]), skipped=joint.skipped
    )
    blank = _extra_label(decoder) if joint.skipped is None else joint.skipped
    sections: Sections = {
        **_search_sections(decoder, blank),
        "*.label-scorer": {"type": "encoder-decoder"},
        **encoder_sections("encoder"),
        "*.label-scorer.decoder": {
            "type": "fixed-context-onnx",
            "scale": decoder.choice.scale,
            "history-length": joint.length,
            "start-label-index": decoder.size,
            "blank-updates-history": joint.skipped is None,
            "loop-updates-history": joint.skipped is None,
        },
        "*.label-scorer.decoder.onnx-model": model_options("joint", "input-feature", "history", "scores"),
    }
    config = decoder.source.config("A search with a transducer of limited context.", sections)
    setup.texts = {"transducer.config": config, "labels.txt": decoder.labels_text(blank)}
    return setup


def _full_context_setup(decoder: Decoder) -> Setup:
    setup, blank = Setup(), _extra_label(decoder)
    setup.add_model("encoder", decoder.features.run, decoder.features.specs)
    setup.add_model("step", decoder.step.function, decoder.step.inputs)
    setup.trials = decoder.trials("rasr/label_scorer.py", "python_scorer")
    scorer = {"type": "onnx-transducer", "scale": decoder.choice.scale}
    comment = "A search with a transducer of full context, for librasr. Call register() of label_scorer.py first."
    setup.texts = {
        "transducer.config": decoder.source.config(
            comment, _search_sections(decoder, blank) | {"*.label-scorer": scorer}
        ),
        "labels.txt": decoder.labels_text(blank),
        "label_scorer.py": Path(__file__).with_name("label_scorer.py").read_text(encoding="utf-8"),
    }
    return setup


def _extra_label(decoder: Decoder) -> int | None:
    """The blank, if it follows the vocabulary."""
    return decoder.size - 1 if decoder.vocabulary and decoder.vocabulary.num_labels == decoder.size - 1 else None


def _search_sections(decoder: Decoder, blank: int | None) -> Sections:
    options = {"blank-label-index": blank, "collapse-repeated-labels": False}
    return search_sections("timesync", "$(model-folder)/labels.txt", decoder.choice.beam_size, options)
