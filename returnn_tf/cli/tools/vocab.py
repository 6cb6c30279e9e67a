"""Train a vocabulary on the transcripts of corpora or on text files, and print the config lines that use it."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import has_extension
from returnn_tf.base.log import log
from returnn_tf.base.outputs import atomic_path, claimed, write_text
from returnn_tf.base.text import split_words
from returnn_tf.cli.tools.common import add_overwrite_flag, run
from returnn_tf.datasets.corpora.manifests import at_line
from returnn_tf.datasets.corpora.text_files import SOURCE_FORMATS, read_sentences
from returnn_tf.datasets.corpora.utterance import place
from returnn_tf.datasets.text.cleaners import get_post_processor
from returnn_tf.datasets.vocabulary import training

__all__ = ["main"]

_SUBWORDS = "bpe", "unigram"


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a corpus, Kaldi's `text`, or a file with a sentence on each line")
    add("--output", required=True, metavar="FILE", help="the file to write")
    add("--type", choices=[*_SUBWORDS, "char", "word"], default="bpe", help="default: bpe")
    add("--size", type=int, metavar="N", help="the number of labels (default for char and word: all)")
    add("--symbols", nargs="+", default=[], metavar="WORD", help="labels that stay whole, such as [noise]")
    add("--clean", action="append", metavar="NAME", help="a cleaner of transcripts, such as lowercase; may be repeated")
    add("--format", choices=SOURCE_FORMATS, help="of the sources, where the content does not tell it")
    add_overwrite_flag(parser)
    return run(parser, _make_vocabulary, words)


def _make_vocabulary(arguments: argparse.Namespace) -> None:
    _check(arguments)
    with (
        claimed(arguments.output, overwrite=arguments.overwrite, inputs=arguments.sources),
        redirect_stdout(sys.stderr),
    ):
        text = _read(arguments)
        options, size = _write(text, arguments)
        log.info("Wrote %d labels, from %d words of text, to %s.", size, text.words.total(), arguments.output)
    print(_config_lines(options, size, arguments.clean))


def _check(arguments: argparse.Namespace) -> None:
    with located("the command line"):
        if arguments.type in _SUBWORDS and arguments.size is None:
            raise UserError(f"--type {arguments.type} needs --size.", "For speech, 500 is a usual start.")
        if arguments.type == "char" and arguments.symbols:
            raise UserError("--symbols does not work with --type char.")
        for index, symbol in enumerate(arguments.symbols):
            if split_words(symbol) != [symbol] or symbol in (*training.SPECIAL_LABELS, *arguments.symbols[:index]):
                raise UserError(f"--symbols takes words that are not labels already, and not {symbol!r}.")
        if not arguments.output or has_extension(arguments.output, ".pkl", ".pkl.gz"):
            raise UserError(f"--output must name a file, and no pickle, not {arguments.output!r}.")


def _read(arguments: argparse.Namespace) -> training.TrainingText:
    with located("--clean"):
        clean = get_post_processor(arguments.clean)
    text = training.TrainingText()
    for source in arguments.sources:
        num_words = text.words.total()
        for line, sentence in read_sentences(source, arguments.format):
            try:
                text.add(clean(sentence))
            except UserError as error:
                raise at_line(error, source, line) from None
        if text.words.total() == num_words:
            raise UserError("it has no words.", where=place(source, 0))
    return text


def _write(text: training.TrainingText, arguments: argparse.Namespace) -> tuple[dict[str, Any], int]:
    """The options that load the file, and the number of its labels."""
    path = os.path.abspath(arguments.output)
    if arguments.type in _SUBWORDS:
        model = training.train_sentence_pieces(text, arguments.type, arguments.size, arguments.symbols)
        with atomic_path(arguments.output) as partial:
            partial.write_bytes(model)
        return {"class": "SentencePieces", "model_file": path}, arguments.size
    if arguments.type == "char":
        name, labels = "CharacterTargets", training.character_labels(text, arguments.size)
    else:
        name, labels = "Vocabulary", training.word_labels(text, arguments.size, arguments.symbols)
    write_text(arguments.output, "".join(["{\n", *(f"{label!r}: {idx},\n" for idx, label in enumerate(labels)), "}\n"]))
    special = {"unknown_label": "<unk>", "bos_label": "<s>", "eos_label": "</s>"}
    return {"class": name, "vocab_file": path, **special}, len(labels)


def _config_lines(options: dict[str, Any], size: int, cleaners: list[str] | None) -> str:
    ending = '"add_eos": True' if "model_file" in options else '"seq_postfix": [0]'
    cleaning = f', "targets_post_process": {cleaners!r}' if cleaners else ""
    return "\n".join(
        [
            f"vocab = {options!r}",
            f"num_labels = {size}  # CTC and transducers add their blank as label {size}.",
            f'# In each dataset: "targets": vocab{cleaning}',
            '# In extern_data: "classes": {"dim": num_labels, "sparse": True, "vocab": vocab}',
            f"# For an attention decoder, whose targets end with the label 0, add {ending} to vocab.",
        ]
    )
