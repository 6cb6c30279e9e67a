"""Estimate an n-gram model by interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998)."""

from __future__ import annotations

import array
import dataclasses
import gzip
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, has_extension
from returnn_tf.base.outputs import atomic_path, claimed, write_errors_reported
from returnn_tf.base.text import split_words

__all__ = ["MAX_ORDER", "MAX_WORDS_TIMES_ORDER", "estimate_ngram", "write_ngram_model"]

MAX_ORDER = 6
"""The most that KenLM reads as it is installed."""
MAX_WORDS_TIMES_ORDER = 30_000_000

_MARKS = "<unk>", "<s>", "</s>"
_START, _END = 1, 2
_FALLBACK_DISCOUNTS = 0.5, 1.0, 1.5
_LINES_AT_ONCE = 2**16


@dataclasses.dataclass
class _Ngrams:
    """The n-grams of one order. `prefixes` and `suffixes` are their first and last n - 1 words, in the order below."""

    prefixes: np.ndarray
    suffixes: np.ndarray
    last_words: np.ndarray
    counts: np.ndarray


def estimate_ngram(sentences: Iterable[str], path: PathLike, *, order: int = 3, overwrite: bool = False) -> list[int]:
    """Estimate an n-gram model of words, and write it as an ARPA file for `search_lm`.

    The smoothing is interpolated modified Kneser-Ney. An order with too few n-grams to estimate its discounts gets
    fixed ones. The text may have 30 million words, divided by `order`.

    Args:
        sentences: Texts whose words are separated by white space. Empty ones are left out.
        path: The file to write. A name that ends in `.gz` is compressed.
        order: The number of words in the longest n-grams, from 1 to 6.
        overwrite: Replace an existing file.

    Returns:
        The number of n-grams of each order.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     returnn_tf.estimate_ngram(["yes", "no no"], f"{folder}/lm.arpa", order=2)
        [5, 5]
    """
    if isinstance(sentences, str | bytes):
        raise UserError("'sentences' must be a list of texts, not one text.")
    with claimed(path, overwrite=overwrite, option="overwrite=True"):
        return write_ngram_model(((f"sentence {n}", text) for n, text in enumerate(sentences, 1)), path, order)


def write_ngram_model(sentences: Iterable[tuple[str, str]], path: PathLike, order: int) -> list[int]:
    """`estimate_ngram` for a claimed `path`. Each sentence comes after its place, which an error names."""
    if not isinstance(order, int) or not 1 <= order <= MAX_ORDER:
        raise UserError(f"the order must be from 1 to {MAX_ORDER}, not {order!r}.")
    words, tokens = _numbered(sentences, MAX_WORDS_TIMES_ORDER // order)
    levels = _count(tokens, len(words), order)
    with atomic_path(path) as partial, write_errors_reported(path), partial.open("wb") as file:
        is_packed = has_extension(path, ".gz")
        with gzip.GzipFile("", "wb", 6, file, mtime=0) if is_packed else file as stream:
            for text in _arpa(words, levels):
                stream.write(text.encode())
    return [len(level.counts) for level in levels]


def _numbered(sentences: Iterable[tuple[str, str]], limit: int) -> tuple[list[str], np.ndarray]:
    """The words, and the ids of all sentences in a row, each between its marks."""
    ids, tokens, num_words = {mark: index for index, mark in enumerate(_MARKS)}, array.array("i"), 0
    for where, text in sentences:
        if not isinstance(text, str):
            raise UserError(f"expected a text, not {text!r:.40}.", where=where)
        words = split_words(text)
        words = words[words[:1] == ["<s>"] : len(words) - (words[-1:] == ["</s>"])]
        if "<s>" in words or "</s>" in words:
            raise UserError("<s> and </s> may stand only at the ends.", "Give each sentence a line.", where)
        if (num_words := num_words + len(words)) > limit:
            hint = "Estimate the model with KenLM's lmplz, whose files a search reads too."
            raise UserError(f"the text has more than {limit:,} words, the limit for this order.", hint, where)
        if words:
            tokens.extend([_START, *(ids.setdefault(word, len(ids)) for word in words), _END])
    if not tokens:
        raise UserError("there are no words to estimate a model from.")
    return list(ids), np.frombuffer(tokens, np.int32)


def _count(tokens: np.ndarray, num_words: int, order: int) -> list[_Ngrams]:
    """Below the highest order, an n-gram's count is the number of different words before it, if there can be any."""
    nothing = np.zeros(num_words, np.int64)
    levels = [_Ngrams(nothing, nothing, np.arange(num_words), np.bincount(tokens, minlength=num_words))]
    ending_at = tokens.astype(np.int64)  # the n-gram that ends at each token, or -1
    while len(levels) < order:
        places = 1 + np.flatnonzero((ending_at[:-1] >= 0) & (tokens[1:] != _START))
        if not len(places):
            break
        keys = ending_at[places - 1] * num_words + tokens[places]
        keys, firsts, numbers, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        shorter, suffixes = levels[-1], ending_at[places[firsts]]
        continuations = np.bincount(suffixes, minlength=len(shorter.counts))
        shorter.counts = np.where(continuations > 0, continuations, shorter.counts)
        levels.append(_Ngrams(keys // num_words, suffixes, keys % num_words, counts))
        ending_at = np.full(len(tokens), -1)
        ending_at[places] = numbers
    levels[0].counts[_START] = 0
    return levels


def _discounts(counts: np.ndarray) -> np.ndarray:
    """What is taken from each count."""
    n = np.bincount(np.minimum(counts, 5), minlength=6)
    found: Sequence[float] = _FALLBACK_DISCOUNTS
    if n[1:4].all():
        estimated = [k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k] for k in (1, 2, 3)]
        found = estimated if min(estimated) > 0 else found
    return np.array([0, *found])[np.minimum(counts, 3)]


def _smoothed(levels: Sequence[_Ngrams]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each order, the probabilities of its n-grams, and the back-off weights of their prefixes."""
    lower, probs, backoffs = np.array([1 / (len(levels[0].counts) - 1)]), [], []
    for level in levels:
        discounts = _discounts(level.counts)
        totals, freed = (np.bincount(level.prefixes, each, len(lower)) for each in (level.counts, discounts))
        backoffs.append(np.divide(freed, totals, out=np.ones(len(lower)), where=totals > 0))
        own = (level.counts - discounts) / totals[level.prefixes]
        probs.append(lower := own + backoffs[-1][level.prefixes] * lower[level.suffixes])
    probs[0][_START] = 1e-99
    return probs, backoffs


def _arpa(words: Sequence[str], levels: Sequence[_Ngrams]) -> Iterator[str]:
    probs, backoffs = _smoothed(levels)
    spelt = np.array(words, object)
    yield "\\data\\\n" + "".join(f"ngram {n}={len(level.counts)}\n" for n, level in enumerate(levels, 1))
    for index, level in enumerate(levels):
        yield f"\n\\{index + 1}-grams:\n"
        for start in range(0, len(level.counts), _LINES_AT_ONCE):
            rows = within = np.arange(start, min(start + _LINES_AT_ONCE, len(level.counts)))
            columns = []
            for shorter in levels[index::-1]:
                columns.append(spelt[shorter.last_words[within]])
                within = shorter.prefixes[within]
            fields = [_log10(probs[index][rows]), map(" ".join, zip(*columns[::-1], strict=True))]
            if index + 1 < len(levels):
                fields.append(_log10(backoffs[index + 1][rows]))
            yield "".join("\t".join(line) + "\n" for line in zip(*fields, strict=True))
    yield "\n\\end\\\n"


def _log10(values: np.ndarray) -> Iterable[str]:
    return map("{:.7g}".format, np.minimum(np.log10(values), 0).tolist())
