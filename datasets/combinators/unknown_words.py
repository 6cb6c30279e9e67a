"""The share of unknown words in an epoch, gathered from the datasets that read the text."""

from __future__ import annotations

import logging

from returnn_tf.datasets.combinators.wrapper import Wrapper
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.vocabulary.text_encoder import UnknownCount

__all__ = ["UnknownCounts", "add_counts", "log_unknown_words", "take_unknown_counts"]

_log = logging.getLogger(__name__)

UnknownCounts = dict[tuple[str, str], UnknownCount]
"""By the name of the dataset that reads the text, and its data key."""


def add_counts(totals: UnknownCounts, more: UnknownCounts) -> None:
    for place, count in more.items():
        if count.total:
            totals[place] = totals[place] + count if place in totals else count


def take_unknown_counts(dataset: Dataset) -> UnknownCounts:
    """What a dataset and all those inside it have counted since the last call."""
    totals: UnknownCounts = {}
    add_counts(totals, dataset._take_unknown_counts())
    for part in dataset.parts if isinstance(dataset, Wrapper) else ():
        add_counts(totals, take_unknown_counts(part))
    return totals


def log_unknown_words(dataset: Dataset, title: str) -> None:
    """Call this at the end of an epoch, before `finish_epoch`."""
    for (name, key), count in take_unknown_counts(dataset).items():
        _log.info("%s: %s in %r%s", title, count, key, "" if name == dataset.name else f" of the dataset {name!r}")
