import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from returnn_tf.base import UserError
from returnn_tf.datasets import HDFDataset, init_dataset
from returnn_tf.datasets.combinators.distribute_files import even_bins, file_trees, tree_size


def spread(files, inner=(), **options):
    def describe(chosen):
        return {"class": "HDFDataset", "files": chosen, **dict(inner)}

    return init_dataset(
        {"class": "DistributeFilesDataset", "files": files, "get_sub_epoch_dataset": describe, **options}
    )


@pytest.fixture
def files(hdf):
    return [hdf(name, 2)["files"][0] for name in "abcd"]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([5] * 6, [[5, 5]] * 3), ([1, 1, 1, 1, 4], [[1, 1, 1, 1], [4]]), ([1, 1, 50, 90], [[1], [1], [50], [90]])],
)
def test_bins_are_even(sizes, expected):
    assert [[sizes[position] for position in run] for run in even_bins(sizes, len(expected))] == expected


@settings(deadline=None)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=20), st.integers(1, 20))
def test_bins_hold_each_file_once_and_none_is_empty(sizes, num_bins):
    bins = even_bins(sizes, num_bins := min(num_bins, len(sizes)))
    assert len(bins) == num_bins and all(bins)
    assert [position for run in bins for position in run] == list(range(len(sizes)))


def test_the_next_epoch_is_opened_meanwhile_and_only_once(files, read):
    opened, has_next = [], threading.Event()

    class Watched(HDFDataset):
        def __init__(self, files, **options):
            super().__init__(files, **options)
            opened.append((files, threading.current_thread() is threading.main_thread()))
            if len(opened) == 3:
                has_next.set()

    dataset = spread(files, {"class": Watched}, partition_epoch=2)
    assert read.tags(dataset, 1) == ["a-0", "a-1", "b-0", "b-1"]
    assert has_next.wait(60)
    assert read.tags(dataset, 2) == ["c-0", "c-1", "d-0", "d-1"]
    assert opened[1:3] == [(files[:2], True), (files[2:], False)]
    assert (files[2:], True) not in opened


def test_a_broken_file_fails_in_its_own_epoch(files, read):
    with open(files[3], "r+b") as file:
        file.write(bytes(100))
    dataset = spread(files, partition_epoch=2)
    assert len(read.tags(dataset, 1)) == 4
    with pytest.raises(UserError, match=r"'files of epoch 2', file '.*d.hdf':\n  cannot read it"):
        read.tags(dataset, 2)


def test_a_preload_for_another_shard_is_not_used(files, read):
    dataset = spread(files, partition_epoch=2)
    read.tags(dataset, 1)
    dataset.set_sharding(num_shards=2, shard_index=0)
    assert read.tags(dataset, 2) == ["b-0", "b-1"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("list.TXT", "\ufeff# two files\r\na.hdf \r\n\r\nb.hdf", ["a.hdf", "b.hdf"]),
        ("list.json", json.dumps([{"x": "//a.hdf"}]), [{"x": "//a.hdf"}]),
        ("list.py", "[('a.hdf', 'b.hdf')]", [("a.hdf", "b.hdf")]),
    ],
)
def test_lists_of_files(tmp_path, name, text, expected):
    (tmp_path / name).write_bytes(text.encode())
    assert file_trees(str(tmp_path / name)) == file_trees(lambda: expected) == expected


@pytest.mark.parametrize(("text", "message"), [("[print('ran')]", "expected plain data"), ("[]", "one or more files")])
def test_a_bad_list_is_named_and_not_run(tmp_path, text, message):
    (tmp_path / "list.py").write_text(text)
    with pytest.raises(UserError, match=f"(?s)list.py'.*{message}"):
        file_trees(tmp_path / "list.py")


def test_size_of_a_tree(tmp_path):
    (path := tmp_path / "seven").write_text("1234567")
    assert tree_size({"x": [path, str(path)], "y": (path,)}) == 21
    (endless := []).append(endless)
    with pytest.raises(UserError, match="nested more than 32 deep"):
        tree_size(endless)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition_epoch": 3, "_num_shards": 2}, "4 files cannot fill 3 epochs for each of 2 shards"),
        ({"inner": {"partition_epoch": 2}}, "has a 'partition_epoch', so a pass would leave"),
        ({"seq_ordering": "sorted"}, "files cannot be put in the seq_ordering 'sorted'"),
        ({"sharding_fix": False, "_num_shards": 2}, "would shard twice"),
    ],
)
def test_bad_options(files, read, options, message):
    with pytest.raises(UserError, match=message):
        read.tags(spread(files, **options))


def test_a_missing_file_is_found_before_its_epoch(files, read):
    with pytest.raises(UserError, match=r"the file '.*d.hdfx' does not exist"):
        read.tags(spread([*files, files[3] + "x"], partition_epoch=5))
