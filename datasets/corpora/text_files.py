"""The sentences of a corpus or a text file. Kaldi's `text`, whose lines start with an id, is told from plain lines."""

from __future__ import annotations

import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import has_extension
from returnn_tf.base.text import split_words
from returnn_tf.datasets.corpora.formats import lists_transcripts, read_corpus
from returnn_tf.datasets.corpora.manifests import numbered_lines, rows_with_ids
from returnn_tf.datasets.corpora.utterance import place

__all__ = ["SOURCE_FORMATS", "first_words", "read_sentences", "starts_with_ids"]

_log = logging.getLogger(__name__)

SOURCE_FORMATS = "corpus", "kaldi", "lines"

_LINES_TO_JUDGE = 1000
_STRUCTURED = ".json", ".jsonl", ".json.gz", ".jsonl.gz", ".csv", ".tsv", ".py", ".xml", ".yaml"
# As in "utt1", "a_b", "a/b", "a.wav", "19-198-0001" or "000123", and not in "1984", "3.5", "2nd" or "well-known".
_LIKE_AN_ID = re.compile(r"[^\W\d]-?\d|\w[_/]\w|\w\.(wav|flac|mp3|ogg)$|\d-\d+-\d|\w-\w+-\w*\d|^0\d\d+$|\d{5}")


def read_sentences(path: str, format: str | None = None) -> Iterator[tuple[int, str]]:
    """Each with its line, or in a corpus with 0. `format` is one of `SOURCE_FORMATS`, as `--format` gives it."""
    if format == "corpus" or (format is None and lists_transcripts(path)):
        return ((0, each.text or "") for each in read_corpus(path, needs_text=True, needs_audio=False))
    lines = numbered_lines(path)
    head = list(itertools.islice(lines, _LINES_TO_JUDGE))
    lines = itertools.chain(head, lines)
    if (format or _format_of_text(path, [line for _, line in head])) == "lines":
        return lines
    _log.info("%s: the first word of each line is taken for an id.", path)
    return ((number, text) for number, _, text in rows_with_ids(lines, path))


def _format_of_text(path: str, lines: list[str]) -> str:
    if has_extension(path, *_STRUCTURED):
        hint = "If each line is a plain sentence, add --format lines."
        raise UserError("this is no corpus of a known format.", hint, place(path, 0))
    if starts_with_ids(lines):
        return "kaldi"
    firsts = first_words(lines)
    if firsts and len(set(firsts)) == len(firsts) and (os.path.basename(path) == "text" or "".join(firsts).isdigit()):
        message = f"cannot tell whether its lines start with ids or with words: {firsts[0]!r:.40}."
        raise UserError(message, "Add --format kaldi for ids, or --format lines.", place(path, 0))
    return "lines"


def first_words(lines: Sequence[str]) -> list[str]:
    return [words[0] for words in map(split_words, lines) if words]


def starts_with_ids(lines: Sequence[str]) -> bool:
    """Whether most lines start with something that looks like an id, and that occurs nowhere as a later word."""
    later_words = {word for line in lines for word in split_words(line)[1:]}
    firsts = first_words(lines)
    ids = {first for first in firsts if first not in later_words and _LIKE_AN_ID.search(first)}
    return 2 * len(ids) > len(firsts) or (bool(ids) and ids == set(firsts))
