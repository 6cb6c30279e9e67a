"""One pass of a traced step over a dataset: the loop that all tasks share."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import tensorflow as tf
import tree

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located
from returnn_tf.base.log import FILE_ONLY, log, log_files
from returnn_tf.base.stalls import waiting_for
from returnn_tf.datasets import EpochStats
from returnn_tf.datasets.batching.feed import Batch
from returnn_tf.datasets.combinators.unknown_words import log_unknown_words
from returnn_tf.engine.data import Source
from returnn_tf.engine.devices import gpu_in_use
from returnn_tf.engine.model import ModelRuntime, Step, explain
from returnn_tf.engine.reporting.profiler import Profiler
from returnn_tf.engine.reporting.progress import Progress
from returnn_tf.engine.reporting.scores import Scores
from returnn_tf.engine.sharding import BatchSharding

__all__ = ["EpochRunner", "Position"]

_MAX_TAGS_SHOWN = 8


@dataclasses.dataclass
class Position:
    """How far this worker has come in a pass. `sums` are `Scores.entries`."""

    steps: int = 0
    seconds: float = 0.0
    sums: Sequence[Any] = ()
    fraction_done: float | None = 0.0


class EpochRunner:
    """`run` it once for each epoch. After that, `scores` and `stats` are those of all workers together."""

    def __init__(self, model: ModelRuntime, step: Step, source: Source, *, whole_sequences: bool = False) -> None:
        step = step.for_keys(source.dataset.get_data_keys()) if step.is_eager else step
        model.sample_rates.impose(source.dataset)
        model.labels.check(source.name, source.dataset, model.extern_data, step.templates)
        self.source = source
        self.stats = EpochStats()
        self.latest_batches: list[Batch] = []
        self.latest_sums: dict[Any, tf.Tensor] = {}
        self._model, self._strategy = model, model.strategy
        self._step = step
        if step.dumps and self._strategy.num_workers * len(self._strategy.devices) > 1:
            raise UserError("an 'hdf_dump' layer works only with one worker and one device.")
        settings = model.config.settings
        self.new_scores = functools.partial(Scores, exp=settings.calculate_exp_loss, backend=settings.backend)
        self.scores = self._own_scores = Scores()
        self._steps, self._seconds = 0, 0.0
        self._fraction_done: float | None = 0.0
        self._fraction_next: float | None = 0.0
        self._beginning = Position()
        self._data_seconds = 0.0
        self._profiler = Profiler(model.config if self._strategy.is_chief else Config())
        gpu = gpu_in_use(model.config)
        self._gpus = [device or gpu for device in self._strategy.devices] if gpu else []
        whole_sequences |= step.needs_whole_sequences
        self._options = dataclasses.replace(source.options, whole_sequences=whole_sequences)

    @property
    def position(self) -> Position:
        return Position(self._steps, self._seconds, self._own_scores.entries, self._fraction_done)

    @property
    def progress(self) -> tuple[int, float | None, float | None]:
        """The steps taken in this pass, and the share of it that is done before and after the next step."""
        return self._steps, self._fraction_done, self._fraction_next

    @property
    def layout(self) -> str:
        """A position holds only for the same layout."""
        replicas = f"{self._strategy.num_workers} x {len(self._strategy.devices)}"
        return f"{replicas} by {self.source.split}, {self._options.description()}"

    def begin_at(self, position: Position) -> None:
        """Let the next run go on from here."""
        self._beginning = position

    def use_step(self, step: Step) -> None:
        """Go on with another trace of the same step."""
        self._step = step.for_keys(self.source.dataset.get_data_keys()) if step.is_eager else step

    def check_data(self, epoch: int) -> None:
        """Report now what does not fit the network in the dataset's keys and shapes."""
        self._sharding(epoch, 0)

    def run(
        self,
        epoch: int,
        title: str | None,
        on_batch: Callable[[Batch, Any], None] | None = None,
        goes_on: Callable[[bool], bool] = bool,
    ) -> None:
        """`on_batch` gets each step's first batch, with what was fetched for it as NumPy arrays.

        Progress and statistics are shown under `title`, and without one not at all.
        Before each step, `goes_on` hears whether this worker has a batch left, and says whether to take the step.
        """
        start, earlier_seconds = time.monotonic(), self._beginning.seconds
        self._begin()
        with (
            closing(self._sharding(epoch, self._steps)) as sharding,
            closing(self._profiler),
            Progress(title, self._own_scores.__str__) if title else nullcontext() as progress,
            ExitStack() as files,
        ):
            dumps = [files.enter_context(dump.writing(epoch, self.source.name)) for dump in self._step.dumps]
            while goes_on(bool(batches := self._next(sharding, goes_on))):
                self.latest_batches = sharding.filled_up(batches)
                self._take_step(len(batches), on_batch)
                for write in dumps:
                    write(batches[0].tags)
                self._steps, self._seconds = self._steps + 1, earlier_seconds + time.monotonic() - start
                self._fraction_done = self._fraction_next
                self._profiler.step()
                if progress and batches:
                    progress.advance(sum(len(batch.tags) for batch in batches), batches[-1].fraction_done)
        log_unknown_words(self.source.dataset, title or self.source.name)
        self.source.dataset.finish_epoch()
        self.stats, self.scores = sharding.stats(), self.new_scores()
        for entries in self._strategy.exchange(self._own_scores.entries):
            self.scores.add_entries(entries)
        waited = f"waited for data {self._data_seconds / (time.monotonic() - start):.1%} of the time"
        if title:
            log.info("%s: %s", title, "; ".join([str(self.stats), *self.scores.counters(), waited]))

    def _begin(self) -> None:
        position, self._beginning = self._beginning, Position()
        self._steps, self._seconds, self._data_seconds = position.steps, position.seconds, 0.0
        self._fraction_done = self._fraction_next = position.fraction_done
        self._own_scores = self.new_scores()
        self._own_scores.add_entries(position.sums)
        if not position.steps:
            for store in self._model.stores:
                store.begin_epoch()

    def _sharding(self, epoch: int, steps_done: int) -> BatchSharding:
        with located(f"dataset {self.source.name!r}"), waiting_for(f"the order of the dataset {self.source.name!r}"):
            self.source.dataset.use_keys(self._step.templates)
            self.source.dataset.init_seq_order(epoch)
        gpus = self._gpus if self.source.prefetch and not self._step.is_eager else ()
        return BatchSharding(self.source, self._step.templates, self._options, self._strategy, steps_done, gpus)

    def _next(self, sharding: BatchSharding, goes_on: Callable[[bool], bool]) -> list[Batch]:
        start = time.monotonic()
        try:
            with waiting_for(f"the next batch of the dataset {self.source.name!r}"):
                batches = sharding.take()
            self._fraction_next = batches[-1].fraction_done if batches else self._fraction_done
            return batches
        except UserError:
            goes_on(True)  # A signal to stop may have ended the dataset's processes, and that is no reason not to save.
            raise
        finally:
            self._data_seconds += time.monotonic() - start

    def _compute(self, batches: Sequence[Batch], batch_number: int) -> list[tuple[Any, Any]]:
        # To put it on a card, the host would wait for the last step to end there.
        with tf.device("CPU:0") if self._gpus else nullcontext():
            number = tf.constant(self._model.steps_done, tf.int64)
        return self._step.on_devices([batch.tensors for batch in batches], number, batch_number)

    def _take_step(self, num_own: int, on_batch: Callable[[Batch, Any], None] | None) -> None:
        batches = self.latest_batches
        self._strategy.expect_batches(num_own)
        try:
            with waiting_for(f"TensorFlow to finish a step on the dataset {self.source.name!r}"):
                try:
                    results = self._compute(batches, self._steps)
                except tf.errors.OpError as error:
                    raise explain(error) from error
                for sums, _ in results[:num_own]:
                    self._own_scores.add(sums)
            self.latest_sums, fetched = results[0]
            if on_batch:
                on_batch(batches[0], tree.map_structure(lambda tensor: tensor.numpy(), fetched))
        except UserError as error:
            tags = [tag for batch in batches for tag in batch.tags]
            if log_files():
                log.error("all sequences of the batch that failed: %s", tags, extra=FILE_ONLY)
            error.where.insert(0, f"dataset {self.source.name!r}, {_name_batch(tags)}")
            raise


def _name_batch(tags: Sequence[str]) -> str:
    tags = list(dict.fromkeys(tags))
    rest = f" and {len(tags) - _MAX_TAGS_SHOWN} more" if len(tags) > _MAX_TAGS_SHOWN else ""
    return f"the batch of {', '.join(map(repr, tags[:_MAX_TAGS_SHOWN]))}{rest}"
