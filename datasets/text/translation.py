"""A parallel corpus: line n of the source file belongs to line n of the target file."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.files import PathLike, require_file, with_extension
from returnn_tf.base.text import split_words, trim
from returnn_tf.datasets.core.lazy import lazy
from returnn_tf.datasets.files.lists import read_seq_list
from returnn_tf.datasets.text.line_dataset import Labels, LineDataset
from returnn_tf.datasets.text.lines import Lines
from returnn_tf.datasets.vocabulary import Vocabulary

__all__ = ["TranslationDataset"]

_SIDES = {"data": "source", "classes": "target"}


class TranslationDataset(LineDataset):
    """The folder `path` holds source.POSTFIX and target.POSTFIX, gzipped or not, and source|target.vocab.pkl.

    `source_postfix` and `target_postfix` are text to append to each line. `search_without_reference` needs no target
    text, and `source_only` no target vocabulary either. `seq_list_file` lists the lines to take, counted from 0.
    """

    def __init__(
        self,
        path: PathLike,
        file_postfix: str,
        *,
        source_postfix: str = "",
        target_postfix: str = "",
        source_only: bool = False,
        search_without_reference: bool = False,
        unknown_label: str | Mapping[str, str | None] | None = None,
        seq_list_file: PathLike | None = None,
        use_cache_manager: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        unknown_labels = unknown_label if isinstance(unknown_label, Mapping) else dict.fromkeys(_SIDES, unknown_label)
        for key in unknown_labels.keys() - _SIDES.keys():
            raise unknown("data key in 'unknown_label'", key, _SIDES)
        self._vocabs = {
            key: Vocabulary(
                with_extension(Path(path, f"{_SIDES[key]}.vocab"), ".pkl"), unknown_label=unknown_labels.get(key)
            )
            for key in (["data"] if source_only else _SIDES)
        }
        self._paths = {
            key: _plain_or_gzipped(Path(path, f"{_SIDES[key]}.{file_postfix}"))
            for key in (["data"] if search_without_reference else self._vocabs)
        }
        self._postfixes = {"data": source_postfix, "classes": target_postfix}
        self.encoders = {key: _ending_with(vocab, self._postfixes[key]) for key, vocab in self._vocabs.items()}
        for key in self._paths:
            # Most postfixes are labels of their own. Any other is appended to the text.
            ending = self.encoders[key]
            append = None if ending else partial(_appended, self._postfixes[key])
            self._add_text_encoder(key, ending or self._vocabs[key], clean=append, sample=partial(self._sample, key))
        self._seq_list_file = seq_list_file
        self.labels = {key: vocab.labels for key, vocab in self._vocabs.items()}
        self.num_outputs = {key: (vocab.num_labels, 1) for key, vocab in self._vocabs.items()}
        self.num_inputs = self._vocabs["data"].num_labels

    def get_target_list(self) -> list[str]:
        return [key for key in self._paths if key != "data"]

    @lazy
    def _lines(self) -> dict[str, Lines]:
        lines = {key: Lines([path], skip_empty=False) for key, path in self._paths.items()}
        if len(set(counts := [len(side) for side in lines.values()])) > 1:
            message = f"it has {counts[1]} lines, but {str(self._paths['data'])!r} has {counts[0]}."
            raise UserError(message, where=f"file {str(self._paths['classes'])!r}")
        if not counts[0]:
            raise UserError("it holds no lines.", where=f"file {str(self._paths['data'])!r}")
        return lines

    @lazy
    def _num_source_words(self) -> np.ndarray:
        lines, postfix = self._lines["data"], self._postfixes["data"]
        return np.fromiter(
            (len(split_words(text + postfix)) for _, text in lines.each(np.arange(len(lines)))), np.int32
        )

    def _sample(self, key: str) -> Iterator[str]:
        return self._lines[key].sample()

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        if fast and "_lines" not in vars(self):
            raise NotImplementedError(f"{self!r} has not counted its lines yet")
        return len(self._lines["data"])

    def _sort_lengths(self) -> np.ndarray:
        return self._num_source_words

    def _order_of_epoch(self, epoch: int, num_seqs: int, get_lengths: Callable[[], np.ndarray]) -> np.ndarray:
        if not self._seq_list_file:
            return super()._order_of_epoch(epoch, num_seqs, get_lengths)
        with located(f"file {str(self._seq_list_file)!r}"):
            numbers = read_seq_list(self._seq_list_file)
            listed = self._indices_of_tags(
                [self.tag_prefix + number.removeprefix(self.tag_prefix) for number in numbers]
            )
        return self._epoch_sampler.shard_of_fixed_order(listed)

    def read_labels(self, indices: np.ndarray) -> dict[str, Labels]:
        return {key: self._encode(key, lines, indices) for key, lines in self._lines.items()}


def _appended(postfix: str, text: str) -> str:
    return text + postfix


def _ending_with(vocab: Vocabulary, postfix: str) -> Vocabulary | None:
    """One that appends `postfix` by itself. There is none if that would be glued to the last word, or is unknown."""
    if trim(postfix[:1]) or any(word not in vocab.ids for word in split_words(postfix)):
        return None
    vocab = copy.copy(vocab)
    vocab.seq_postfix = vocab.get_seq(postfix)
    return vocab


def _plain_or_gzipped(path: Path) -> Path:
    gzipped = with_extension(path, ".gz")
    return require_file(gzipped if gzipped.exists() and not path.exists() else path)
