"""Hold all datasets of a task to the labels that the model is trained with."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located
from returnn_tf.datasets import Dataset, HDFDataset
from returnn_tf.datasets.core.labels import require_same_labels
from returnn_tf.datasets.vocabulary import as_vocabulary
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.network import ExternData

__all__ = ["ModelLabels"]

_VOCABULARY_OPTIONS = {"classes": ["targets"], "data": ["orth_vocab", "vocab"]}
"""For each data key, the options by which dataset classes take its vocabulary."""


class ModelLabels:
    """What the ids of each data key mean: by the `vocab` in `extern_data`, and by the training set.

    Training notes its set's labels in each checkpoint. For a `checkpoint` without them, the config has to tell.
    """

    def __init__(self, config: Config, checkpoint: Checkpoint | None) -> None:
        self._config, self._checkpoint = config, checkpoint
        self._known: dict[str, tuple[Sequence[str], str]] = {}  # the labels of each key, and where they are from
        self._recorded: dict[str, Sequence[str]] | None = None
        self._training_set: Dataset | None = None

    def train_on(self, dataset: Dataset) -> None:
        """From now on, this one's labels count. A stage of pretraining may bring another."""
        self._known, self._training_set = {}, dataset

    def record(self, keys: Iterable[str]) -> dict[str, list[str]]:
        """What to note in a checkpoint: the training set's labels of those `keys` that have some."""
        labels = self._training_set.labels if self._training_set is not None else {}
        return {key: [str(label) for label in labels[key]] for key in keys if labels.get(key)}

    def recorded(self) -> Mapping[str, Sequence[str]]:
        """The labels that the checkpoint was trained with, by data key."""
        if self._recorded is None:
            self._recorded = {}
            with suppress(UserError):  # Using a model does not need the file that has them.
                self._recorded |= self._checkpoint.notes().get("labels", {}) if self._checkpoint else {}
        return self._recorded

    def known(self, key: str, extern_data: ExternData) -> Sequence[str]:
        """The labels of a data key as far as they can be told without opening a dataset, or else none."""
        labels = self.recorded().get(key) or _declared_labels(extern_data, key)
        return labels or _configured_labels(self._config.settings.train, "data" if key == "delayed" else key)

    def check(self, name: str, dataset: Dataset, extern_data: ExternData, keys: Iterable[str]) -> None:
        """Refuse the dataset `name` if its labels differ: those of `keys`, and those that name the model's output."""
        origin = f"the dataset {name!r}"
        for key in sorted({*keys, extern_data.default_target} & set(extern_data)):
            if labels := dataset.labels.get(key):
                known, known_from = self._known[key] = self._known.get(key) or self._first_labels(key, labels, origin)
                with located(f"dataset {name!r}"):
                    require_same_labels(key, known, labels, f"{known_from} and {origin}")
                    declared = _declared_labels(extern_data, key)
                    require_same_labels(key, declared, labels, f"the 'vocab' in extern_data and {origin}")

    def _first_labels(self, key: str, labels: Sequence[str], origin: str) -> tuple[Sequence[str], str]:
        """Those of the training set if they are known, and otherwise the first that the task meets."""
        if self._training_set is not None:
            return labels, origin
        if self._checkpoint and key in self.recorded():
            return self.recorded()[key], f"the checkpoint {self._checkpoint.prefix!r}"
        trained = _configured_labels(self._config.settings.train, key)
        return (trained, "the dataset 'train'") if trained else (labels, origin)


def _declared_labels(extern_data: ExternData, key: str) -> Sequence[str]:
    dim = extern_data[key].sparse_dim
    given = extern_data.vocabs.get(key) or (dim and dim.vocab)
    with suppress(UserError):  # A task that needs the vocabulary reports what is wrong with it.
        return as_vocabulary(given).labels
    return ()


def _configured_labels(spec: Any, key: str) -> Sequence[str]:
    """The labels of the dataset `spec`, as far as its first HDF file or its vocabulary tells them.

    Opening a whole training set would take longer than many a search. A model may also be used where it is missing.
    """
    if isinstance(spec, str):
        spec = {"class": "HDFDataset", "files": spec.split(",")}
    if not isinstance(spec, Mapping):
        return ()
    with suppress(UserError):
        if spec.get("class") == "HDFDataset" and (files := spec.get("files")):
            return HDFDataset(files[:1] if isinstance(files, list | tuple) else files).labels.get(key, ())
        for option in _VOCABULARY_OPTIONS.get(key, ()):
            if spec.get(option):
                return as_vocabulary(spec[option]).labels
    if "dataset" in spec and "map_outputs" not in spec:
        return _configured_labels(spec["dataset"], key)
    parts = spec.get("datasets")
    if isinstance(parts, Mapping):
        part, part_key = (spec.get("data_map") or {}).get(key, (None, None))
        return _configured_labels(parts.get(part), part_key)
    return _configured_labels(parts[0], key) if parts and isinstance(parts, list | tuple) else ()
