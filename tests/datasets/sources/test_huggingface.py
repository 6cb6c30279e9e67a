import sys
from pathlib import Path

import numpy as np
import pytest
from audio_files import RAW, encoded, signal

from returnn_tf.base import UserError
from returnn_tf.datasets import init_dataset
from returnn_tf.datasets.corpora import read_corpus
from returnn_tf.datasets.sources import huggingface

FORMAT = {
    "text": {"vocab": {"labels": ["a", "b"], "unknown_label": None}},
    "values": {"shape": (None,), "dtype": "float32"},
    "mood": {"shape": (), "sparse": True, "dim": 2, "dtype": "int64"},
}


@pytest.fixture(scope="module")
def table():
    try:
        library = huggingface._import_library()
    except UserError:
        pytest.skip("the extra 'huggingface' is not installed")
    rows = {"id": [7, 8], "text": ["a b b", "b"], "values": [[0.5, 1.5], [2.0]], "mood": [1, 0]}
    return library.Dataset.from_dict(rows).cast_column("mood", library.ClassLabel(names=["sad", "glad"]))


def start(source, **options):
    dataset = init_dataset({"class": "HuggingFaceDataset", "dataset_opts": source, "data_format": FORMAT, **options})
    dataset.init_seq_order(1)
    return dataset


def test_every_kind_of_source(table, tmp_path):
    table.save_to_disk(tmp_path / "saved")
    for source in (lambda: table, tmp_path / "saved", list((tmp_path / "saved").glob("*.arrow"))):
        dataset = start(source, seq_ordering="sorted", sorting_seq_len_column_data="values")
        assert [(seq.seq_tag, *(data.tolist() for data in seq.features.values())) for seq in dataset.sequences()] == [
            ("8", [1], [2.0], 0),
            ("7", [0, 1, 1], [0.5, 1.5], 1),
        ]
        assert dataset.labels == {"text": ["a", "b"], "mood": ["sad", "glad"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename_columns": {"text": "texts"}}, "unknown column 'text'.\n  Did you mean 'texts'"),
        ({"seq_ordering": "laplace"}, "Set 'sorting_seq_len_column'"),
        ({"data_format": {"values": {"sparse": True}}}, "sequence '7', key 'values':\n  cannot read .* as int32"),
        ({"dataset_opts": "no/such/folder"}, "cannot load 'no/such/folder'"),
    ],
)
def test_errors(table, options, message):
    with pytest.raises(UserError, match=message):
        list(start(table, **options).sequences())


def test_audio_gets_the_rate_of_most_clips(table):
    rates = [8000, 16000, 8000]
    cells = [{"array": np.sin(2 * np.pi * 100 * np.arange(rate) / rate), "sampling_rate": rate} for rate in rates]
    clips = type(table).from_dict({"id": [1, 2, 3], "values": cells})
    found = [seq.features["values"] for seq in start(clips, data_format={"values": FORMAT["values"]}).sequences()]
    np.testing.assert_allclose(np.stack(found)[:, 99:-99], [cells[0]["array"][99:-99]] * 3, atol=1e-3)
    assert not start(table).rate_choice.corpora()


def test_our_own_folder_does_not_hide_the_library(tmp_path, monkeypatch):
    (tmp_path / "datasets.py").write_text("IS_THE_LIBRARY = True")
    monkeypatch.setattr(sys, "path", [str(Path(huggingface.__file__).resolve().parents[1]), str(tmp_path)])
    monkeypatch.setitem(sys.modules, "datasets", None)
    del sys.modules["datasets"]
    assert huggingface._import_library().IS_THE_LIBRARY


SOUNDS = [signal(900, seed) for seed in range(3)]


@pytest.fixture
def speech(table, tmp_path):
    """Files in the table and beside it, one of them in stereo."""
    (tmp_path / "b.wav").write_bytes(encoded(SOUNDS[1]))
    cells = [
        {"bytes": encoded(SOUNDS[0], "FLAC"), "path": "a.flac"},
        {"bytes": None, "path": str(tmp_path / "b.wav")},
        {"bytes": encoded(np.stack([SOUNDS[2]] * 2, 1)), "path": None},
    ]
    rows = type(table).from_dict({"id": ["a", "b", "c"], "audio": cells, "sentence": ["a b", "b", "c"]})
    return rows.cast_column("audio", huggingface._import_library().Audio())


def test_an_audio_column_is_decoded_without_pytorch(speech):
    options = {"data_format": {"audio": FORMAT["values"]}}
    np.testing.assert_allclose([seq.features["audio"] for seq in start(speech, **options).sequences()], SOUNDS)
    slow = start(speech, cast_columns={"audio": {"_type": "Audio", "sampling_rate": 4000}}, **options)
    assert [len(seq.features["audio"]) for seq in slow.sequences()] == [450] * 3
    assert not {"torch", "torchcodec"} & sys.modules.keys()


def test_audio_tables_are_corpora(speech, tmp_path):
    speech.save_to_disk(tmp_path / "saved", num_shards=2)
    speech.to_parquet(tmp_path / "all.parquet", batch_size=2)
    speech.select([0]).to_parquet(tmp_path / "dev-0.parquet")
    speech.select([1, 2]).to_parquet(tmp_path / "dev-1.parquet")
    for name in "saved", "all.parquet", "dev-*.parquet":
        dataset = init_dataset({"class": "AudioFileDataset", "path": tmp_path / name, "audio": RAW})
        dataset.init_seq_order(1, seq_list=["c", "a", "b"])
        found = [seq.features for seq in dataset.sequences()]
        assert [data["raw"] for data in found] == ["c", "a b", "b"]
        np.testing.assert_allclose([data["data"][:, 0] for data in found], [SOUNDS[2], *SOUNDS[:2]])
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "all.parquet").read_bytes()[:-9])
    for name, message in ("cut.parquet", "not a whole Parquet"), ("[ad]*.parquet", "'a' comes twice"):
        with pytest.raises(UserError, match=message):
            read_corpus(tmp_path / name)
