"""The attention recipe for grapheme-to-phoneme conversion, with a picture of where its decoder looks."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from returnn_tf.base import UserError
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import atomic_path
from returnn_tf.base.text import split_words
from returnn_tf.recipes import g2p
from returnn_tf.recipes.catalogue import Experiment
from returnn_tf.recipes.cmudict import END, Pronunciation

__all__ = ["run"]

_NUM_PICTURES = 4


def run(experiment: Experiment) -> None:
    """Train, score, and save `attention.png` beside the config."""
    if not importlib.util.find_spec("matplotlib"):
        raise UserError("this recipe needs the package 'matplotlib'.", "Install it: pip install matplotlib")
    corpus = g2p.read_corpus().with_end_label()
    model = g2p.train(experiment, corpus)

    def pronounce(words: Sequence[str]) -> list[Pronunciation]:
        return [tuple(split_words(n_best[0].text or "")) for n_best in model.search(data=words)]

    g2p.evaluate(pronounce, corpus, experiment.config.parent)
    words = [word for word in corpus.parts["test"] if len(word) >= 8 and word.isalpha()][:_NUM_PICTURES]
    if not (shown := {word: guess for word, guess in zip(words, pronounce(words), strict=True) if guess}):
        log.warning("the model gives no phoneme for the words that were to be drawn, so there is no picture.")
        return
    # The decoder follows its own guess, which is given as its target.
    targets = [" ".join([*guess, END]) for guess in shown.values()]
    weights = model.forward("output/weights", data=list(shown), classes=targets)
    picture = experiment.config.with_name("attention.png")
    _draw(shown, {word: each.reshape(-1, len(word)) for word, each in zip(shown, weights, strict=True)}, picture)
    log.log(RESULT, "the attention weights of some test words are in %s", picture)


def _draw(guesses: Mapping[str, Pronunciation], weights: Mapping[str, np.ndarray], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 * len(guesses), 3.2), layout="constrained")
    for axes, (word, phonemes) in zip(figure.subplots(1, len(guesses), squeeze=False)[0], guesses.items(), strict=True):
        axes.imshow(weights[word], cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(word)), list(word))
        axes.set_yticks(range(len(phonemes)), phonemes)
    with atomic_path(path) as partial:
        figure.savefig(partial, format="png", dpi=110)
