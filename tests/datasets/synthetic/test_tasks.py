"""The literal sequences are those that RETURNN makes in epoch 2."""

import itertools
import re

import numpy as np
import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import init_dataset


def start(kind, **options):
    dataset = init_dataset({"class": kind, "num_seqs": 50, **options})
    dataset.init_seq_order(2)
    return dataset


def as_text(dataset, index):
    data = dataset.get_corpus_seq(index).features
    return "".join(dataset.inputs[n] for n in data["data"].argmax(1)), "".join(
        dataset.outputs[n] for n in data["classes"]
    )


@pytest.mark.parametrize(
    ("kind", "index", "expected"),
    [
        ("Task12AXDataset", 8, ("2AX11AXXAXBY3XZ2BABBYB", "LLLLLLRLLRLLLLLLLLLLRL")),
        ("TaskEpisodicCopyDataset", 0, ("3724           ......", "                3724.")),
        ("TaskXmlModelingDataset", 29, (" <dbghecag></dbghecag>", "<         < dbghecag><")),
    ],
)
def test_character_tasks(kind, index, expected):
    assert as_text(start(kind), index) == expected


def test_a_query_is_answered_with_the_assigned_value():
    dataset = start("TaskVariableAssignmentDataset")
    for question, answer in (as_text(dataset, index) for index in range(50)):
        values = dict(re.findall(r"S\((\w+),(\w)\)", question))
        assert answer == (values[re.search(r"Q\((\w+)\)", question)[1]] + ". ").rjust(len(question))


def test_label_tasks():
    data = start("TaskNumberBaseConvertDataset", input_base=16, output_base=3).get_corpus_seq(29).features
    assert data["data"].tolist() == [3, 1, 14, 15, 12, 10, 8, 14]
    assert int("".join(map(str, data["classes"])), 3) == 0x31EFCA8E
    data = start("CopyTaskDataset", nsymbols=9, minlen=2, maxlen_epoch_factor=3).get_corpus_seq(6).features
    assert data["data"].tolist() == data["classes"].tolist() == [1, 8, 3, 4, 0, 0]


def test_dummy_data():
    dataset = start("DummyDatasetMultipleDataKeys", output_dim={"data": (2, 2), "classes": 3}, seq_len=2)
    np.testing.assert_allclose(dataset.get_data(0, "data"), [[-0.5, -0.4], [-0.3, -0.2]])
    assert dataset.get_data(0, "classes").tolist() == [1, 2]
    windowed = start("DummyDataset", input_dim=1, output_dim=3, window=3)
    np.testing.assert_allclose(windowed.get_data(0, "data"), [[0, -0.5, -0.4], [-0.5, -0.4, 0]])


def test_an_endless_dataset_is_sharded_by_turns():
    dataset = start("Task12AXDataset", num_seqs=float("inf"), _num_shards=3, _shard_index=1)
    assert [seq.seq_tag for seq in itertools.islice(dataset.sequences(), 3)] == ["seq-1", "seq-4", "seq-7"]
    with pytest.raises(UserError, match="endless dataset cannot have the seq_ordering 'random'"):
        start("Task12AXDataset", num_seqs=float("inf"), seq_ordering="random")
