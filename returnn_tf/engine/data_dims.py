"""A config without `extern_data` leaves it to its training set to describe the data; a `vocab` gives its classes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located
from returnn_tf.datasets import Dataset
from returnn_tf.datasets.core.from_config import config_dataset
from returnn_tf.datasets.vocabulary import as_vocabulary
from returnn_tf.tensor import Dim

__all__ = ["complete_data_dims"]


def complete_data_dims(config: Config) -> None:
    """Set `extern_data` or `num_outputs`, if the config describes the data in part or not at all."""
    if (
        config.settings.get_model
        and isinstance(given := config.settings.extern_data, Mapping)
        and any(map(_has_only_vocab, given.values()))
    ):
        config.set("extern_data", {key: _with_classes(key, entry) for key, entry in given.items()})
    train, inputs, outputs = config.settings.train, config.settings.num_inputs, config.settings.num_outputs
    if not train or config.settings.extern_data or isinstance(outputs, Mapping) or (inputs and outputs):
        return
    if isinstance(train, str) and ":" not in train:
        _complete_from_files(config, train)
    elif not inputs and not outputs:
        dataset = config_dataset(config, "train")
        config.set("extern_data", {key: _described(dataset, key) for key in dataset.get_data_keys()})
        dataset.finish_epoch(free_resources=True)


def _has_only_vocab(entry: Any) -> bool:
    """Whether nothing but its vocabulary says that an entry of `extern_data` holds labels."""
    return (
        isinstance(entry, Mapping) and bool(entry.get("vocab")) and not entry.keys() & {"sparse_dim", "sparse", "dim"}
    )


def _with_classes(key: str, entry: Any) -> Any:
    """The dim goes into the config, since `get_model` reads it there and needs the same one as the data has."""
    if not _has_only_vocab(entry):
        return entry
    with located(f"extern_data[{key!r}]"):
        return {**entry, "sparse_dim": Dim(as_vocabulary(entry["vocab"]).num_labels, name="vocab")}


def _described(dataset: Dataset, key: str) -> dict[str, Any]:
    shape, dtype = (None, *dataset.get_data_shape(key)), dataset.get_data_dtype(key)
    return {"shape": shape, "dim": dataset.get_data_dim(key), "sparse": dataset.is_data_sparse(key), "dtype": dtype}


def _complete_from_files(config: Config, train: str) -> None:
    """The oldest configs name HDF files, and may give one of the two sizes."""
    dims = dict(config_dataset(config, "train").num_outputs)
    for option, key in {"num_inputs": "data", "num_outputs": config.settings.target}.items():
        if key in dims and (given := config.settings[option]) and int(given) != dims[key][0]:
            raise UserError(
                f"it is {given}, but {key!r} has {dims[key][0]} in {train!r}.", where=f"config key {option!r}"
            )
    config.set("num_outputs", dims)
