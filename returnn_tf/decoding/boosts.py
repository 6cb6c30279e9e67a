"""Phrases that a search prefers."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping, Sequence

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import read_text
from returnn_tf.base.text import split_lines, split_words, trim

__all__ = ["BOOST_PER_WORD", "Boosts", "read_boosts"]

BOOST_PER_WORD = 5.0
"""What a phrase without a score of its own adds for each of its words."""

Boosts = tuple[tuple[tuple[str, ...], float], ...]
"""The words of each phrase, and what it adds to the score of a hypothesis each time that it occurs."""


def read_boosts(given: object) -> Boosts:
    """From a list of phrases, a dict of phrases to scores, or a file with a phrase, or phrase TAB score, a line."""
    if isinstance(given, str | os.PathLike):
        lines = enumerate(split_lines(read_text(given)), 1)
        with located(f"file {str(given)!r}"):
            return tuple(dict(_of_line(line, number) for number, line in lines if trim(line)).items())
    if isinstance(given, Mapping):
        return tuple(dict(_boost(phrase, score) for phrase, score in given.items()).items())
    if isinstance(given, Sequence):
        return tuple(dict(_boost(phrase, None) for phrase in given).items())
    raise UserError(f"expected a list of phrases, a dict of phrases to scores, or a file, not {given!r:.60}.")


def _of_line(line: str, number: int) -> tuple[tuple[str, ...], float]:
    phrase, tab, score = trim(line).rpartition("\t")
    with located(f"line {number}"):
        try:
            return _boost(phrase, float(score)) if tab else _boost(line, None)
        except ValueError:
            raise UserError(f"expected a score after the tab, not {score!r:.40}.") from None


def _boost(phrase: object, score: object) -> tuple[tuple[str, ...], float]:
    words = tuple(split_words(phrase)) if isinstance(phrase, str) else ()
    if not words:
        raise UserError(f"expected a phrase, not {phrase!r:.60}.")
    if score is None:
        return words, BOOST_PER_WORD * len(words)
    if not isinstance(score, numbers.Real) or not math.isfinite(score):
        raise UserError(f"expected a finite number as the score of {phrase!r:.60}, not {score!r:.40}.")
    return words, float(score)
