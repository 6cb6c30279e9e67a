import contextvars
import threading

import numpy as np
import pytest
import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.datasets import BatchOptions, CachedDataset2, Dataset, DatasetSeq, HDFDataset
from returnn_tf.datasets.batching.feed import Feed
from returnn_tf.tensor import Dim, Template, batch_dim, feed_spec, lengths_key


def template(*shape, dtype=None, classes=None):
    dtype = dtype or ("int32" if classes else "float32")
    return Template([batch_dim, *map(Dim, shape)], dtype, sparse_dim=Dim(classes) if classes else None)


class Stream(Dataset):
    """Like a pipe: its length is unknown, and only the sequence that was loaded last can be read."""

    def __init__(self, sequences, keys=("data",), **options):
        super().__init__(**options)
        self.num_outputs = dict.fromkeys(keys, (1, 1))
        self.sequences = iter(sequences)
        self.position = -1

    def is_less_than_num_seqs(self, n):
        assert n == self.position + 1
        self.position, self.current = n, next(self.sequences, None)
        return self.current is not None

    def get_data(self, seq_idx, key):
        assert seq_idx == self.position
        return self.current[key]


def run(dataset, templates, **options):
    """The batches, and their tensors as lists."""
    dataset.init_seq_order(epoch=1)
    batches = list(Feed(dataset, templates, BatchOptions(**{"batch_size": 100} | options)))
    for batch in batches:
        spec = feed_spec(templates)
        assert batch.tensors.keys() == spec.keys()
        assert all(tf.is_tensor(value) and spec[key].is_compatible_with(value) for key, value in batch.tensors.items())
    return batches, [{key: value.numpy().tolist() for key, value in batch.tensors.items()} for batch in batches]


def test_padded_batches_with_tags_and_progress(write_hdf):
    sequences = [
        {"data": [[1.0], [2.0]], "classes": [2]},
        {"data": [[3.0]], "classes": []},
        {"data": [[4.0]] * 3, "classes": [1]},
    ]
    dataset = HDFDataset(write_hdf(sequences, "x"), seq_ordering="sorted")
    templates = {
        "data": template(None, 1),
        "classes": template(None, classes=3),
        "seq_tag": template(dtype="string"),
        "seq_idx": template(dtype="int32"),
    }
    batches, values = run(dataset, templates, max_seqs=2)
    assert values[0] == {
        "data": [[[3], [0]], [[1], [2]]],
        "data_lengths": [1, 2],
        "classes": [[0], [2]],
        "classes_lengths": [0, 1],
        "seq_tag": [b"x-1", b"x-0"],
        "seq_idx": [0, 1],
    }
    assert [(batch.tags, batch.corpus_indices, batch.fraction_done) for batch in batches] == [
        (["x-1", "x-0"], [1, 0], 2 / 3),
        (["x-2"], [2], 1),
    ]


@pytest.fixture(params=["hdf", "stream"])
def make_dataset(request, write_hdf):
    def make(sequences, **options):
        if request.param == "hdf":
            return HDFDataset(write_hdf(sequences, "seq"), **options)
        return Stream(sequences, sequences[0], **options)

    return make


def test_joined_frames(make_dataset):
    dataset = make_dataset([{"data": [1, 2, 3]}, {"data": []}, {"data": [4, 5]}])
    batches, values = run(dataset, {"data": template(None, classes=6)}, batch_size=4, whole_sequences=False)
    assert values == [{"data": [[1, 2, 3, 4]], "data_lengths": [4]}, {"data": [[5]], "data_lengths": [1]}]
    assert batches[-1].tags == ["seq-2"]


def test_values_without_a_time_axis_go_whole_into_each_chunk(make_dataset):
    sequence = {"data": [1, 2, 3], "speaker": 2, "vector": [0.5, 1.5], "frame": [[7.0, 8.0]], "orth": "hi"}
    templates = {
        "data": template(None, classes=4),
        "speaker": template(classes=3),
        "vector": template(2),
        "frame": template(2),
        "orth": template(dtype="string"),
    }
    _, values = run(make_dataset([sequence], chunking="2"), templates, chunking="50", whole_sequences=False)
    whole = {"speaker": [2, 2], "vector": [[0.5, 1.5]] * 2, "frame": [[7, 8]] * 2, "orth": [b"hi"] * 2}
    assert values == [{"data": [[1, 2], [3, 0]], "data_lengths": [2, 1], **whole}]


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("bfloat16", [1.5, -2.0], [1.5, -2.0]),
        ("bool", [1, 0], [True, False]),
        ("string", ["ä", ""], [b"\xc3\xa4", b""]),
    ],
)
def test_values_of_any_type_come_through_the_prefetching(dtype, values, expected):
    sequences = [{"data": values, "one": values[0]}, {"data": [], "one": values[1]}]
    templates = {"data": template(None, dtype=dtype), "one": template(dtype=dtype)}
    _, batches = run(Stream(sequences, ("data", "one")), templates, max_seqs=1)
    assert [(each["data"], each["one"]) for each in batches] == [([expected], expected[:1]), ([[]], expected[1:])]


def test_several_dynamic_axes():
    dataset = Stream([{"data": np.ones((1, 2))}, {"data": np.ones((2, 1))}])
    _, values = run(dataset, {"data": template(None, None)}, whole_sequences=False)
    assert values == [{"data": [[[1, 1], [0, 0]], [[1, 0], [1, 0]]], "data_lengths": [1, 2], "data_lengths1": [2, 1]}]


def test_a_long_stream_of_unknown_length():
    batches, values = run(Stream({"data": [n]} for n in range(200)), {"data": template(None)}, max_seqs=7)
    assert [row for batch in values for row in batch["data"]] == [[n] for n in range(200)]
    assert (batches[0].corpus_indices, batches[0].fraction_done) == (None, None)


def test_a_subclass_that_changes_the_data_is_not_bypassed(write_hdf):
    class Doubled(HDFDataset):
        def get_data(self, seq_idx, key):
            return 2 * super().get_data(seq_idx, key)

    batches, values = run(Doubled(write_hdf([{"data": [1, 2]}])), {"data": template(None)})
    assert (values[0]["data"], batches[0].corpus_indices) == ([[2, 4]], [0])


@pytest.mark.parametrize(
    ("good", "bad", "expected", "message"),
    [
        ([1], [0, 5], template(None, classes=5), "the label 5 is outside the range 0 to 4.\n  Set 'dim' .* at least 6"),
        ([1], [-1], template(None, classes=5), "the label -1 is outside"),
        ([1], [2**40], template(None, dtype="int32"), "the int64 value 1099511627776 does not fit"),
        ([1.0], [0.5], template(None, classes=5), "the float64 value 0.5 does not fit the dtype int32"),
        ([], [[1.0, 2.0]], template(None, 3), r"it has the shape \(1, 2\), .* \(None, 3\).\n  Set 'dim' .* to 2"),
        ([], [1, 2], template(None, 3), "it has the shape .*\n  These look like labels"),
        ([], [[1.0]], template(None, classes=3), "it has the shape .*\n  These look like features"),
        ([1], [1, 2], template(classes=3), r"it has the shape \(2,\), but extern_data expects \(\)"),
        ([], ["a"], template(None, classes=3), "it holds string values"),
    ],
)
def test_data_that_does_not_fit(make_dataset, good, bad, expected, message):
    dataset = make_dataset([{"data": good}, {"data": bad}], name="train")
    place = "error in dataset 'train', (file '.*seq.hdf', )?sequence 'seq-1', key 'data'"
    with pytest.raises(UserError, match=f"{place}:\n  {message}"):
        run(dataset, {"data": expected})


def test_frames_of_different_shapes():
    with pytest.raises(UserError, match=r"sequence 'seq-1', key 'data':\n  its frames have the shape \(2,\)"):
        run(Stream([{"data": [[1]]}, {"data": [[1, 2]]}]), {"data": template(None, 1)})


def test_missing_key():
    with pytest.raises(UserError, match=r"needs the data key 'clases', .*\n  Did you mean 'classes'"):
        run(Stream([], ["classes"]), {"clases": template(None)})


@pytest.mark.parametrize("error", [UserError("bad clip"), ZeroDivisionError(), SystemExit(3)])
def test_an_exception_in_the_feeding_thread_comes_out_as_it_is(error):
    threads = []

    def sequences():
        yield from [{"data": [1]}] * 100
        threads.append(threading.get_ident())
        raise error

    with pytest.raises(type(error)) as raised:
        run(Stream(sequences()), {"data": template(None)}, max_seqs=10)
    assert raised.value is error
    assert threads != [threading.get_ident()]


def test_leaving_the_loop_ends_an_endless_feed():
    dataset = Stream(iter(lambda: {"data": [1]}, None))
    feed = Feed(dataset, {"data": template(None)}, BatchOptions(max_seqs=2))
    batches = iter(feed)
    assert next(batches).tags == ["seq-0", "seq-1"]
    batches.close()
    assert feed.stats.num_batches < 60
    with pytest.raises(RuntimeError, match="once"):
        iter(feed)


def test_window_stacks_neighbours_also_across_chunks(write_hdf):
    dataset = HDFDataset(write_hdf([{"data": [[1.0], [2.0], [3.0]]}, {"data": [[4.0]]}]), window=2)
    _, [batch] = run(dataset, {"data": template(None, 3)}, chunking=2)
    assert batch["data"] == [[[0, 1, 2], [1, 2, 3]], [[2, 3, 0], [0, 0, 0]], [[0, 4, 0], [0, 0, 0]]]
    assert (dataset.get_data_dim("data"), dataset.get_data(1, "data").tolist()) == (3, [[0, 4, 0]])


@pytest.mark.parametrize("context", [4, {"data": 4}, ({"data": 1}, {"data": 2})])
def test_context_window_adds_frames_around_each_chunk(context):
    sequences = [{"data": [1, 2, 3], "classes": [1, 2, 3]}] * 70
    dataset = Stream(sequences, ("data", "classes"), context_window=context)
    _, batches = run(dataset, dict.fromkeys(("data", "classes"), template(None, classes=4)), chunking=2, max_seqs=2)
    assert [batch["data"] for batch in batches] == [[[0, 1, 2, 3, 0], [2, 3, 0, 0, 0]]] * 70
    assert (batches[0]["classes"], batches[0][lengths_key("data", 0)]) == ([[1, 2], [3, 0]], [5, 4])


def test_the_dataset_runs_in_the_callers_context():
    variable = contextvars.ContextVar("number", default=0)

    class Reading(CachedDataset2):
        def _collect_single_seq(self, seq_idx):
            return DatasetSeq(seq_idx, {"data": [variable.get()]}) if seq_idx < 200 else None

    variable.set(7)
    dataset = Reading()
    dataset.init_seq_order(1)
    templates = {"data": Template([batch_dim, Dim(None)], "int32")}
    (batch,) = Feed(dataset, templates, BatchOptions(1000))
    assert batch.tensors["data"].numpy().tolist() == [[7]] * 200
