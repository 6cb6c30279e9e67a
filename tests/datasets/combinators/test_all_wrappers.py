"""What holds for each combinator."""

import multiprocessing
from pathlib import Path

import numpy as np
import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import BatchOptions, HDFDataset, init_dataset
from returnn_tf.datasets.batching.feed import Feed
from returnn_tf.tensor import Dim, Template, batch_dim

IN_BULK = ["meta", "control", "combined", "interleaved", "concat", "joined", "files", "nested"]
WRAPPERS = [*IN_BULK, "mapped", "workers", "dedicated"]
TAGS = sorted(f"{name}-{n}" for name in "abc" for n in range(5))


@pytest.fixture
def wrap(hdf, tmp_path):
    """Make the wrapper of a name, which holds the sequences of TAGS. `options` go to the innermost datasets."""
    paths = [hdf(name, 5)["files"][0] for name in "abc"]
    (tmp_path / "tags").write_text("\n".join(TAGS))

    def make(name, outer=(), **options):
        def inner(files):
            return {"class": "HDFDataset", "files": files, "seq_ordering": "random", **options}

        whole, parts = inner(paths), {name: inner([path]) for name, path in zip("abc", paths, strict=True)}
        meta = {"class": "MetaDataset", "data_map": {"data": ("x", "data"), "classes": ("y", "classes")}}
        data_map = {(name, key): key for name in parts for key in ("data", "classes")}
        combined = {"class": "CombinedDataset", "datasets": parts, "data_map": data_map}
        concat = {"class": "ConcatDataset", "datasets": list(parts.values())}
        workers = {"class": "MultiProcDataset", "dataset": whole, "num_workers": 2, "buffer_size": 4}
        lists = {"seq_list_file": tmp_path / "tags", "seq_len_file": tmp_path / "unused"}
        specs = {
            "meta": meta | {"datasets": {"x": whole, "y": whole}, "seq_ordering": "laplace"},
            "control": meta | {"datasets": {"x": whole, "y": whole}, "seq_order_control_dataset": "y"},
            "combined": combined | {"seq_ordering": "laplace"},
            "interleaved": combined | {"seq_ordering": "interleave"},
            "concat": concat,
            "joined": {"class": "ConcatSeqsDataset", "dataset": whole, "seq_ordering": "random", **lists},
            "files": {"class": "DistributeFilesDataset", "files": paths, "get_sub_epoch_dataset": inner},
            "nested": meta | {"datasets": {"x": concat, "y": combined}, "seq_order_control_dataset": "x"},
            "mapped": {
                "class": "PostprocessingDataset",
                "dataset": whole,
                "map_seq": lambda x, **_: x,
                "num_workers": 1,
            },
            "workers": workers,
            "dedicated": workers | {"sharding_method": "dedicated"},
        }
        return init_dataset(specs[name] | dict(outer))

    return make


def feed(dataset, num_classes=5):
    dataset.init_seq_order(1)
    templates = {
        "data": Template([batch_dim, Dim(), Dim(2)], "float32"),
        "classes": Template([batch_dim, Dim()], "int32", sparse_dim=Dim(num_classes)),
    }
    return list(Feed(dataset, templates, BatchOptions(batch_size=20)))


@pytest.mark.parametrize("name", WRAPPERS)
def test_batches_hold_the_right_data(wrap, name):
    batches = feed(wrap(name))
    assert sorted(tag for batch in batches for tag in batch.tags) == TAGS
    assert batches[-1].fraction_done == 1
    for batch in batches:
        numbers = np.array([int(tag[2:]) for tag in batch.tags])
        assert np.array_equal(batch.tensors["classes"][:, 0], numbers)
        assert np.array_equal(np.sum(batch.tensors["data"], (1, 2)), 2 * numbers * (numbers + 1))
        if name not in ("files", "dedicated"):
            assert [TAGS[index] for index in batch.corpus_indices] == batch.tags


@pytest.mark.parametrize("name", IN_BULK)
def test_no_sequence_is_read_alone_and_errors_name_the_file(wrap, name, monkeypatch):
    monkeypatch.setattr(HDFDataset, "_whole", None)
    with pytest.raises(UserError, match=r"file '.*/(.).hdf', sequence '\1-4'.*key 'classes':\n  the label 4"):
        feed(wrap(name), num_classes=4)


@pytest.mark.parametrize("name", WRAPPERS)
def test_shards_are_disjoint_and_add_up_to_all(wrap, read, name):
    shards, dataset = [read.tags(wrap(name, {"_num_shards": 3, "_shard_index": 0}))], wrap(name)
    for index in (1, 2):
        dataset.set_sharding(num_shards=3, shard_index=index)
        shards.append(read.tags(dataset))
    assert sorted(tag for shard in shards for tag in shard) == TAGS
    assert all(shards)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="lists open files as Linux does")
@pytest.mark.parametrize("name", WRAPPERS)
def test_freeing_closes_files_and_ends_workers(wrap, read, tmp_path, monkeypatch, name):
    def held():
        descriptors = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
        files = [line for line in descriptors + Path("/proc/self/maps").read_text().split() if str(tmp_path) in line]
        return files + list(set(multiprocessing.active_children()) - others)

    monkeypatch.setattr(f"{HDFDataset.__module__}._MAX_KEPT_BYTES", 0)  # or such small files would not stay open
    others, dataset = set(multiprocessing.active_children()), wrap(name)
    expected = read.seqs(dataset, 2)
    dataset.init_seq_order(1)
    dataset.get_data(0, "data")
    assert held()
    dataset.finish_epoch(free_resources=True)
    assert not held()
    assert read.seqs(dataset, 2) == expected


@pytest.mark.parametrize("name", [name for name in WRAPPERS if name != "files"])
def test_search_gets_the_whole_corpus(wrap, read, name):
    dataset = wrap(name, partition_epoch=2)
    dataset.use_whole_corpus()
    assert sorted(read.tags(dataset)) == TAGS
