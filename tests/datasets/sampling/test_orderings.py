import numpy as np
import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import Dataset, init_dataset

LENGTHS = [5, 3, 9, 3, 7, 1, 5, 8, 2, 5, 6]
# Options, epoch, and the order that RETURNN 1.20261022 gave for LENGTHS.
ORDERS = [
    ({"seq_ordering": "default"}, 2, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]),
    ({"seq_ordering": "reverse"}, 2, [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]),
    ({"seq_ordering": "sorted"}, 2, [5, 8, 1, 3, 0, 6, 9, 10, 4, 7, 2]),
    ({"seq_ordering": "sorted_reverse"}, 2, [2, 7, 4, 10, 0, 6, 9, 1, 3, 8, 5]),
    ({"seq_ordering": "default_every_n:3"}, 2, [0, 3, 6, 1, 4, 7, 2, 5, 8]),
    ({"seq_ordering": "random"}, 2, [4, 1, 9, 5, 0, 7, 2, 3, 6, 10, 8]),
    ({"seq_ordering": "random_sample"}, 2, [8, 8, 6, 2, 8, 7, 2, 1, 5, 10, 4]),
    ({"seq_ordering": "laplace"}, 2, [5, 1, 9, 0, 4, 2, 7, 10, 6, 3, 8]),
    ({"seq_ordering": "laplace:3"}, 2, [1, 9, 4, 2, 7, 0, 5, 8, 3, 6, 10]),
    ({"seq_ordering": "laplace:.2"}, 2, [1, 4, 9, 5, 0, 7, 2, 3, 8, 6, 10]),
    ({"seq_ordering": "sort_bin_shuffle:3"}, 2, [5, 8, 1, 10, 4, 7, 2, 3, 9, 0, 6]),
    ({"seq_ordering": "sort_bin_shuffle_x2:.4"}, 2, [9, 5, 1, 8, 3, 4, 0, 10, 6, 2, 7]),
    ({"seq_ordering": "random:3"}, 4, [4, 1, 9, 5, 0, 7, 2, 3, 6, 10, 8]),
    ({"seq_ordering": "laplace:3:2"}, 3, [1, 9, 4, 2, 7, 0, 5, 8, 3, 6, 10]),
    ({"seq_ordering": "random", "partition_epoch": 3}, 5, [0, 7, 2, 3]),
    ({"seq_ordering": "laplace:2", "partition_epoch": 4}, 8, [3, 8]),
    ({"seq_ordering": "random", "fixed_random_seed": 42}, 9, [5, 0, 9, 10, 2, 1, 8, 4, 7, 3, 6]),
    ({"seq_ordering": "random", "random_seed_offset": 10}, 1, [6, 10, 2, 3, 8, 4, 5, 7, 1, 0, 9]),
    (
        {"seq_ordering": "sorted", "repeat_epoch": 2},
        1,
        [5, 8, 1, 3, 0, 6, 9, 10, 4, 7, 2, 5, 8, 1, 3, 0, 6, 9, 10, 4, 7, 2],
    ),
]


def order(epoch, lengths=LENGTHS, **options):
    return Dataset(**options).get_seq_order_for_epoch(epoch, len(lengths), lengths.__getitem__)


@pytest.mark.parametrize(("options", "epoch", "expected"), ORDERS)
def test_order_is_returnns(options, epoch, expected):
    assert order(epoch, **options) == expected


@pytest.mark.parametrize(
    "ordering", ["default", "sorted_reverse", "random:2", "laplace:7", "laplace:.3", "sort_bin_shuffle_x2:4"]
)
def test_the_parts_of_a_pass_hold_each_sequence_once(ordering):
    random = np.random.default_rng(0)
    for _ in range(40):
        lengths, num_parts = random.integers(0, 9, random.integers(0, 40)), int(random.integers(1, 6))
        first = 1 + num_parts * int(random.integers(3))
        parts = [
            order(first + part, lengths, seq_ordering=ordering, partition_epoch=num_parts) for part in range(num_parts)
        ]
        assert sorted(index for part in parts for index in part) == list(range(len(lengths)))
        assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_laplace_goes_up_and_down():
    lengths = np.random.default_rng(0).integers(0, 100, 60).astype(np.uint8)
    bins = lengths[order(1, lengths, seq_ordering="laplace:.20")].reshape(3, 20).tolist()
    assert bins == [sorted(bins[0]), sorted(bins[1], reverse=True), sorted(bins[2])]


def test_a_function_chooses_the_ordering_of_each_epoch():
    def choose(*, epoch, **_):
        return "reverse" if epoch == 1 else "default"

    assert [order(epoch, [1, 1], seq_ordering=choose) for epoch in (1, 2)] == [[1, 0], [0, 1]]


def test_sequences_that_every_n_leaves_out_are_logged(caplog):
    order(1, seq_ordering="default_every_n:3")
    assert "leaves out the last 2 sequences" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_ordering": "random_x"}, "Did you mean 'random'"),
        ({"seq_ordering": "laplace:0"}, "numbers start at 1"),
        ({"seq_ordering": "laplace:ten"}, r"Write laplace\[:BINS"),
        ({"seq_ordering": "sorted:3"}, "Write sorted;"),
        ({"partition_epoch": 2, "repeat_epoch": 2}, "both set"),
        ({"partition_epoch": 1.5}, "'partition_epoch' must be a whole number"),
        ({"window": 3}, "does not support the option 'window'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UserError, match=message):
        Dataset(**options)


def test_forwarding_and_search_get_the_remainder_of_every_n():
    dataset = init_dataset(
        {
            "class": "StaticDataset",
            "data": [{"data": np.int32([0])}] * 5,
            "output_dim": {"data": (1, 1)},
            "seq_ordering": "default_every_n:3",
        }
    )
    dataset.use_whole_corpus()
    dataset.init_seq_order(1)
    assert len(list(dataset.sequences())) == 5
