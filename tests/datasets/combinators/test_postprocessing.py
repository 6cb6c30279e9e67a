import os
import signal

import numpy as np
import pytest

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.base.blame import CONFIG_CODE
from returnn_tf.compat.modules.datasets__postprocessing import LaplaceOrdering, Sequential
from returnn_tf.datasets import init_dataset
from returnn_tf.tensor import Dim


def mapped(inner, **options):
    return init_dataset({"class": "PostprocessingDataset", "dataset": inner, **options}, name="train")


def unchanged(seq, **_):
    return seq


@pytest.mark.parametrize("num_workers", [0, 3])
def test_map_seq_may_change_its_arrays_in_place(hdf, read, num_workers):
    def shift(seq, *, epoch, seq_idx, **_):
        seq["data"].raw_tensor += 1000 * epoch + seq_idx
        return seq

    dataset = mapped(hdf("s", 70), map_seq=shift, num_workers=num_workers)
    for epoch in (1, 2):
        assert [data["data"][0][0] for _, data in read.seqs(dataset, epoch)] == [
            1000 * epoch + 2 * n for n in range(70)
        ]


def test_keeps_the_inner_labels_without_map_outputs(write_hdf):
    def spell(seq, **_):
        seq["seq_tag"].raw_tensor = np.array(seq["classes"].vocab.serialize_labels(seq["classes"].raw_tensor))
        return seq

    dataset = mapped(write_hdf([{"classes": [1, 0]}], labels={"classes": ["no", "yes"]}), map_seq=spell)
    dataset.init_seq_order(1)
    assert dataset.labels == {"classes": ["no", "yes"]}
    assert dataset.get_tag(0) == "yes no"


def test_map_outputs_with_rf_calls(hdf):
    def summarise(seq, **_):
        sums = rf.reduce_sum(seq["data"], axis=seq["data"].feature_dim)
        return rf.TensorDict({"sums": sums, "count": rf.convert_to_tensor(7), "ids": seq["classes"]})

    outputs = {
        "sums": {"dims": [Dim(None, name="time")]},
        "count": {"dims": [], "dtype": "int32"},
        "ids": {"shape": (None,), "dim": 3, "sparse": True},
    }
    dataset = mapped(hdf("s", 3), map_seq=summarise, map_outputs=outputs)
    dataset.init_seq_order(1)
    *_, last = dataset.sequences()
    assert (last.seq_tag, last.complete_frac) == ("s-2", 1.0)
    assert {key: x.tolist() for key, x in last.features.items()} == {"sums": [4, 4, 4], "count": 7, "ids": [2, 0]}
    assert dataset.num_outputs == {"sums": (1, 1), "count": (1, 0), "ids": (3, 1)}
    assert [dataset.is_data_sparse(key) for key in outputs] == [False, False, True]


def test_laplace_ordering(hdf):
    dataset = mapped(hdf("s", 7), map_seq_stream=Sequential(LaplaceOrdering(3)))
    dataset.init_seq_order(1)
    assert dataset.num_seqs == 7
    seqs = list(dataset.sequences())
    assert [int(seq.seq_tag[2:]) for seq in seqs] == [0, 1, 2, 5, 4, 3, 6]
    assert [seq.complete_frac for seq in seqs] == pytest.approx(np.arange(1, 8) / 7)


def test_workers_that_take_inputs_at_different_rates_do_not_block(hdf, read):
    def lopsided(seqs, **_):
        for seq in seqs:
            number = int(seq["seq_idx"].raw_tensor)
            yield from [seq] * (2 if number % 2 else number == 198)

    tags = read.tags(mapped(hdf("s", 200), map_seq_stream=lopsided, num_workers=2))
    assert tags == ["s-198"] + [f"s-{n}" for n in range(1, 200, 2) for _ in range(2)]


def test_a_stream_is_read_no_further_than_needed(stream):
    taken = []

    def watch(seqs, **_):
        for seq in seqs:
            taken.append(seq)
            yield rf.TensorDict({key: seq[key] for key in ("data", "classes")})

    dataset = mapped(stream("s", 50), map_seq_stream=watch)
    dataset.init_seq_order(1)
    assert not taken
    assert dataset.get_tag(2) == "seq-2" and len(taken) == 3


def fail_on_third(seq, *, seq_idx, **_):
    return [seq, seq][seq_idx]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_an_exception_names_the_sequence_and_the_line(hdf, read, num_workers, monkeypatch):
    monkeypatch.setitem(globals(), CONFIG_CODE, True)
    with pytest.raises(UserError, match=r"sequence 's-2', 'map_seq', .*line \d+:\n  IndexError.*\n.*return \[seq"):
        read.seqs(mapped(hdf("s", 4), map_seq=fail_on_third, num_workers=num_workers))


def test_a_dead_worker(hdf, read):
    def die(seq, *, seq_idx, **_):
        return os.kill(os.getpid(), signal.SIGKILL) if seq_idx == 3 else seq

    with pytest.raises(UserError, match=r"worker 2 of 2 died of SIGKILL before it gave file '.*s.hdf', sequence 's-3'"):
        read.seqs(mapped(hdf("s", 90), map_seq=die, num_workers=2))


PROMISE = {"map_seq_stream_preserves_num_seqs": True}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of 'map_seq' and 'map_seq_stream'"),
        ({"map_seq": unchanged, "seq_ordering": "random"}, "Set it on the inner dataset"),
        ({"map_seq": lambda seq, **_: None}, "'s-0':\n  the function must give a TensorDict, not NoneType"),
        ({"map_seq": lambda seq, **_: rf.TensorDict()}, "'s-0':\n  the result lacks 'classes'|lacks 'data'"),
        (
            {"map_seq": unchanged, "map_outputs": {"data": {"dim": 3}}},
            r"'data' is float32 \(1, 2\), but 'map_outputs' says float32 \(None, 3\)",
        ),
        ({"map_seq_stream": lambda seqs, **_: list(seqs)}, "must yield or return an iterator, not list"),
        ({"map_seq_stream": lambda seqs, **_: reversed(list(seqs))}, "'complete_frac' is 0.5 after 1"),
        ({"map_seq_stream": lambda seqs, **_: iter([next(seqs)]), **PROMISE}, "ends after 1 of its 2 sequences"),
        ({"map_seq_stream": lambda seqs, **_: iter([next(seqs)] * 3), **PROMISE}, "more than the 2 sequences"),
    ],
)
def test_errors(hdf, read, options, message):
    with pytest.raises(UserError, match=message):
        read.seqs(mapped(hdf("s", 2), **options))
