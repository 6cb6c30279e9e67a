"""Make a dataset from what a config says about it."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.registry import check_options
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.options import constructor_options

__all__ = ["MODULES", "get_dataset_class", "init_dataset"]

MODULES = {
    "HDFDataset": "hdf",
    "NextGenHDFDataset": "hdf",
    "LmDataset": "text.lm",
    "TranslationDataset": "text.translation",
    "TextDictDataset": "text.text_dict",
    "HuggingFaceDataset": "sources.huggingface",
    "MapDatasetWrapper": "sources.map_style",
    "StaticDataset": "sources.static",
    "NumpyDumpDataset": "sources.numpy_dump",
    "CopyTaskDataset": "synthetic.tasks",
    "Task12AXDataset": "synthetic.tasks",
    "TaskEpisodicCopyDataset": "synthetic.tasks",
    "TaskNumberBaseConvertDataset": "synthetic.tasks",
    "TaskVariableAssignmentDataset": "synthetic.tasks",
    "TaskXmlModelingDataset": "synthetic.tasks",
    "DummyDataset": "synthetic.dummy",
    "DummyDatasetMultipleDataKeys": "synthetic.dummy",
    "DummyDatasetMultipleSequenceLength": "synthetic.dummy",
    "AnythingDataset": "synthetic.anything",
    "AudioFileDataset": "audio",
    "LibriSpeechCorpus": "audio",
    "OggZipDataset": "audio",
    "ExternSprintDataset": "rasr",
    "SprintCacheDataset": "rasr",
    "CombinedDataset": "combinators",
    "ConcatDataset": "combinators",
    "ConcatSeqsDataset": "combinators",
    "DistributeFilesDataset": "combinators",
    "MetaDataset": "combinators",
    "MultiEpochDataset": "combinators",
    "MultiProcDataset": "combinators",
    "VariableDataset": "combinators",
    "PostprocessingDataset": "combinators.postprocessing",
}
"""For each class that a config can name, its module in `returnn_tf.datasets`.

A module is imported on first use, since some need optional packages or are slow to load.
"""


def get_dataset_class(name: object) -> type[Dataset]:
    """The class that the key "class" of a dataset's dict stands for.

    Args:
        name: The name of a built-in class in any letter case, that of a subclass of `Dataset` that has been defined, or
            such a class itself.

    Raises:
        UserError: If there is no such class.

    Example:
        >>> from returnn_tf.datasets import get_dataset_class
        >>> get_dataset_class("lmdataset").__name__
        'LmDataset'
    """
    if isinstance(name, type) and issubclass(name, Dataset):
        return name
    for known, module in MODULES.items():
        if known.lower() == str(name).lower():
            return getattr(importlib.import_module(f".{module}", "returnn_tf.datasets"), known)
    own = {cls.__name__: cls for cls in _subclasses(Dataset) if not cls.__module__.startswith("returnn_tf.")}
    if str(name) not in own:
        raise unknown("dataset class", name, [*MODULES, *own])
    return own[str(name)]


def init_dataset(
    spec: Any, *, name: str = "dataset", defaults: Mapping[str, Any] | None = None, parent: Dataset | None = None
) -> Dataset:
    """Make a dataset from its description in a config.

    Args:
        spec: A dict with "class" and that class's options, HDF file names joined by commas, a `Dataset`, or a function
            that returns one of these.
        name: What messages call the dataset, unless it has a name of its own.
        defaults: Values for the options that the class has and the dict leaves out.
        parent: The dataset that wraps this one. Its seed offset and shard are defaults, and audio gets its sample rate.

    Returns:
        The dataset. `init_seq_order` starts an epoch of it.

    Raises:
        UserError: For an unknown class or option, a bad value, or a file that cannot be read.

    Example:
        >>> from returnn_tf.datasets import init_dataset
        >>> dataset = init_dataset({"class": "DummyDataset", "input_dim": 2, "output_dim": 3, "num_seqs": 4})
        >>> _ = dataset.init_seq_order(epoch=1)
        >>> dataset.num_seqs, dataset.get_data_keys()
        (4, ['data', 'classes'])
    """
    with located(f"dataset {name!r}"):
        if callable(spec) and not isinstance(spec, Dataset):
            spec = spec()
        if isinstance(spec, str | os.PathLike):
            spec = {"class": "HDFDataset", "files": [file.strip() for file in os.fspath(spec).split(",")]}
        dataset = spec if isinstance(spec, Dataset) else _construct(spec, {**_inherited(parent), **(defaults or {})})
        if dataset.name == "dataset":
            dataset.name = name
        if parent is not None:
            dataset.rate_choice.follow(parent.rate_choice)
        dataset.initialize()
        return dataset


def _inherited(parent: Dataset | None) -> dict[str, Any]:
    if parent is None:
        return {}
    options = "random_seed_offset", "_num_shards", "_shard_index", "_inner_defaults"
    return parent._inner_defaults | {option: getattr(parent, option) for option in options}


def _construct(spec: object, defaults: Mapping[str, Any]) -> Dataset:
    if not isinstance(spec, Mapping) or "class" not in spec:
        raise UserError(
            f"expected a dict with the key 'class', not {spec!r:.80}.",
            "For example: {'class': 'HDFDataset', 'files': ['train.hdf']}",
        )
    options = dict(spec)
    dataset_class = get_dataset_class(options.pop("class"))
    accepted = constructor_options(dataset_class)
    options = {option: value for option, value in defaults.items() if option in accepted} | options
    check_options(options, accepted)
    return dataset_class(**options)


def _subclasses(cls: type[Dataset]) -> Iterator[type[Dataset]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
