import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import init_dataset


def combined(first, second, **options):
    data_map = {("a", "data"): "data", ("a", "classes"): "classes", ("b", "classes"): "classes"}
    spec = {"class": "CombinedDataset", "datasets": {"b": second, "a": first}, "data_map": data_map}
    return init_dataset(spec | options)


def concat(*datasets, **options):
    return init_dataset({"class": "ConcatDataset", "datasets": datasets, **options})


def test_a_key_that_a_dataset_lacks_is_empty(hdf, both):
    dataset = combined(hdf("a", 1), hdf("b", 1))
    assert both.seqs(dataset) == [
        ("a-0", {"data": [[0, 0]], "classes": [0, 0]}),
        ("b-0", {"data": [], "classes": [0, 0]}),
    ]
    dataset.init_seq_order(1)
    assert dataset.get_data(1, "data").shape == (0, 2)


def test_interleave_takes_the_lowest_complete_fraction(hdf, both):
    # The fractions are 1/4, 2/4, 3/4, 4/4 and 1/2, 2/2; a tie goes to the first name.
    dataset = combined(hdf("a", 4), hdf("b", 2), seq_ordering="interleave")
    assert both.tags(dataset) == ["a-0", "a-1", "b-0", "a-2", "a-3", "b-1"]


def test_interleave_asks_a_stream_how_far_it_is(hdf, stream):
    class Hasty(stream("b", 0)["class"]):
        def get_complete_frac(self, seq_idx, **_):
            return [0.1, 0.2, 1.0][seq_idx]

    dataset = combined(hdf("a", 2), stream("b", 3) | {"class": Hasty}, seq_ordering="interleave")
    dataset.init_seq_order(1)
    found = [(seq.seq_tag, seq.complete_frac) for seq in dataset.sequences()]
    assert found == [("b-0", 0.1), ("b-1", 0.2), ("a-0", 0.5), ("a-1", 1.0), ("b-2", 1.0)]


@pytest.mark.parametrize("estimate", [2, 20, 90])
def test_random_dataset_uses_up_a_stream_whatever_its_estimate(hdf, stream, read, estimate):
    dataset = combined(hdf("a", 20), stream("b", 20, estimated_num_seqs=estimate), seq_ordering="random_dataset")
    tags = read.tags(dataset, 2)
    assert tags != (in_order := [f"{name}-{n}" for name in "ab" for n in range(20)])
    assert sorted(tags, key=lambda tag: tag[0]) == in_order
    assert read.tags(dataset, 1) != tags == read.tags(dataset, 2)


def test_sampling_goes_on_where_it_stopped(hdf, read):
    dataset = combined(hdf("a", 3), hdf("b", 5), sampling_sizes={"a": 2, "b": 1})
    assert [read.tags(dataset, epoch) for epoch in (1, 2)] == [["a-0", "a-1", "b-0"], ["a-2", "a-0", "b-1"]]


def test_corpus_indices_count_through_the_datasets(hdf, read):
    dataset = concat(hdf("a", 2), hdf("b", 3, seq_ordering="reverse"), seq_ordering="sorted")
    assert read.tags(dataset) == ["a-0", "b-0", "a-1", "b-1", "b-2"]
    assert dataset.get_current_seq_order().tolist() == [0, 2, 1, 3, 4]
    assert read.tags(dataset, seq_list=["b-2", "a-0"]) == read.tags(dataset, seq_order=[4, 0]) == ["b-2", "a-0"]


def test_concat_joins_streams(hdf, stream, both):
    assert both.tags(concat(stream("a", 2), stream("b", 0), hdf("c", 1))) == ["a-0", "a-1", "c-0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_ordering": "random"}, "'random' needs the whole epoch in advance, but the length of the dataset 'b'"),
        ({"partition_epoch": 2}, "'partition_epoch' needs the whole epoch"),
        ({"sampling_sizes": 2}, "'sampling_sizes' needs the whole epoch"),
        ({"seq_ordering": "interleave"}, "how far the dataset 'b' is"),
        ({"sampling_sizes": 2, "partition_epoch": 2}, "does not go with 'partition_epoch'"),
        ({"sampling_sizes": {"a": 2}}, r"must have the datasets \['a', 'b'\]"),
        ({"interleave_gumbel_scale": 1}, "needs the seq_ordering 'interleave'"),
        ({"unique_seq_tags": True}, "does not take 'unique_seq_tags'"),
        ({"data_map": {"data": ("a", "data")}}, "must map a dataset and its key to a key"),
        ({"data_map": {("a", "data"): "x", ("b", "classes"): "x"}}, "of 'x' differ between the datasets 'a' and 'b'"),
        ({"data_map": {("a", "data"): "x", ("a", "classes"): "x"}}, "two keys of the dataset 'a' to 'x'"),
    ],
)
def test_bad_options(hdf, stream, read, options, message):
    with pytest.raises(UserError, match=message):
        read.tags(combined(hdf("a", 2), stream("b", 2), **options))


def test_concat_needs_the_same_keys(hdf, write_hdf):
    with pytest.raises(UserError, match=r"'datasets\[1\]' has the keys \['classes'\], but the first has"):
        concat(hdf("a", 2), write_hdf([{"classes": [1]}]))


def test_labels_may_only_go_on(write_hdf):
    def joined(*lists):
        return concat(*(write_hdf([{"classes": [1]}], labels={"classes": list(names)}) for names in lists))

    dataset = joined("xyz", "xy")
    assert (dataset.get_data_dim("classes"), dataset.labels["classes"]) == (3, ["x", "y", "z"])
    with pytest.raises(UserError, match="the id 1 is 'y' and 'z'"):
        joined("xyz", "xzy")
