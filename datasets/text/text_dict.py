"""Texts or n-best lists by sequence tag, as search writes them in the format "py"."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.files import PathLike, require_file
from returnn_tf.datasets.core.lazy import lazy
from returnn_tf.datasets.core.on_demand import OnDemandDataset
from returnn_tf.datasets.files.lists import read_tag_dict
from returnn_tf.datasets.vocabulary import Vocabulary, as_vocabulary
from returnn_tf.datasets.vocabulary.text_encoder import spread_indices

__all__ = ["TextDictDataset", "is_n_best"]

_FORMATS = {"single": "a text", "list_with_scores": "a list of (score, text)"}


class TextDictDataset(OnDemandDataset):
    """Key "data" is the text, or the best of a list. A list also gives "data_flat", "data_seq_lens" and "scores"."""

    def __init__(
        self,
        *,
        filename: PathLike,
        vocab: Vocabulary | Mapping[str, Any],
        item_format: str = "list_with_scores",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if item_format not in _FORMATS:
            raise unknown("item_format", item_format, _FORMATS)
        self.filename, self.item_format, self.vocab = require_file(filename), item_format, as_vocabulary(vocab)
        self.labels = dict.fromkeys(["data"] if item_format == "single" else ["data", "data_flat"], self.vocab.labels)
        self.encoders = {"data": self.vocab}
        self._to_ids = self._add_text_encoder("data", self.vocab, sample=self._sample_texts, derived_keys=["data_flat"])
        self.num_inputs = self.vocab.num_labels
        self.num_outputs = dict.fromkeys(self.labels, (self.num_inputs, 1))
        if item_format != "single":
            self.num_outputs |= {"data_seq_lens": (1, 1), "scores": (1, 1)}

    def is_data_sparse(self, key: str) -> bool:
        return key in self.labels

    def get_data_dtype(self, key: str) -> str:
        return "float32" if key == "scores" else "int32"

    @lazy
    def _items(self) -> list[tuple[str, Sequence[tuple[float, str]]]]:
        """Tags and their n-best lists. A single text counts as a list of one."""
        items, is_single = read_tag_dict(self.filename), self.item_format == "single"
        for tag, item in items.items():
            if not (isinstance(item, str) if is_single else is_n_best(item)):
                message = f"expected {_FORMATS[self.item_format]}, found {item!r:.60}."
                raise UserError(message, "Check 'item_format'.", f"file {str(self.filename)!r}, sequence {tag!r}")
        return [(tag, [(0.0, item)] if is_single else item) for tag, item in items.items()]

    def _sample_texts(self) -> list[str]:
        return [self._items[index][1][0][1] for index in spread_indices(len(self._items))]

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        if fast and "_items" not in vars(self):
            raise NotImplementedError(f"{self!r} has not read its file yet")
        return len(self._items)

    def corpus_tags(self, indices: np.ndarray) -> list[str]:
        return [self._items[index][0] for index in indices.tolist()]

    def _sort_lengths(self) -> np.ndarray:
        return np.array([sum(len(text) for _, text in n_best) for _, n_best in self._items], np.int64)

    def locate(self, index: int) -> str:
        return f"file {str(self.filename)!r}, {super().locate(index)}"

    def _read(self, indices: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        for index in indices:
            scores, texts = zip(*self._items[index][1], strict=True)
            with located(self.locate(index)):
                seqs = [self._to_ids(text, index) for text in texts]
            values = {
                "data": seqs[scores.index(max(scores))],
                "data_flat": list(itertools.chain.from_iterable(seqs)),
                "data_seq_lens": list(map(len, seqs)),
                "scores": scores,
            }
            yield {key: np.array(values[key], self.get_data_dtype(key)) for key in self.num_outputs}


def is_n_best(item: object) -> bool:
    """Whether this is a list of one or more (score, text)."""
    return isinstance(item, list) and bool(item) and all(map(_is_scored_text, item))


def _is_scored_text(entry: object) -> bool:
    match entry:
        case (numbers.Real(), str()):
            return True
    return False
