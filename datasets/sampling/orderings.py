"""The values of `seq_ordering`. For the same seed each gives the order that RETURNN gives."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.random import RandomState

from returnn_tf.base.errors import UserError, unknown

__all__ = ["Ordering"]

_log = logging.getLogger(__name__)

_SORTED_AT_ONCE = 2**14

_COUNT = r"0*[1-9]\d*"
_HOLD = rf"(:(?P<hold>{_COUNT}))?"
_NO_ARGUMENTS = "", ""
_SHUFFLE_ARGUMENTS = _HOLD, "[:EPOCHS]"
_BIN_ARGUMENTS = rf"(:(?P<dot>\.)?(?P<count>{_COUNT}){_HOLD})?", "[:BINS or :.SEQS_PER_BIN[:EPOCHS]]"
# For each ordering the pattern of its arguments, and how to describe them.
_ARGUMENTS = {
    "default": _NO_ARGUMENTS,
    "reverse": _NO_ARGUMENTS,
    "sorted": _NO_ARGUMENTS,
    "sorted_reverse": _NO_ARGUMENTS,
    "default_every_n": (rf":(?P<count>{_COUNT})", ":PARTS"),
    "random": _SHUFFLE_ARGUMENTS,
    "random_sample": _SHUFFLE_ARGUMENTS,
    "laplace": _BIN_ARGUMENTS,
    "sort_bin_shuffle": _BIN_ARGUMENTS,
    "sort_bin_shuffle_x2": _BIN_ARGUMENTS,
}


@dataclass(frozen=True)
class Ordering:
    """A parsed `seq_ordering`, such as "laplace:.1000"."""

    name: str
    count: int = 2  # of bins or parts, or of sequences in a bin
    count_is_bin_size: bool = False
    epochs_per_seed: int = 1

    @classmethod
    def parse(cls, text: object) -> Ordering:
        name, colon, arguments = str(text).strip().lower().partition(":")
        if name not in _ARGUMENTS:
            raise unknown("seq_ordering", text, _ARGUMENTS)
        pattern, usage = _ARGUMENTS[name]
        if not (match := re.fullmatch(pattern, colon + arguments)):
            raise UserError(f"cannot read the seq_ordering {text!r}.", f"Write {name}{usage}; numbers start at 1.")
        found = match.groupdict()
        return cls(name, int(found.get("count") or 2), bool(found.get("dot")), int(found.get("hold") or 1))

    def arrange(self, num_seqs: int, get_lengths: Callable[[], np.ndarray], seed: int) -> np.ndarray:
        """Corpus indices in this order. Only the orderings that sort call `get_lengths`."""
        random = RandomState(seed)
        match self.name:
            case "default":
                return np.arange(num_seqs)
            case "reverse":
                return np.arange(num_seqs)[::-1]
            case "default_every_n":
                return _interleave(num_seqs, self.count)
            case "sorted":
                return np.argsort(_narrowed(get_lengths()), kind="stable")
            case "sorted_reverse":
                return np.argsort(-_narrowed(get_lengths()), kind="stable")
            case "random":
                return random.permutation(num_seqs)
            case "random_sample":
                return random.randint(0, num_seqs, size=num_seqs)
            case "laplace":
                return _laplace(get_lengths(), self._bin_edges(num_seqs), random)
        return _shuffle_bins(get_lengths(), self._bin_edges(num_seqs), random, inside=self.name.endswith("_x2"))

    def _bin_edges(self, num_seqs: int) -> np.ndarray:
        num_bins = max(num_seqs // self.count, 2) if self.count_is_bin_size else self.count
        return np.arange(num_bins + 1) * num_seqs // num_bins


def _interleave(num_seqs: int, num_parts: int) -> np.ndarray:
    """Cut the corpus into equal parts and take from each in turn."""
    if rest := num_seqs % num_parts:
        _log.warning("seq_ordering 'default_every_n:%d' leaves out the last %d sequences.", num_parts, rest)
    return np.arange(num_seqs - rest).reshape(num_parts, -1).T.ravel()


def _laplace(lengths: np.ndarray, edges: np.ndarray, random: RandomState) -> np.ndarray:
    """Shuffle, then sort the bins up and down by turns, so that neighbours have similar lengths."""
    order, lengths = random.permutation(len(lengths)), _narrowed(lengths)
    # Groups of bins that fit the processor's cache sort much faster than all at once. Each has an even number.
    step = 2 * max(_SORTED_AT_ONCE // (int(edges[1]) + 1) // 2, 1)

    def sort_group(first: int) -> None:
        group_edges = edges[first : first + step + 1]
        group = order[group_edges[0] : group_edges[-1]]
        bins = np.repeat(np.arange(len(group_edges) - 1, dtype=np.int16), np.diff(group_edges))
        group[:] = group.take(_order_in_bins((1 - 2 * (bins & 1)) * lengths.take(group), bins))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(sort_group, range(0, len(edges) - 1, step)))
    return order


def _order_in_bins(keys: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Where the bin and the key fit into 16 bits together, one sort does for both."""
    if keys.dtype == np.int16 and len(keys) and (span := 2 * int(np.abs(keys).max()) + 1) * (int(bins[-1]) + 1) < 2**15:
        return np.argsort(bins * np.int16(span) + keys, kind="stable")
    return np.lexsort((keys, bins))


def _narrowed(lengths: np.ndarray) -> np.ndarray:
    """NumPy sorts 16-bit integers by radix, in linear time."""
    return lengths.astype(np.int16) if lengths.dtype.kind == "i" and lengths.max(initial=0) < 2**15 else lengths


def _shuffle_bins(lengths: np.ndarray, edges: np.ndarray, random: RandomState, *, inside: bool) -> np.ndarray:
    """Sort with random ties, cut into bins, and shuffle the bins; with `inside`, also each bin's sequences."""
    shuffled = random.permutation(len(lengths))
    bins = np.split(shuffled[np.argsort(_narrowed(lengths)[shuffled], kind="stable")], edges[1:-1])
    chosen = (bins[index] for index in random.permutation(len(bins)))
    return np.concatenate([random.permutation(part) if inside else part for part in chosen])
