"""Compares the CTC search with a lexicon and a trigram with flashlight's, on one thread each.

With --corpus the posteriors are those of a model on AN4, and without it they are simulated. Both decoders read the same
ARPA file through KenLM, with the weights that suit flashlight best on the dev set. Needs the `bench` extra.
The exit status is 1 if we are less than 1.5x as fast, or make more word errors.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import itertools
import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import numpy as np
import soundfile
from scipy.special import log_softmax
from timing import best_times, format_ms, print_table

import returnn_tf
from returnn_tf.datasets import CharacterTargets
from returnn_tf.decoding.ctc_decoder import CtcDecoder
from returnn_tf.decoding.kenlm_file import kenlm_library
from returnn_tf.decoding.words import WordOptions
from returnn_tf.engine.reporting.error_rate import edit_distances
from returnn_tf.pretrained import model_folder
from returnn_tf.pretrained.wav2vec2.vocabulary import read_vocabulary
from returnn_tf.recipes import an4, cmudict

TARGET, MODEL, NUM_CLASSES = 1.5, "facebook/wav2vec2-base-960h", 32
THRESHOLD, BEAM_FOR_TUNING, FEW_TOKENS = 50.0, 20, 8
WEIGHTS = list(itertools.product([0.25, 0.5, 1, 2], [0, 3, 6]))
"""The scales of the trigram's natural logarithms, and the word scores, that are tried on the dev set."""

Decode = Callable[[np.ndarray], list[str]]


class Part(NamedTuple):
    log_probs: list[np.ndarray]
    texts: list[list[str]]

    def errors(self, decode: Decode) -> int:
        return int(edit_distances(list(map(decode, self.log_probs)), self.texts).sum())


class Task(NamedTuple):
    """The first of the `labels` is the blank. `sentences` train the trigram, and their words are the lexicon."""

    labels: list[str]
    sentences: list[list[str]]
    dev: Part
    test: Part


def dictionary_words() -> list[str]:
    """CMUdict's, in a fixed random order."""
    words = [word.upper() for word in cmudict.read_lexicon(cmudict.dictionary_path())]
    words = sorted(word for word in words if word.isascii() and word.replace("'", "").isalpha())
    return np.random.default_rng(0).permutation(words).tolist()


def tasks_of_an4(corpus: Path, folder: Path) -> dict[str, Task]:
    """For the large lexicon, the text also has each word of the dictionary once."""
    parts, model = an4.prepare(corpus, folder), functools.cache(lambda: returnn_tf.load(MODEL))

    def part(name: str, step: int) -> Part:
        utterances, path = parts[name][::step], folder / f"{name}.npz"
        if not path.exists():
            clips = [soundfile.read(each.file, dtype="float32")[0] for each in utterances]
            np.savez(path, *(log_softmax(logits, 1) for logits in model().forward(data=clips)))
        return Part(list(np.load(path).values()), [each.words for each in utterances])

    vocabulary, words = read_vocabulary(model_folder(MODEL), NUM_CLASSES), dictionary_words()
    assert vocabulary
    task = Task(vocabulary.labels, [each.words for each in parts["train"]], part("dev", 2), part("test", 1))
    more = [words[start : start + 100] for start in range(0, len(words), 100)]
    return {"AN4": task, "AN4 and CMUdict": task._replace(sentences=task.sentences + more)}


def simulated_task() -> Task:
    """Each word has a few likely successors. Each letter has a peak and then a blank, under Gaussian noise."""
    rng, words, labels = (
        np.random.default_rng(0),
        dictionary_words()[:50_000],
        ["<blank>", *" 'ABCDEFGHIJKLMNOPQRSTUVWXYZ"],
    )

    def sentence() -> list[str]:
        ids = rng.zipf(1.2, 10) % len(words)
        for place in np.flatnonzero(rng.random(9) < 0.5):
            ids[place + 1] = (7 * ids[place] + rng.integers(3)) % len(words)
        return [words[each] for each in ids]

    def heard(text: list[str]) -> np.ndarray:
        path = [each for letter in " ".join(text) + " " for each in (labels.index(letter), 0)]
        logits = 7 * np.eye(len(labels))[path] + rng.normal(0, 2, [len(path), len(labels)])
        return log_softmax(logits, 1).astype(np.float32)

    training, dev, test = ([sentence() for _ in range(size)] for size in (30_000, 15, 60))
    return Task(labels, training, Part(list(map(heard, dev)), dev), Part(list(map(heard, test)), test))


def ours(labels: list[str], words: list[str], lm: Path) -> Callable[..., Decode]:
    vocabulary = CharacterTargets(labels=labels, unknown_label=None)

    def make(beam_size: int, scale: float, word_score: float) -> Decode:
        options = WordOptions(words, lm, scale, word_score)
        decoder = CtcDecoder(vocabulary, len(labels), 0, beam_size=beam_size, beam_threshold=THRESHOLD, options=options)
        return lambda log_probs: vocabulary.get_seq_labels(decoder.decode([log_probs])[0].labels).split()

    return make


def theirs(labels: list[str], words: list[str], lm: Path) -> Callable[..., Decode]:
    """Its trie has the unigram look-ahead too. It takes KenLM's decimal logarithms as they are."""
    ctypes.CDLL(str(kenlm_library()))  # It does not find that in another folder of packages.
    from flashlight.lib.text import decoder as peer
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    model, space = KenLM(str(lm), Dictionary([*words, "<unk>"])), labels.index(" ")
    trie, start = peer.Trie(len(labels), space), model.start(False)
    for index, word in enumerate(words):
        trie.insert([*map(labels.index, word), space], index, model.score(start, index)[1])
    trie.smear(peer.SmearingMode.MAX)

    def make(beam_size: int, scale: float, word_score: float, log_add: bool, tokens: int = len(labels)) -> Decode:
        weights = scale * math.log(10), word_score, -math.inf, 0.0
        options = peer.LexiconDecoderOptions(beam_size, tokens, THRESHOLD, *weights, log_add, peer.CriterionType.CTC)
        decoder = peer.LexiconDecoder(options, trie, model, space, 0, len(words), [], False)

        def decode(log_probs: np.ndarray) -> list[str]:
            decoder.decode_begin()
            decoder.decode_step(log_probs.ctypes.data, *log_probs.shape)
            decoder.decode_end()
            return [words[index] for index in decoder.get_best_hypothesis(0).words if index >= 0]

        return decode

    return make


def compare(name: str, task: Task, folder: Path, arguments: argparse.Namespace) -> tuple[list[list[str]], bool]:
    """The rows of the table, and whether all of them meet the target."""
    words, lm = sorted({word for sentence in task.sentences for word in sentence}), folder / f"{name}.arpa"
    counts = returnn_tf.estimate_ngram(map(" ".join, task.sentences), lm, overwrite=True)
    own, peer = ours(task.labels, words, lm), theirs(task.labels, words, lm)

    def tuned(choices: Sequence[tuple]) -> tuple:
        return min(choices, key=lambda choice: task.dev.errors(peer(BEAM_FOR_TUNING, *choice)))

    weights = tuned([(*each, True) for each in WEIGHTS])
    weights = tuned([weights, (*weights[:2], False)])
    frames, spoken = sum(map(len, task.test.log_probs)), sum(map(len, task.test.texts))
    print(f"{name}: {len(words)} words, {sum(counts)} n-grams; {frames} frames with {spoken} words to find.")
    print(f"The best scale, word score and log_add for flashlight on the dev set: {weights}.", flush=True)
    rows, is_met = [], True
    for beam_size in arguments.beams:
        decoders = own(beam_size, *weights[:2]), peer(beam_size, *weights), peer(beam_size, *weights, FEW_TOKENS)
        errors = [0] * len(decoders)

        def run(index: int, decoders: Sequence[Decode] = decoders, errors: list[int] = errors) -> None:
            errors[index] = task.test.errors(decoders[index])

        calls = {str(index): functools.partial(run, index) for index in range(len(decoders))}
        times = list(best_times(calls, rounds=arguments.rounds, seconds_per_turn=0).values())
        cells = [f"{format_ms(time)} ms, {count} errors" for time, count in zip(times, errors, strict=True)]
        rows.append([name, str(beam_size), *cells, f"{min(times[1:]) / times[0]:.2f}x"])
        is_met &= min(times[1:]) >= TARGET * times[0] and errors[0] <= min(errors[1:])
    return rows, is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, help=f"a checkout of cmusphinx/an4, for the posteriors of {MODEL}")
    parser.add_argument("--keep", type=Path, help="a folder in which those stay for the next run")
    parser.add_argument("--beams", type=int, nargs="+", default=[50, 200])
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        tasks = tasks_of_an4(arguments.corpus, folder) if arguments.corpus else {"Simulated": simulated_task()}
        results = [compare(name, task, folder, arguments) for name, task in tasks.items()]
    header = ["Lexicon", "Beam", "Ours", "flashlight", f"flashlight, best {FEW_TOKENS} labels", "Ratio to the faster"]
    print_table(header, [row for rows, _ in results for row in rows])
    return int(not all(is_met for _, is_met in results))


if __name__ == "__main__":
    sys.exit(main())
