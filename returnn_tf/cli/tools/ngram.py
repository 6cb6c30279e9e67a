"""Estimate an n-gram model of words, with interpolated modified Kneser-Ney smoothing, and write it as an ARPA file."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence

from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import claimed
from returnn_tf.cli.tools.common import add_overwrite_flag, run
from returnn_tf.datasets.corpora.text_files import SOURCE_FORMATS, read_sentences
from returnn_tf.datasets.corpora.utterance import place
from returnn_tf.decoding.kneser_ney import MAX_ORDER, write_ngram_model

__all__ = ["main"]


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("sources", nargs="+", help="corpora, Kaldi's `text`, or files with a sentence on each line")
    parser.add_argument("--output", required=True, help="the file to write; a name that ends in .gz is compressed")
    parser.add_argument("--order", type=int, default=3, help=f"from 1 to {MAX_ORDER} (default: 3)")
    parser.add_argument("--format", choices=SOURCE_FORMATS, help="of the sources, where the content does not tell it")
    add_overwrite_flag(parser)
    return run(parser, _estimate, words)


def _estimate(arguments: argparse.Namespace) -> None:
    with claimed(arguments.output, overwrite=arguments.overwrite, inputs=arguments.sources):
        sentences = (each for source in arguments.sources for each in _sentences(source, arguments.format))
        counts = write_ngram_model(sentences, arguments.output, arguments.order)
    sizes = ", ".join(f"{count} {order}-grams" for order, count in enumerate(counts, 1))
    log.log(RESULT, "wrote %s: %s.", arguments.output, sizes)


def _sentences(path: str, format: str | None) -> Iterator[tuple[str, str]]:
    """Each with its place."""
    return ((place(path, line), text) for line, text in read_sentences(path, format))
