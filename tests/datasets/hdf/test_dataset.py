import os

import h5py
import numpy as np
import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import HDFDataset, HDFWriter, NextGenHDFDataset
from returnn_tf.datasets.hdf import dataset as hdf
from returnn_tf.datasets.hdf import writer as hdf_writer


def contents(dataset):
    return {
        dataset.get_tag(seq): {key: dataset.get_data(seq, key).tolist() for key in dataset.get_data_keys()}
        for seq in range(dataset.num_seqs)
    }


@pytest.fixture
def raw_hdf(tmp_path):
    """Write a file of two sequences with h5py alone; `changes` add arrays, or remove them with None."""

    def write(changes=(), sizes=(), name="raw.hdf", **storage):
        arrays = {"inputs": [[0.0], [1.0], [2.0]], "seqTags": [b"a", b"b"], "seqLengths": [[2, 0], [1, 0]]}
        with h5py.File(tmp_path / name, "w") as file:
            file.attrs["inputPattSize"] = 7
            for path, values in (arrays | dict(changes)).items():
                if values is not None:
                    file.create_dataset(path, data=np.array(values), **storage)
            for key, size in dict(sizes).items():
                file.require_group("targets/size").attrs[key] = size
        return tmp_path / name

    return write


@pytest.mark.parametrize("storage", [{}, {"chunks": True}, {"compression": "gzip"}])
def test_columns_of_lengths_follow_the_sorted_targets(raw_hdf, storage):
    arrays = {
        "seqLengths": [[2, 1, 0], [1, 1, 2]],
        "targets/data/z": np.array([5, 6], ">i4"),
        "targets/data/b": [0, 1],
        "targets/labels/b": [b"no", b"yes"],
        "targets/labels/z": [b"dummy"],
    }
    dataset = HDFDataset([raw_hdf(arrays, {"z": [9, 1], "b": [2, 1]}, **storage)])
    assert contents(dataset) == {
        "a": {"data": [[0], [1]], "b": [0], "z": []},
        "b": {"data": [[2]], "b": [1], "z": [5, 6]},
    }
    assert dataset.labels == {"b": ["no", "yes"]}
    assert dataset.num_outputs == {"data": (1, 2), "b": (2, 1), "z": (9, 1)}


def test_sparse_inputs_without_targets_and_tags_with_rubbish(raw_hdf):
    dataset = HDFDataset(raw_hdf({"inputs": [4, 5, 6], "seqTags": ["ä\0x".encode(), b"long"]}))
    assert contents(dataset) == {"ä": {"data": [4, 5]}, "long": {"data": [6]}}
    assert (dataset.is_data_sparse("data"), dataset.get_data_dim("data")) == (True, 7)


def test_old_file_with_one_length_and_scalar_sizes(raw_hdf):
    dataset = HDFDataset(raw_hdf({"seqLengths": [2, 1], "targets/data/classes": [3, 2, 1]}, {"classes": 4}))
    assert contents(dataset)["b"] == {"data": [[2]], "classes": [1]}
    assert dataset.get_data_dim("classes") == 4


def test_no_inputs_and_a_target_that_has_only_a_size(raw_hdf):
    arrays = {"inputs": None, "seqLengths": [[0, 1], [0, 2]], "targets/data/z": [1, 2, 3]}
    assert contents(HDFDataset(raw_hdf(arrays, {"gone": 3, "z": 4}))) == {"a": {"z": [1]}, "b": {"z": [2, 3]}}


@pytest.mark.parametrize("is_large", [False, True])
def test_bulk_reads_across_files_keep_the_order(write_hdf, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(hdf, "_MAX_KEPT_BYTES", 0)
        monkeypatch.setattr(hdf_writer, "_BUFFER_BYTES", 100)
        monkeypatch.setattr(os, "sysconf", lambda name: 16)
    random = np.random.default_rng(0)
    arrays = [random.normal(size=(random.integers(0, 6), 2)) for _ in range(30)]
    dataset = HDFDataset([write_hdf({"data": array} for array in arrays[n : n + 10]) for n in (0, 10, 20)])
    for indices in (np.arange(30), random.integers(0, 30, 50)):
        counts = np.array([len(arrays[index]) for index in indices])
        frames = dataset.corpus_frames("data", indices, counts // 2, counts - counts // 2)
        assert np.array_equal(frames, np.concatenate([arrays[i][len(arrays[i]) // 2 :] for i in indices]))
        assert dataset.corpus_tags(indices) == [f"file{index // 10}-{index % 10}" for index in indices]
        dataset.finish_epoch(free_resources=True)


def test_given_orders(write_hdf):
    dataset = HDFDataset(write_hdf([{"data": [1, 1]}, {"data": [2]}, {"data": [3]}], "x"), seq_ordering="sorted")
    dataset.init_seq_order(1)
    assert list(contents(dataset)) == ["x-1", "x-2", "x-0"]
    dataset.init_seq_order(1, seq_list=["x-2", "x-0"])
    assert [dataset.get_corpus_seq_idx(seq) for seq in range(dataset.num_seqs)] == [2, 0]
    dataset.init_seq_order(1, seq_order=[1])
    assert contents(dataset) == {"x-1": {"data": [2]}}
    with pytest.raises(UserError, match=r"no sequence has the tag 'y'\.\n  The tags look like 'x-0'"):
        dataset.init_seq_order(1, seq_list=["y"])
    with pytest.raises(UserError, match="the index -1, but there are 3"):
        dataset.init_seq_order(1, seq_order=[-1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seqTags": None}, "it has no 'seqTags'"),
        ({"seqTags": [b"a"]}, "one string for each of the 2 rows"),
        ({"seqLengths": [[2, 0], [2, 0]]}, "'inputs' has 3 rows, but its 'seqLengths' add up to 4"),
        ({"seqLengths": [[4, 0], [-1, 0]]}, "not a table of whole numbers"),
        ({"targets/data/a": [1], "targets/data/b": [1]}, "'seqLengths' has 2 columns"),
        ({"inputs": None}, "it holds no sequences"),
    ],
)
def test_broken_layouts(raw_hdf, changes, message):
    with pytest.raises(UserError, match=f"raw.hdf':\n  .*{message}"):
        HDFDataset(raw_hdf(changes))


def test_missing_cut_off_and_changed_files(raw_hdf):
    path = raw_hdf()
    with pytest.raises(UserError, match=r"Did you mean 'raw\.hdf'"):
        HDFDataset(path.with_name("row.hdf"))
    dataset = HDFDataset(path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match="it has changed since"):
        dataset.get_data(0, "data")
    with pytest.raises(UserError, match=r"raw.hdf':\n  cannot read it: .*truncated"):
        HDFDataset(path)


def test_files_that_do_not_go_together(write_hdf):
    first = write_hdf([{"data": [[1.0]], "classes": [1]}], "first")
    with pytest.raises(UserError, match=r"second.hdf':\n  it lacks 'targets/data/classes'"):
        HDFDataset([first, write_hdf([{"data": [[1.0]]}], "second")])
    with pytest.raises(UserError, match=r"'data' holds frames of shape \(2,\), but in the file .*first"):
        HDFDataset([first, write_hdf([{"data": [[1.0, 2.0]], "classes": [1]}])])


def test_writer_keeps_labels_strings_scalars_and_empty_sequences(write_hdf):
    sequences = [{"data": [], "orth": "", "speaker": 3}, {"data": [1, 0], "orth": "grüß", "speaker": 0}]
    dataset = HDFDataset(write_hdf(sequences, "x", labels={"data": ["a", "ß", "c"]}))
    assert contents(dataset) == {
        "x-0": {"data": [], "orth": [b""], "speaker": [3]},
        "x-1": {"data": [1, 0], "orth": ["grüß".encode()], "speaker": [0]},
    }
    assert dataset.labels == {"data": ["a", "ß", "c"]}
    assert [dataset.get_data_dim(key) for key in ("data", "speaker")] == [3, 4]
    assert [dataset.get_data_dtype(key) for key in ("data", "orth")] == ["int64", "string"]


@pytest.mark.parametrize(
    ("shape", "lengths", "rows", "table", "sizes"),
    [
        ((2, 3), [], [0, 1], [[1, 0], [1, 0]], None),
        ((2, 2, 3), [[1, 2]], [0, 2, 3], [[1, 0], [2, 0]], None),
        ((2, 2, 2, 3), [[2, 1], [1, 2]], [0, 2, 4, 5], [[2, 2], [2, 2]], [2, 1, 1, 2]),
    ],
)
def test_layout_of_forward_output(tmp_path, shape, lengths, rows, table, sizes):
    padded = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    with HDFWriter(tmp_path / "out.hdf") as writer:
        writer.add_batch(["a", "b"], padded, lengths)
    with h5py.File(tmp_path / "out.hdf") as file:
        assert np.array_equal(file["inputs"], padded.reshape(-1, 3)[rows])
        assert file["seqLengths"][...].tolist() == table
        assert file["seqTags"][...].tolist() == [b"a", b"b"]
        assert file["labels"].shape == (0,)
        assert dict(file.attrs) == {
            "inputPattSize": 3,
            "numLabels": 3,
            "numDims": 1,
            "numSeqs": 2,
            "numTimesteps": len(rows),
        }
        assert (file["targets/data/sizes"][...].tolist() if "targets" in file else None) == sizes


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ({"data": [0.5]}, {}, "sequence 'x-1':\n  'inputs' gets float64 frames"),
        ({"data": [[1]]}, {}, r"frames of shape \(1,\), but earlier ones"),
        ({"classes": [1]}, {}, r"it has the keys \['classes'\]"),
        ({"data": [1]}, {"dims": {"data": 3}, "labels": {"data": ["a"]}}, "the dim 3, but 1 labels"),
    ],
)
def test_a_failed_write_leaves_the_old_file(write_hdf, tmp_path, second, options, message):
    path = write_hdf([{"data": [7]}], "x")
    with pytest.raises(UserError, match=message):
        write_hdf([{"data": [1]}, second], "x", **options)
    assert os.listdir(tmp_path) == ["x.hdf"]
    assert contents(HDFDataset(path)) == {"x-0": {"data": [7]}}


def test_next_gen_layout(tmp_path):
    streams = {
        "audio": ("feature_sequence", [[1.0], [2.0], [3.0]]),
        "words": ("sparse", [2, 0]),
        "segments": ("segment_alignment", [[2, 2], [1, 1]]),
    }
    with h5py.File(tmp_path / "x.hdf", "w") as file:
        file["seq_names"] = [b"corpus/1"]
        for name, (parser, values) in streams.items():
            file[f"streams/{name}/data/corpus\\1"] = values
            file[f"streams/{name}/feature_names"] = [b"a", b"b", b"c"]
            file[f"streams/{name}"].attrs["parser"] = parser
    dataset = NextGenHDFDataset("audio", [tmp_path / "x.hdf"])
    audio = streams["audio"][1]
    assert contents(dataset) == {
        "corpus/1": {"data": audio, "audio": audio, "words": [2, 0], "segments": [2, 0, 2, 1, 1, 1]}
    }
    assert dataset.num_outputs["words"] == (3, 1)
    with pytest.raises(UserError, match="Did you mean 'audio'"):
        NextGenHDFDataset("audo", [tmp_path / "x.hdf"])
    with pytest.raises(UserError, match="Use the class 'NextGenHDFDataset'"):
        HDFDataset(tmp_path / "x.hdf")
