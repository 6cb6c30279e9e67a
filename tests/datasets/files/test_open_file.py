"""More files than the process may have open."""

import gzip
import os
import resource
import zipfile

import numpy as np
import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import init_dataset
from returnn_tf.datasets.files.open_file import OpenFile


@pytest.fixture
def limit():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = 2 * len(os.listdir("/proc/self/fd")) + 40
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, before[1]))
    yield allowed
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def opened(path):
    with path.open("rb") as file:
        return OpenFile(file, path.name)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_corpus_of_many_files(pack, limit, tmp_path):
    paths = [tmp_path / str(number) for number in range(limit + 1)]
    for path in paths:
        path.write_bytes(pack(path.name.encode()))
    dataset = init_dataset({"class": "LmDataset", "corpus_file": paths, "orth_vocab": {"class": "Utf8ByteTargets"}})
    dataset.init_seq_order(1)
    assert [bytes(seq.features["data"]).decode() for seq in dataset.sequences()] == [path.name for path in paths]


def test_many_zip_files(limit, tmp_path):
    archives = []
    for number in range(limit + 1):
        with zipfile.ZipFile(tmp_path / str(number), "w") as archive:
            archive.writestr("member", str(number))
        archives.append(zipfile.ZipFile(opened(tmp_path / str(number)).stream()))
    assert [int(archive.read("member")) for archive in archives] == list(range(limit + 1))


def test_a_file_that_is_replaced_while_it_is_closed(limit, tmp_path):
    (path := tmp_path / "file").write_text("old")
    files = [opened(path) for _ in range(limit)]
    path.write_text("newer")
    with pytest.raises(UserError, match="file:\n  it has changed since it was opened"):
        files[0].read(np.array([0]), np.array([3]))
