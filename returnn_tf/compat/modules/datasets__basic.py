"""`returnn.datasets.basic`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from returnn_tf import datasets
from returnn_tf.datasets import Dataset, DatasetSeq, get_dataset_class
from returnn_tf.datasets.core.options import dims_and_ranks as convert_data_dims

__all__ = ["Dataset", "DatasetSeq", "convert_data_dims", "get_dataset_class", "init_dataset"]


def init_dataset(
    kwargs: Any,
    extra_kwargs: Mapping[str, Any] | None = None,
    default_kwargs: Mapping[str, Any] | None = None,
    *,
    parent_dataset: Dataset | None = None,
) -> Dataset:
    """Options in `extra_kwargs` replace those in the dict `kwargs`, and `default_kwargs` fill its gaps."""
    spec = kwargs() if callable(kwargs) and not isinstance(kwargs, Dataset) else kwargs
    extra = dict(extra_kwargs or {})
    spec = {**spec, **extra} if isinstance(spec, Mapping) else spec
    return datasets.init_dataset(spec, defaults={**(default_kwargs or {}), **extra}, parent=parent_dataset)
