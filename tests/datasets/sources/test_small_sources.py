import gzip
import pickle

import numpy as np
import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import init_dataset
from returnn_tf.datasets.sources.map_style import FromListDataset


def read(kind, epoch=1, **options):
    dataset = init_dataset({"class": kind, **options})
    dataset.init_seq_order(epoch)
    return {seq.seq_tag: {key: data.tolist() for key, data in seq.features.items()} for seq in dataset.sequences()}


@pytest.fixture
def parallel(tmp_path):
    (tmp_path / "source.dev").write_text("a a b\n\nx\n")
    (tmp_path / "target.dev.gz").write_bytes(gzip.compress(b"b\na\nb b"))
    for side in ("source", "target"):
        (tmp_path / f"{side}.vocab.pkl").write_bytes(pickle.dumps({"</S>": 0, "<S>": 0, "a": 1, "b": 2, "?": 3}))
    return {"path": tmp_path, "file_postfix": "dev", "unknown_label": "?"}


def test_translation(parallel):
    assert list(read("TranslationDataset", target_postfix=" </S>", seq_ordering="sorted", **parallel).items()) == [
        ("line-1", {"data": [], "classes": [1, 0]}),
        ("line-2", {"data": [3], "classes": [2, 2, 0]}),
        ("line-0", {"data": [1, 1, 2], "classes": [2, 0]}),
    ]


@pytest.mark.parametrize("option", ["source_only", "search_without_reference"])
def test_translation_without_targets(parallel, tmp_path, option):
    (tmp_path / "target.dev.gz").unlink()
    (numbers := tmp_path / "numbers").write_text("2\n")
    assert read("TranslationDataset", seq_list_file=numbers, **parallel, **{option: True}) == {"line-2": {"data": [3]}}


def test_translation_errors(parallel, tmp_path):
    with pytest.raises(UserError, match=r"source.dev', line 3, sequence 'line-2', .*\n  unknown label 'x'"):
        read("TranslationDataset", **parallel | {"unknown_label": {"classes": "?"}})
    (tmp_path / "target.dev").write_text("a\n")
    with pytest.raises(UserError, match=r"target.dev':\n  it has 1 lines, but .* has 3"):
        read("TranslationDataset", **parallel)


def test_text_dict(tmp_path):
    options = {"filename": (path := tmp_path / "out.py"), "vocab": {"labels": ["a", "b"], "unknown_label": None}}
    path.write_text("{'x': [(np.float32(-2.0), 'a a'), (-0.5, 'b')]}")
    expected = {"data": [1], "data_flat": [0, 0, 1], "data_seq_lens": [2, 1], "scores": [-2, -0.5]}
    assert read("TextDictDataset", **options) == {"x": expected}
    path.write_text("{'x': 'b a', 'y': ''}")
    assert read("TextDictDataset", item_format="single", **options) == {"x": {"data": [1, 0]}, "y": {"data": []}}
    with pytest.raises(UserError, match=r"out.py', sequence 'x':\n  expected a list of \(score, text\)"):
        read("TextDictDataset", **options)


def test_static():
    data = [{"data": np.ones((2, 1)), "speaker": np.array(4)}, {"data": np.zeros((1, 1)), "speaker": np.array(2)}]
    assert list(read("StaticDataset", data=data, seq_ordering="sorted").items()) == [
        ("seq-1", {"data": [[0]], "speaker": 2}),
        ("seq-0", {"data": [[1], [1]], "speaker": 4}),
    ]
    with pytest.raises(UserError, match=r"declared with the dim and rank \(3, 2\), but has the shape \(2, 1\)"):
        read("StaticDataset", data=data, input_dim=3)
    with pytest.raises(UserError, match=r"sequence 'seq-2':\n  it lacks the keys \['speaker'\]"):
        read("StaticDataset", data=[*data, {"data": np.ones((1, 1))}])


def test_numpy_dump_keeps_the_last_sequence_and_single_frames(tmp_path):
    for number, frames in enumerate([[[1, 2], [3, 4]], [[5, 6]]], 1):
        np.savetxt(tmp_path / f"x{number}.data.txt.gz", frames)
        np.savetxt(tmp_path / f"x{number}.targets.txt.gz", [number] * len(frames))
    options = {"prefix": tmp_path / "x", "start_seq": 1, "num_outputs": 3}
    assert read("NumpyDumpDataset", num_inputs=2, **options) == {
        "seq-0": {"data": [[1, 2], [3, 4]], "classes": [1, 1]},
        "seq-1": {"data": [[5, 6]], "classes": [2]},
    }
    with pytest.raises(UserError, match=r"x1.data.txt.gz':\n  its rows have 2 numbers, not 3"):
        read("NumpyDumpDataset", num_inputs=3, **options)


def test_map_style():
    corpus = FromListDataset([{"data": [1, 2]}, {"data": [3]}], data_types={"data": {"dim": 4, "sparse": True}})
    assert list(read("MapDatasetWrapper", map_dataset=corpus, seq_ordering="sorted").items()) == [
        ("seq-1", {"data": [3]}),
        ("seq-0", {"data": [1, 2]}),
    ]
    corpus.get_seq_order = lambda epoch: [epoch]
    assert read("MapDatasetWrapper", map_dataset=lambda: corpus) == {"seq-1": {"data": [3]}}
    with pytest.raises(UserError, match="'partition_epoch' and 'repeat_epoch' cannot apply"):
        read("MapDatasetWrapper", map_dataset=corpus, partition_epoch=2)
