"""The options that choose and sort sequences by their tags."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, require_file
from returnn_tf.datasets.core.lazy import lazy
from returnn_tf.datasets.files.lists import examples, lengths_of_tags, read_seq_list

__all__ = ["TagSelection"]


class TagSelection:
    """Answers in corpus indices. Each file is read when it is first needed, and only arrays are kept of it."""

    def __init__(
        self,
        get_tags: Callable[[], list[str]],
        *,
        filter_file: PathLike | None,
        lengths_file: PathLike | None,
        unique: bool,
    ) -> None:
        self._get_tags = get_tags
        self.filter_file = filter_file and require_file(filter_file)
        self.lengths_file = lengths_file and require_file(lengths_file)
        self.unique = unique
        self._was_applied = False

    def unused_options(self) -> list[str]:
        """The options that are set although no order has ever gone through here."""
        values = {
            "seq_list_filter_file": self.filter_file,
            "seq_order_seq_lens_file": self.lengths_file,
            "unique_seq_tags": self.unique,
        }
        return [] if self._was_applied else [option for option, value in values.items() if value]

    def refuse_unused_filters(self, reason: str, hint: str) -> None:
        """A filter that has no effect would let in sequences that the user wants to keep out."""
        for option in self.unused_options():
            if option != "seq_order_seq_lens_file":
                raise UserError(f"{option!r} cannot be applied: {reason}.", hint)

    def lengths(self) -> np.ndarray:
        return self._lengths

    def without_repeats(self, order: np.ndarray) -> np.ndarray:
        """Of the sequences that share a tag, only the first in this order."""
        if not self.unique:
            return order
        _, firsts = np.unique(self._tag_numbers[order], return_index=True)
        return order[np.sort(firsts)]

    def filtered(self, order: np.ndarray) -> np.ndarray:
        self._was_applied = True
        if not self.filter_file or not len(order):
            return order
        if not len(kept := order[self._is_listed[order]]):
            tags = self._get_tags()
            raise UserError(
                "this seq_list_filter_file leaves no sequence of the epoch.",
                f"It lists {examples(read_seq_list(self.filter_file))}, "
                f"and the epoch has {examples(tags[index] for index in order)}.",
                f"file {str(self.filter_file)!r}",
            )
        return kept

    @lazy
    def _lengths(self) -> np.ndarray:
        assert self.lengths_file
        return lengths_of_tags(self.lengths_file, self._get_tags())

    @lazy
    def _tag_numbers(self) -> np.ndarray:
        numbers: dict[str, int] = {}
        return np.array([numbers.setdefault(tag, len(numbers)) for tag in self._get_tags()], np.int64)

    @lazy
    def _is_listed(self) -> np.ndarray:
        assert self.filter_file
        return np.fromiter(map(set(read_seq_list(self.filter_file)).__contains__, self._get_tags()), bool)
