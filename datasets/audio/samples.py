"""Decoded audio, and bringing it to one sample rate and one channel."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import soxr

from returnn_tf.base.errors import UserError

__all__ = [
    "BLOCK_SAMPLES",
    "MAX_SAMPLES",
    "Audio",
    "converted",
    "cut_off",
    "make_resampler",
    "mixed_down",
    "resampled_blocks",
]

MAX_SAMPLES = 2**28
"""Of one clip after conversion, over all channels: 4.6 hours at 16 kHz. A small file could otherwise fill memory."""

BLOCK_SAMPLES = 2**20
"""Long clips are worked on in blocks of this size."""

_LOWEST_RATE, _HIGHEST_RATE = 1000, 768000


class Audio(NamedTuple):
    samples: np.ndarray  # from -1 to 1: [samples], or with several channels [samples, channels]
    sample_rate: int


def cut_off(evidence: str) -> UserError:
    return UserError(f"this audio file is cut off or damaged: {evidence}.")


def mixed_down(samples: np.ndarray) -> np.ndarray:
    """The mean of the channels."""
    # Summing whole columns is several times as fast as `mean` over a short last axis.
    return samples if samples.ndim == 1 else sum(samples.T[1:], samples.T[0]) / samples.shape[1]


def converted(blocks: Iterable[Audio], sample_rate: int | None, *, mono: bool) -> Audio:
    """The blocks of one clip joined, at `sample_rate` or else that of the first. Only the result is ever whole."""
    joined, first, count = bytearray(), None, 0
    if mono:
        blocks = (Audio(mixed_down(samples), rate) for samples, rate in blocks)
    for samples, rate in resampled_blocks(blocks, sample_rate):
        if (count := count + samples.size) > MAX_SAMPLES:
            raise UserError(f"it has more than {MAX_SAMPLES:,} samples.", "Split it into shorter clips.")
        if first is None:
            first, sample_rate = samples, rate
            continue
        # A bytearray grows in place, whereas `concatenate` would need the memory twice.
        joined = joined or bytearray(first.tobytes())
        joined += samples.tobytes()
    if first is None or not count or not sample_rate:
        raise UserError("it has no samples.")
    return Audio(np.frombuffer(joined, first.dtype).reshape(-1, *first.shape[1:]) if joined else first, sample_rate)


def resampled_blocks(blocks: Iterable[Audio], sample_rate: int | None) -> Iterator[Audio]:
    """The blocks of one clip at `sample_rate`, or else that of the first. Some may be empty."""
    shapes = set()
    for rate, run in itertools.groupby(blocks, lambda block: block.sample_rate):
        sample_rate = sample_rate or rate
        for samples in _resampled((block.samples for block in run), rate, sample_rate):
            shapes.add(samples.shape[1:])
            if len(shapes) > 1:
                raise UserError("its number of channels changes on the way.")
            yield Audio(samples, sample_rate)


def make_resampler(
    rate: int, new_rate: int, channels: int = 1, dtype: np.dtype | str = "float32"
) -> soxr.ResampleStream:
    """For one clip in blocks. Its result does not depend on where those are cut."""
    if not _LOWEST_RATE <= min(rate, new_rate) <= max(rate, new_rate) <= _HIGHEST_RATE:
        limits = f"Rates from {_LOWEST_RATE:,} to {_HIGHEST_RATE:,} Hz can be."
        raise UserError(f"its {rate:,} Hz cannot be resampled to {new_rate:,} Hz.", limits)
    return soxr.ResampleStream(rate, new_rate, channels, dtype)


def _resampled(blocks: Iterator[np.ndarray], rate: int, new_rate: int) -> Iterator[np.ndarray]:
    if rate == new_rate:
        yield from blocks
        return
    first = next(blocks)
    resampler = make_resampler(rate, new_rate, first.shape[1] if first.ndim > 1 else 1, first.dtype)
    step = min(BLOCK_SAMPLES, BLOCK_SAMPLES * rate // new_rate)
    for block in itertools.chain([first], blocks):
        if block.shape[1:] != first.shape[1:]:
            raise UserError("its number of channels changes on the way.")
        for start in range(0, len(block), step):
            yield resampler.resample_chunk(np.ascontiguousarray(block[start : start + step]))
    yield resampler.resample_chunk(first[:0], last=True)
