import itertools

import numpy as np
import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets import BatchOptions
from returnn_tf.datasets.batching.planner import BatchPlanner

LENGTHS = {"data": [12, 3, 7, 20, 4, 9], "align": [12, 3, 7, 20, 4, 9], "classes": [5, 1, 2, 6, 3, 2]}
# The batches that RETURNN 1.20261022 made of LENGTHS with "data" and "align" in use, as sequence:start+count.
PLANS = [
    ({"batch_size": 24}, "0:0+12 1:0+3 | 2:0+7 | 3:0+20 | 4:0+4 5:0+9"),
    ({"batch_size": 15}, "0:0+12 | 1:0+3 2:0+7 | 3:0+20 | 4:0+4 | 5:0+9"),
    ({"batch_size": 100, "max_seqs": 4}, "0:0+12 1:0+3 2:0+7 3:0+20 | 4:0+4 5:0+9"),
    ({"batch_size": {"classes": 10}}, "0:0+12 1:0+3 | 2:0+7 | 3:0+20 | 4:0+4 5:0+9"),
    ({"batch_size": 30, "max_seq_length": -4, "min_seq_length": {"data": 4}}, "2:0+7 4:0+4 5:0+9"),
    (
        {"batch_size": 30, "chunking": "10:5"},
        "0:0+10 0:5+7 0:10+2 | 1:0+3 2:0+7 2:5+2 | 3:0+10 3:5+10 3:10+10 | 3:15+5 4:0+4 5:0+9 | 5:5+4",
    ),
    (
        {"batch_size": 24, "chunking": (8, 6), "min_chunk_size": 3},
        "0:0+8 0:6+6 1:0+3 | 2:0+7 3:0+8 3:6+8 | 3:12+8 4:0+4 5:0+8",
    ),
    (
        {"batch_size": 16, "whole_sequences": False, "chunking": "4", "max_seq_length": 5},
        "0:0+12 1:0+3 2:0+1 | 2:1+6 3:0+10 | 3:10+10 4:0+4 5:0+2 | 5:2+7",
    ),
    ({"batch_size": 25, "max_seqs": 1, "whole_sequences": False}, "0:0+12 1:0+3 | 2:0+7 3:0+18 | 3:18+2 4:0+4 | 5:0+9"),
]


def plan(lengths, keys=("data",), block_size=1000, shown="data", **options):
    """The batches as lists of (sequence, start, count) of one key, and the statistics."""
    planner = BatchPlanner(BatchOptions(**options), keys=keys, timed_keys=keys)
    blocks = (
        {key: np.array(values[start : start + block_size], np.int64) for key, values in lengths.items()}
        for start in range(0, len(lengths["data"]), block_size)
    )
    columns = ((batch.seqs, batch.starts[shown], batch.counts[shown]) for batch in planner.plan(blocks))
    return [list(map(tuple, np.transpose(batch).tolist())) for batch in columns], planner.stats


@pytest.mark.parametrize("block_size", [1, 4, 1000])
@pytest.mark.parametrize(("options", "expected"), PLANS)
def test_batches_are_returnns(options, expected, block_size):
    batches, _ = plan(LENGTHS, ("data", "align"), block_size, **options)
    assert " | ".join(" ".join("{}:{}+{}".format(*piece) for piece in batch) for batch in batches) == expected


def brute_force_rows(pieces, batch_size, max_seqs):
    batches = [[]]
    for piece in pieces:
        rows = [*batches[-1], piece]
        if batches[-1] and (len(rows) > max_seqs or len(rows) * max(count for *_, count in rows) > batch_size):
            batches.append([])
        batches[-1].append(piece)
    return batches


def random_cases():
    random = np.random.default_rng(0)
    for _ in range(200):
        lengths = [*random.integers(0, 25, random.integers(0, 40)).tolist(), 1]
        limits = {"batch_size": int(random.integers(1, 90)), "max_seqs": int(random.integers(1, 12))}
        yield random, lengths, int(random.integers(1, 20)), limits


def test_rows_and_statistics_match_brute_force():
    for random, lengths, block_size, limits in random_cases():
        longest = int(random.integers(1, 30))
        batches, stats = plan({"data": lengths}, block_size=block_size, max_seq_length=longest, **limits)
        kept = [(seq, 0, length) for seq, length in enumerate(lengths) if length <= longest]
        assert batches == brute_force_rows(kept, **limits)
        assert (stats.num_seqs, stats.num_dropped_seqs) == (len(lengths), len(lengths) - len(kept))
        area = sum(len(batch) * max(count for *_, count in batch) for batch in batches)
        assert stats.padding_share == pytest.approx(1 - sum(count for *_, count in kept) / area)


def test_chunks_match_brute_force_and_lost_frames_are_counted():
    for random, lengths, block_size, limits in random_cases():
        size, step, smallest = *random.integers(1, 12, 2).tolist(), int(random.integers(0, 5))
        batches, stats = plan(
            {"data": lengths}, block_size=block_size, chunking=(size, step), min_chunk_size=smallest, **limits
        )
        chunks = [
            (seq, start, min(size, length - start))
            for seq, length in enumerate(lengths)
            for start in range(0, length, step)
            if start == 0 or length - start > smallest
        ]
        assert batches == brute_force_rows(chunks, **limits)
        covered = {(seq, start + frame) for seq, start, count in chunks for frame in range(count)}
        assert stats.dropped["frame", "outside every chunk"] == sum(lengths) - len(covered)
        assert stats.num_dropped_seqs == lengths.count(0)


def test_joined_batches_hold_each_frame_once_whatever_the_unused_keys_are():
    for random, lengths, block_size, limits in random_cases():
        unused = random.integers(0, 40, len(lengths))
        batches, _ = plan({"data": lengths, "unused": unused}, block_size=block_size, whole_sequences=False, **limits)
        frames = [[(seq, start + frame) for seq, start, count in batch for frame in range(count)] for batch in batches]
        assert list(itertools.chain(*frames)) == [(seq, frame) for seq, n in enumerate(lengths) for frame in range(n)]
        assert all(0 < len(batch) <= limits["batch_size"] for batch in frames)
        assert batches == plan({"data": lengths}, whole_sequences=False, **limits)[0]


def test_keys_are_chunked_at_their_own_rates():
    chunking = {"data": 8, "half": 4}, {"data": 4, "half": 2}
    batches, _ = plan({"data": [10], "half": [5]}, ("data", "half"), shown="half", batch_size=99, chunking=chunking)
    assert batches == [[(0, 0, 4), (0, 2, 3), (0, 4, 1)]]


def test_a_single_label_goes_into_every_chunk():
    batches, _ = plan({"data": [10], "speaker": [1]}, ("data", "speaker"), shown="speaker", batch_size=99, chunking=4)
    assert batches == [[(0, 0, 1)] * 3]


def test_an_endless_stream_is_planned_lazily():
    planner = BatchPlanner(BatchOptions(batch_size=10), keys=["data"], timed_keys=["data"])
    batches = planner.plan(itertools.repeat({"data": np.array([3, 3])}))
    assert [batch.seqs.tolist() for batch in itertools.islice(batches, 2)] == [[0, 1, 2], [3, 4, 5]]


def test_the_statistics_say_what_was_dropped_and_why():
    _, stats = plan(LENGTHS, batch_size=100, max_seq_length={"classes": 5}, min_seq_length={"data": 5})
    assert str(stats) == (
        "3 sequences in 1 batch, 22.2% padding, "
        "dropped 2 sequences with 'data' under min_seq_length, 1 sequence with 'classes' over max_seq_length"
    )


def test_a_limit_for_a_key_that_is_not_there_is_reported(caplog):
    plan(LENGTHS, batch_size=100, max_seq_length={"clases": 5})
    assert (
        "'max_seq_length' names the data key 'clases', which the dataset lacks. Did you mean 'classes'" in caplog.text
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": "big"}, "'batch_size' must be a number"),
        ({"batch_size": {"data": -1}}, "'batch_size' must be a number"),
        ({"batch_size": {"dta": 10}}, "nothing limits the size of a batch"),
        ({"max_seqs": -2}, "'max_seqs' must be a positive number"),
        ({"max_seqs": 2, "min_seq_length": 50}, "nothing is left of it: .* 6 sequences with 'data' under"),
        ({"max_seqs": 2, "chunking": "10-5"}, "cannot use '10-5' as 'chunking'"),
        ({"max_seqs": 2, "chunking": "10:5:1"}, "cannot use '10:5:1' as 'chunking'"),
        ({"max_seqs": 2, "chunking": {"data": 4}}, "no size or no step for the data key 'classes'"),
        ({"max_seqs": 2, "chunking": 4}, "sequence 0:\n  cannot chunk 12 frames of 'data' .* 5 frames of 'classes'"),
        ({"max_seqs": 2, "whole_sequences": False}, "sequence 0:\n  'data' has 12 frames and 'classes' has 5"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UserError, match=message):
        plan(LENGTHS, ("data", "classes"), **options)
