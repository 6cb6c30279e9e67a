"""Tell Kaldi's `text`, whose lines start with an id, from plain sentences."""

from __future__ import annotations

import re
from collections.abc import Sequence

from returnn_tf.base.text import split_words

__all__ = ["first_words", "starts_with_ids"]

# As in "utt1", "a_b", "a/b", "a.wav", "19-198-0001" or "000123", and not in "1984", "3.5", "2nd" or "well-known".
_LIKE_AN_ID = re.compile(r"[^\W\d]-?\d|\w[_/]\w|\w\.(wav|flac|mp3|ogg)$|\d-\d+-\d|\w-\w+-\w*\d|^0\d\d+$|\d{5}")


def first_words(lines: Sequence[str]) -> list[str]:
    return [words[0] for words in map(split_words, lines) if words]


def starts_with_ids(lines: Sequence[str]) -> bool:
    """Whether most lines start with something that looks like an id, and that occurs nowhere as a later word."""
    later_words = {word for line in lines for word in split_words(line)[1:]}
    firsts = first_words(lines)
    ids = {first for first in firsts if first not in later_words and _LIKE_AN_ID.search(first)}
    return 2 * len(ids) > len(firsts) or (bool(ids) and ids == set(firsts))
