"""Reading `.pt` files: what PyTorch writes, what it never writes, and damage."""

import collections
import os
import pickle
import zipfile

import numpy as np
import pytest
from torch_cases import RECORDINGS

from returnn_tf.base import UserError
from returnn_tf.engine.checkpoints import torch_pickle
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.checkpoints.torch_archive import opened_archive, write_archive
from returnn_tf.engine.checkpoints.torch_pickle import Opaque, Storage, TensorView

SIX = Storage("FloatStorage", "0", 6)


def archive_of(path, pickled, values=b""):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("x/data.pkl", pickled)
        file.writestr("x/data/0", values or np.arange(6, dtype="<f4").tobytes())
    return path


def read(path):
    with Checkpoint.named(path).arrays() as stored:
        return dict(stored)


def read_view(folder, view, values=b""):
    return read(archive_of(folder / "a.pt", torch_pickle.dumps({"w": ...}, lambda _: view), values))["w"]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_values_are_read_as_pickle_reads_them(protocol):
    shared = [1.5, None, "é"]
    value = collections.OrderedDict(a=shared, b=(shared, True, -(2**70), (), (1,), (1, 2, 3, 4)), c={7: {}})
    assert torch_pickle.loads(pickle.dumps(value, protocol)) == value
    assert pickle.loads(torch_pickle.dumps({"a": shared, 3: (-4, False)}, None)) == {"a": shared, 3: (-4, False)}


def test_no_code_in_a_file_is_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    found = torch_pickle.loads(pickle.dumps({"x": Maker()}))
    assert (type(found["x"]), found["x"].name.rpartition(".")[2]) == (Opaque, "mkdir")
    with pytest.raises(UserError, match=r"an object of \w+\.mkdir, and no dict"):
        read(archive_of(tmp_path / "a.pt", pickle.dumps(Maker())))
    assert not (tmp_path / "made").exists()


def test_a_small_file_cannot_fill_the_memory(tmp_path):
    sizes = iter(range(2**21, 2**22))
    pickled = torch_pickle.dumps(dict.fromkeys("abc", ...), lambda _: TensorView(SIX, 0, (next(sizes),), (0,)))
    with pytest.raises(UserError, match="its tensors are more than 16 times"):
        read(archive_of(tmp_path / "a.pt", pickled))
    with pytest.raises(ValueError, match="more than 256 characters"):
        torch_pickle.loads(pickle.dumps("x" * 200, 2)[:-1] + pickle.BINGET + b"\0" + pickle.STACK_GLOBAL + pickle.STOP)


def test_arrays_come_back_and_shared_ones_are_stored_once(tmp_path):
    arrays = {kind: np.arange(6).reshape(2, 3).T.astype(kind) for kind in ("f2", "f4", "f8", "i4", "i8", "u1", "?")}
    arrays |= {"scalar": np.array(2.0), "empty": np.zeros([0, 3]), "again": arrays["f4"]}
    write_archive(tmp_path / "a.pt", arrays)
    np.testing.assert_equal(found := read(tmp_path / "a.pt"), arrays)
    assert [x.dtype for _, x in sorted(found.items())] == [x.dtype for _, x in sorted(arrays.items())]
    with opened_archive(tmp_path / "a.pt") as archive:
        assert archive.content["again"] == archive.content["f4"]


def test_views_and_bfloat16(tmp_path):
    assert read_view(tmp_path, TensorView(SIX, 1, (2, 2), (1, 3))).tolist() == [[1, 4], [2, 5]]
    assert read_view(tmp_path, TensorView(SIX, 5, (3,), (0,))).tolist() == [5, 5, 5]
    halves = read_view(tmp_path, TensorView(Storage("BFloat16Storage", "0", 2), 0, (2,), (1,)), b"\x80\x3f\x20\xc0")
    assert (halves.dtype, halves.tolist()) == (np.float32, [1, -2.5])


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (TensorView(SIX, 1, (6,), (1,)), "reaches beyond its storage"),
        (TensorView(SIX, 0, (2,), (-1,)), "impossible size, stride or offset"),
        (TensorView(SIX, 0, (2**20, 2**20), (0, 0)), "16 times as large as the file"),
        (TensorView(Storage("FloatStorage", "0", 7), 0, (7,), (1,)), "not the size that the pickle states"),
        (TensorView(Storage("FloatStorage", "1", 6), 0, (6,), (1,)), "data/1"),
        (TensorView(Storage("QInt8Storage", "0", 6), 0, (6,), (1,)), "QInt8Storage, which is not supported"),
    ],
)
def test_impossible_tensors_are_refused(tmp_path, view, message):
    with pytest.raises(UserError, match=message):
        read_view(tmp_path, view)


def test_deep_nests_and_old_files_are_refused(tmp_path):
    nest = pickle.EMPTY_TUPLE + pickle.TUPLE1 * 100_000
    with pytest.raises(UserError, match="expected a state dict"):
        read(archive_of(tmp_path / "a.pt", pickle.EMPTY_DICT + nest + pickle.NONE + pickle.SETITEM + pickle.STOP))
    (tmp_path / "old.pt").write_bytes(pickle.dumps(1, 2))
    with pytest.raises(UserError, match=r"before PyTorch 1\.6"):
        read(tmp_path / "old.pt")


def test_damage_is_an_error_or_changes_nothing(tmp_path):
    rng, whole, path = np.random.default_rng(0), (RECORDINGS / "model.001.pt").read_bytes(), tmp_path / "a.pt"
    expected, num_refused = read(RECORDINGS / "model.001.pt"), 0
    for position in rng.integers(len(whole), size=200):
        rest = whole[position + 1 :] if position % 5 else b""
        path.write_bytes(whole[:position] + rng.bytes(1) + rest)
        try:
            np.testing.assert_equal(read(path), expected)
        except UserError:
            num_refused += 1
    assert num_refused > 50


def test_any_pickle_gives_arrays_or_an_error(tmp_path):
    """The checksums are right here, so the damage reaches the pickle's reader."""
    rng, num_refused = np.random.default_rng(1), 0
    whole = torch_pickle.dumps({"model": {"w": ...}, "step": 3}, lambda _: TensorView(SIX, 0, (2, 3), (3, 1)))
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.choice(list(whole)) if rng.random() < 0.7 else rng.integers(256)
        try:
            assert all(isinstance(x, np.ndarray) for x in read(archive_of(tmp_path / "a.pt", damaged)).values())
        except UserError:
            num_refused += 1
    assert num_refused > 200
