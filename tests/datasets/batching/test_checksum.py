"""Which differences between two readings of an epoch count as a change of the data."""

import numpy as np
import pytest

from returnn_tf.datasets import Dataset, init_dataset
from returnn_tf.datasets.batching.checksum import Change, DataChanged, EpochChecksum


def read(checksum, batches, dataset=None):
    """`batches` are pairs of a tag and a value. Returns what the checksum has found."""
    checksum.begin(dataset or Dataset())
    try:
        for tag, value in batches:
            checksum.add(
                [tag], {"data": np.float32([[value]]), "empty": np.zeros((1, 0)), "raw": np.array(["a"], object)}
            )
        checksum.finish()
    except DataChanged as error:
        return error.change
    return Change.NONE


@pytest.mark.parametrize(
    ("readings", "findings"),
    [
        ([[("a", 1), ("b", 2), ("c", 3)]], [Change.NONE]),
        ([[("copy/a", 1), ("copy/b", 2)]], [Change.NONE]),
        ([[("b", 2), ("a", 1)]], [Change.CERTAIN]),
        ([[("a", 1)]], [Change.CERTAIN]),
        ([[("a", 1), ("b", 5)]] * 2, [Change.UNSURE, Change.CERTAIN]),
        ([[("a", 1), ("b", 5)], [("a", 1), ("b", 6)]], [Change.UNSURE, Change.NONE]),
    ],
    ids=["same", "moved", "order", "shorter", "value", "random values"],
)
def test_findings(readings, findings):
    read(first := EpochChecksum(), [("a", 1), ("b", 2), ("c", 3)])
    resumed = EpochChecksum()
    for batches, finding in zip(readings, findings, strict=True):
        resumed.expect(2, first.after(2))
        assert read(resumed, batches) == finding


def test_sequences_that_are_still_to_come_count_too():
    short, long = (init_dataset({"class": "StaticDataset", "data": [{"data": np.ones((1, 1))}] * n}) for n in (2, 3))
    for dataset in (short, long):
        dataset.init_seq_order(1)
    read(first := EpochChecksum(), [("a", 1)], short)
    (resumed := EpochChecksum()).expect(1, first.after(1))
    assert read(resumed, [("a", 1)], long) == Change.CERTAIN
