"""HDF files at the limits: of number types, of text, of the disk and of file descriptors."""

import os
import resource
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

from returnn_tf.base import UserError
from returnn_tf.compat.modules.datasets__hdf import SimpleHDFWriter
from returnn_tf.datasets import HDFDataset, HDFWriter, NextGenHDFDataset, init_dataset
from returnn_tf.datasets.hdf import dataset as hdf
from returnn_tf.datasets.hdf import writer as hdf_writer


def write(path, *sequences, **options):
    with HDFWriter(path, **options) as writer:
        for number, sequence in enumerate(sequences):
            writer.add(f"s{number}", {"data": sequence})
    return path


def read(dataset):
    dataset = dataset if isinstance(dataset, HDFDataset | NextGenHDFDataset) else init_dataset(dataset)
    dataset.init_seq_order(1)
    return [sequence.features["data"].tolist() for sequence in dataset.sequences()]


@pytest.mark.parametrize("buffer_bytes", [2**16, 2**23])
@pytest.mark.parametrize(
    ("later", "stored"),
    [
        (np.float64([0.5, np.inf]), "float16"),
        (np.float32([0.1]), "float32"),
        (np.float64([1e300, 0.1]), "float64"),
        (np.int32([2**24 + 1]), "float64"),
    ],
)
def test_floats_are_widened_for_a_sequence_that_needs_it(tmp_path, monkeypatch, buffer_bytes, later, stored):
    monkeypatch.setattr(hdf_writer, "_BUFFER_BYTES", buffer_bytes)
    first = np.float16(np.arange(70_000) % 999)
    path = write(tmp_path / "a.hdf", first, later, first[:2])
    assert HDFDataset(path).get_data_dtype("data") == stored
    assert read(path) == [first.tolist(), later.tolist(), [0, 1]]


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (np.int8([1]), np.int32([300])),
        (np.uint32([1]), np.int32([-1])),
        (np.int32([1]), [0.5]),
        (np.float64([1]), np.int64([2**53 + 1])),
        (np.float32([1]), [1j]),
        ([True], [2]),
        ([0.5], [0.5, 2**53 + 1]),
        ("a", "b\0"),
        ("a", "\ud800"),
        ("a", ["b", 1]),
    ],
)
def test_a_value_that_would_change_is_refused_and_spoils_nothing(tmp_path, first, later):
    with HDFWriter(tmp_path / "a.hdf") as writer:
        writer.add("one", {"data": [1], "x": first})
        with pytest.raises(UserError, match=r"a\.hdf', sequence 'two'"):
            writer.add("two", {"data": [2], "x": later})
        writer.add("three", {"data": [3], "x": first})
    assert read(tmp_path / "a.hdf") == [[1], [3]]


def test_files_of_different_types_have_the_wider_one(tmp_path):
    files = [write(tmp_path / "a.hdf", np.float16([[1]])), write(tmp_path / "b.hdf", np.float32([[0.1]]))]
    assert HDFDataset(files).get_data_dtype("data") == "float32"


def test_byte_labels_come_back(tmp_path):
    labels = [chr(byte) for byte in range(256)]
    dataset = HDFDataset(write(tmp_path / "a.hdf", np.uint8([0, 255]), labels={"data": labels}))
    assert (dataset.labels, read(dataset)) == ({"data": labels}, [[0, 255]])


def test_the_labels_of_all_files_must_agree(tmp_path):
    lists = {"none": None, "abc": "abc", "acb": "acb"}
    files = [write(tmp_path / name, [2], labels={"data": labels}) for name, labels in lists.items()]
    assert HDFDataset(files[:2]).labels == {"data": ["a", "b", "c"]}
    with pytest.raises(UserError, match=r"abc' and the file '.*acb': the id 1 is 'b' and 'c'"):
        HDFDataset(files)


def test_the_simple_writer_extends_a_file_but_does_not_replace_it(tmp_path):
    path = write(tmp_path / "a.hdf", [1, 2], labels={"data": "abc"})
    with pytest.raises(UserError, match="exists already"):
        SimpleHDFWriter(path, dim=3)
    with pytest.raises(UserError, match="the id 0 is 'a' and 'c'"):
        SimpleHDFWriter(path, dim=3, labels="cba", extend_existing_file=True)
    with SimpleHDFWriter(path, dim=3, extend_existing_file=True) as writer:
        writer.insert_batch(np.int32([[0, 9]]), [1], ["new"])
    assert (read(path), HDFDataset(path).labels) == ([[1, 2], [0]], {"data": ["a", "b", "c"]})


FULL_DISK = """
import resource, numpy as np
from returnn_tf.base import UserError
from returnn_tf.datasets.hdf import writer as module

module._BUFFER_BYTES = 2**17
for limit in (0, 100, 3000, 200_000, 1_200_000, 1_290_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        with module.HDFWriter("a.hdf") as writer:
            for number in range(300):
                writer.add(f"s{number}", {"data": np.ones([100, 10], "float32"), "text": "word " * 60})
    except UserError as error:
        print(error.where[0], error.message)
forgotten = module.HDFWriter("b.hdf").__enter__()
forgotten.add("s", {"data": [1]})
"""


def test_a_full_disk_is_an_error_and_leaves_the_old_file(tmp_path):
    write(tmp_path / "a.hdf", [7])
    done = subprocess.run([sys.executable, "-c", FULL_DISK], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "file 'a.hdf' cannot write it: File too large.\n" * 6), done.stderr
    assert (os.listdir(tmp_path), read(tmp_path / "a.hdf")) == (["a.hdf"], [[7]])


def test_more_files_and_datasets_than_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf, "_MAX_KEPT_BYTES", 0)
    with h5py.File(write(tmp_path / "0.hdf", [4, 5]), "a") as file:
        file["seq_names"], file["streams/x/data/s0"], file["streams/x/feature_names"] = [b"s0"], [4, 5], [b"a"] * 6
        file["streams/x"].attrs["parser"] = "sparse"
    limits, allowed = resource.getrlimit(resource.RLIMIT_NOFILE), 2 * len(os.listdir("/dev/fd")) + 40
    files = [shutil.copy(tmp_path / "0.hdf", tmp_path / f"{number + 1}.hdf") for number in range(allowed)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, limits[1]))
    try:
        datasets = [HDFDataset(files), NextGenHDFDataset("x", files), *map(HDFDataset, files)]
        assert [sequence for dataset in datasets for sequence in read(dataset)] == [[4, 5]] * 3 * allowed
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
