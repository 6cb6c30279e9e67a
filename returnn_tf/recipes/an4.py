"""Speech recognition on AN4 (Carnegie Mellon University, BSD-style licence): people spell names and say numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from returnn_tf.api import Model
from returnn_tf.base import UserError
from returnn_tf.base.files import read_text
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import write_text
from returnn_tf.base.text import split_lines, split_words, trim
from returnn_tf.decoding.kenlm_file import open_ngram_model
from returnn_tf.decoding.kneser_ney import estimate_ngram
from returnn_tf.engine.reporting.error_rate import edit_distances
from returnn_tf.recipes.catalogue import Experiment

__all__ = [
    "Utterance",
    "prepare",
    "run",
    "run_with_lexicon",
    "run_with_lexicon_and_ngram",
    "run_with_ngram",
    "word_errors",
    "write_lexicon",
]

_EVERY_NTH_SPEAKER_IS_DEV = 10
_NUM_EXAMPLES = 8
_AUDIO_SUFFIXES = ".flac", ".wav", ".sph"
_TRANSCRIPTION = re.compile(r"(?:<S>)?(?P<words>.*?)(?:</S>)?\s*\((?P<name>[^()\s]+)\)", re.ASCII)


class Utterance(NamedTuple):
    file: Path
    words: list[str]


def run(experiment: Experiment, corpus: Path) -> None:
    """Train, then recognise and score the dev and the test set."""
    folder = experiment.config.parent
    parts = prepare(corpus, folder)
    sizes = ", ".join(f"{len(utterances)} {name}" for name, utterances in parts.items())
    log.info("AN4, by Carnegie Mellon University: %s utterances, listed in %s", sizes, folder)
    model = experiment.train()
    guesses = {name: _recognise(model, name) for name in ("dev", "test")}
    log.log(RESULT, "some test utterances, as spoken and as recognised:")
    for file, words in parts["test"][:: -(-len(parts["test"]) // _NUM_EXAMPLES)]:
        log.log(RESULT, "  %s\n  %s\n", " ".join(words), " ".join(guesses["test"][file]))
    for name in guesses:
        errors, total = word_errors(guesses[name], parts[name])
        log.log(RESULT, "%s: word error rate %.2f%% (%d errors in %d words)", name, 100 * errors / total, errors, total)


def run_with_lexicon(experiment: Experiment, corpus: Path) -> None:
    """`run`, for a config that trains on the phonemes of the words."""
    prepare(corpus, experiment.config.parent)
    write_lexicon(corpus, experiment.config.parent)
    run(experiment, corpus)


def run_with_ngram(experiment: Experiment, corpus: Path) -> None:
    """`run`, for a config that searches with "lm.arpa", a trigram of the training transcripts."""
    folder = experiment.config.parent
    training = prepare(corpus, folder)["train"]
    if not (path := folder / "lm.arpa").exists():
        estimate_ngram([" ".join(words) for _, words in training], path, order=3)
    if lm := experiment.load_config(experiment.config, {}).settings.search_lm:
        open_ngram_model(lm)  # If KenLM is missing, say so before the training.
    run(experiment, corpus)


def run_with_lexicon_and_ngram(experiment: Experiment, corpus: Path) -> None:
    prepare(corpus, experiment.config.parent)
    write_lexicon(corpus, experiment.config.parent)
    run_with_ngram(experiment, corpus)


def write_lexicon(corpus: Path, folder: Path) -> None:
    """Write "lexicon.txt", unless it is there: the corpus's pronunciation of each word of "words.txt".

    Of several it takes the last, which for "A" is that of the letter.
    """
    if not (path := folder / "lexicon.txt").exists():
        words = set(split_words(read_text(folder / "words.txt")))
        entries = filter(None, map(split_words, split_lines(read_text(corpus / "etc" / "an4.dic").upper())))
        lexicon = {word.partition("(")[0]: " ".join(phonemes) for word, *phonemes in entries}
        write_text(path, "".join(f"{word} {phonemes}\n" for word, phonemes in lexicon.items() if word in words))


def prepare(corpus: Path, folder: Path) -> dict[str, list[Utterance]]:
    """Write the lists "train.tsv", "dev.tsv" and "test.tsv", and the training set's words, to `folder`.

    Those that are there already stay, and count: the user may have changed them.
    """
    training = _read_part(corpus, "train")
    speakers = sorted({utterance.file.parent for utterance in training})
    held_out = speakers[1::_EVERY_NTH_SPEAKER_IS_DEV]
    if not held_out:
        raise UserError("it has only one training speaker, so none is left for a dev set.", where=repr(str(corpus)))
    parts = {
        "train": [utterance for utterance in training if utterance.file.parent not in held_out],
        "dev": [utterance for utterance in training if utterance.file.parent in held_out],
        "test": _read_part(corpus, "test"),
    }
    for name, utterances in parts.items():
        if (path := folder / f"{name}.tsv").exists():
            parts[name] = _read_list(path)
        else:
            write_text(path, "".join(f"{file}\t{' '.join(words)}\n" for file, words in utterances))
    if not (path := folder / "words.txt").exists():
        words = sorted({word for utterance in parts["train"] for word in utterance.words})
        write_text(path, "".join(f"{word}\n" for word in ["</s>", "<unk>", *words]))
    return parts


def _read_list(path: Path) -> list[Utterance]:
    lines = (line.partition("\t") for line in split_lines(read_text(path)) if trim(line))
    return [Utterance(Path(file), split_words(text)) for file, _, text in lines]


def word_errors(guesses: Mapping[Path, Sequence[str]], utterances: Sequence[Utterance]) -> tuple[int, int]:
    """Errors and spoken words. The texts count, not their labels, so a word outside the vocabulary is an error."""
    references = [words for _, words in utterances]
    return int(edit_distances([guesses[file] for file, _ in utterances], references).sum()), sum(map(len, references))


def _read_part(corpus: Path, part: str) -> list[Utterance]:
    if not (corpus / "etc").is_dir():
        raise UserError(f"{str(corpus)!r} has no folder 'etc'.", "Give --corpus a checkout of cmusphinx/an4.")
    ids, path = (corpus / "etc" / f"an4_{part}.{kind}" for kind in ("fileids", "transcription"))
    lines = [(number, trim(line)) for number, line in enumerate(split_lines(read_text(path)), 1) if trim(line)]
    names = split_words(read_text(ids))
    if not names or len(names) != len(lines):
        raise UserError(
            f"it has {len(lines)} utterances, and {ids.name} has {len(names)}.", where=f"file {str(path)!r}"
        )
    utterances = []
    for name, (number, line) in zip(names, lines, strict=True):
        found = _TRANSCRIPTION.fullmatch(line.upper())
        if not found or found["name"] != Path(name).name.upper():
            message = f"expected words and then ({Path(name).name}), found {line!r:.80}."
            raise UserError(message, where=f"file {str(path)!r}, line {number}")
        utterances.append(Utterance(_audio_file(corpus.absolute() / "wav" / name), split_words(found["words"])))
    return utterances


def _audio_file(stem: Path) -> Path:
    for suffix in (*_AUDIO_SUFFIXES, *map(str.upper, _AUDIO_SUFFIXES)):
        if (file := Path(f"{stem}{suffix}")).is_file():
            return file
    raise UserError(f"there is no file {str(stem)!r} that ends in one of {', '.join(_AUDIO_SUFFIXES)}.")


def _recognise(model: Model, part: str) -> dict[Path, list[str]]:
    n_best_lists = model.search_dataset(f"config:dataset({part!r})")
    return {Path(tag): split_words(n_best[0].text or "") for tag, n_best in n_best_lists.items()}
