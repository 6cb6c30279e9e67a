"""Send sequences from workers and collect them in a fixed order, so that the workers' speed cannot change a result."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from returnn_tf.datasets.combinators.worker import Channel, Worker
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.ordered import OrderedDataset
from returnn_tf.datasets.core.sequence import DatasetSeq

__all__ = ["receive_all", "round_robin", "send_all"]


def send_all(channel: Channel, seqs: Iterable[DatasetSeq]) -> None:
    """In a worker: send the sequences and then None."""
    channel.progress.value = 0
    for seq in seqs:
        channel.send(seq)
        channel.progress.value += 1
    channel.send(None)


def receive_all(
    worker: Worker, source: Dataset | None, positions: slice, *, on_other: Callable[[Any], None] | None = None
) -> Iterator[DatasetSeq]:
    """The other end of `send_all`. If the worker reads these `positions` of `source`, errors name the sequence."""
    following = "its first sequence"

    def awaited() -> str:
        if isinstance(source, OrderedDataset):
            for index in source.get_current_seq_order()[positions][worker.progress.value :]:
                return source.locate(int(index))
        return following

    while (message := worker.receive(awaited)) is not None:
        if on_other and not isinstance(message, DatasetSeq):
            on_other(message)
        else:
            following = f"the sequence after {message.seq_tag!r}"
            yield message


def round_robin(streams: Iterable[Iterator[DatasetSeq]]) -> Iterator[DatasetSeq]:
    """One sequence of each stream in turn, until all have ended. `complete_frac` is kept from falling."""
    waiting, done = deque(streams), 0.0
    while waiting:
        if (seq := next(waiting[0], None)) is None:
            waiting.popleft()
            continue
        waiting.rotate(-1)
        if seq.complete_frac is not None:
            seq.complete_frac = done = max(done, seq.complete_frac)
        yield seq
