"""A dataset of the Hugging Face library `datasets`, from the hub, a local folder or Arrow files."""

from __future__ import annotations

import importlib
import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.datasets.core.formatted import FormattedDataset
from returnn_tf.datasets.core.lazy import lazy
from returnn_tf.datasets.core.options import file_names
from returnn_tf.datasets.core.sample_rates import RateChoice, count_by_rate

__all__ = ["HuggingFaceDataset"]

_ROWS_PER_READ = 64


class HuggingFaceDataset(FormattedDataset):
    """`data_format` names the columns that become data keys, and describes each as an entry of `extern_data` does.

    `dataset_opts` is a dict for `load_dataset`, a folder of `save_to_disk`, a list of Arrow files, a dataset, or a
    function that returns one of these. Then `map_func`, `rename_columns` and `cast_columns` apply, in this order.
    """

    def __init__(
        self,
        dataset_opts: Any,
        *,
        data_format: Mapping[str, Mapping[str, Any]],
        map_func: Callable[[Any], Any] | None = None,
        rename_columns: Mapping[str, str] | None = None,
        cast_columns: Mapping[str, Mapping[str, Any]] | None = None,
        seq_tag_column: str | None = "id",
        sorting_seq_len_column: str | None = None,
        sorting_seq_len_column_data: str | None = None,
        use_file_cache: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(data_format, **options)
        self._source, self._map, self._renames, self._casts = dataset_opts, map_func, rename_columns, cast_columns
        self._tag_column = seq_tag_column
        self._audio_features: dict[str, Any] = {}
        self._length_column, self._measured_column = sorting_seq_len_column, sorting_seq_len_column_data
        self.rate_choice = RateChoice(None, self._count_by_rate, lambda: bool(self._audio_key))

    def get_target_list(self) -> list[str]:
        return self.get_data_keys()

    @lazy
    def _table(self) -> Any:
        library = _import_library()
        table = _load(library, self._source() if callable(self._source) else self._source)
        table = self._map(table) if self._map else table
        _require_columns(table, *self._renames or ())
        table = table.rename_columns(dict(self._renames or {}))
        _require_columns(table, *self._formats, *self._casts or ())
        _require_columns(table, self._tag_column, self._length_column, self._measured_column)
        for column, feature in (self._casts or {}).items():
            table = table.cast_column(column, library.Features.from_dict({column: feature})[column])
        table = self._without_decoding(table, library)
        for key in self._formats:
            feature = getattr(table.features[key], "feature", table.features[key])
            if isinstance(feature, library.ClassLabel):
                self.labels.setdefault(key, list(feature.names))
        return table

    def _without_decoding(self, table: Any, library: Any) -> Any:
        """The library needs PyTorch to decode audio. So it gives the files, and `_rows` decodes them."""
        self._audio_features = {
            column: feature
            for column, feature in table.features.items()
            if isinstance(feature, library.Audio) and feature.decode
        }
        for column in self._audio_features:
            table = table.cast_column(column, library.Audio(decode=False))
        return table

    @lazy
    def _tags(self) -> list[str]:
        return list(map(str, self._table.with_format(None)[self._tag_column][:]))

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        if fast and "_table" not in vars(self):
            raise NotImplementedError(f"{self!r} is not loaded yet")
        return self._table.num_rows

    def corpus_tags(self, indices: np.ndarray) -> list[str]:
        return [self._tags[index] if self._tag_column else f"seq-{index}" for index in indices.tolist()]

    def _sort_lengths(self) -> np.ndarray:
        if self._length_column:
            return np.array(self._table.with_format(None)[self._length_column][:], np.float64)
        if not self._measured_column:
            hint = "Set 'sorting_seq_len_column' or 'sorting_seq_len_column_data', or the seq_ordering 'default'."
            raise UserError(f"the seq_ordering {self.seq_ordering!r} needs lengths.", hint)
        rows = self._rows(np.arange(self._table.num_rows), [self._measured_column])
        return np.array([len(_unwrapped(value)) for (value,) in rows], np.int64)

    def _rows(self, indices: np.ndarray, columns: list[str]) -> Iterator[tuple[Any, ...]]:
        table = self._table.select_columns(columns).with_format("numpy")
        for start in range(0, len(indices), _ROWS_PER_READ):
            rows = indices[start : start + _ROWS_PER_READ].tolist()
            block = table[rows]
            for offset, index in enumerate(rows):
                yield tuple(self._cell(block[column][offset], column, index) for column in columns)

    def _cell(self, value: Any, column: str, index: int) -> Any:
        if column not in self._audio_features:
            return value
        with located(f"{self.locate(index)}, key {column!r}"):
            return _decoded(value, self._audio_features[column])

    def _read(self, indices: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        for index, values in zip(indices, self._rows(indices, list(self._formats)), strict=True):
            cells = dict(zip(self._formats, values, strict=True))
            if key := self._audio_key:
                with located(f"{self.locate(index)}, key {key!r}"):
                    mono = len(self._formats[key].shape) == 1
                    cells[key] = _converted_audio(cells[key], self.rate_choice.rate(), mono=mono)
            yield self._converted(index, {key: _unwrapped(cell) for key, cell in cells.items()})

    @lazy
    def _audio_key(self) -> str | None:
        """The column of decoded audio that gets the model's sample rate. Of several, it is the first."""
        keys = [key for key, form in self._formats.items() if form.dtype.startswith("float")]
        first_row = next(self._rows(np.arange(min(self._table.num_rows, 1)), keys), ()) if keys else ()
        return next((key for key, cell in zip(keys, first_row, strict=False) if _sample_rate(cell)), None)

    def _count_by_rate(self) -> dict[int, float]:
        def rate_of(index: int) -> int:
            return _sample_rate(*next(self._rows(np.array([index]), [str(self._audio_key)])))

        return count_by_rate(self._table.num_rows, rate_of)


def _decoded(cell: Any, feature: Any) -> dict[str, Any]:
    """A file's `bytes` or `path` as the library would decode it: at the column's rate, with the channels first."""
    from returnn_tf.datasets.audio.decoding import decode  # needs the extra "audio"
    from returnn_tf.datasets.audio.utterances import open_local

    if not cell or not (cell["bytes"] or cell["path"]):
        raise UserError("this row has no audio.")
    if getattr(feature, "stream_index", None):
        raise UserError("'stream_index' of an audio column is not implemented.")
    channels = 1 if getattr(feature, "mono", False) else getattr(feature, "num_channels", None)
    with io.BytesIO(cell["bytes"]) if cell["bytes"] else open_local(str(cell["path"])) as file:
        samples, rate = decode(file, feature.sampling_rate, mono=channels == 1)
    if channels not in (None, samples.size // len(samples)):
        raise UserError(f"converting audio to the column's 'num_channels', {channels}, is not implemented.")
    return {"array": samples.T, "sampling_rate": rate}


def _sample_rate(cell: Any) -> int:
    """0 for a cell that holds no decoded audio."""
    if isinstance(cell, Mapping) and {"array", "sampling_rate"} <= {*cell}:
        return int(cell["sampling_rate"])
    return 0


def _converted_audio(cell: Any, rate: int | None, *, mono: bool) -> Any:
    """The library puts the channels first."""
    samples, own_rate = _unwrapped(cell), _sample_rate(cell)
    if not own_rate or (own_rate == rate and not (mono and np.ndim(samples) > 1)):
        return samples
    from returnn_tf.datasets.audio.samples import Audio, converted  # needs the extra "audio"

    return converted([Audio(np.asarray(samples, np.float32).T, own_rate)], rate, mono=mono).samples.T


def _unwrapped(value: Any) -> Any:
    """The samples of an audio cell, or if it is not decoded, its bytes. Other values stay as they are."""
    return value.get("array", value.get("bytes", value)) if isinstance(value, Mapping) else value


def _require_columns(table: Any, *columns: str | None) -> None:
    for column in columns:
        if column and column not in table.column_names:
            raise unknown("column", column, table.column_names)


def _load(library: Any, source: Any) -> Any:
    try:
        if isinstance(source, Mapping) and not isinstance(source, library.DatasetDict):
            source = library.load_dataset(**source)
        elif isinstance(source, str | os.PathLike) and not os.path.isfile(source):
            source = library.load_from_disk(os.fspath(source))
        elif isinstance(source, str | os.PathLike | list | tuple):
            parts = [library.Dataset.from_file(os.fspath(path)) for path in file_names(source, "dataset_opts")]
            source = library.concatenate_datasets(parts)
    except (OSError, ValueError, library.exceptions.DatasetsError) as error:
        raise UserError(f"cannot load {source!r:.200}: {error.__cause__ or error}") from error
    if not isinstance(source, library.Dataset):
        raise UserError(f"'dataset_opts' gives a {type(source).__name__}, not one dataset.", "Choose a 'split'.")
    return source


def _import_library() -> Any:
    """In a checkout, our own source folder `datasets` can come first on the path and hide the library."""
    ours, path = Path(__file__).resolve().parents[1], sys.path
    if (hidden := sys.modules.get("datasets")) and Path(hidden.__file__ or "").resolve().parent == ours:
        del sys.modules["datasets"]
    sys.path = [entry for entry in path if Path(entry, "datasets").resolve() != ours]
    try:
        return importlib.import_module("datasets")
    except ImportError as error:
        hint = "pip install 'returnn-tf[huggingface]'"
        raise UserError(f"HuggingFaceDataset cannot import the library 'datasets': {error}.", hint) from error
    finally:
        sys.path = path
