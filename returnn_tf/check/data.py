"""The sequences to check with, and what becomes of the training data."""

from __future__ import annotations

import collections
import dataclasses
import time
from collections.abc import Iterator, Mapping
from contextlib import closing

import numpy as np

from returnn_tf.check.lengths import LossLengths
from returnn_tf.check.report import Outcome, Status
from returnn_tf.datasets.batching.feed import Feed
from returnn_tf.engine.data import Source
from returnn_tf.engine.model import Step
from returnn_tf.export.samples import Sample, padded, random_samples, unpadded
from returnn_tf.tensor import Dim, Template

__all__ = ["DryRun", "invented_samples"]

_SECONDS = 4
_TOLERATED_SHARE = 0.05
_LABELS, _FRAMES, _SAMPLES = np.array([7, 9, 5]), np.array([37, 50, 26]), np.array([6100, 8000, 4300])


class DryRun:
    """Reads the first epoch as training would, for a few seconds. `samples` are short ones of different lengths."""

    def __init__(self, source: Source, step: Step, lengths: LossLengths) -> None:
        self._unalignable: collections.Counter[str] = collections.Counter()
        self._examples: dict[str, str] = {}
        self._has_ctc = any(pairing.is_ctc for pairing in lengths.pairings)
        self._seen, self._is_whole = 0, True
        by_size: dict[int, Sample] = {}
        source.dataset.use_keys(step.templates)
        source.dataset.init_seq_order(1)
        options = dataclasses.replace(source.options, whole_sequences=step.needs_whole_sequences)
        feed, deadline = Feed(source.dataset, step.templates, options), time.monotonic() + _SECONDS
        with closing(iter(feed)) as batches:
            for batch in batches:
                self._seen += len(batch.tags)
                if len(by_size) < 20:
                    by_size |= {_size(sample): sample for sample in unpadded(batch.tensors, step.templates)}
                for pairing, (frames, needed) in lengths(batch.tensors).items() if self._has_ctc else ():
                    if pairing.is_ctc and len(rows := np.flatnonzero(frames < needed)):
                        self._unalignable[pairing.layer] += len(rows)
                        self._examples.setdefault(pairing.layer, batch.tags[rows[0]])
                if time.monotonic() > deadline:
                    self._is_whole = False
                    break
        source.dataset.finish_epoch(free_resources=True)
        self._stats = feed.stats
        sizes = sorted(by_size)
        self.samples = [by_size[size] for size in sizes[len(sizes) // 4 :][:3]]

    def outcomes(self) -> dict[str, Outcome]:
        scope = "epoch 1" if self._is_whole else "the start of epoch 1"
        fits = Outcome(Status.OK, f"{self._seen:,} sequences, {scope}, fit extern_data")
        return {"data": fits, "filters": self._filters(), "CTC alignment": self._alignment()}

    def _filters(self) -> Outcome:
        stats = self._stats
        reasons = "".join(f"; {count:,} {reason}" for (_, reason), count in stats.dropped.items())
        detail = f"{stats.num_dropped_seqs:,} of {stats.num_seqs:,} sequences are dropped{reasons}"
        if stats.num_dropped_seqs <= _TOLERATED_SHARE * stats.num_seqs and stats.num_seqs:
            return Outcome(Status.OK, detail)
        return Outcome(Status.FINDING, detail, fix="Change max_seq_length or min_seq_length, or use chunking.")

    def _alignment(self) -> Outcome:
        if not self._has_ctc:
            return Outcome(Status.SKIPPED, "there is no CTC loss")
        if not self._unalignable:
            return Outcome(Status.OK, f"all {self._seen:,} sequences have enough frames for their labels")
        layer, count = self._unalignable.most_common(1)[0]
        detail = f"{count:,} of {self._seen:,} sequences, such as {self._examples[layer]!r}, have too few frames in "
        if count <= _TOLERATED_SHARE * self._seen:
            return Outcome(Status.OK, f"{detail}{layer!r}")
        return Outcome(Status.FINDING, f"{detail}{layer!r}", layer, "Pool or stride less, or use larger label units.")


def invented_samples(templates: Mapping[str, Template], measure: LossLengths | None) -> Iterator[list[Sample]]:
    """Random sequences, first with the lengths that the losses ask for. Those that follow are other guesses."""
    for factor in (1, 4, 16):
        lengths = {dim: factor * each for dim, each in _usual_lengths(templates).items()}
        found = measure(padded(random_samples(templates, lengths, len(_LABELS)), templates)) if measure else {}
        if all(frames.min() > 1 for frames, _ in found.values()):
            break
    fitted = dict(lengths)
    for pairing, (frames, _) in sorted(found.items(), key=lambda item: item[0].is_ctc):
        if (dim := pairing.target_dim) in lengths and (fitted[dim] is lengths[dim] or not pairing.is_ctc):
            fitted[dim] = np.clip(frames // 2, 1, lengths[dim]) if pairing.is_ctc else frames
    yield random_samples(templates, fitted, len(_LABELS))
    longest = max(lengths.values(), key=max, default=_FRAMES)
    for labels in [longest, *(frames for frames, _ in found.values())]:
        yield random_samples(templates, {d: x if x is longest else labels for d, x in lengths.items()}, len(_LABELS))


def _usual_lengths(templates: Mapping[str, Template]) -> dict[Dim, np.ndarray]:
    lengths = {dim: _LABELS for template in templates.values() for dim in template.dims if dim.is_dynamic}
    for key, template in templates.items():
        if template.time_dim in lengths and template.dtype.startswith("float"):
            is_audio = not template.feature_dim or template.feature_dim.size == 1
            lengths[template.time_dim] = _SAMPLES if is_audio and key in ("data", "audio") else _FRAMES
    return lengths


def _size(sample: Sample) -> int:
    return sum(array.size for array in sample.values())
