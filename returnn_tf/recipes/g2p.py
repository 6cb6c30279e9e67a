"""Grapheme-to-phoneme conversion: train on most of the dictionary, and pronounce the words that were held out."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from returnn_tf.api import Model
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import write_text
from returnn_tf.engine.reporting.error_rate import edit_distances
from returnn_tf.recipes import cmudict
from returnn_tf.recipes.catalogue import Experiment
from returnn_tf.recipes.cmudict import Corpus, Lexicon, Pronunciation

__all__ = ["ErrorRates", "evaluate", "read_corpus", "run_ctc", "score", "train"]

_NUM_EXAMPLES = 12
_Guesses = Mapping[str, Pronunciation]


@dataclasses.dataclass(frozen=True)
class ErrorRates:
    words: float
    phonemes: float


def score(guesses: _Guesses, lexicon: Lexicon) -> ErrorRates:
    """Every word of `lexicon` counts, and is compared with the listed pronunciation that is closest to the guess."""
    pairs = [(word, variant) for word, variants in lexicon.items() for variant in variants]
    distances = edit_distances([guesses[word] for word, _ in pairs], [variant for _, variant in pairs])
    closest: dict[str, tuple[int, int]] = {}
    for (word, variant), distance in zip(pairs, distances.tolist(), strict=True):
        if word not in closest or distance < closest[word][0]:
            closest[word] = distance, len(variant)
    errors, lengths = np.array(list(closest.values())).T
    return ErrorRates(words=float(np.mean(errors > 0)), phonemes=float(errors.sum() / lengths.sum()))


def run_ctc(experiment: Experiment) -> None:
    """The recipe for a model whose output is CTC posteriors, with the blank last."""
    corpus = read_corpus()
    model = train(experiment, corpus)

    def pronounce(words: Sequence[str]) -> list[Pronunciation]:
        return [_best_path(posteriors, corpus.phonemes) for posteriors in model.forward(data=words)]

    evaluate(pronounce, corpus, experiment.config.parent)


def _best_path(posteriors: np.ndarray, phonemes: list[str]) -> Pronunciation:
    labels = (label for label, _ in itertools.groupby(posteriors.argmax(axis=-1).tolist()))
    return tuple(phonemes[label] for label in labels if label != len(phonemes))


def read_corpus() -> Corpus:
    return Corpus.split(cmudict.read_lexicon(cmudict.dictionary_path()))


def train(experiment: Experiment, corpus: Corpus) -> Model:
    """Write the corpus beside the config, and train on it."""
    folder = experiment.config.parent
    for part in corpus.parts:
        if not (path := folder / f"{part}.hdf").exists():  # The user may have put their own data in its place.
            corpus.write(part, path)
    sizes = ", ".join(f"{len(corpus.parts[part]):,} {part}" for part in ("train", "dev", "test"))
    log.info("CMU Pronouncing Dictionary, by Carnegie Mellon University: %s words in %s", sizes, folder)
    return experiment.train()


def evaluate(pronounce: Callable[[Sequence[str]], Sequence[Pronunciation]], corpus: Corpus, folder: Path) -> None:
    """Pronounce the dev and the test words, write the guesses to `folder`, and log their error rates."""
    held_out = {part: corpus.parts[part] for part in ("dev", "test")}
    guesses = {part: dict(zip(words, pronounce(list(words)), strict=True)) for part, words in held_out.items()}
    _show_examples(guesses["test"], held_out["test"])
    for part, lexicon in held_out.items():
        lines = (f"{word} {' '.join(guesses[part][word])}\n" for word in sorted(lexicon))
        write_text(folder / f"{part}.guesses.txt", "".join(lines))
        rates = score(guesses[part], lexicon)
        summary = f"word error rate {rates.words:.2%}, phoneme error rate {rates.phonemes:.2%}"
        log.log(RESULT, "%s: %s, on %d words", part, summary, len(lexicon))


def _show_examples(guesses: _Guesses, lexicon: Lexicon) -> None:
    log.log(RESULT, "the first test words:")
    for word in itertools.islice(lexicon, _NUM_EXAMPLES):
        verdict = "right" if guesses[word] in lexicon[word] else f"wrong, listed as {' '.join(lexicon[word][0])}"
        log.log(RESULT, "  %-18s %-32s %s", word, " ".join(guesses[word]), verdict)
