"""The sequences that a caller hands to a model, as a dataset."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located, unknown
from returnn_tf.base.settings import Settings
from returnn_tf.datasets import BatchOptions, Vocabulary
from returnn_tf.datasets.sources.static import StaticDataset
from returnn_tf.engine.data import Source
from returnn_tf.network import ExternData
from returnn_tf.tensor import Template

__all__ = ["as_columns", "as_source"]

_DEFAULT_BATCH_SIZE = 5000


def as_columns(inputs: Mapping[str, Any], extern_data: ExternData) -> dict[str, list[Any]]:
    """For each data key, a list with an item for each sequence."""
    columns = {}
    for key, given in inputs.items():
        if key not in extern_data:
            raise unknown("data key", key, extern_data)
        if isinstance(given, str | bytes | Mapping | set) or not isinstance(given, Iterable):
            message = f"expected a list with an item for each sequence, got {given!r:.60}."
            raise UserError(message, f"For one sequence, write {key}=[...].", f"input {key!r}")
        columns[key] = list(given)
    if not columns:
        raise UserError("there is no input.", f"Give a list of sequences, as in {extern_data.default_input}=[...].")
    if len(set((counts := {key: len(column) for key, column in columns.items()}).values())) > 1:
        raise UserError(f"the inputs have different numbers of sequences: {counts}.")
    return columns


def as_source(
    columns: Mapping[str, list[Any]],
    templates: Mapping[str, Template],
    vocabulary_of: Callable[[str], Vocabulary],
    config: Config,
    batch_size: Any,
) -> Source:
    """The keys in `templates`, with text turned into labels. The feed checks their shapes, types and ranges."""
    needed = [key for key in templates if key not in ("seq_tag", "seq_idx")]
    if missing := [key for key in needed if key not in columns]:
        raise UserError(f"the network needs the data key {missing[0]!r}.", f"Add {missing[0]}=[...] to the call.")
    keys = needed or list(columns)
    rows = zip(*(_arrays(key, columns[key], templates.get(key), vocabulary_of) for key in keys), strict=True)
    dataset = StaticDataset([dict(zip(keys, row, strict=True)) for row in rows], name="input")
    settings = config.settings
    batch_size = batch_size or (settings.batch_size if settings.is_set(Settings.batch_size) else _DEFAULT_BATCH_SIZE)
    with located("the config"):
        options = BatchOptions(batch_size=batch_size, max_seqs=settings.max_seqs)
    return Source("input", dataset, options, prefetch=False)


def _arrays(
    key: str, items: list[Any], template: Template | None, vocabulary_of: Callable[[str], Vocabulary]
) -> list[np.ndarray]:
    arrays = []
    for index, item in enumerate(items):
        with located(f"input {key!r}, sequence {index}"):
            if template and template.dtype != "string" and isinstance(item, str | os.PathLike):
                if not (template.sparse_dim and isinstance(item, str)):
                    hint = "To read audio files, give a dataset to forward_dataset or search_dataset."
                    raise UserError(f"expected an array of numbers, got {item!r:.60}.", hint)
                item = np.array(vocabulary_of(key).get_seq(item), template.dtype)
            arrays.append(_array(item, template))
    return arrays


def _array(item: Any, template: Template | None) -> np.ndarray:
    try:
        array = np.asarray(item)
    except ValueError as error:  # Its rows differ in length.
        raise UserError(f"it is no array: {error}") from error
    if template and template.dtype != "string":
        if array.dtype.kind not in "biuf":
            raise UserError(f"expected an array of numbers, got {item!r:.60}.")
        if array.shape == (0,):  # An empty list says nothing of its frames.
            return np.zeros([0, *(dim.size or 0 for dim in template.dims[2:])], template.dtype)
    return array
