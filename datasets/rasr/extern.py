"""A corpus that the user's RASR trainer reads, orders and streams to us."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike
from returnn_tf.datasets.core.cached import CachedDataset2
from returnn_tf.datasets.core.options import file_names
from returnn_tf.datasets.core.sequence import DatasetSeq
from returnn_tf.datasets.files.lists import read_seq_list
from returnn_tf.datasets.rasr.conversion import SegmentConverter
from returnn_tf.datasets.rasr.program import argument_words, checked_timeout
from returnn_tf.datasets.rasr.trainer import FedSegment, Trainer

__all__ = ["ExternSprintDataset"]

_log = logging.getLogger(__name__)


class ExternSprintDataset(CachedDataset2):
    """Runs the trainer once to learn the dims and keys, and then once for each epoch.

    RASR's own options decide the order, not `seq_ordering`. `timeout` is the most seconds that it may stay silent.
    `suppress_load_seqs_print` has no effect. docs/guide/rasr-data.md explains the other options.
    """

    applies_window = True

    def __init__(
        self,
        sprintTrainerExecPath: PathLike | Sequence[PathLike],
        sprintConfigStr: Any,
        *,
        partitionEpoch: int | None = None,
        partition_epoch: int | None = None,
        seq_list_filter_file: PathLike | None = None,
        timeout: float = 1800,
        input_stddev: float = 1.0,
        reduce_target_factor: int = 1,
        orth_post_process: Any = None,
        bpe: Any = None,
        orth_vocab: Any = None,
        target_maps: Mapping[str, Any] | None = None,
        str_add_final_zero: bool = False,
        suppress_load_seqs_print: bool = False,
        **options: Any,
    ) -> None:
        if partitionEpoch and partition_epoch not in (None, 1, partitionEpoch):
            raise UserError("'partitionEpoch' and 'partition_epoch' differ.", "Keep one of them.")
        super().__init__(partition_epoch=partitionEpoch or partition_epoch, **options)
        if self.repeat_epoch > 1:
            raise UserError("'repeat_epoch' is not implemented for ExternSprintDataset.")
        if self.seq_ordering != "default":
            _log.info("RASR's options order an ExternSprintDataset, not the seq_ordering %r.", self.seq_ordering)
        self._program = list(map(str, file_names(sprintTrainerExecPath, "sprintTrainerExecPath")))
        self._arguments, self._timeout = sprintConfigStr, checked_timeout(timeout)
        self._filter = _listed(seq_list_filter_file) if seq_list_filter_file else None
        self._seq_list: Sequence[str] | None = None
        self._trainer: Trainer | None = None
        self._num_received = 0
        self._converter = SegmentConverter(
            input_stddev=input_stddev,
            window=self.window,
            reduce_target_factor=reduce_target_factor,
            orth_post_process=orth_post_process,
            bpe=bpe,
            orth_vocab=orth_vocab,
            target_maps=target_maps or {},
            str_add_final_zero=str_add_final_zero,
        )
        self.encoders = dict(self._converter.vocabularies)
        self._converter.to_ids = {key: self._add_text_encoder(key, vocab) for key, vocab in self.encoders.items()}
        self.bpe, self.orth_vocab = map(self.encoders.get, ("bpe", "orth_classes"))
        self._learn_keys()

    def _learn_keys(self) -> None:
        trainer = self._start()
        try:
            if not (first := trainer.next_segment()):
                raise UserError(f"{self._program[0]!r} sent no sequence.", "Check RASR's corpus and segment list.")
        finally:
            trainer.stop()
        self.num_inputs = trainer.input_dim
        self._example = self._sequence(0, first, trainer)
        self.num_outputs = self._converter.dims(self._example.features, trainer.output_dim)
        self.labels = self._converter.labels()

    def _start(self) -> Trainer:
        """Our options come last, so that they win."""
        epoch = self.epoch or 1
        settings: dict[str, object] = {"seed": self._get_random_seed_for_epoch(epoch) - 1}
        lists: dict[str, Sequence[str]] = {"corpus.segments.file": self._filter} if self._filter else {}
        if self._seq_list:
            settings["corpus.segment-order-shuffle"] = "false"
            lists = {"corpus.segments.file": self._seq_list, "corpus.segment-order": self._seq_list}
        elif self.partition_epoch > 1:
            settings["corpus.partition"] = self.partition_epoch
            settings["corpus.select-partition"] = (epoch - 1) % self.partition_epoch
        ours = [f"--*.{option}={value}" for option, value in settings.items()]
        return Trainer([*self._program, *argument_words(self._arguments), *ours], lists, self._timeout)

    def _stop(self) -> None:
        if self._trainer:
            self._trainer.stop()
        self._trainer, self._num_received = None, 0

    def init_seq_order(
        self, epoch: int | None = None, seq_list: Sequence[str] | None = None, seq_order: Sequence[int] | None = None
    ) -> bool:
        if seq_order is not None:
            message = "an ExternSprintDataset has no corpus indices, so only tags can set its order."
            raise UserError(message, where=f"dataset {self.name!r}")
        self._stop()
        super().init_seq_order(epoch)
        self._seq_list = seq_list
        self._num_seqs = None if seq_list is None else len(seq_list)
        return True

    def finish_epoch(self, *, free_resources: bool = False) -> None:
        self._stop()
        super().finish_epoch(free_resources=free_resources)

    def _collect_single_seq(self, seq_idx: int) -> DatasetSeq | None:
        with located(f"dataset {self.name!r}"):
            self._trainer = trainer = self._trainer or self._start()
            # The caller may have skipped some positions.
            while (segment := self._next_segment(trainer)) and self._num_received <= seq_idx:
                pass
            if not segment:
                self._num_seqs = self._estimated_num_seqs = self._num_received
                return None
            if self._seq_list and self._num_received == len(self._seq_list):
                self._next_segment(trainer)  # to see that it ends, and ends well
            return self._sequence(seq_idx, segment, trainer)

    def _next_segment(self, trainer: Trainer) -> FedSegment | None:
        segment, position = trainer.next_segment(), self._num_received
        if self._seq_list:
            found = f"sequence {segment.name!r}" if segment else "the end"
            due = f"sequence {self._seq_list[position]!r}" if position < len(self._seq_list) else "the end"
            if found != due:
                trainer.stop()
                hint = "RASR must know every listed segment, and none of its options may sort or skip them."
                raise UserError(f"{self._program[0]!r} sent {found} where {due} was due.", hint)
        self._num_received += bool(segment)
        return segment

    def _sequence(self, seq_idx: int, segment: FedSegment, trainer: Trainer) -> DatasetSeq:
        with located(f"sequence {segment.name!r}"):
            data = self._converter.convert(segment, trainer.input_dim, trainer.output_dim)
        return DatasetSeq(seq_idx, data, seq_tag=segment.name)


def _listed(path: PathLike) -> list[str]:
    if not (tags := read_seq_list(path)):
        raise UserError("this seq_list_filter_file is empty.", where=f"file {str(path)!r}")
    return tags
