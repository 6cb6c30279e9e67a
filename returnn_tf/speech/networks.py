"""The `Recognizer` of a config's own network: CTC, a transducer or an attention model, as a layer dict or in rf."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from returnn_tf.base.errors import EagerOnly, Unavailable, UserError
from returnn_tf.base.text import split_words
from returnn_tf.engine.inference import BatchOutput, Inference
from returnn_tf.engine.model import ModelRuntime, lowered
from returnn_tf.engine.search_fusion import fusion_keys
from returnn_tf.engine.searches import search_graph
from returnn_tf.engine.vocabularies import target_of
from returnn_tf.layers.search.choice import beam_size_of
from returnn_tf.layers.search.transducer import find_transducer_search
from returnn_tf.network import Graph
from returnn_tf.speech.attention import AttentionAligner
from returnn_tf.speech.ctc import CtcModel
from returnn_tf.speech.features import Features
from returnn_tf.speech.labels import Labels, LabelWord, TimedLabels
from returnn_tf.speech.loudness import Loudness
from returnn_tf.speech.runner import run_rows
from returnn_tf.speech.transcript import Transcript, Word
from returnn_tf.speech.transducer import TransducerAligner, emission_score, emitted_labels, fetch_emissions

__all__ = ["NetworkRecognizer"]

# For a model whose checkpoint does not say how long the clips of its training were.
_USUAL_SECONDS, _USUAL_MAX_SECONDS = 10.0, 20.0
_LEAST_MAX_SECONDS, _MOST_MAX_SECONDS = 2.0, 30.0


class NetworkRecognizer:
    """Finds the labels by the config's search. If that does not tell their times, they are aligned afterwards."""

    def __init__(self, runtime: ModelRuntime) -> None:
        runtime.config.settings.check_supported("search")
        self._runtime, self._features = runtime, Features(runtime)
        self._name = runtime.config.settings.search_output_layer[0]
        self._graph, self._has_only_ctc = search_graph(runtime, [self._name]), False
        with contextlib.suppress(EagerOnly):
            has_more_scores = fusion_keys(runtime.config.settings)
            self._has_only_ctc = not has_more_scores and _searches_only_with_ctc(lowered(runtime.config, self._graph))
        self._target = self._ctc.target if self._has_only_ctc else target_of(self._graph, self._name)
        self._labels = self._ctc.labels if self._has_only_ctc else Labels(runtime, self._target)
        self.sample_rate, self.word_separator = self._features.sample_rate, self._labels.word_separator
        self.usual_seconds, self.max_seconds = _USUAL_SECONDS, _USUAL_MAX_SECONDS
        if (trained := runtime.trained_lengths.get(self._features.key)) and trained.num_rows:
            rate = self._features.frames_per_second
            self.max_seconds = float(np.clip(trained.longest / rate, _LEAST_MAX_SECONDS, _MOST_MAX_SECONDS))
            self.usual_seconds = max(trained.total / trained.num_rows / rate, _LEAST_MAX_SECONDS / 2)

    def recognize(self, clips: Sequence[np.ndarray]) -> list[Transcript]:
        """The best transcript of each clip."""
        inputs = list(map(self._features, clips))
        found = self._ctc.search(inputs) if self._has_only_ctc else self._search(inputs)
        return [
            self._transcript(clip, timed, self._labels.words(timed.labels) if timed.words is None else timed.words)
            for clip, timed in zip(clips, found, strict=True)
        ]

    def align(self, clip: np.ndarray, text: str) -> Transcript:
        """The times of the words of `text`. One that the labels cannot spell gets the gap between its neighbours."""
        known = split_words(text)
        labels, words = (self._has_only_ctc and self._ctc.pronounce(known)) or self._labels.spell(known)
        (timed,) = self._aligned([self._features(clip)], [labels])
        if not timed.fits:
            seconds = len(clip) / self.sample_rate
            message = f"{seconds:.2f} s of audio are too short for these {len(words)} words: {text!r:.80}."
            raise UserError(message, "Is this the text of that recording?")
        return self._transcript(clip, timed, words)

    def scorer(self) -> Callable[[Sequence[np.ndarray]], Sequence[float]] | None:
        """That of a transducer, or of CTC. An attention decoder may skip speech at no cost, and so cannot judge."""
        if not self._has_only_ctc and not self._inference.step.is_eager and find_transducer_search(self._graph):
            score = self._search_scores
        elif self._has_only_ctc or self._own_ctc:
            score = self._ctc.scores
        else:
            return None
        return lambda clips: score(list(map(self._features, clips)))

    @functools.cached_property
    def _own_ctc(self) -> CtcModel | None:
        """The CTC output for the labels of the search."""
        with contextlib.suppress(Unavailable, EagerOnly):
            return self._ctc if self._ctc.target == self._target else None
        return None

    @functools.cached_property
    def _ctc(self) -> CtcModel:
        return CtcModel(self._runtime, self._features)

    @functools.cached_property
    def _inference(self) -> Inference:
        more = functools.partial(fetch_emissions, self._graph)
        return Inference(self._runtime, self._graph, [self._name], search=True, more=more)

    @functools.cached_property
    def _aligner(self) -> CtcModel | TransducerAligner | AttentionAligner:
        """CTC's times are the most exact: a transducer may emit late, and attention only looks somewhere near."""
        if self._own_ctc:
            return self._own_ctc
        with contextlib.suppress(Unavailable, EagerOnly):
            return TransducerAligner(self._runtime, self._features, self._target)
        try:
            return AttentionAligner(self._runtime, self._features, self._target)
        except (Unavailable, EagerOnly) as error:
            message = f"nothing tells the times of words. The model has no CTC or transducer loss, and {error.message}"
            hint = "The config needs the losses of its training. For text alone, use task = 'search'."
            raise Unavailable(message, hint) from error

    def _search(self, inputs: Sequence[np.ndarray]) -> list[TimedLabels]:
        rows = run_rows(self._inference, {self._features.key: inputs}, self._features.batch_options)
        if rows and self._name not in self._inference.label_layers:
            hint = "Set 'search_output_layer' to one that does."
            raise Unavailable("it gives no sequence of labels.", hint, f"layer {self._name!r}")
        if self._inference.lexicons:
            raise Unavailable("a lexicon of pronunciations is implemented only for a plain CTC search here.")
        hypotheses = [np.atleast_1d(outputs[self._name].best(row)).tolist() for outputs, row in rows]
        found = [self._own_times(*row, labels) for row, labels in zip(rows, hypotheses, strict=True)]
        if not (untimed := [index for index, timed in enumerate(found) if timed is None]):
            return list(filter(None, found))
        if isinstance(self._aligner, CtcModel):
            hypotheses = list(map(self._aligner.collapsed, hypotheses))
        spoken = [self._labels.spoken(hypotheses[index]) for index in untimed]
        aligned = iter(self._aligned([inputs[index] for index in untimed], spoken))
        return [timed or next(aligned) for timed in found]

    def _search_scores(self, inputs: Sequence[np.ndarray]) -> list[float]:
        rows = run_rows(self._inference, {self._features.key: inputs}, self._features.batch_options)
        return [emission_score(outputs, row) for outputs, row in rows]

    def _own_times(self, outputs: Mapping[str, BatchOutput], row: int, labels: Sequence[int]) -> TimedLabels | None:
        """A transducer's search tells them. So does one in a layer dict's loop that has a label or a blank a frame."""
        if timed := emitted_labels(outputs, row, labels):
            return timed
        output, blank = outputs[self._name], self._labels.vocabulary.num_labels
        if blank not in labels or not output.has_scores:
            return None
        steps = np.flatnonzero(np.array(labels) != blank)
        probability = np.exp(min(np.max(output.scores[row]), 0) / max(len(steps), 1))
        spans = np.stack([steps, steps + 1], axis=1) / len(labels)
        return TimedLabels([labels[step] for step in steps.tolist()], spans, np.full(len(steps), probability))

    def _aligned(self, inputs: Sequence[np.ndarray], sequences: Sequence[Sequence[int]]) -> list[TimedLabels]:
        """The model has learnt its targets with the labels that begin and end them, so those are aligned too."""
        targets, results = [self._labels.as_target(labels) for labels in sequences], []
        found = self._aligner.align(inputs, [target for target, _ in targets])
        for labels, (_, first), timed in zip(sequences, targets, found, strict=True):
            own = slice(first, first + len(labels))
            results.append(TimedLabels(labels, timed.spans[own], timed.probabilities[own], fits=timed.fits))
        return results

    def _transcript(self, clip: np.ndarray, timed: TimedLabels, words: Sequence[LabelWord]) -> Transcript:
        seconds, loudness = len(clip) / self.sample_rate, Loudness(clip, self.sample_rate)
        times = loudness.around(_word_spans(words, timed.spans * seconds, loudness, seconds), seconds)
        confidences = [min(timed.probabilities[start:stop], default=0.0) for _, start, stop in words]
        return Transcript(
            self._labels.text(words),
            [
                Word(text, start, end, min(float(confidence), 1.0))
                for (text, _, _), (start, end), confidence in zip(words, times, confidences, strict=True)
            ],
        )


def _searches_only_with_ctc(graph: Graph) -> bool:
    """Whether the output is that of one `ctc_search`, so that the scores of the frames and a decoder do the same."""
    searches = [node for node in graph.nodes if beam_size_of(node) or node.spec.name.endswith("_search")]
    return not find_transducer_search(graph) and [node.spec.name for node in searches] == ["ctc_search"]


def _word_spans(
    words: Sequence[LabelWord], spans: np.ndarray, loudness: Loudness, seconds: float
) -> list[tuple[float, float]]:
    """The start and end of each word. Those without labels are points, spread over the gap that they stand in."""
    times: list[tuple[float, float]] = []
    for has_labels, group in itertools.groupby(words, lambda word: word[1] < word[2]):
        run = list(group)
        if has_labels:
            times += [(spans[start, 0], spans[stop - 1, 1]) for _, start, stop in run]
            continue
        following = run[0][1]
        gap = times[-1][1] if times else 0.0, spans[following, 0] if following < len(spans) else seconds
        times += [(point, point) for point in loudness.spread(*gap, len(run))]
    return times
