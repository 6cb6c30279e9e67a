"""Text for language models: a sequence for each line."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike
from returnn_tf.datasets.core.lazy import lazy
from returnn_tf.datasets.core.options import file_names, refuse_if_set, whole_number
from returnn_tf.datasets.core.ordered import OrderedDataset
from returnn_tf.datasets.core.ragged import offsets
from returnn_tf.datasets.files.lists import read_seq_list
from returnn_tf.datasets.text.cleaners import get_post_processor
from returnn_tf.datasets.text.line_dataset import Labels, LineDataset
from returnn_tf.datasets.text.lines import Lines
from returnn_tf.datasets.text.orthography import SymbolEncoder, SymbolTable, id_of
from returnn_tf.datasets.vocabulary import Vocabulary, as_vocabulary

__all__ = ["LmDataset"]

_log = logging.getLogger(__name__)

_File = PathLike | Callable[[], PathLike | None] | None
_Files = PathLike | Sequence[PathLike]


class LmDataset(LineDataset):
    """The key "data" holds a line's labels, and "delayed" the same, shifted right behind a start symbol.

    One of `orth_vocab`, `orth_symbols_file` and `orth_symbols_map_file` gives the labels. The options about words and
    symbols belong to the last two. The corpus is first read when an epoch needs it.
    """

    def __init__(
        self,
        corpus_file: _Files | Callable[[], _Files],
        *,
        skip_empty_lines: bool = True,
        seq_list_file: _Files | None = None,
        tag_prefix: str | None = None,
        orth_post_process: Any = None,
        orth_vocab: Vocabulary | Mapping[str, Any] | None = None,
        orth_symbols_file: _File = None,
        orth_symbols_map_file: _File = None,
        orth_replace_map_file: _File = None,
        word_based: bool = False,
        word_end_symbol: str | None = None,
        seq_end_symbol: str | None = "[END]",
        parse_orth_opts: Mapping[str, Any] | None = None,
        unknown_symbol: str | None = "[UNKNOWN]",
        auto_replace_unknown_symbol: bool = False,
        log_auto_replace_unknown_symbols: int = 10,
        error_on_invalid_seq: bool = True,
        log_skipped_seqs: int = 10,
        add_delayed_seq_data: bool = False,
        delayed_seq_data_start_symbol: str = "[START]",
        dtype: str | None = None,
        use_cache_manager: bool = False,
        phone_info: Any = None,
        add_random_phone_seqs: int = 0,
        _debug_limit_line_count: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        refuse_if_set(phone_info=phone_info, add_random_phone_seqs=add_random_phone_seqs)
        self.tag_prefix = tag_prefix or self.tag_prefix
        self._corpus_file, self._seq_list_file, self._skip_empty_lines = corpus_file, seq_list_file, skip_empty_lines
        self._line_limit = whole_number("_debug_limit_line_count", _debug_limit_line_count)
        self._is_partition_scaled = False
        self._skips_invalid, self._max_logged_skips = not error_on_invalid_seq, _log_limit(log_skipped_seqs)
        clean = get_post_processor(orth_post_process) if orth_post_process else None

        table = SymbolTable(
            symbols_file=_called(orth_symbols_file),
            map_file=_called(orth_symbols_map_file),
            replace_file=_called(orth_replace_map_file),
            word_based=word_based,
            word_end=word_end_symbol,
            seq_end=seq_end_symbol,
            split_options=parse_orth_opts or {},
            unknown=unknown_symbol,
            replaces_unknown=auto_replace_unknown_symbol,
            max_logged=_log_limit(log_auto_replace_unknown_symbols),
        )
        self.orth_vocab = _vocabulary(orth_vocab, table)
        encoder = self.orth_vocab or table.encoder()
        text_encoder = self._add_text_encoder(
            "data", encoder, clean=clean, sample=self._sample_texts, derived_keys=["delayed"]
        )
        if isinstance(encoder, SymbolEncoder):
            encoder.on_removed = text_encoder.count_left_out
        if add_delayed_seq_data:
            self._start_id = id_of(encoder.ids, "delayed_seq_data_start_symbol", delayed_seq_data_start_symbol)
        self._describe_keys(["data", "delayed"] if add_delayed_seq_data else ["data"], encoder.labels, dtype)

    def _describe_keys(self, keys: list[str], labels: list[str], dtype: str | None) -> None:
        self.dtype = _label_dtype(dtype, len(labels))
        self.encoders = {"data": self.orth_vocab} if self.orth_vocab else {}
        self.labels = dict.fromkeys(keys, labels)
        self.num_inputs = len(labels)
        self.num_outputs = dict.fromkeys(keys, (len(labels), 1))

    def get_data_keys(self) -> list[str]:
        return list(self.num_outputs)

    def get_target_list(self) -> list[str]:
        return ["data"]

    def get_data_dtype(self, key: str) -> str:
        return self.dtype

    # The corpus

    @lazy
    def _lines(self) -> Lines:
        with located(f"dataset {self.name!r}"):
            paths = file_names(_called(self._corpus_file), "corpus_file")
            lines = Lines(paths, skip_empty=self._skip_empty_lines, limit=self._line_limit)
            if not len(lines):
                raise UserError("it holds no lines.", where=f"file {str(paths[0])!r}")
        if len(lines) < lines.estimated_total and not self._is_partition_scaled:
            self._is_partition_scaled = True
            self.partition_epoch = max(self.partition_epoch * len(lines) // lines.estimated_total, 1)
            message = "Dataset %r: the debug limit leaves %d of about %d lines, so partition_epoch is now %d."
            _log.warning(message, self.name, len(lines), lines.estimated_total, self.partition_epoch)
        return lines

    @lazy
    def _listed_tags(self) -> list[str]:
        paths = file_names(self._seq_list_file, "seq_list_file")
        counts = self._lines.counts if len(paths) > 1 else [len(self._lines)]
        if len(paths) != len(counts):
            raise UserError(f"there are {len(paths)} files in 'seq_list_file', but {len(counts)} in 'corpus_file'.")
        all_tags = []
        for path, count in zip(paths, counts, strict=True):
            tags = read_seq_list(path)[: self._line_limit if len(paths) == len(self._lines.counts) else None]
            if len(tags) != count:
                raise UserError(f"it has {len(tags)} tags for {count} lines of text.", where=f"file {str(path)!r}")
            all_tags += tags
        return all_tags

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        if fast and "_lines" not in vars(self):
            raise NotImplementedError(f"{self!r} has not counted its lines yet")
        return len(self._lines)

    def _sort_lengths(self) -> np.ndarray:
        return self._lines.num_bytes

    def corpus_tags(self, indices: np.ndarray) -> list[str]:
        if self._seq_list_file:
            return [self._listed_tags[index] for index in indices.tolist()]
        return super().corpus_tags(indices)

    def _indices_of_tags(self, tags: Sequence[str]) -> np.ndarray:
        return OrderedDataset._indices_of_tags(self, tags) if self._seq_list_file else super()._indices_of_tags(tags)

    # Labels

    def _sample_texts(self) -> Iterator[str]:
        return self._lines.sample()

    def read_labels(self, indices: np.ndarray) -> dict[str, Labels]:
        data = self._encode("data", self._lines, indices)
        if "delayed" not in self.num_outputs:
            return {"data": data}
        delayed = np.roll(data.ids, 1)
        delayed[offsets(data.lengths)[:-1][data.lengths > 0]] = self._start_id
        return {"data": data, "delayed": Labels(delayed, data.lengths)}

    def _order_of_epoch(self, epoch: int, num_seqs: int, get_lengths: Callable[[], np.ndarray]) -> np.ndarray:
        order = super()._order_of_epoch(epoch, num_seqs, get_lengths)
        return self._without_invalid(order) if self._skips_invalid else order

    def _without_invalid(self, order: np.ndarray) -> np.ndarray:
        """Encodes the whole epoch once in advance, so that its length is known."""
        invalid = []
        for index, text in self._lines.each(order):
            try:
                self._text_encoders["data"].encode(text, index)
            except UserError as error:
                invalid.append(index)
                if len(invalid) <= self._max_logged_skips:
                    _log.info("Skipping the %s: %s", self.locate(index), error.message)
        if invalid:
            _log.warning(
                "Dataset %r: skipping %d of %d lines for unknown symbols.", self.name, len(invalid), len(order)
            )
        return order[~np.isin(order, invalid)]


def _called(value: Any) -> Any:
    return value() if callable(value) else value


def _log_limit(option: int) -> float:
    return math.inf if option is True else option


def _vocabulary(option: Vocabulary | Mapping[str, Any] | None, table: SymbolTable) -> Vocabulary | None:
    if sum(map(bool, (option, table.symbols_file, table.map_file))) != 1:
        raise UserError("it needs exactly one of 'orth_vocab', 'orth_symbols_file' and 'orth_symbols_map_file'.")
    if option and (table.replace_file or table.split_options or table.replaces_unknown or table.word_end):
        raise UserError(
            "'orth_vocab' does not go with 'orth_replace_map_file', 'parse_orth_opts', 'word_end_symbol' or "
            "'auto_replace_unknown_symbol'.",
            "Use the options of the vocabulary, or 'orth_post_process'.",
        )
    return as_vocabulary(option) if option else None


def _label_dtype(dtype: str | None, num_labels: int) -> str:
    dtype = dtype or ("int8" if num_labels <= 2**7 else "uint8" if num_labels <= 2**8 else "int32")
    if dtype not in np.sctypeDict or np.dtype(dtype).kind not in "iu" or np.iinfo(dtype).max < num_labels - 1:
        raise UserError(f"the dtype {dtype!r} cannot hold the ids of {num_labels} labels.", "Use 'int32'.")
    return dtype
