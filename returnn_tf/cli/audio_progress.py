"""Show on stderr how much of some audio has been read: a bar on a terminal, and now and then a line elsewhere."""

from __future__ import annotations

import datetime
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from returnn_tf.base.errors import UserError
from returnn_tf.base.log import log
from returnn_tf.base.progress_bar import SECONDS_PER_LINE, SECONDS_PER_REDRAW, progress_bar
from returnn_tf.datasets.audio.samples import Audio
from returnn_tf.datasets.audio.utterances import UtteranceReader
from returnn_tf.datasets.corpora import Utterance

__all__ = ["AudioProgress"]

_SECONDS_PER_PART = 5


class AudioProgress:
    """A context manager. `seconds` has how much of each utterance has been read."""

    def __init__(self, title: str, utterances: Sequence[Utterance], reader: UtteranceReader) -> None:
        self._title, self._utterances, self._reader = title, utterances, reader
        self.seconds, self._total = [0.0] * len(utterances), 0.0
        self._lengths: dict[int, float | None] = {}
        self._start = self._last_shown = time.monotonic()
        self._bar = progress_bar(stderr=True) if sys.stderr.isatty() else None

    def __enter__(self) -> AudioProgress:
        if self._bar:
            self._bar.add_task(self._title, total=1.0, status="")
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()

    def reading(self, index: int) -> Callable[[int], Iterator[Audio]]:
        """What a `Recording` reads the utterance at `index` with."""

        def read(_: int) -> Iterator[Audio]:
            seconds = 0.0
            for samples, rate in self._reader.blocks(self._utterances[index]):
                for start in range(0, len(samples), _SECONDS_PER_PART * rate):
                    part = samples[start : start + _SECONDS_PER_PART * rate]
                    self._advance(index, seconds := seconds + len(part) / rate)
                    yield Audio(part, rate)

        return read

    @contextmanager
    def making_way(self, stream: TextIO) -> Iterator[None]:
        """Take the bar away while the block writes to `stream`, if that is a terminal too."""
        if bar := self._bar if stream.isatty() else None:
            bar.stop()
        yield
        if bar:
            bar.start()

    def _advance(self, index: int, seconds: float) -> None:
        self._total += max(seconds - self.seconds[index], 0)
        self.seconds[index] = max(seconds, self.seconds[index])
        if (now := time.monotonic()) - self._last_shown < (SECONDS_PER_REDRAW if self._bar else SECONDS_PER_LINE):
            return
        self._last_shown, length = now, self._length(index)
        share = (index + (min(seconds / length, 1) if length else 0)) / len(self.seconds)
        heard, speed = datetime.timedelta(seconds=round(self._total)), self._total / (now - self._start)
        status = f"{heard} of audio, {speed:.1f}x real time"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=share, status=status, refresh=True)
        else:
            log.info("%s (%.0f%%): %s", self._title, 100 * share, status)

    def _length(self, index: int) -> float | None:
        """A command is not run a second time for this."""
        if index not in self._lengths:
            utterance = self._utterances[index]
            self._lengths = {index: utterance.seconds}
            with suppress(UserError):
                if utterance.storage != "command":
                    self._lengths[index] = self._reader.seconds(utterance)
        return self._lengths[index]
