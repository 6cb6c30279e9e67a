import pickle

import numpy as np
import pytest

from returnn_tf.datasets import init_dataset


def tags(dataset, epoch):
    dataset.init_seq_order(epoch)
    return [seq.seq_tag for seq in dataset.sequences()]


def test_variable_dataset_gives_that_epoch_of_the_described_dataset(hdf):
    specs, described = [hdf(name, 6) | {"seq_ordering": "random"} for name in "ab"], {}

    def get_dataset(*, epoch, **_):
        described.update(specs[epoch > 2])  # the same dict each time
        return described

    dataset = init_dataset({"class": "VariableDataset", "get_dataset": get_dataset})
    parts = []
    for epoch in (1, 2, 3):
        assert tags(dataset, epoch) == tags(init_dataset(specs[epoch > 2]), epoch)
        parts += dataset.parts
    assert parts[0] is parts[1] is not parts[2]


def test_variable_dataset_passes_shards_and_whole_passes_on_to_later_datasets(hdf):
    specs = {1: hdf("a", 2), 2: hdf("b", 8) | {"partition_epoch": 2}}
    found = []
    for shard in (0, 1):
        dataset = init_dataset({"class": "VariableDataset", "get_dataset": lambda epoch: specs[epoch]})
        dataset.set_sharding(num_shards=2, shard_index=shard)
        dataset.use_whole_corpus()
        found += tags(dataset, 2)
    assert sorted(found) == [f"b-{n}" for n in range(8)]


def test_multi_epoch_dataset_joins_inner_epochs(hdf):
    inner = hdf("a", 6) | {"seq_ordering": "random", "partition_epoch": 3}
    dataset = init_dataset({"class": "MultiEpochDataset", "dataset": inner, "multi_epoch": 3})
    dataset.use_whole_corpus()
    assert tags(dataset, 2) == [tag for epoch in (4, 5, 6) for tag in tags(init_dataset(inner), epoch)]
    dataset.init_seq_order(1)
    assert [seq.complete_frac for seq in dataset.sequences()] == pytest.approx(np.arange(1, 7) / 6)


def test_anything_dataset_fills_a_key_under_any_tags(hdf):
    zeros = {"class": "AnythingDataset", "data_keys": {"z": {"shape": [None, 3], "dim": 3, "dtype": "float32"}}}
    data_map = {"data": ("a", "data"), "filler": ("b", "z")}
    dataset = init_dataset({"class": "MetaDataset", "datasets": {"a": hdf("a", 2), "b": zeros}, "data_map": data_map})
    dataset.init_seq_order(1)
    found = {seq.seq_tag: seq.features["filler"].tolist() for seq in dataset.sequences()}
    assert found == {"a-0": [[0, 0, 0]], "a-1": [[0, 0, 0]]}


def test_a_pickle_of_a_dataset_in_use_keeps_its_shard_and_its_epoch(hdf):
    inner = hdf("a", 12) | {"seq_ordering": "random", "partition_epoch": 2}
    dataset = init_dataset({"class": "MultiProcDataset", "dataset": inner, "num_workers": 1, "buffer_size": 2})
    dataset.set_sharding(num_shards=2, shard_index=1)
    dataset.use_whole_corpus()
    wanted = tags(dataset, 3)
    copy = pickle.loads(pickle.dumps(dataset))
    assert [seq.seq_tag for seq in copy.sequences()] == wanted and len(wanted) == 6
    for each in (dataset, copy):
        each.finish_epoch(free_resources=True)
