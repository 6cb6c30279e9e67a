import gc
import gzip
import os
import pickle

import h5py
import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import HDFDataset, init_dataset
from returnn_tf.datasets.files.lists import read_seq_lens, read_seq_list


@pytest.fixture
def corpus(write_hdf):
    return write_hdf([{"data": [0] * length} for length in (3, 1, 4, 1, 5, 9, 2)], "x")


def order(files, epoch=1, **options):
    dataset = HDFDataset(files, **options)
    dataset.init_seq_order(epoch)
    return dataset.get_current_seq_order().tolist()


def test_the_filter_applies_to_each_part(corpus, tmp_path):
    (tags := tmp_path / "tags").write_bytes(b"\xef\xbb\xbfx-6\r\n x-1 \r\n\r\nx-2\r\nelsewhere")
    assert [order(corpus, epoch, seq_list_filter_file=tags, partition_epoch=2) for epoch in (1, 2)] == [[1, 2], [6]]


def test_a_filter_that_leaves_nothing_shows_both_kinds_of_tag(corpus, tmp_path):
    (tags := tmp_path / "tags").write_text("corpus/x-1\n")
    with pytest.raises(UserError, match=r"(?s)tags'.*lists 'corpus/x-1', and the epoch has 'x-0', 'x-1', 'x-2'\."):
        order(corpus, seq_list_filter_file=tags)


def test_unique_tags_keep_the_first_in_the_order(corpus):
    assert order([corpus, corpus], unique_seq_tags=True, seq_ordering="reverse") == list(range(13, 6, -1))


def test_lengths_from_a_file(corpus, tmp_path):
    lengths = {f"x-{index}": (index - 3) ** 2 / 7 for index in range(7)}
    (path := tmp_path / "lens.gz").write_bytes(gzip.compress(repr(lengths).encode()))
    assert order(corpus, seq_order_seq_lens_file=path, seq_ordering="sorted") == [3, 2, 4, 1, 5, 0, 6]
    path.write_text("{'x-0': 1}")
    with pytest.raises(UserError, match=r"(?s)lens\.gz'.*no length for sequence 'x-1'"):
        order(corpus, seq_order_seq_lens_file=path, seq_ordering="sorted")


@pytest.mark.parametrize("text", ["{\n'a': 1,\n\"b'\": 2.5,\n}\n", "# seconds\n{'a': np.int32(1), 'b\\'': 25e-1}"])
def test_forms_of_a_length_file(text, tmp_path):
    (path := tmp_path / "lens").write_text(text)
    assert read_seq_lens(path) == {"a": 1, "b'": 2.5}


@pytest.mark.parametrize("text", ["{'a': print(1)}", "{'a': 1 'b': 2}", "{'a': -1}", "{'a': 1,", "[1]", ""])
def test_bad_length_files(text, tmp_path):
    (path := tmp_path / "lens").write_text(text)
    with pytest.raises(UserError, match="lens'"):
        read_seq_lens(path)


def test_pickled_lists_are_not_run(tmp_path):
    (path := tmp_path / "tags.pkl.gz").write_bytes(gzip.compress(pickle.dumps(["a", "b"])))
    assert read_seq_list(path) == ["a", "b"]
    path.write_bytes(pickle.dumps([print]))
    with pytest.raises(UserError, match="could run code"):
        read_seq_list(path)


def test_shards_split_each_part(corpus):
    options = {"partition_epoch": 2, "_num_shards": 2}
    parts = [order(corpus, epoch, _shard_index=shard, **options) for epoch in (1, 2) for shard in (0, 1)]
    assert parts == [[0, 1], [2, 3], [4, 5], [6]]


def test_a_wrapped_dataset_inherits_shard_and_seed_offset(corpus):
    child = init_dataset(corpus, parent=HDFDataset(corpus, _num_shards=7, _shard_index=4, random_seed_offset=3))
    assert (child.get_current_seq_order().tolist(), child.random_seed_offset) == ([4], 3)


def test_the_next_epoch_works_after_freeing(corpus, tmp_path):
    (tags := tmp_path / "tags").write_text("x-2")
    dataset = HDFDataset(corpus, seq_list_filter_file=tags)
    for epoch in (1, 2):
        dataset.init_seq_order(epoch)
        assert [seq.num_frames for seq in dataset.sequences()] == [{"data": 4}]
        dataset.finish_epoch(free_resources=True)


def test_freeing_closes_the_files(tmp_path):
    with h5py.File(tmp_path / "plain.hdf", "w") as file:
        file.update(inputs=[1, 2], seqLengths=[[1], [1]], seqTags=[b"a", b"b"])
    (tmp_path / "text").write_text("a\nb")
    text = {"class": "LmDataset", "corpus_file": tmp_path / "text", "orth_vocab": {"labels": ["UNK"]}}
    gc.collect()  # or other tests' files may close meanwhile
    for dataset in map(init_dataset, [tmp_path / "plain.hdf", text]):
        before = len(os.listdir("/dev/fd"))
        dataset.init_seq_order(1)
        next(dataset.sequences())
        assert len(os.listdir("/dev/fd")) > before
        dataset.finish_epoch(free_resources=True)
        assert len(os.listdir("/dev/fd")) == before
