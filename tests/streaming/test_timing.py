"""Windows and clocks, against the frames that each output reads, listed one by one."""

import itertools

import pytest

from returnn_tf.streaming.timing import Clocks, Length, Window

WINDOWS = [Window(*each) for each in itertools.product([0, 1, 5], [-1, 1, 2, 7], [1, 2, 3])]
WINDOWS += [Window(before, chunk=chunk) for before in (0, 3, 8) for chunk in (1, 4)]


def read_by(window, frame):
    first = frame // window.chunk * window.chunk
    return first * window.stride - window.before, (first + window.chunk - 1) * window.stride + window.reach


def test_a_window_waits_for_what_it_reads_and_keeps_little_more():
    for window, given in itertools.product(WINDOWS, range(40)):
        done = next(frame for frame in itertools.count() if read_by(window, frame)[1] > given)
        assert window.ready(given) == done, (window, given)
        start, needed = window.first(done, given) * window.stride, read_by(window, done)[0]
        assert start <= max(min(needed, given - 1), 0) and start % (window.stride * window.chunk) == 0
        assert start > min(needed, given - 1) - window.stride * window.chunk


@pytest.mark.parametrize("total", [0, 1, 5, 400, 401])
def test_lengths(total):
    assert Length().then(add=-4).then(add=2, divisor=3).then(2).of(total) == 2 * len(range(0, total - 4, 3))
    assert Length().then(add=2).then(add=-3).of(total) == len(range(total - 1))


def test_layers_that_keep_step_share_a_clock():
    clocks = Clocks()
    chunks = clocks.after(clocks.stream, Window(8, chunk=4), Length(), True)
    assert clocks.slowest([clocks.stream, chunks]) is chunks
    assert clocks.after(chunks, Window(0, chunk=2), Length(), True) is chunks
    late = clocks.after(clocks.stream, Window(0, 3), Length(), True)
    both = clocks.slowest([chunks, late])
    assert [clocks.counts(total)[both] for total in range(10)] == [0, 0, 0, 0, 2, 3, 4, 4, 6, 7]
