import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from audio_files import WORDS, write_files

from returnn_tf.base import UserError
from returnn_tf.datasets import BatchOptions, init_dataset
from returnn_tf.datasets.batching.feed import Feed
from returnn_tf.tensor import Dim, Template, batch_dim

PROGRAM = [sys.executable, str(Path(__file__).with_name("stand_in_trainer.py"))]


def load(arguments="", **options):
    spec = {"class": "ExternSprintDataset", "sprintTrainerExecPath": PROGRAM, "sprintConfigStr": arguments}
    return init_dataset(spec | options, name="train")


def epoch(dataset, number=1, **order):
    dataset.init_seq_order(number, **order)
    return {int(seq.seq_tag[-1]): seq.features for seq in dataset.sequences()}


def runs(record):
    return [json.loads(line) for line in record.read_text().splitlines()]


def test_features_and_targets():
    options = {"input_stddev": 2, "orth_vocab": WORDS, "orth_post_process": "lowercase", "str_add_final_zero": True}
    dataset = load("--step=2", reduce_target_factor=2, **options)
    dims = {"data": (3, 2), "classes": (5, 1), "orth_classes": (4, 1), "orth": (256, 1), "orth0": (256, 1)}
    assert dataset.num_outputs == dims
    sequences = epoch(dataset)
    assert list(sequences) == list(range(6)) and dataset.num_seqs == 6
    assert {key: array.tolist() for key, array in sequences[1].items()} == {
        "data": [[50, 51.5, 53], [50.5, 52, 53.5], [51, 52.5, 54]],
        "classes": [0, 2],
        "orth_classes": [1, 2],
        "orth": list(b"a b"),
        "orth0": list(b"a b\0"),
    }


@pytest.mark.parametrize(("mode", "targets"), [("target-alignment", ["classes"]), ("unsupervised", [])])
def test_target_modes(mode, targets):
    assert load(f"--mode={mode}").get_target_list() == targets


def test_the_control_interface_with_speakers_bpe_and_a_window(tmp_path):
    write_files(tmp_path, {"speakers": "s1\r\ns0", "codes": "#version: 0.2\na b\n", "vocab": "{'UNK': 0, 'b': 1}"})
    bpe = {"bpe_file": tmp_path / "codes", "vocab_file": tmp_path / "vocab"}
    sequences = epoch(load("--mode=control", target_maps={"speaker_name": tmp_path / "speakers"}, bpe=bpe, window=3))
    assert (sequences[0]["speaker_name"].tolist(), sequences[2]["bpe"].tolist()) == ([1, 1], [0, 1, 1])
    np.testing.assert_array_equal(sequences[0]["data"][0], [0, 0, 0, 0, 2, 4, 1, 3, 5])


def test_arguments_stay_text_and_epochs_set_seed_and_partition(tmp_path, monkeypatch):
    monkeypatch.setenv("MORE", "--a '--b c'")
    arguments = [lambda: f"--record={tmp_path}/record", "--x=$(touch it); y", "$MORE"]
    dataset = load(arguments, partitionEpoch=2)
    assert [list(epoch(dataset, number)) for number in (2, 3)] == [[1, 3, 5], [0, 2, 4]]
    ours = ["--*.seed=1", "--*.corpus.partition=2", "--*.corpus.select-partition=0"]
    assert runs(tmp_path / "record")[-1]["words"][1:7] == ["--x=$(touch it); y", "--a", "--b c", *ours]


def test_lists_of_tags(tmp_path):
    (tmp_path / "filter").write_text("corpus/rec/4\ncorpus/rec/1\n")
    dataset = load("--*.corpus.segment-order-shuffle=true", seq_list_filter_file=tmp_path / "filter")
    assert sorted(epoch(dataset)) == [1, 4]
    assert list(epoch(dataset, seq_list=[f"corpus/rec/{i}" for i in (4, 0, 3)])) == [4, 0, 3]
    with pytest.raises(UserError, match="sent the end where sequence 'corpus/rec/9' was due"):
        epoch(dataset, seq_list=["corpus/rec/4", "corpus/rec/9"])


def test_a_meta_dataset_pairs_it_with_another_by_tag(tmp_path):
    write_files(tmp_path, {"texts.tsv": "corpus/rec/3\ta\ncorpus/rec/0\tb c\n"})
    datasets = {
        "rasr": {"class": "ExternSprintDataset", "sprintTrainerExecPath": PROGRAM, "sprintConfigStr": ""},
        "texts": {"class": "AudioFileDataset", "path": tmp_path / "texts.tsv", "audio": None, "targets": WORDS},
    }
    data_map = {"data": ("rasr", "data"), "classes": ("texts", "classes")}
    meta = {"class": "MetaDataset", "datasets": datasets, "data_map": data_map, "seq_order_control_dataset": "texts"}
    sequences = epoch(init_dataset(meta))
    assert [(data["data"][0, 0], data["classes"].tolist()) for data in sequences.values()] == [(300, [1]), (0, [2, 3])]


def test_an_unfinished_epoch_leaves_no_process_or_file(tmp_path):
    dataset = load([f"--record={tmp_path}/record", "--fault=stall:3"])
    dataset.init_seq_order(1, seq_list=[f"corpus/rec/{i}" for i in range(6)])
    dataset.load_seqs(2, 3)
    assert dataset.get_tag(2) == "corpus/rec/2"
    dataset.finish_epoch()
    first, second = runs(tmp_path / "record")
    for run in first, second:
        with pytest.raises(ProcessLookupError):
            os.kill(run["pid"], 0)
    lists = [word.partition("=")[2] for word in second["words"] if "segments-" in word]
    assert len(lists) == 2 and not any(map(os.path.exists, lists))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--fault=fail:start", "ended with status 3, before its first sequence"),
        ("--fault=crash:2", r"killed by signal 9 .*after sequence 'corpus/rec/1'"),
        ("--fault=quit:2", "ended without finishing its corpus, after sequence 'corpus/rec/1'"),
        ("--fault=fail:end", "ended with status 3, after sequence 'corpus/rec/5'"),
        ("--fault=garbage:1", "not a segment, after sequence 'corpus/rec/0'"),
        ("--labels=6", "sequence 'corpus/rec/4':\n.*label 5 is outside the range 0 to 4"),
        ("--step=2", "sequence 'corpus/rec/0':\n.*1 labels, but its 2 frames need 2"),
        ("--mode=criterion-by-sprint", "does not feed a dataset"),
        ("'--open", "cannot split"),
    ],
)
def test_failures_come_out_of_the_feed(arguments, message):
    with pytest.raises(UserError, match=f"(?s)dataset 'train'.*{message}"):
        dataset = load(arguments)
        dataset.init_seq_order(1)
        list(Feed(dataset, {"data": Template([batch_dim, Dim(None), Dim(3)], "float32")}, BatchOptions(batch_size=9)))


def test_a_stalled_program_is_ended(tmp_path):
    dataset = load([f"--record={tmp_path}/record", "--fault=stall:1"])
    dataset.init_seq_order(1)
    assert dataset.get_tag(0) == "corpus/rec/0"
    dataset._trainer._timeout = 0.3  # only now, because starting Python on a busy machine takes longer
    with pytest.raises(UserError, match=r"sent nothing for 0\.3 s, after sequence 'corpus/rec/0'"):
        dataset.get_tag(1)
    with pytest.raises(ProcessLookupError):
        os.kill(runs(tmp_path / "record")[-1]["pid"], 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sprintTrainerExecPath": "no-such-trainer"}, "cannot start 'no-such-trainer'"),
        ({"sprintConfigStr": "--fault=stall:start", "timeout": 0.1}, "sent nothing for 0.1 s, before its first"),
        ({"orth_vocab": WORDS}, "(?s)sequence 'corpus/rec/0'.*unknown label 'A'"),
        ({"sprintConfigStr": "--mode=unsupervised", "orth_vocab": WORDS}, "need the text 'orth'"),
        ({"repeat_epoch": 2}, "not implemented"),
    ],
)
def test_mistakes_show_at_the_start(options, message):
    with pytest.raises(UserError, match=message):
        load(**options)
