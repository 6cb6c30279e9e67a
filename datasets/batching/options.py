"""The config keys that shape batches."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from returnn_tf.base.blame import user_code
from returnn_tf.base.errors import UserError

__all__ = ["UNLIMITED", "BatchOptions", "Buckets", "PerKey", "round_size", "value_for"]

UNLIMITED = 2**62
PerKey = float | Mapping[str, float] | None
"""One number for all data keys, or a number for some of them."""


def round_size(size: int, *, up: bool) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ...: the powers of two, and the numbers halfway between them."""
    step = 1 << max(size.bit_length() - 2, 0)
    return (-(-size // step) if up else size // step) * step


@dataclass(frozen=True, kw_only=True)
class Buckets:
    """Batches of sequences of like length. Each of `buckets` is the greatest length and the number of its sequences.

    With `random_bucket_prob`, a sequence goes into any bucket that it fits, not the smallest. A batch's progress in
    the epoch is that of its newest sequence or, if `monotonic`, what it would be with all sequences in their order.
    """

    buckets: Sequence[tuple[int, int]]
    length_key: str
    random_bucket_prob: float = 0.0
    seed: int | None = None
    monotonic: bool = False

    def __post_init__(self) -> None:
        pairs = self.buckets if isinstance(self.buckets, Sequence) else []
        are_pairs = all(isinstance(pair, Sequence) and len(pair) == 2 for pair in pairs)
        are_counts = are_pairs and all(isinstance(n, numbers.Integral) and int(n) > 0 for pair in pairs for n in pair)
        if not (pairs and are_counts and len({length for length, _ in pairs}) == len(pairs)):
            expected = "pairs of a length and a number of sequences, each length once"
            raise UserError(f"'buckets' must be {expected}, not {self.buckets!r:.100}.")

    def as_limits(self) -> BatchOptions:
        """For batches in the dataset's order that drop nothing, and have no more frames than any full bucket."""
        frames = min(length * count for length, count in self.buckets)
        return BatchOptions(batch_size={self.length_key: frames}, max_seqs=max(count for _, count in self.buckets))


@dataclass(frozen=True)
class BatchOptions:
    """How sequences become batches. None or 0 switches an option off.

    A limit in frames is one number for all data keys, or a dict such as `{"classes": 75}`. `batch_size`, `max_seqs` and
    `packed_batch_size` may be functions, which get `epoch`, `seq_idx` and `epoch_continuous` for each sequence.

    Args:
        batch_size: The most frames in a batch, padding included. A longer sequence goes alone.
        max_seqs: The most sequences in a batch.
        max_seq_length: Longer sequences are dropped. A negative number is a limit for "classes" alone.
        min_seq_length: Shorter sequences are dropped.
        chunking: `"SIZE:STEP"` or a pair: a chunk of SIZE frames starts every STEP frames.
        min_chunk_size: A chunk after the first starts only while more frames than this are left.
        whole_sequences: If False, sequences are cut and joined into one row of `batch_size` frames. Of the other
            options, only `max_seqs` then applies.
        round_num_seqs: A batch that is full at fewer than `max_seqs` rows keeps 1, 2, 3, 4, 6, 8, 12, 16, ... of them.
        shuffle_buffer: Each run of this many batches comes in a random order, which depends on the epoch.
        packed_batch_size: The most frames in a batch, without its padding.
        packed_batch_cost: Functions of a sequence's lengths by data key. `packed_batch_size` limits the sum of each,
            under its name.
        buckets: Batch by length buckets instead of by all these limits.

    Example:
        >>> from returnn_tf.datasets import BatchOptions
        >>> BatchOptions(batch_size=5000, max_seqs=40, chunking="50:25").chunk_size_and_step
        (50, 25)
    """

    batch_size: Any = None
    max_seqs: Any = None
    max_seq_length: PerKey = None
    min_seq_length: PerKey = None
    chunking: Any = None
    min_chunk_size: PerKey = None
    whole_sequences: bool = True
    round_num_seqs: bool = field(default=False, repr=False)  # Saves in the middle of an epoch hold the repr.
    shuffle_buffer: int = field(default=1, repr=False)  # It changes no batch, and so no position in an epoch.
    packed_batch_size: Any = field(default=None, repr=False)
    packed_batch_cost: Mapping[str, Callable[[Mapping[str, int]], float]] | None = field(default=None, repr=False)
    buckets: Buckets | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self._functions():  # `at` checks what they give.
            return
        for name in self.packed_batch_cost or ():
            if not (isinstance(self.packed_batch_size, Mapping) and name in self.packed_batch_size):
                raise UserError(f"'packed_batch_cost' has {name!r}, for which 'packed_batch_size' has no limit.")
        if self.max_seqs is not None and not (isinstance(self.max_seqs, numbers.Real) and float(self.max_seqs) >= -1):
            raise UserError(f"'max_seqs' must be a positive number, or -1 for no limit, not {self.max_seqs!r}.")
        for option, value in self.per_key_options():
            given = value.values() if isinstance(value, Mapping) else [value]
            if not all(number is None or (isinstance(number, numbers.Real) and number >= 0) for number in given):
                raise UserError(f"{option!r} must be a number from 0 up, or a dict of data key to one, not {value!r}.")

    def _functions(self) -> dict[str, Callable[..., Any]]:
        limits = {key: getattr(self, key) for key in ("batch_size", "max_seqs", "packed_batch_size")}
        return {key: limit for key, limit in limits.items() if callable(limit)}

    @property
    def has_fixed_rectangles(self) -> bool:
        """Whether only rows and padded frames are limited, and always alike."""
        return not (self._functions() or self.packed_batch_size)

    def at(self, **progress: Any) -> BatchOptions:
        """With each function replaced by what it gives at this point of the training."""
        values = {}
        for key, function in self._functions().items():
            with user_code(f"config key {key!r}"):
                values[key] = function(**progress)
        return replace(self, **values) if values else self

    def description(self) -> str:
        """Equal for runs whose batches are the same. Saves in the middle of an epoch hold it."""
        others = [self.round_num_seqs and "rounded", self.packed_batch_size, self.packed_batch_cost, self.buckets]
        return re.sub(" at 0x[0-9a-f]+", "", ", ".join(map(str, filter(None, [self, *others]))))

    def per_key_options(self) -> Iterator[tuple[str, PerKey]]:
        """The name and value of each option that may be a dict by data key."""
        yield from {"batch_size": self.batch_size, "max_seq_length": self.longest}.items()
        yield from {"min_seq_length": self.min_seq_length, "min_chunk_size": self.min_chunk_size}.items()
        yield "packed_batch_size", self.packed_batch_size
        for value in self.chunk_size_and_step or ():
            yield "chunking", value

    @property
    def max_rows(self) -> int:
        """`max_seqs` as a whole number, which is huge if there is no limit."""
        return int(min(self.max_seqs, UNLIMITED)) if self.max_seqs and self.max_seqs >= 1 else UNLIMITED

    @property
    def longest(self) -> PerKey:
        """`max_seq_length`, in which a negative number is a limit for "classes" alone."""
        if isinstance(self.max_seq_length, int | float) and self.max_seq_length < 0:
            return {"classes": -self.max_seq_length}
        return self.max_seq_length

    @property
    def chunk_size_and_step(self) -> tuple[PerKey, PerKey] | None:
        """`chunking`, which is a size, a pair of size and step, or "size:step"."""
        parts = self.chunking
        if isinstance(parts, str):
            parts = [int(part) if part.strip().isdecimal() else part for part in (parts or "0").split(":")]
        size, step, *rest = [*parts, None, None] if isinstance(parts, list | tuple) else [parts, None]
        if any(rest) or not all(isinstance(part, numbers.Real | Mapping | None) for part in (size, step)):
            raise UserError(
                f"cannot use {self.chunking!r} as 'chunking'.",
                "Write 'SIZE:STEP', or a pair of numbers or of dicts of data key to number.",
            )
        return (size, step or size) if size else None


def value_for(option: PerKey, key: str, default: int) -> int:
    """What an option says for a data key, or `default` if it says nothing or 0."""
    value = option.get(key) if isinstance(option, Mapping) else option
    return int(min(value, UNLIMITED)) if value else default
