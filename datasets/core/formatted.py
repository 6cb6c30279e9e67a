"""The base of corpora whose data keys the config describes, because the source does not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.datasets.core.on_demand import OnDemandDataset
from returnn_tf.datasets.core.sequence import fits_dtype
from returnn_tf.datasets.vocabulary import as_vocabulary

__all__ = ["FormattedDataset"]


class FormattedDataset(OnDemandDataset):
    """`formats` describes each data key as an entry of `extern_data` does."""

    def __init__(self, formats: Mapping[str, Mapping[str, Any]], /, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(formats, Mapping) or not formats:
            raise UserError(f"expected a dict of data key to format, not {formats!r:.60}.")
        self._formats = {}
        for key, description in formats.items():
            with located(f"the format of {key!r}"):
                check_options(description, keyword_options(_Format))
                self._formats[key] = _Format(**description)
        self.num_outputs = {key: (form.dim or 1, len(form.shape)) for key, form in self._formats.items()}
        self.encoders = {key: form.vocab for key, form in self._formats.items() if form.vocab}
        self.labels = {key: vocab.labels for key, vocab in self.encoders.items()}
        for key, vocab in self.encoders.items():
            self._add_text_encoder(key, vocab)

    def get_data_keys(self) -> list[str]:
        return list(self._formats)

    def get_data_shape(self, key: str) -> list[int | None]:
        return list(self._formats[key].shape[1:])

    def is_data_sparse(self, key: str) -> bool:
        return self._formats[key].sparse

    def get_data_dtype(self, key: str) -> str:
        return self._formats[key].dtype

    def _converted(self, index: int, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The values of the sequence with this corpus index, as arrays of their formats."""
        data = {}
        for key, form in self._formats.items():
            with located(f"{self.locate(index)}, key {key!r}"):
                if key not in values:
                    raise unknown("data key", key, values)
                if isinstance(values[key], str) and form.vocab and form.dtype != "string":
                    data[key] = np.array(self._text_encoders[key](str(values[key]), index), form.dtype)
                else:
                    data[key] = form.convert(values[key])
        return data


class _Format:
    """What one sequence of a data key is. By default it has a time axis, and unless it is sparse, `dim` features."""

    def __init__(
        self,
        *,
        dtype: str | None = None,
        shape: tuple[int | None, ...] | None = None,
        dim: int | None = None,
        sparse: bool | None = None,
        vocab: Any = None,
    ) -> None:
        self.vocab = as_vocabulary(vocab) if vocab else None
        self.sparse = bool(vocab) if sparse is None else sparse
        self.dtype = dtype or ("int32" if self.sparse else "float32")
        self.shape = tuple(shape) if shape is not None else (None,) if self.sparse or not dim else (None, dim)
        self.dim = dim or (self.vocab.num_labels if self.vocab else None if self.sparse else [None, *self.shape][-1])

    def convert(self, value: Any) -> np.ndarray:
        if isinstance(value, str) and self.dtype == "string":
            return np.array(str(value), object)
        array = np.frombuffer(value, self.dtype) if isinstance(value, bytes) else np.asarray(value)
        is_number = array.dtype.kind in "biuf" and self.dtype != "string"
        if array.ndim != len(self.shape) or not is_number or not fits_dtype(array, np.dtype(self.dtype)):
            hint = "Correct the key's format. Text needs the dtype 'string' or a 'vocab'."
            raise UserError(f"cannot read {value!r:.60} as {self.dtype} of shape {self.shape}.", hint)
        return array.astype(self.dtype, copy=False)
