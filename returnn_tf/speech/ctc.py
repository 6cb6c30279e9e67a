"""Labels with times from a model's CTC output."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from returnn_tf import native_ops
from returnn_tf.decoding.ctc_decoder import CtcDecoder
from returnn_tf.engine.ctc_search import ctc_decoder, ctc_graph
from returnn_tf.engine.inference import Inference
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.vocabularies import target_of
from returnn_tf.speech.dtw import label_spans
from returnn_tf.speech.features import Features
from returnn_tf.speech.labels import Labels, LabelWord, TimedLabels, variants
from returnn_tf.speech.runner import run_rows

__all__ = ["CtcModel", "force_align"]


class CtcModel:
    """Searches with the config's beam, lexicon and language model, and aligns labels along their best path."""

    def __init__(self, runtime: ModelRuntime, features: Features) -> None:
        self._runtime, self._features = runtime, features
        self._inference = Inference(runtime, ctc_graph(runtime), ["log_probs"])
        if self._inference.step.is_eager:  # Only a run shows its classes.
            self._log_probs([features(np.zeros(features.sample_rate, np.float32))])
        self.target = target_of(self._inference.graph, "log_probs")

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels(self._runtime, self.target)

    @functools.cached_property
    def decoder(self) -> CtcDecoder:
        num_classes = self._inference.sizes["log_probs"] or 0
        return ctc_decoder(self._runtime, self._inference.graph, self.labels.vocabulary, num_classes)

    def search(self, inputs: Sequence[np.ndarray]) -> list[TimedLabels]:
        """The best hypothesis for each clip's features."""
        scores = self._log_probs(inputs)
        return [
            self._aligned(log_probs, found.labels)._replace(words=found.words)
            for log_probs, found in zip(scores, self.decoder.decode(scores), strict=True)
        ]

    def scores(self, inputs: Sequence[np.ndarray]) -> list[float]:
        """Those of the hypotheses of `search`."""
        return [found.score for found in self.decoder.decode(self._log_probs(inputs))]

    def align(self, inputs: Sequence[np.ndarray], targets: Sequence[Sequence[int]]) -> list[TimedLabels]:
        """The times of each clip's labels."""
        return list(map(self._aligned, self._log_probs(inputs), targets))

    def pronounce(self, words: Sequence[str]) -> tuple[list[int], list[LabelWord]] | None:
        """As `Labels.spell`, by the lexicon. None unless that has pronunciations."""
        entries = [next(filter(self.decoder.has_pronunciation, variants(word)), None) for word in words]
        if (found := self.decoder.pronounce(list(filter(None, entries)))) is None:
            return None
        spans, places, stop = iter(found.words or ()), [], 0
        for word, entry in zip(words, entries, strict=True):
            start, stop = next(spans)[1:] if entry else (stop, stop)
            places.append((word, start, stop))
        return found.labels, places

    def collapsed(self, labels: Sequence[int]) -> Sequence[int]:
        """If `labels` have blanks, and so are the classes of frames: the labels of that path."""
        if self.decoder.blank_index not in labels:
            return labels
        return np.array(labels)[_starts(np.array(labels), self.decoder.blank_index, self.decoder.label_loop)].tolist()

    def _aligned(self, log_probs: np.ndarray, labels: Sequence[int]) -> TimedLabels:
        return force_align(log_probs, labels, self.decoder.blank_index, label_loop=self.decoder.label_loop)

    def _log_probs(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows = run_rows(self._inference, {self._features.key: inputs}, self._features.batch_options)
        return [outputs["log_probs"].unpadded(row) for outputs, row in rows]


def force_align(log_probs: np.ndarray, labels: Sequence[int], blank: int, *, label_loop: bool = True) -> TimedLabels:
    """Each label's frames on the best path through `log_probs` [frames, classes], and its best probability there."""
    count, num_frames = len(labels), len(log_probs)
    if not (count and num_frames):
        return TimedLabels(labels, np.zeros((count, 2)), np.zeros(count), fits=not count)
    targets = np.array([labels], np.int32)
    best = native_ops.ctc_best_path(log_probs[:, None], [num_frames], targets, [count], blank, label_loop=label_loop)
    path = best.numpy()[:, 0]
    starts = _starts(path, blank, label_loop)
    if fits := len(starts) == count:
        spans = np.stack([starts, (num_frames - _starts(path[::-1], blank, label_loop))[::-1]], axis=1)
    else:
        spans = label_spans(np.exp(log_probs[:, targets[0]].T))
    scores = [
        log_probs[start : max(stop, start + 1), label].max() for label, (start, stop) in zip(labels, spans, strict=True)
    ]
    return TimedLabels(labels, spans / num_frames, np.exp(scores), fits=fits)


def _starts(path: np.ndarray, blank: int, label_loop: bool) -> np.ndarray:
    """The frames in which a label begins."""
    is_new = (path != np.append(blank, path[:-1])) | (not label_loop)
    return np.flatnonzero(is_new & (path != blank))
